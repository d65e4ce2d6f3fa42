"""Calls and attributes: of a script's own functions and classes, and of FusionDefinition."""

import ast
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from corpus.importer.definitions import Definition, OpsOf
from corpus.importer.evaluator import MISTAKES, Evaluator
from corpus.importer.library import spoil
from corpus.importer.limits import MAX_SCRIPTS, LimitError
from corpus.importer.statements import Statement
from corpus.importer.tensors import Sketch, overwritten
from corpus.importer.values import (
    Bound,
    Builtin,
    Class,
    Function,
    Instance,
    Scope,
    Symbol,
    Unknown,
    UnreadableError,
    first_unknown,
)

_MODULES_OF_2022 = ("torch._C._nvfuser.", "nvfuser._C.")


class Caller(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self.definitions: list[Definition] = []
        self.open: list[Definition] = []

    @abstractmethod
    def run_block(self, statements: Sequence[Statement], scope: Scope) -> Any:
        """Runs a function's body, and gives what it returns."""

    def lookup(self, name: str, scope: Scope) -> Any:
        level: Scope | None = scope
        while level is not None:
            if name in level.names:
                return level.names[name]
            level = level.parent
        return self.library.global_name(name)

    def attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, Unknown):
            return value
        if isinstance(value, OpsOf):
            return value.definition.op(name)
        if isinstance(value, Class) and name in value.members:
            return value.members[name]
        if not isinstance(value, Instance):
            return self.library.attribute(value, name)
        if name in value.attributes:
            return value.attributes[name]
        if value.of is not None and name in value.of.members:
            member = value.of.members[name]
            return Bound(member, (value,)) if isinstance(member, Function) else member
        if isinstance(value, Definition) and name in ("execute", "validate"):
            return Builtin(partial(self._execute, value), lenient=True)
        if isinstance(value, Definition) and (member := value.member(name)) is not None:
            return member
        unknown = Unknown(self.progress.line, f"the attribute {name} is not one that the importer follows")
        if isinstance(value, Definition) and value in self.open and not value.headless:
            return Builtin(lambda *_, **__: self._call_unknown(unknown, [value]), lenient=True)
        return unknown

    def call(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        while isinstance(callee, Bound):
            self.progress.spend(1 + len(args))
            callee, args, keywords = callee.function, [*callee.args, *args], callee.keywords | keywords
        if isinstance(callee, Builtin):
            unknown = None if callee.shallow else first_unknown((args, keywords), self.progress)
            return callee.function(*args, **keywords) if callee.lenient or unknown is None else unknown
        if isinstance(callee, Function):
            return self._call_function(callee, args, keywords)
        if isinstance(callee, Class):
            instance = self.new_definition(callee) if callee.is_definition else Instance(callee)
            if "__init__" in callee.members:
                self._call_nested(callee.members["__init__"], [instance, *args], keywords)
            return instance
        if isinstance(callee, Symbol) and callee.path.endswith((".FusionDefinition", ".Fusion", "FusionManager.get")):
            # In 2022 one object was defined and another executed; here they are the same.
            given = next((arg for arg in args if isinstance(arg, Definition) and not arg.started), None)
            return given or self.new_definition(true_division=callee.path.startswith(_MODULES_OF_2022))
        return self._call_unknown(callee, [*args, *keywords.values()])

    def new_definition(self, of: Class | None = None, true_division: bool = False) -> Definition:
        self.definitions.append(Definition(self.progress, of, true_division))
        if len(self.definitions) > MAX_SCRIPTS:
            raise LimitError(f"the report defines more fusions than the limit of {MAX_SCRIPTS:,}")
        return self.definitions[-1]

    @contextmanager
    def defining(self, definition: Definition) -> Iterator[None]:
        self.open.append(definition)
        try:
            yield
        except LimitError as error:
            definition.fail(Unknown(self.progress.line, str(error)))
            raise
        finally:
            self.open = [other for other in self.open if other is not definition]
            definition.closed = True

    @staticmethod
    def is_definition_class(value: Any) -> bool:
        if isinstance(value, Class):
            return value.is_definition
        return isinstance(value, Symbol) and value.path.endswith(".FusionDefinition")

    @staticmethod
    def receiver(function: Function) -> str | None:
        """The parameter through which `function` defines a fusion, if it is that kind of function."""
        for parameter in function.parameters.args:
            annotation = getattr(parameter.annotation, "id", None) or getattr(parameter.annotation, "attr", None)
            if parameter.arg == "fd" or annotation == "FusionDefinition":
                return parameter.arg
        return "self" if function.name == "definition" else None

    def call_blindly(self, function: Function, owner: Class | None = None) -> Definition | None:
        """Calls a function that the report shows no call to, with a new definition if it takes one."""
        receiver = self.receiver(function)
        definition = None if receiver is None else self.new_definition(owner if receiver == "self" else None)
        keywords: dict[str, Any] = {
            arg.arg: Unknown(function.line, f"no call gives {function.name} its parameter {arg.arg}", missing=True)
            for arg in (*function.parameters.args, *function.parameters.kwonlyargs)
            if arg.arg not in function.defaults
        }
        if owner is not None and "self" in keywords:
            keywords["self"] = Instance(owner)
        if receiver is None or definition is None:
            self._call_function(function, (), keywords)
        else:
            with self.defining(definition):
                self._call_function(function, (), keywords | {receiver: definition})
        return definition

    def _execute(self, definition: Definition, inputs: Any = (), *_: Any, **keywords: Any) -> Unknown:
        if not definition.closed and definition.of is not None and "definition" in definition.of.members:
            with self.defining(definition):
                self._call_nested(definition.of.members["definition"], [definition], {})
        definition.closed = True
        self.open = [other for other in self.open if other is not definition]
        definition.execute(inputs, keywords.get("options"))
        return Unknown(self.progress.line, "the results of a fusion are known only at run time")

    def _call_nested(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.descend()
        try:
            self.call(callee, args, keywords)
        finally:
            self.depth -= 1

    def _call_unknown(self, callee: Any, arguments: Sequence[Any]) -> Unknown:
        name = callee.path if isinstance(callee, Symbol) else "this"
        unknown = Unknown(self.progress.line, f"{name} is not a function that the importer follows")
        unknown = callee if isinstance(callee, Unknown) else unknown
        for argument in arguments:
            if isinstance(argument, Definition) and argument in self.open:
                argument.fail(unknown)
        # By torch's convention, and by random's, these change their first argument.
        if arguments and isinstance(arguments[0], Sketch) and name.endswith("_"):
            overwritten(arguments[0], self.progress.line)
        elif arguments and isinstance(arguments[0], list) and name.endswith(".shuffle"):
            spoil(arguments[0], unknown)
        # A test helper, given a definition or the function that makes one, and inputs to run it on.
        if len(arguments) >= 2 and isinstance(arguments[1], list | tuple):
            line, subject = self.progress.line, arguments[0]
            if isinstance(subject, Function) and self.receiver(subject):
                subject = self.call_blindly(subject)
            if isinstance(subject, Definition) and subject.closed:
                self.progress.line = line
                subject.execute(arguments[1], None)
        return unknown

    def _call_function(self, function: Function, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        function.called = True
        given = [argument for argument in (*args, *keywords.values()) if isinstance(argument, Definition)]
        for definition in given:
            definition.function_name = definition.function_name or function.name
        caller = self.first_line, self.progress.line
        try:
            scope = Scope(_bound(function, args, keywords), function.scope)
            self.first_line = function.line
            if isinstance(function.body, ast.expr):
                return self.evaluate(function.body, scope)
            return self.run_block(function.body, scope)
        except MISTAKES as error:
            for definition in self.open:
                definition.fail(self.unknown(error))
            return self.unknown(error)
        finally:
            self.first_line, self.progress.line = caller


def _bound(function: Function, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = function.parameters
    positional = [arg.arg for arg in (*parameters.posonlyargs, *parameters.args)]
    names = positional + [arg.arg for arg in parameters.kwonlyargs]
    extra = {name: value for name, value in keywords.items() if name not in names}
    bound = function.defaults | dict(zip(positional, args, strict=False)) | keywords
    too_many = (len(args) > len(positional) and not parameters.vararg) or (extra and not parameters.kwarg)
    if too_many or any(name not in bound for name in names):
        raise UnreadableError(f"the arguments of {function.name} do not match its parameters")
    if parameters.vararg:
        bound[parameters.vararg.arg] = tuple(args[len(positional) :])
    if parameters.kwarg:
        bound[parameters.kwarg.arg] = extra
    return bound
