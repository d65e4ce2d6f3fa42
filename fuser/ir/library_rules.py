"""Result types of the ops that torch carries out: products of matrices, attention and sorting."""

from fuser.errors import FusionError
from fuser.ir.dtypes import FLOAT8_DTYPES, DataType, Kind, widen
from fuser.ir.pointwise_rules import broadcast_axes
from fuser.ir.shape_rules import Extent, check_real, differ, known, wrap_line
from fuser.ir.types import Axis, ScalarType, TensorType


def _check_factors(least_rank: int, **operands: TensorType) -> None:
    first = next(iter(operands.values()))
    for name, operand in operands.items():
        if operand.dtype.kind < Kind.FLOAT or operand.dtype in FLOAT8_DTYPES:
            raise FusionError(f"{name}: expected floats of 16 bits or more, got {operand}")
        if operand.dtype is not first.dtype:
            raise FusionError(f"{name}: expected dtype {first.dtype.name}, as the first operand has, got {operand}")
        if operand.rank < least_rank:
            raise FusionError(f"{name}: expected rank {least_rank} or more, got {operand}")


def _stretches_to(operand: TensorType, shape: tuple[int, ...]) -> bool:
    sizes = [-1 if axis.stretches else size for axis, size in zip(operand.axes, operand.shape, strict=True)]
    return not differ(sizes, shape[max(len(shape) - operand.rank, 0) :])


def matmul(lhs: TensorType, rhs: TensorType) -> TensorType:
    _check_factors(1, arg1=lhs, arg2=rhs)
    inner = max(rhs.rank - 2, 0)
    if differ(lhs.shape[-1:], rhs.shape[inner : inner + 1]):
        raise FusionError(f"arg2: expected size {lhs.shape[-1]} at axis {inner}, as arg1 is {lhs}, got {rhs}")
    batch = broadcast_axes([TensorType(each.dtype, each.axes[:-2]) for each in (lhs, rhs)])
    return TensorType(lhs.dtype, (*batch, *lhs.axes[-2:-1], *rhs.axes[inner + 1 :])).materialized


def linear(arg: TensorType, weight: TensorType, bias: TensorType | None) -> TensorType:
    _check_factors(1, arg1=arg, arg2=weight)
    if weight.rank > 2 or differ(arg.shape[-1:], weight.shape[-1:]):
        raise FusionError(f"arg2: expected rank 1 or 2, and the last size of {arg}, got {weight}")
    if bias is not None and (bias.dtype is not arg.dtype or not _stretches_to(bias, weight.shape[:-1])):
        full = TensorType(arg.dtype, weight.axes[:-1])
        raise FusionError(f"bias: expected {full}, or what broadcasts to it, got {bias}")
    return TensorType(arg.dtype, (*arg.axes[:-1], *weight.axes[:-1])).materialized


def sdpfa_fwd(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    bias: TensorType | None,
    mask: TensorType | None,
    dropout_p: ScalarType | None,
    *_: ScalarType | None,
) -> tuple[TensorType, ...]:
    _check_factors(2, query=check_real(query), key=key, value=value)
    if differ((*key.shape[:-2], key.shape[-1]), (*query.shape[:-2], query.shape[-1])):
        raise FusionError(f"key: expected the shape of {query} but for the last axis but one, got {key}")
    if differ(value.shape[:-1], key.shape[:-1]):
        raise FusionError(f"value: expected the shape of {key} but for the last axis, got {value}")
    if 0 in key.shape[-2:]:
        raise FusionError(f"key: expected at least one key of at least one element, got {key}")
    scores = (*query.shape[:-1], key.shape[-2])
    for name, extra, dtype in (("bias", bias, query.dtype), ("mask", mask, DataType.Bool)):
        if extra is not None and (extra.dtype is not dtype or not _stretches_to(extra, scores)):
            raise FusionError(f"{name}: expected a {dtype.name} that broadcasts to {list(scores)}, got {extra}")
    if dropout_p is not None and dropout_p.value is not None and not 0 <= dropout_p.value < 1:
        raise FusionError(f"dropout_p: expected at least 0 and less than 1, got {dropout_p.value}")
    output = TensorType(query.dtype, (*query.axes[:-1], value.axes[-1])).materialized
    state = TensorType(DataType.Int, ())
    return output, TensorType(widen(query.dtype), output.axes[:-1]), state, state


def sdpfa_bwd(
    incoming: TensorType,
    query: TensorType,
    key: TensorType,
    value: TensorType,
    output: TensorType,
    normalizer: TensorType,
    dropout_p: ScalarType | None,
    _is_causal: ScalarType | None,
    seed: TensorType | None,
    offset: TensorType | None,
    _scale: ScalarType | None,
) -> tuple[TensorType, ...]:
    made = sdpfa_fwd(query, key, value, None, None, dropout_p)
    given = {"output": output, "log_sumexp": normalizer, "philox_seed": seed, "philox_offset": offset}
    for (name, found), expected in (*zip(given.items(), made, strict=True), (("grad_output", incoming), made[0])):
        if found is None and dropout_p is not None and dropout_p.value:
            raise FusionError(f"{name}: expected what sdpfa_fwd gave, as dropout_p is {dropout_p.value}, got None")
        if found is not None and (found.dtype is not expected.dtype or differ(found.shape, expected.shape)):
            raise FusionError(f"{name}: expected {expected}, as sdpfa_fwd gives, got {found}")
    return query.materialized, key.materialized, value.materialized


def topk(arg: TensorType, k: Extent, dim: int, *_: bool) -> tuple[TensorType, ...]:
    dim, count = wrap_line(dim, check_real(arg)), known(k)
    if not arg.rank:
        if count not in (None, 1):
            raise FusionError(f"k: expected 1, as the tensor has rank 0, got {count}")
        return TensorType(arg.dtype, ()), TensorType(DataType.Int, ())
    if count is not None and (count < 0 or 0 <= arg.shape[dim] < count):
        raise FusionError(f"k: expected 0 or more, and at most the size of axis {dim} of {arg}, got {count}")
    values = TensorType(arg.dtype, (*arg.axes[:dim], Axis(count), *arg.axes[dim + 1 :])).materialized
    return values, TensorType(DataType.Int, values.axes)


def argsort(arg: TensorType, dim: int, *_: bool) -> TensorType:
    wrap_line(dim, check_real(arg))
    return TensorType(DataType.Int, arg.axes).materialized
