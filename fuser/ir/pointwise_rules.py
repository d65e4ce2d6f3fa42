"""Result types of pointwise ops: nvFuser's promotion and broadcasting."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

from fuser.errors import FusionError
from fuser.ir.dtypes import DataType, Kind, complex_of, convert, promote, widen
from fuser.ir.spec import Pointwise, Typing
from fuser.ir.types import Axis, ScalarType, TensorType, Type


def promoted_dtype(operands: Sequence[Type]) -> DataType:
    """Tensors with axes outrank 0-d tensors, which outrank scalars; a lower tier wins only by a higher kind."""
    tiers: tuple[list[DataType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, ScalarType):
            tiers[2].append(widen(operand.dtype))
        else:
            tiers[0 if operand.axes or operand.reduced else 1].append(operand.dtype)
    return reduce(_across_tiers, (reduce(promote, tier) for tier in tiers if tier))


def _across_tiers(higher: DataType, lower: DataType) -> DataType:
    if higher.kind is Kind.FLOAT and lower.kind is Kind.COMPLEX:
        return complex_of(higher)
    return lower if lower.kind > higher.kind else higher


def operand_dtype(typing: Typing, operands: Sequence[Type]) -> DataType:
    """The dtype that every operand is cast to before the op applies."""
    if typing is Typing.LOGICAL:
        return DataType.Bool
    if typing is Typing.FIRST:
        return operands[0].dtype
    dtype = promoted_dtype(operands)
    if typing in (Typing.FLOATING, Typing.KEEP_FLOATING, Typing.COMPLEX) and dtype.kind < Kind.FLOAT:
        return DataType.Float
    return dtype if typing in (Typing.KEEP, Typing.KEEP_FLOATING, Typing.REAL) else widen(dtype)


def result_dtype(typing: Typing, operands: DataType) -> DataType:
    if typing is Typing.PREDICATE:
        return DataType.Bool
    return operands.real if typing is Typing.REAL else complex_of(operands) if typing is Typing.COMPLEX else operands


def meet(first: Axis, second: Axis) -> Axis | None:
    """The axis that two broadcast to, or None if they clash."""
    if first.stretches or second.stretches:
        return second if first.stretches else first
    if first.size is not None and second.size is not None and first.size != second.size:
        return None
    size = second.size if first.size is None else first.size
    return Axis(size, first.broadcast and second.broadcast)


def clash_hint(first: Axis, second: Axis) -> str:
    return " (an axis declared -1 does not broadcast when it is 1)" if 1 in (first.size, second.size) else ""


def broadcast_axes(tensors: Sequence[TensorType]) -> tuple[Axis, ...]:
    rank = max(tensor.rank for tensor in tensors)
    axes = [Axis.of(1)] * rank
    for tensor in tensors:
        for dim, axis in enumerate(tensor.axes, rank - tensor.rank):
            met = meet(axes[dim], axis)
            if met is None:
                shapes = " and ".join(str(list(each.shape)) for each in tensors)
                raise FusionError(
                    f"expected shapes that broadcast, got {shapes}: axis {dim} has sizes {axes[dim].size} and "
                    f"{axis.size}{clash_hint(axes[dim], axis)}"
                )
            axes[dim] = met
    return tuple(axes)


def infer_pointwise(rule: Pointwise, *operands: Type) -> Type:
    dtype = operand_dtype(rule.typing, operands)
    if dtype.kind >= Kind.FLOAT and Kind.FLOAT not in rule.kinds:
        raise FusionError(f"expected integer or bool operands, got {' and '.join(map(str, operands))}")
    if dtype.kind is Kind.COMPLEX and Kind.COMPLEX not in rule.kinds:
        raise FusionError(f"expected real operands, got {' and '.join(map(str, operands))}")
    result = result_dtype(rule.typing, dtype)
    if tensors := [operand for operand in operands if isinstance(operand, TensorType)]:
        return TensorType(result, broadcast_axes(tensors))
    known = [operand.value for operand in operands if isinstance(operand, ScalarType) and operand.value is not None]
    if rule.host is not None and len(known) == len(operands):
        with suppress(ArithmeticError, ValueError):
            return ScalarType(result, convert(rule.host(*(convert(value, dtype) for value in known)), result))
    return ScalarType(result)


def infer_where(condition: Type, chosen: Type, other: Type) -> Type:
    if condition.dtype is not DataType.Bool:
        raise FusionError(f"condition: expected dtype Bool, got {condition}")
    dtype = promoted_dtype((chosen, other))
    if tensors := [operand for operand in (condition, chosen, other) if isinstance(operand, TensorType)]:
        return TensorType(dtype, broadcast_axes(tensors))
    if isinstance(condition, ScalarType) and condition.value is not None:
        return infer_cast(chosen if condition.value else other, dtype)
    return ScalarType(dtype)


def infer_cast(arg: Type, dtype: DataType) -> Type:
    if isinstance(arg, TensorType):
        return TensorType(dtype, arg.axes)
    return ScalarType(dtype, None if arg.value is None or dtype.kind is Kind.COMPLEX else convert(arg.value, dtype))


def infer_set(arg: Type) -> Type:
    return infer_cast(arg, arg.dtype)
