"""Follows a report's statements, and collects the definitions that they make and the calls made to those."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from corpus.importer import tensors
from corpus.importer.calls import Caller
from corpus.importer.definitions import Definition, Execution, execution
from corpus.importer.evaluator import MISTAKES
from corpus.importer.library import length, spoil
from corpus.importer.limits import MAX_ITEMS, MAX_SCRIPTS, MAX_STEPS, LimitError
from corpus.importer.lines import RECORDING
from corpus.importer.statements import Statement
from corpus.importer.values import Builtin, Class, Function, Instance, Scope, Symbol, Unknown, UnreadableError

# Turns taken of a loop that is endless, or nearly, and defines nothing: one that times or stresses a fusion.
_SAMPLED_TURNS = 40
_RECEIVER = re.compile(rf"\b(\w+)(?:{RECORDING.pattern})")
_ASSIGNED = re.compile(r"(\w+) *=(?!=)")
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Raise)


@dataclass(frozen=True)
class Jump:
    kind: type[ast.stmt]
    value: Any = None


class Interpreter(Caller):
    def __init__(self) -> None:
        super().__init__()
        self.input_lists: list[Execution] = []  # every list of tensors that was given a name
        self.stopped: Unknown | None = None  # a limit that ended the reading outside any definition
        self._uncalled: list[tuple[Function, Scope, Class | None]] = []

    def read(self, statements: Sequence[Statement]) -> None:
        scope = Scope()
        for statement in statements:
            with self._within_limits(statement, scope):
                self._adopt_bare_calls(statement, scope)
                self._run(statement, scope)
            if self.stopped:
                return
        self._close_bare_definition()
        self._call_uncalled()

    @contextmanager
    def _within_limits(self, statement: Statement, scope: Scope) -> Iterator[None]:
        try:
            yield
        except LimitError as error:
            unknown = Unknown(self.progress.line, str(error), past_limit=True)
            if self.progress.steps > MAX_STEPS or len(self.definitions) > MAX_SCRIPTS:
                self.stopped = self.stopped or unknown
            else:
                with suppress(LimitError):  # the next statement meets it again
                    self._forget(statement, scope, unknown)
            for definition in self.open:
                definition.fail(unknown)
            self.open = [definition for definition in self.open if definition.headless]
            self.depth = 0

    def _adopt_bare_calls(self, statement: Statement, scope: Scope) -> None:
        """Lines such as `T0 = fd.define_tensor(...)` with no `def` or `with` above them make a definition too."""
        receiver = None if statement.body else _RECEIVER.search(statement.text[:1000])
        if isinstance(statement.node, ast.FunctionDef | ast.With | ast.Import | ast.ImportFrom):
            self._close_bare_definition()
        if (
            receiver is None
            or receiver[1] == "torch"
            or (statement.node is None and not _ASSIGNED.match(statement.text))
        ):
            return
        current = scope.names.get(receiver[1])
        restarts = isinstance(current, Definition) and current.recorder.outputs and ".define_tensor(" in statement.text
        if not isinstance(current, Definition) or current.closed or restarts:
            self._close_bare_definition()
            self.progress.line = statement.line
            scope.names[receiver[1]] = definition = self.new_definition()
            definition.headless = True
            self.open.append(definition)

    def _close_bare_definition(self) -> None:
        for definition in self.open:
            definition.closed = True
        self.open = []

    def _call_uncalled(self) -> None:
        """A test that no line calls, or a definition with no `with`. Tests go first, as they may call the others."""
        for wanted in (False, True):
            for function, scope, owner in self._uncalled:  # which grows as nested functions come to light
                receiver = self.receiver(function)
                if function.called or (receiver is not None) != wanted or self.stopped:
                    continue
                self.progress.line = function.line
                function.scope = scope
                with self._within_limits(Statement(function.line, 0, ""), Scope()):
                    self.call_blindly(function, owner)

    def run_block(self, statements: Sequence[Statement], scope: Scope) -> Any:
        jump = self._run_all(statements, scope)
        return jump.value if jump else None

    def _run_all(self, statements: Sequence[Statement], scope: Scope) -> Jump | None:
        self.descend()
        try:
            return next(filter(None, (self._run(statement, scope) for statement in statements)), None)
        finally:
            self.depth -= 1

    def _run(self, statement: Statement, scope: Scope) -> Jump | None:
        self.progress.line = self.first_line = statement.line
        self.progress.spend()
        try:
            return self._dispatch(statement, scope)
        except MISTAKES as error:
            self._forget(statement, scope, self.unknown(error))
            return None

    def _dispatch(self, statement: Statement, scope: Scope) -> Jump | None:
        match node := statement.node:
            case None:
                self._unreadable(statement, scope)
            case ast.Expr(value=ast.Constant(value=constant)):
                if constant is Ellipsis and self.open:
                    self.open[-1].fail(Unknown(statement.line, "part of the definition is left out", missing=True))
            case ast.Expr():
                self.evaluate(node.value, scope)
            case ast.Assign() | ast.AnnAssign() if node.value is not None:
                self._assign(node.targets if isinstance(node, ast.Assign) else [node.target], node.value, scope)
            case ast.AugAssign():
                self._augment(node, scope)
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.FunctionDef():
                self._define_function(statement, node, scope)
            case ast.ClassDef():
                self._define_class(statement, node, scope)
            case ast.With():
                return self._with(statement, node, scope)
            case ast.If():
                return self._if(statement, node, scope)
            case ast.For() | ast.While():
                return self._loop(statement, node, scope)
            case ast.Try():
                return self._run_all(statement.body + statement.orelse, scope)
            case ast.Return():
                return Jump(ast.Return, node.value and self.evaluate(node.value, scope))
            case ast.Raise():
                return Jump(ast.Return, Unknown(statement.line, "the function raises an exception"))
            case ast.Break() | ast.Continue():
                return Jump(type(node))
            case ast.Global() | ast.Nonlocal():
                for name in node.names:
                    scope.share(name, isinstance(node, ast.Global))
            case ast.Pass() | ast.Assert():
                pass
            case _:
                raise UnreadableError(f"{type(node).__name__} statements are not followed")
        return None

    def _unreadable(self, statement: Statement, scope: Scope) -> None:
        cut = statement.cut or "limit" not in statement.problem
        unknown = Unknown(statement.line, f"cannot read `{statement.text:.60}`: {statement.problem}", missing=cut)
        if assigned := _ASSIGNED.match(statement.text):
            scope.names[assigned[1]] = unknown
            if assigned[1] == "inputs" and len(self.input_lists) < MAX_SCRIPTS:
                self.input_lists.append(Execution(statement.line, unknown))
        for definition in self.open:
            if not definition.headless or statement.about_fusion:
                definition.fail(unknown)

    def _assign(self, targets: Sequence[ast.expr], source: ast.expr, scope: Scope) -> None:
        value = self.evaluate(source, scope)
        for target in targets:
            self.assign(target, value, scope)
        is_input_list = isinstance(value, list | tuple) and any(isinstance(item, tensors.Sketch) for item in value[:8])
        if is_input_list and len(self.input_lists) < MAX_SCRIPTS:
            self.progress.line = self.first_line
            self.input_lists.append(execution(value, self.progress))

    def _augment(self, node: ast.AugAssign, scope: Scope) -> None:
        before, operand = self.evaluate(node.target, scope), self.evaluate(node.value, scope)
        if isinstance(before, list) and isinstance(node.op, ast.Add):
            before += self.library.items(operand)
            return
        after = self.library.operate(node.op, before, operand)
        if isinstance(before, list):
            before[:] = after
        elif isinstance(before, tensors.Sketch):
            tensors.refill(before, after.storage.values, self.progress.line, after.storage.caveat)
        else:
            self.assign(node.target, after, scope)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                scope.names[alias.asname or alias.name] = self.library.resolve(f"{node.module}.{alias.name}")
            else:
                top = alias.name.partition(".")[0]
                scope.names[alias.asname or top] = Symbol(alias.name if alias.asname else top)

    def _define_function(self, statement: Statement, node: ast.FunctionDef, scope: Scope) -> None:
        function = self.function(node.name, node.args, statement.body, scope)
        scope.names[node.name] = function
        if node.name == "seeded_tensor" and [arg.arg for arg in node.args.args[:3]] == ["shape", "strides", "dtype"]:
            scope.names[node.name] = Builtin(tensors.seeded_tensor, lenient=True)
        elif statement.about_fusion and len(self._uncalled) <= 2 * MAX_SCRIPTS:
            # A later script in the thread may use the same names for other things.
            self.progress.spend(len(scope.names) // 20)
            self._uncalled.append((function, Scope(dict(scope.names), scope), None))

    def _define_class(self, statement: Statement, node: ast.ClassDef, scope: Scope) -> None:
        made = Class({}, is_definition=False)
        for base in (self.evaluate(base, scope) for base in node.bases):
            made.members |= base.members if isinstance(base, Class) else {}
            made.is_definition |= self.is_definition_class(base)
        members, known = Scope({}, scope), len(self._uncalled)
        self._run_all(statement.body, members)
        made.members |= members.names
        self._uncalled[known:] = [(method, inner, made) for method, inner, _ in self._uncalled[known:]]
        scope.names[node.name] = made

    def _with(self, statement: Statement, node: ast.With, scope: Scope) -> Jump | None:
        definition = None
        for item in node.items:
            context = self.evaluate(item.context_expr, scope)
            definition = context if isinstance(context, Definition) else definition
            if item.optional_vars is not None:
                self.assign(item.optional_vars, context, scope)
        if definition is None:
            return self._run_all(statement.body, scope)
        with self.defining(definition):
            return self._run_all(statement.body, scope)

    def _if(self, statement: Statement, node: ast.If, scope: Scope) -> Jump | None:
        test = self.evaluate(node.test, scope)
        guards_script = not self.open and statement.about_fusion and not statement.orelse  # as a check for a GPU does
        taken = (guards_script and isinstance(test, Unknown | Symbol)) or self.library.truth(test)
        return self._run_all(statement.body if taken else statement.orelse, scope)

    def _loop(self, statement: Statement, node: ast.For | ast.While, scope: Scope) -> Jump | None:
        turns: Iterable[Any] = repeat(None)
        limit = MAX_ITEMS if self.open or not statement.about_fusion else _SAMPLED_TURNS
        if isinstance(node, ast.For):
            turns = self.evaluate(node.iter, scope)
            if self.open or not isinstance(turns, range) or length(turns) <= 25 * _SAMPLED_TURNS:
                turns, limit = self.library.items(turns), MAX_ITEMS
            else:
                limit = _SAMPLED_TURNS
        for count, item in enumerate(turns):
            self.progress.line = self.first_line = statement.line
            if count == limit:
                raise UnreadableError(f"the loop runs on past the limit of {limit:,} turns")
            if isinstance(node, ast.For):
                self.assign(node.target, item, scope)
            elif not self.library.truth(self.evaluate(node.test, scope)):
                break
            jump = self._run_all(statement.body, scope)
            if jump and jump.kind is not ast.Continue:
                return None if jump.kind is ast.Break else jump
        return self._run_all(statement.orelse, scope)

    def _forget(self, statement: Statement, scope: Scope, unknown: Unknown) -> None:
        for inner in statement.walk():
            if inner.node is not None:
                self.skipped(inner.node, scope, unknown)
            if ".execute(" in inner.text and len(self.input_lists) < MAX_SCRIPTS:
                self.input_lists.append(Execution(inner.line, unknown))
            for definition in self.open if inner.about_fusion or isinstance(inner.node, _JUMPS) else ():
                definition.fail(unknown)

    def skipped(self, node: ast.AST, scope: Scope, unknown: Unknown) -> None:
        for inner in ast.walk(node):
            self.progress.spend()
            if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                scope.bind(inner.id, unknown)
            elif isinstance(inner, ast.Name) and (value := self.lookup(inner.id, scope)) is not None:
                if isinstance(value, Instance) and value in self.open:
                    self.open[self.open.index(value)].fail(unknown)
            elif isinstance(inner, ast.Attribute | ast.Subscript) and isinstance(inner.value, ast.Name):
                changes = isinstance(inner, ast.Attribute) or not isinstance(inner.ctx, ast.Load)
                if changes and isinstance(container := self.lookup(inner.value.id, scope), list | dict):
                    spoil(container, unknown)
