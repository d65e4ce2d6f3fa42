"""Ops that nvFuser lacks and torch's users reach for, as the ops that they stand for. Each gives torch's dtype."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from numbers import Integral
from operator import mul
from typing import Any

from fuser.errors import ArgumentTypeError, FusionError
from fuser.frontend.dialects import is_list
from fuser.frontend.handles import Tensor
from fuser.frontend.recorder import show
from fuser.ir import DataType, Kind
from fuser.ir.dtypes import working_dtype
from fuser.ir.shape_rules import reduced_dims, wrap_dims

Dims = int | Sequence[int] | None


def _mean(ops: Any, arg: Tensor, dims: Dims = None, keepdim: bool = False) -> Any:
    axes = _axes(arg, dims)
    total = ops.sum(widened(ops, _fractional(arg)), axes, keepdim)
    return _rounded(ops, ops.div(total, _count(arg, axes)), arg)


def _softmax(log: bool, ops: Any, arg: Tensor, dim: int) -> Any:
    axes, wide = _axes(arg, [dim]), widened(ops, _fractional(arg))
    shifted = ops.sub(wide, ops.max(wide, axes, True))
    weights = ops.exp(shifted)
    total = ops.sum(weights, axes, True)
    return _rounded(ops, ops.sub(shifted, ops.log(total)) if log else ops.div(weights, total), arg)


def _position(extreme: str, ops: Any, arg: Tensor, dims: Dims = None, keepdim: bool = False) -> Any:
    """The first that holds the `extreme` value or a NaN, counting through the axes in row-major order.

    `schedule/extremes.py` looks for just these ops. Small integers are widened too, so that all of them read one value.
    """
    axes, working = _axes(arg, dims), working_dtype(arg.dtype())
    values = arg if working is arg.dtype() else ops.cast(arg, working)
    if any(arg.type.shape[axis] == 0 for axis in axes):
        raise FusionError(f"arg: expected elements to choose among, got {arg.type}")
    found = ops.logical_or(ops.eq(values, getattr(ops, extreme)(values, axes, True)), ops.isnan(values))
    count = _count(arg, axes)
    positions = ops.reshape(ops.iota(count), [_size(arg, axis) if axis in axes else 1 for axis in range(arg.ndim)])
    return ops.min(ops.where(found, positions, count), axes, keepdim)


def _flip(ops: Any, arg: Tensor, dims: Dims) -> Any:
    flipped = arg
    for axis in wrap_dims(_listed(dims), max(arg.ndim, 1)):
        size = _size(arg, axis) if arg.ndim else 1
        flipped = ops.index_select(flipped, ops.iota(size, size - 1, -1), axis)
    return ops.set(arg) if flipped is arg else flipped


def _listed(dims: Any) -> list[int]:
    listed = list(dims) if is_list(dims) else [dims]
    if not all(isinstance(dim, Integral) and not isinstance(dim, bool) for dim in listed):
        raise ArgumentTypeError(f"expected integers for its axes, got {show(dims)}")
    return list(map(int, listed))


def _axes(arg: Tensor, dims: Dims) -> list[int]:
    return list(reduced_dims(None if dims is None else _listed(dims), arg.ndim))


def _size(arg: Tensor, axis: int) -> Any:
    return arg.size(axis) if arg.type.shape[axis] == -1 else arg.type.shape[axis]


def _count(arg: Tensor, axes: Sequence[int]) -> Any:
    return reduce(mul, [_size(arg, axis) for axis in axes] or [1])


def _fractional(arg: Tensor) -> Tensor:
    if arg.dtype().kind < Kind.FLOAT:
        raise FusionError(f"arg: expected a floating-point tensor, got {arg.type}")
    return arg


def widened(ops: Any, arg: Tensor) -> Any:
    return ops.cast(arg, DataType.Float) if arg.dtype().is_narrow else arg


def _rounded(ops: Any, result: Tensor, like: Tensor) -> Any:
    return result if result.dtype() is like.dtype() else ops.cast(result, like.dtype())


# Each takes `fd.ops`, and then the call's arguments.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "softmax": partial(_softmax, False),
    "log_softmax": partial(_softmax, True),
    "argmax": partial(_position, "max"),
    "argmin": partial(_position, "min"),
    "flip": _flip,
}
