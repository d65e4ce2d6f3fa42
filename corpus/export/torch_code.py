"""A program as a function of plain torch calls."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from corpus.case import Case
from corpus.export import torch_library, torch_structure
from corpus.export.expressions import Expression, constant
from corpus.export.torch_pointwise import on_host, pointwise
from corpus.export.torch_structure import Site
from corpus.layouts import call_types
from fuser import UnsupportedError
from fuser.ir import (
    OPS,
    Arg,
    Const,
    DataType,
    Family,
    Kind,
    Node,
    Program,
    ScalarInput,
    ScalarType,
    TensorType,
    Type,
    Value,
    verify,
)
from fuser.ir.aliases import written_views
from fuser.ir.verify import const_type, name_of

Types = Mapping[Value, Type]

PRINTERS = torch_structure.PRINTERS | torch_library.PRINTERS
# Their results never share memory with an operand.
_COMPUTED = (Family.POINTWISE, Family.REDUCTION, Family.GATHER, Family.FACTORY)
_WIDEST = {Kind.FLOAT: DataType.Double, Kind.COMPLEX: DataType.ComplexDouble}


def torch_function(case: Case, name: str) -> str:
    """The source of `name(*inputs)`, which writes aliased inputs and returns a tuple of the other outputs.

    It reads the global `device`, and calls functions of `helpers`. Raises FusionError if the case is invalid.
    """
    return Printer(case).function(name)


def in_float64(case: Case) -> Case:
    """The case with every floating-point tensor and cast made Double, and every complex one ComplexDouble."""

    def widened(arg: Any) -> Any:
        return _WIDEST.get(arg.kind, arg) if isinstance(arg, DataType) and arg is not DataType.Null else arg

    def with_dtype(item: Any) -> Any:
        return replace(item, dtype=widened(item.dtype)) if hasattr(item, "shape") else item

    program = case.program
    nodes = tuple(replace(node, args=tuple(map(widened, node.args))) for node in program.nodes)
    calls = tuple(tuple(map(with_dtype, call)) for call in case.calls)
    return Case(Program(tuple(map(with_dtype, program.inputs)), nodes, program.outputs), calls)


class Printer:
    def __init__(self, case: Case) -> None:
        self._program = case.program
        self._declared = verify(case.program)
        self._calls = [call_types(case.program, call) for call in case.calls]

    def function(self, name: str) -> str:
        program = self._program
        body = [*self.prologue(program), *map(self.statement, program.nodes), *self.epilogue(program)]
        parameters = ", ".join(self.name(spec.value) for spec in program.inputs)
        return f"def {name}({parameters}):\n" + "".join(f"    {line}\n" for line in body)

    def name(self, value: Value) -> str:
        return name_of(value, self._declared).lower()

    def prologue(self, program: Program) -> list[str]:
        lines = []
        for spec in program.inputs:
            name = self.name(spec.value)
            if not isinstance(spec, ScalarInput):
                lines += [f"{name} = {name}.to(device)"] * spec.is_cpu
            elif (widest := _WIDEST.get(spec.dtype.kind, spec.dtype)) is not spec.dtype:
                given = Expression(name, widest, is_tensor=False)
                lines.append(f"{name} = {given.to(spec.dtype).number()}")
        return lines

    def statement(self, node: Node) -> str:
        result = self._declared[node.results[0]]
        expression = self._expression(node, result)
        expression = expression.number() if isinstance(result, ScalarType) else expression
        return f"{', '.join(map(self.name, node.results))} = {expression.text}"

    def epilogue(self, program: Program) -> list[str]:
        updated = written_views(program, lambda value: self._declared[value].dtype)
        written = [(output.alias, output.value) for output in program.outputs if output.alias is not None]
        # Every read comes before every write, so whatever may be a view of an input is copied first.
        views = {spec.value for spec in program.inputs} if written else set()
        for node in program.nodes:
            if (OPS[node.op].family not in _COMPUTED or node.op in ("real", "imag")) and not views.isdisjoint(
                node.operands
            ):
                views.update(node.results)
        targets = [self.name(alias) for alias, _ in written] + [self.name(output.value) for output in updated]
        lines, copies = [], {}
        read = [output.value for output in program.outputs if output not in updated]
        for value in dict.fromkeys(value for value in read if value in views):
            name = self.name(value)
            copies[name] = f"old_{name}" if name in targets else name
            lines.append(f"{copies[name]} = {name}.clone()")
        for alias, value in written:
            source = replace(self._operand(value), text=copies.get(self.name(value), self.name(value)))
            lines.append(f"{self.name(alias)}.copy_({source.to(self._declared[alias].dtype).text})")
        # What is returned of a written value is the input's memory.
        again = [view for view in updated.values() if view.root != view.target]
        lines += dict.fromkeys(f"{self.name(view.root)} = {self.name(view.target)}" for view in again)
        lines += dict.fromkeys(self.statement(node) for view in again for node in view.nodes)
        returned = [(self.name(output.value), output) for output in program.outputs if output.alias is None]
        names = [name if output in updated else copies.get(name, name) for name, output in returned]
        return [
            *lines,
            f"return {', '.join(names)}" if len(names) > 1 else f"return ({''.join(names)}{',' * len(names)})",
        ]

    def _expression(self, node: Node, result: Type) -> Expression:
        args = [self._operand(arg) for arg in node.args]
        types = types_of(node.args, self._declared)
        if OPS[node.op].family is Family.POINTWISE:
            if isinstance(result, ScalarType) and (plain := on_host(node.op, args, self._values(node))):
                return plain
            return pointwise(node.op, args, types, result.dtype)
        if node.op in ("cast", "set"):
            converted: Expression = args[0].to(result.dtype)
            return converted
        if node.op == "size":
            return Expression(f"{args[0]}.size({args[1]})", DataType.Int, is_tensor=False)
        if node.op not in PRINTERS or not isinstance(result, TensorType):
            raise UnsupportedError(f"{node.op}: expected an op that can be printed as torch code")
        calls = [types_of(node.args, call) for call in self._calls]
        return PRINTERS[node.op](Site(node.op, types[0], result, calls), *args)

    def _operand(self, arg: Arg) -> Any:
        if isinstance(arg, Value):
            found = self._declared[arg]
            return Expression(self.name(arg), found.dtype, isinstance(found, TensorType))
        if isinstance(arg, Const):
            return constant(arg)
        return tuple(map(self._operand, arg)) if isinstance(arg, tuple) else arg

    def _values(self, node: Node) -> list[list[object]]:
        return [[scalar.value for scalar in types_of(node.args, call)] for call in self._calls]


def types_of(arg: Arg, types: Types) -> Any:
    if isinstance(arg, Value):
        return types[arg]
    if isinstance(arg, Const):
        return const_type(arg)
    return tuple(types_of(item, types) for item in arg) if isinstance(arg, tuple) else arg
