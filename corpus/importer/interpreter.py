"""Follows a report's statements, and collects the definitions that they make and the calls made to those."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

from corpus.importer import tensors
from corpus.importer.calls import Caller
from corpus.importer.definitions import Definition, Execution, execution
from corpus.importer.evaluator import MISTAKES
from corpus.importer.library import length
from corpus.importer.limits import MAX_ITEMS, MAX_SCRIPTS, MAX_STEPS, LimitError
from corpus.importer.lines import RECORDING
from corpus.importer.mentions import CHANGING, mentions
from corpus.importer.statements import Statement
from corpus.importer.values import Builtin, Class, Function, Scope, Symbol, Unknown, UnreadableError

# Turns taken of a loop that is endless, or nearly, and defines nothing: one that times or stresses a fusion.
_SAMPLED_TURNS = 40
_RECEIVER = re.compile(rf"\b(\w+)(?:{RECORDING.pattern})")
_ASSIGNED = re.compile(r"(\w+) *=(?!=)")
_PLAIN_METHODS = ("__init__", "__call__")  # others run where no call shows
_EXECUTED = re.compile(r"(?<![\w.])(\w+)\.execute\(")
_STRUCTURE = (Definition, Function, Class, Builtin)
# These decorators and contexts change nothing that a script's text says.
_NEUTRAL = ("torch.", "pytest.mark.", "unittest.skip")


@dataclass(frozen=True)
class Jump:
    """A `break` that has an Unknown for its value may or may not happen, and may be a `continue`."""

    kind: type[ast.stmt]
    value: Any = None


class Interpreter(Caller):
    def __init__(self) -> None:
        super().__init__()
        self.input_lists: list[Execution] = []  # every list of tensors that was given a name
        self.stopped: Unknown | None = None  # a limit that ended the reading outside any definition
        self._may_have_left: Unknown | None = None  # a `return` in the running function that was not followed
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
            unknown = Unknown(self.progress.line, str(error), firm=True)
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
            definition.headless = definition.is_open = True
            self.open.append(definition)

    def _close_bare_definition(self) -> None:
        for definition in self.open:
            self.close(definition)

    def _call_uncalled(self) -> None:
        """A test that no line calls, or a definition with no `with`. Tests go first, as they may call the others."""
        for wanted in (False, True):
            for function, scope, owner in self._uncalled:  # which grows as nested functions come to light
                if function.called or (function.receiver is not None) != wanted or self.stopped:
                    continue
                self.progress.line = function.line
                # Nobody knows when one that escaped is called, and so which value of a name it sees.
                for name, value in scope.names.items() if function.escaped else ():
                    now = function.scope.find(name)
                    if now is not value and not (isinstance(now, Symbol) and now == value):
                        scope.names[name] = function.escaped
                function.scope = scope
                with self._within_limits(Statement(function.line, 0, ""), Scope()):
                    self.call_blindly(function, owner)

    def run_block(self, statements: Sequence[Statement], scope: Scope) -> Any:
        around, self._may_have_left = self._may_have_left, None
        try:
            jump = self._run_all(statements, scope)
            if self._may_have_left is None:
                return jump.value if jump else None
            return self.doubts.skip(statements, scope, self._may_have_left)
        finally:
            self._may_have_left = around

    def _run_all(self, statements: Sequence[Statement], scope: Scope) -> Jump | None:
        self.descend()
        try:
            return next(filter(None, (self._run(statement, scope) for statement in statements)), None)
        finally:
            self.depth -= 1

    def _run(self, statement: Statement, scope: Scope) -> Jump | None:
        self.progress.line = self.first_line = statement.line
        self.progress.spend()
        statement.reached = True
        try:
            jump = self._dispatch(statement, scope)
        except MISTAKES as error:
            return self._forget(statement, scope, self.unknown(error))
        for aside in statement.asides:
            self.doubts.skip(aside, scope, Unknown(statement.line, f"`{statement.text:.60}` may make a call"))
        return jump

    def _dispatch(self, statement: Statement, scope: Scope) -> Jump | None:
        match node := statement.node:
            case ast.stmt() if statement.problem:
                raise UnreadableError(Unknown(statement.line, statement.problem, missing=True))
            case None:
                self._unreadable(statement, scope)
            case ast.Expr(value=ast.Constant(value=constant)):
                if constant is Ellipsis and self.open:
                    self.open[-1].fail(Unknown(statement.line, "part of the definition is left out", missing=True))
            case ast.Expr():
                self.evaluate(node.value, scope)
            case ast.Assign() | ast.AnnAssign() if node.value is not None:
                self._assign(node.targets if isinstance(node, ast.Assign) else [node.target], node.value, scope)
            case ast.AugAssign() if ast.Call not in mentions(node.target, self.progress).kinds:  # it is read twice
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
                return self._try(statement, scope)
            case ast.Return():
                return Jump(ast.Return, node.value and self.evaluate(node.value, scope))
            case ast.Raise():
                return Jump(ast.Raise, Unknown(statement.line, "the function raises an exception"))
            case ast.Break() | ast.Continue():
                return Jump(type(node))
            case ast.Global() | ast.Nonlocal():
                for name in node.names:
                    scope.share(name, isinstance(node, ast.Global))
            case ast.Assert():
                self.evaluate(node.test, scope)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                raise UnreadableError(f"{type(node).__name__} statements are not followed")
        return None

    def _unreadable(self, statement: Statement, scope: Scope) -> None:
        cut = statement.cut or "limit" not in statement.problem
        unknown = Unknown(statement.line, f"cannot read `{statement.text:.60}`: {statement.problem}", missing=cut)
        changed = None if statement.asides else CHANGING.match(statement.text)
        if changed and not isinstance(scope.find(changed[1]), Definition):
            self.doubts.skip([statement], scope, unknown)
            if statement.text.startswith(("inputs =", "inputs=")) and len(self.input_lists) < MAX_SCRIPTS:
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
        try:
            if isinstance(before, list) and isinstance(node.op, ast.Add):
                before += self.library.items(operand)
                return
            after = self.library.operate(node.op, before, operand)
        except MISTAKES as error:
            after = self.doubts.derive([operand], replace(self.unknown(error), firm=True))
            before = self.doubts.lose([before], after)
        if isinstance(before, list):
            before[:] = after
        elif isinstance(before, tensors.Sketch):
            tensors.refill(before, after.storage.values, self.progress.line, after.storage.caveat)
        else:
            self.assign(node.target, after, scope)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            module = node.module if isinstance(node, ast.ImportFrom) else alias.name
            if alias.name == "*" and str(module).startswith(("nvfuser", "fuser")):
                continue  # its names are assumed anyway
            if alias.name == "*" or module == "__main__":
                unknown = Unknown(self.progress.line, f"what this imports from {module} is not known", holds=(scope,))
                self.doubts.lose([scope], unknown)
                scope.bind(alias.asname or alias.name, unknown)
            elif isinstance(node, ast.ImportFrom):
                scope.bind(alias.asname or alias.name, self.library.resolve(f"{module}.{alias.name}"))
            else:
                top = alias.name.partition(".")[0]
                scope.bind(alias.asname or top, Symbol(alias.name if alias.asname else top))

    def _is_neutral(self, node: ast.expr, scope: Scope) -> bool:
        """Whether a decorator or a context is of a library whose own leave a script's values alone."""
        while isinstance(node, ast.Call):
            node = node.func
        path: list[str] = []
        while isinstance(node, ast.Attribute):
            path, node = [node.attr, *path], node.value
        root = self.evaluate(node, scope) if isinstance(node, ast.Name) else None
        if isinstance(root, Unknown):  # `@name` is also how people are addressed
            return root.missing
        return isinstance(root, Symbol) and ".".join([root.path, *path]).startswith(_NEUTRAL)

    def _bind_decorated(self, statement: Statement, name: str, value: Any, scope: Scope) -> None:
        for decorator in reversed(statement.decorators):
            if not self._is_neutral(decorator, scope):
                value = self.call(self.evaluate(decorator, scope), [value], {})
        scope.bind(name, value)

    def _define_function(self, statement: Statement, node: ast.FunctionDef, scope: Scope) -> None:
        function = self.function(node.name, node.args, statement.body, scope)
        function.yields = statement.yields
        self._bind_decorated(statement, node.name, function, scope)
        if node.name == "seeded_tensor" and [arg.arg for arg in node.args.args[:3]] == ["shape", "strides", "dtype"]:
            scope.names[node.name] = Builtin(tensors.seeded_tensor, lenient=True)
        elif statement.about_fusion and len(self._uncalled) <= 2 * MAX_SCRIPTS:
            # A later script in the thread may use the same names for other things.
            self.progress.spend(len(scope.names) // 20)
            self._uncalled.append((function, Scope(dict(scope.names), scope), None))

    def _define_class(self, statement: Statement, node: ast.ClassDef, scope: Scope) -> None:
        bases = [self.evaluate(base, scope) for base in node.bases if getattr(base, "id", None) != "object"]
        members, known = Scope({}, scope, is_class=True), len(self._uncalled)
        self._run_all(statement.body, members)
        made = Class(members.names, bases[0] if bases else None)
        self._uncalled[known:] = [(method, inner, made) for method, inner, _ in self._uncalled[known:]]
        hooks = any(name.startswith("__") and name not in _PLAIN_METHODS for name in made.members)
        delegates = isinstance(made.base, Class) and any("super(" in inner.text for inner in statement.walk())
        if hooks or delegates or node.keywords or len(bases) > 1:
            cause = f"the class {node.name} has special methods or bases that the importer does not follow"
            keywords = [self.evaluate(keyword.value, scope) for keyword in node.keywords]
            self.doubts.lose([made, *bases, *keywords], Unknown(statement.line, cause))
        self._bind_decorated(statement, node.name, made, scope)

    def _with(self, statement: Statement, node: ast.With, scope: Scope) -> Jump | None:
        definition, foreign = None, []
        unknown = Unknown(statement.line, "what this `with` does around its block is not followed")
        for item in node.items:
            context = self.evaluate(item.context_expr, scope)
            if isinstance(context, Definition):
                definition = context
            elif not (self._is_neutral(item.context_expr, scope) and getattr(context, "is_tensor", False)):
                foreign.append(context := self.doubts.lose([context], unknown))
            if item.optional_vars is not None:
                self.assign(item.optional_vars, context, scope)
        known = set(scope.names)
        with nullcontext() if definition is None else self.defining(definition):
            jump = self._run_all(statement.body, scope)
        if not foreign:
            return jump
        self.doubts.lose(foreign, unknown)
        return self._may_have_stopped(statement, known, scope, unknown)  # the context may swallow an exception

    def _try(self, statement: Statement, scope: Scope) -> Jump | None:
        known = set(scope.names)
        jump = self._run_all(statement.body + statement.orelse, scope)
        if statement.handlers:
            unknown = Unknown(statement.line, "whether this `try` meets an exception is known only at run time")
            jump = self._may_have_stopped(replace(statement, handlers=[], final=[]), known, scope, unknown)
            for handler in statement.handlers:
                jump = self._forget(handler, scope, replace(unknown, line=handler.line)) or jump
        return self._run_all(statement.final, scope) or jump

    def _may_have_stopped(self, block: Statement, known: set[str], scope: Scope, unknown: Unknown) -> Jump | None:
        """`block` was followed to its end, which Python may not reach. Its new definitions and functions stay."""
        self.progress.spend(len(scope.names) // 20)
        fresh = {name: scope.names[name] for name in scope.names.keys() - known}
        self.doubts.skip([block], scope, unknown)
        scope.names |= {name: value for name, value in fresh.items() if isinstance(value, _STRUCTURE)}
        return self._may_have_jumped(block, unknown)

    def _if(self, statement: Statement, node: ast.If, scope: Scope) -> Jump | None:
        test = self.evaluate(node.test, scope)
        guards_script = not self.open and statement.about_fusion and not statement.orelse  # as a check for a GPU does
        if not (guards_script and isinstance(test, Unknown | Symbol)):
            return self._run_all(statement.body if self.library.truth(test) else statement.orelse, scope)
        known = set(scope.names)
        self._run_all(statement.body, scope)
        unknown = Unknown(statement.line, "the condition is known only at run time")
        return self._may_have_stopped(statement, known, scope, unknown)

    def _loop(self, statement: Statement, node: ast.For | ast.While, scope: Scope) -> Jump | None:
        turns: Iterable[Any] = repeat(None)
        limit = MAX_ITEMS if self.open or not statement.about_fusion else _SAMPLED_TURNS
        if isinstance(node, ast.For):
            turns = self.evaluate(node.iter, scope)
            if self.open or not isinstance(turns, range) or length(turns) <= 25 * _SAMPLED_TURNS:
                self.progress.allocate(length(turns) if isinstance(turns, range) else 0)
                turns, limit = self.library.each(turns), MAX_ITEMS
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
            if jump and jump.kind is ast.Break and jump.value is not None:
                raise UnreadableError(jump.value)
            if jump and jump.kind is not ast.Continue:
                return None if jump.kind is ast.Break else jump
        return self._run_all(statement.orelse, scope)

    def _forget(self, statement: Statement, scope: Scope, unknown: Unknown) -> Jump | None:
        """`statement` is not followed, or not to its end."""
        unknown = replace(unknown, holds=(), is_tensor=False)
        self.doubts.skip([statement], scope, unknown)
        for inner in statement.walk():
            if ".execute(" in inner.text and len(self.input_lists) < MAX_SCRIPTS:
                self.input_lists.append(Execution(inner.line, unknown))
            executed = None if inner.reached else _EXECUTED.search(inner.text)
            if executed and isinstance(definition := scope.find(executed[1]), Definition):
                definition.skipped_calls.setdefault(inner.line, unknown)
            if inner.node is None and (inner.about_fusion or inner.cut):
                for definition in self.open:
                    definition.fail(unknown)
        unread = (inner for inner in statement.walk() if inner.about_fusion and not inner.reached)
        starts = [inner for inner in unread if isinstance(inner.node, ast.With) and "FusionDefinition(" in inner.text]
        for start in () if self.open else starts:
            self.progress.line, start.reached = start.line, True
            definition = self.new_definition()
            definition.touch()
            definition.fail(unknown)
        return self._may_have_jumped(statement, unknown)

    def _may_have_jumped(self, statement: Statement, unknown: Unknown) -> Jump | None:
        """A function is followed on past a possible `return`, as past a check for a GPU, and forgotten at its end."""
        jumps = statement.jumps()
        if ast.Return in jumps:
            self._may_have_left = self._may_have_left or unknown
        for definition in self.open if jumps else ():
            definition.fail(unknown)
        return Jump(ast.Break, unknown) if jumps - {ast.Return} else None
