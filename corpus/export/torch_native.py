"""A program as a user of torch would write it, where that means the same: a compiler meets torch's own rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from corpus.case import Case
from corpus.export.expressions import Expression
from corpus.export.torch_code import Printer, types_of
from corpus.export.torch_pointwise import applied, pointwise
from corpus.layouts import with_layout_ops
from fuser.ir import (
    OPS,
    Arg,
    DataType,
    Kind,
    Node,
    ScalarType,
    Type,
    Typing,
    Value,
)
from fuser.ir.dtypes import FROM_TORCH, convert
from fuser.ir.pointwise_rules import operand_dtype

# With integer operands these are printed as several torch ops, each of which would promote by itself.
_COMPOSITE = frozenset({"div", "mod", "fmod", "remainder", "logical_right_shift", "gcd", "frac"})


def native_function(case: Case, name: str) -> str:
    """As `torch_function`, but without the casts that torch makes by itself, and with outputs laid out as asked."""
    return _NativePrinter(replace(case, program=with_layout_ops(case.program))).function(name)


class _NativePrinter(Printer):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        program = case.program
        self._narrowed: dict[Value, DataType] = {}  # printed in this dtype, and not in the declared one
        # What each value's readers cast it to; None for one that takes it as it is.
        self._read_as: dict[Value, set[Arg]] = {output.value: {None} for output in program.outputs}
        for node in program.nodes:
            for value in node.operands:
                self._read_as.setdefault(value, set()).add(node.args[1] if node.op == "cast" else None)

    def _operand(self, arg: Arg) -> Any:
        operand = super()._operand(arg)
        return (
            replace(operand, dtype=self._narrowed[arg]) if isinstance(arg, Value) and arg in self._narrowed else operand
        )

    def _expression(self, node: Node, result: Type) -> Expression:
        rule = OPS[node.op].pointwise
        if rule is None or rule.typing is Typing.LOGICAL or len(node.args) > 2 or isinstance(result, ScalarType):
            return super()._expression(node, result)
        args, types = [self._operand(arg) for arg in node.args], types_of(node.args, self._declared)
        wanted = operand_dtype(rule.typing, types)
        if wanted.kind is Kind.INT and wanted.itemsize < 4 and _stays_narrow(node.op, args[-1].to(wanted)):
            return applied(node.op, [arg.to(wanted) for arg in args], wanted, wanted)
        plain = wanted.kind is Kind.FLOAT or (wanted.kind is Kind.INT and node.op not in _COMPOSITE)
        bare = self._promoted_by_torch(node, args, wanted, result.dtype) if plain else None
        return bare or super()._expression(node, result)

    def _promoted_by_torch(
        self, node: Node, args: Sequence[Expression], wanted: DataType, result: DataType
    ) -> Expression | None:
        types = types_of(node.args, self._declared)
        uncast = [replace(arg, dtype=wanted) if arg.is_tensor else arg for arg in args]
        bare = pointwise(node.op, uncast, types, result)
        tests = result is DataType.Bool
        # A comparison promotes as a product does, whose result shows to what.
        probe = pointwise("mul", [uncast[0], uncast[-1]], [types[0], types[-1]], wanted) if tests else bare
        natural = _dtype_in_torch(probe, args, types)
        if natural is wanted:
            return bare
        if (
            natural not in (DataType.Half, DataType.BFloat16)
            or wanted is not DataType.Float
            or not all(_fits(arg, natural) for arg in args)
        ):
            return None
        if not tests:  # torch rounds the result to 16 bits, so all its readers must too
            if self._read_as.get(node.results[0]) != {natural}:
                return None
            self._narrowed[node.results[0]] = natural
        return bare


def _stays_narrow(op: str, last: Expression) -> bool:
    """Whether an op that `pointwise` would take through 32 bits means the same in 8 or 16."""
    if op in ("div", "mod", "fmod", "remainder"):
        return last.dtype is not DataType.UInt8 or last.value not in (None, 0)  # the guard against -1 would take 255
    return op in ("pow", "bitwise_left_shift", "bitwise_right_shift")


def _fits(operand: Expression, dtype: DataType) -> bool:
    """Whether the operand is sure to be exact in a 16-bit float."""
    if operand.value is not None:
        return convert(operand.value, dtype) == operand.value
    return operand.is_tensor and operand.dtype in (dtype, DataType.Bool)


def _dtype_in_torch(expression: Expression, operands: Sequence[Expression], types: Sequence[Type]) -> DataType | None:
    """Found by trying it on ones. None if torch refuses such operands, or if a helper is called."""
    names: dict[str, object] = {"torch": torch, "device": "cpu"}
    for operand, found in zip(operands, types, strict=True):
        one = torch.ones([1] * found.rank, dtype=found.dtype.torch, device="cpu")
        names[operand.text] = one if operand.is_tensor else one.item()
    try:
        return FROM_TORCH.get(eval(expression.text, names).dtype)
    except (RuntimeError, TypeError, NameError):
        return None
