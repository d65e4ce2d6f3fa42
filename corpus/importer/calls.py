"""Calls and attributes: of a script's own functions and classes, and of FusionDefinition."""

import ast
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from corpus.importer.definitions import Definition, OpsOf
from corpus.importer.evaluator import MISTAKES, Evaluator
from corpus.importer.limits import MAX_SCRIPTS, LimitError
from corpus.importer.mentions import LOOKING
from corpus.importer.statements import Statement
from corpus.importer.tensors import Sketch, overwritten, reshapes
from corpus.importer.values import (
    Bound,
    Builtin,
    Class,
    Function,
    Instance,
    Lazy,
    Scope,
    Symbol,
    Unknown,
    UnreadableError,
    first_unknown,
    leaves,
)

_MODULES_OF_2022 = ("torch._C._nvfuser.", "nvfuser._C.")
_READING_IN_TORCH = re.compile(r"torch(?!\.distributed|.*\.utils\.)(?:\.\w++(?<!_))+")


class Caller(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self.definitions: list[Definition] = []
        self.open: list[Definition] = []

    @abstractmethod
    def run_block(self, statements: Sequence[Statement], scope: Scope) -> Any:
        """Runs a function's body, and gives what it returns."""

    def attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, Unknown):
            if name.endswith("_"):  # it may be any of the tensors that it came from
                return self.doubts.lose(value.holds if reshapes(name) else [value], value)
            return self.doubts.derive([value], value)
        if isinstance(value, OpsOf):
            return value.definition.op(name)
        if isinstance(value, Class) and (member := self._member(value, name)):
            return member[0]
        if not isinstance(value, Instance):
            return self.library.attribute(value, name)
        if name in value.attributes:
            return value.attributes[name]
        if member := self._member(value.of, name):
            return Bound(member[0], (value,)) if isinstance(member[0], Function | Unknown) else member[0]
        if isinstance(value, Definition) and name in ("execute", "validate"):
            return Builtin(partial(self._execute, value), lenient=True, owner=value)
        if isinstance(value, Definition) and (method := value.member(name)) is not None:
            return method
        # Bare lines stand among prose, which may speak of any method.
        holds = () if isinstance(value, Definition) and value.headless else (value,)
        return Unknown(self.progress.line, f"the attribute {name} is not one that the importer follows", holds=holds)

    def _member(self, of: Class | None, name: str) -> list[Any]:
        """What a class or one of its bases has under `name`, in a list that is empty if there is nothing."""
        lineage = [each for each in of.lineage() if isinstance(each, Class)] if of else []
        members = [each.members[name] for each in lineage if name in each.members][:1]
        return members and [first_unknown(lineage, self.progress) or members[0]]

    def call(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        while isinstance(callee, Bound):
            self.progress.spend(1 + len(args))
            callee, args, keywords = callee.function, [*callee.args, *args], callee.keywords | keywords
        callee, *args = map(self.progress.current, (callee, *args))
        if isinstance(callee, Builtin) and "out" not in keywords:
            return self._call_builtin(callee, args, keywords)
        if isinstance(callee, Function):
            return self._call_function(callee, args, keywords)
        if isinstance(callee, Class) and (callee.is_definition or isinstance(callee.lineage()[-1], Class)):
            instance = self.new_definition(callee) if callee.is_definition else Instance(callee)
            for initialize in self._member(callee, "__init__"):
                self._call_nested(initialize, [instance, *args], keywords)
            return instance
        if isinstance(callee, Symbol) and callee.path.endswith((".FusionDefinition", ".Fusion", "FusionManager.get")):
            # In 2022 one object was defined and another executed; here they are the same.
            given = next((arg for arg in args if isinstance(arg, Definition) and not arg.started), None)
            return given or self.new_definition(true_division=callee.path.startswith(_MODULES_OF_2022))
        return self._call_unknown(callee, args, keywords)

    def new_definition(self, of: Class | None = None, true_division: bool = False) -> Definition:
        self.definitions.append(Definition(self.progress, of, true_division))
        if len(self.definitions) > MAX_SCRIPTS:
            raise LimitError(f"the report defines more fusions than the limit of {MAX_SCRIPTS:,}")
        return self.definitions[-1]

    @contextmanager
    def defining(self, definition: Definition) -> Iterator[None]:
        self.open.append(definition)
        definition.is_open = True
        try:
            yield
        except LimitError as error:
            definition.fail(Unknown(self.progress.line, str(error)))
            raise
        finally:
            self.close(definition)

    def close(self, definition: Definition) -> None:
        self.open = [other for other in self.open if other is not definition]
        definition.close()

    def call_blindly(self, function: Function, owner: Class | None = None) -> Definition | None:
        """Calls a function that the report shows no call to, with a new definition if it takes one."""
        receiver = function.receiver
        definition = None if receiver is None else self.new_definition(owner if receiver == "self" else None)
        keywords: dict[str, Any] = {}
        for arg in (*function.parameters.args, *function.parameters.kwonlyargs):
            if arg.arg not in function.defaults:
                cause = f"no call gives {function.name} its parameter {arg.arg}"
                keywords[arg.arg] = function.escaped or Unknown(function.line, cause, missing=True)
            elif function.escaped:
                keywords[arg.arg] = function.escaped
        if owner is not None and "self" in keywords:
            keywords["self"] = Instance(owner)
        if receiver is None or definition is None:
            self._call_function(function, (), keywords)
        else:
            with self.defining(definition):
                self._call_function(function, (), keywords | {receiver: definition})
        return definition

    def _execute(self, definition: Definition, inputs: Any = (), *_: Any, **keywords: Any) -> Unknown:
        for define in () if definition.closed else self._member(definition.of, "definition"):
            with self.defining(definition):
                self._call_nested(define, [definition], {})
        self.close(definition)
        definition.execute(inputs, keywords.get("options"))
        return Unknown(self.progress.line, "the results of a fusion are known only at run time", is_tensor=True)

    def _call_nested(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.descend()
        try:
            self.call(callee, args, keywords)
        finally:
            self.depth -= 1

    def _call_builtin(self, callee: Builtin, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        try:
            unknown = None if callee.shallow else first_unknown((args, keywords), self.progress)
            if isinstance(owner := self.progress.current(callee.owner), Unknown):
                unknown = owner
            elif callee.lenient or unknown is None:
                return callee.function(*args, **keywords)
        except MISTAKES as error:
            unknown = self.unknown(error)
        handed = [callee.owner, *args, *keywords.values()]
        return self.doubts.lose(handed, unknown) if callee.writes else self.doubts.derive(handed, unknown)

    def _call_unknown(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        name = callee.path if isinstance(callee, Symbol) else "this"
        unknown = Unknown(self.progress.line, f"{name} is not a function that the importer follows")
        unknown = callee if isinstance(callee, Unknown) else unknown
        arguments = [*args, *keywords.values()]
        if name in LOOKING:
            result = self.doubts.derive(arguments, unknown)
            return replace(result, holds=result.holds if name == "type" else (), is_tensor=False)
        if self._runs_fusion(arguments):
            return replace(unknown, holds=())
        if name.startswith("torch.nn.init.") and arguments and isinstance(arguments[0], Sketch):
            return overwritten(arguments[0], self.progress.line)
        # By torch's convention, a function that writes says so by its name or by a keyword.
        is_torch = unknown.is_tensor or _READING_IN_TORCH.fullmatch(name)
        if is_torch and keywords.keys().isdisjoint(("out", "inplace")):
            parts = leaves(arguments, self.progress)
            if not any(isinstance(part, Function | Class | Instance | OpsOf | Bound | Builtin) for part in parts):
                sources = [part for part in (callee, *parts) if isinstance(part, Sketch | Unknown | Lazy)]
                return replace(self.doubts.derive(sources, unknown), is_tensor=True)
        return self.doubts.lose([callee, *arguments], unknown)

    def _runs_fusion(self, arguments: Sequence[Any]) -> bool:
        """Does what a test helper does, if these are a definition or the function that makes one, and inputs."""
        if len(arguments) < 2 or not isinstance(arguments[1], list | tuple):
            return False
        line, subject = self.progress.line, arguments[0]
        if isinstance(subject, Function) and subject.receiver and not self.open:
            subject = self.call_blindly(subject)
        if not (isinstance(subject, Definition) and subject.closed):
            return False
        self.progress.line = line
        subject.execute(arguments[1], None)
        return True

    def _call_function(self, function: Function, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        function.called = True
        given = [argument for argument in (*args, *keywords.values()) if isinstance(argument, Definition)]
        for definition in given:
            definition.function_name = definition.function_name or function.name
        caller = self.first_line, self.progress.line
        try:
            if function.yields:
                raise UnreadableError(f"{function.name} is a generator, which the importer does not follow")
            scope = Scope(_bound(function, args, keywords), function.scope)
            self.first_line = function.line
            if isinstance(function.body, ast.expr):
                return self.evaluate(function.body, scope)
            return self.run_block(function.body, scope)
        except MISTAKES as error:
            return self.doubts.lose([function, *args, *keywords.values()], self.unknown(error))
        finally:
            self.first_line, self.progress.line = caller


def _bound(function: Function, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = function.parameters
    positional = [arg.arg for arg in (*parameters.posonlyargs, *parameters.args)]
    names = positional + [arg.arg for arg in parameters.kwonlyargs]
    extra = {name: value for name, value in keywords.items() if name not in names}
    bound = function.defaults | dict(zip(positional, args, strict=False))
    bound |= {name: value for name, value in keywords.items() if name in names}
    too_many = (len(args) > len(positional) and not parameters.vararg) or (extra and not parameters.kwarg)
    if too_many or any(name not in bound for name in names):
        raise UnreadableError(f"the arguments of {function.name} do not match its parameters")
    if parameters.vararg:
        bound[parameters.vararg.arg] = tuple(args[len(positional) :])
    if parameters.kwarg:
        bound[parameters.kwarg.arg] = extra
    return bound
