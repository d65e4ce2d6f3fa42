"""Rules for nearest, linear and cubic resizing."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C import DispatchKey
from torch._prims_common import get_computation_dtype

from fuser.backend.builder import Builder, Operand, Rules
from fuser.backend.dispatch import with_kernels
from fuser.backend.values import hint
from fuser.backend.windows.axis import Line, Windows, clamped, fixed_sizes
from fuser.errors import UnsupportedError

RESIZING = Rules()

# The mode and the number of axes, by op.
_OPS = {
    **{f"upsample_nearest{axes}d": ("nearest", axes) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": ("exact", axes) for axes in (1, 2, 3)},
    **{f"upsample_{name}linear{axes}d": ("linear", axes) for axes, name in enumerate(("", "bi", "tri"), 1)},
    "upsample_bicubic2d": ("cubic", 2),
}
_SHARPNESS = -0.75  # torch's, of the cubic
_WORTH_A_TABLE = 2**20  # elements, from which a launch that works the weights out once pays


def keeping_resizes() -> AbstractContextManager[None]:
    """torch would trace them as indexing, before autograd sees them, and so their gradients as scatters."""
    ops = [getattr(getattr(torch.ops.aten, name), overload) for name in _OPS for overload in ("default", "vec")]
    keys = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
    return with_kernels({op: dict.fromkeys(keys) for op in ops})


class _Numbers(NamedTuple):
    """Arithmetic, so that one formula serves for NumPy's arrays and for the fuser's tensors."""

    real: Callable[[Any], Any]
    floor: Callable[[Any], Any]
    maximum: Callable[[Any, Any], Any]
    position: Callable[[Any], Any]  # a whole number as a position on the axis, or the nearest one


@dataclass(frozen=True)
class _Axis:
    mode: str
    dim: int
    size: int
    count: int  # of the results
    align_corners: bool
    dtype: torch.dtype  # in which eager works positions out

    def _taps(self, results: Any, numbers: _Numbers) -> list[tuple[Any, Any]]:
        """The positions that each of `results` is made from, with their weights."""
        real = self._on_host.real
        ends = (self.size - 1, max(self.count - 1, 1)) if self.align_corners else (self.size, self.count)
        scale, at = float(real(ends[0]) / real(ends[1])), numbers.real(results)
        if self.mode in ("nearest", "exact"):
            return [(numbers.position(numbers.floor((at + 0.5 if self.mode == "exact" else at) * scale)), None)]
        source = at * scale if self.align_corners else (at + 0.5) * scale - 0.5
        source = numbers.maximum(source, 0.0) if self.mode == "linear" else source
        below = numbers.floor(source)
        past = source - below
        if self.mode == "linear":
            weights = {0: 1 - past, 1: past}
        else:
            weights = {-1: _far(past + 1), 0: _near(past), 1: _near(1 - past), 2: _far(2 - past)}
        return [(numbers.position(below + step), weight) for step, weight in weights.items()]

    @property
    def _on_host(self) -> _Numbers:
        real = np.float64 if self.dtype is torch.float64 else np.float32
        return _Numbers(real, np.floor, np.maximum, lambda whole: whole.clip(0, self.size - 1).astype(np.int64))

    def _in_kernel(self, b: Builder) -> _Numbers:
        def real(whole: Any) -> Any:
            return b.cast(b.cast(whole, torch.int32), self.dtype)

        return _Numbers(real, b.ops.floor, b.ops.maximum, lambda whole: clamped(b, whole, self.size))

    @cached_property
    def _positions(self) -> Any:
        """[taps, count]."""
        return np.stack([position for position, _ in self._taps(np.arange(self.count), self._on_host)])

    def forward(self, b: Builder, x: Any) -> Any:
        line = Line(2 * self.size, self.size * (self.mode == "exact"), 2 * self.count)
        if np.array_equal(self._positions, [line.at(np.arange(self.count))]):  # no rounding has moved any
            return b.ops.index_select(x, line.over(b, self.count), self.dim)
        terms = []
        for position, weight in self._taps(b.ops.iota(self.count), self._in_kernel(b)):
            term = b.ops.index_select(x, position, self.dim)
            terms.append(term if weight is None else b.ops.mul(term, b.along(weight, self.dim, x.ndim)))
        return reduce(b.ops.add, terms)

    def backward(self, b: Builder, grad: Any, is_large: bool) -> Any:
        # How far the results that an element goes into lie from where a plain rescaling would put it.
        apart = np.arange(self.count) - self._positions * self.count // self.size
        start, end = (Line(self.count, int(each) * self.size, self.size) for each in (apart.min(), apart.max() + 1))
        windows = Windows(self.count, self.size, start, end)
        if len(self._positions) == 1 and windows.taps * self.size == self.count:
            return windows.sums(b, grad, self.dim)
        own, zero = b.along(b.ops.iota(self.size), 0, 2), b.cast(0, self.dtype)
        taps = self._taps(windows.positions(b), self._in_kernel(b))
        hits = [b.ops.eq(position, b.cast(own, torch.int32)) for position, _ in taps]
        parts = [
            b.ops.where(hit, b.cast(1, self.dtype) if weight is None else weight, zero)
            for hit, (_, weight) in zip(hits, taps, strict=True)
        ]
        # A NaN marks a result that the element has no part in, whose gradient may be infinite.
        weights = b.ops.where(reduce(b.ops.logical_or, hits), reduce(b.ops.add, parts), b.cast(torch.nan, self.dtype))
        weights = b.along(b.ops.segment_set(weights) if is_large else weights, self.dim, grad.ndim + 1)
        terms = b.ops.where(b.ops.isnan(weights), zero, b.ops.mul(windows.of(b, grad, self.dim, 0), weights))
        return b.ops.sum(terms, [self.dim + 1])


def _near(distance: Any) -> Any:
    return (distance * (_SHARPNESS + 2) - (_SHARPNESS + 3)) * distance * distance + 1


def _far(distance: Any) -> Any:
    return ((distance * _SHARPNESS - 5 * _SHARPNESS) * distance + 8 * _SHARPNESS) * distance - 4 * _SHARPNESS


def _axes(
    name: str, shape: Sequence[Any], resized: Sequence[Any], dtype: torch.dtype, settings: Sequence[Any]
) -> list[_Axis]:
    """Those that change."""
    mode, count = _OPS[name]
    interpolates = mode in ("linear", "cubic")
    align_corners, *factors = settings if interpolates else (False, *settings)
    if interpolates and not dtype.is_floating_point:
        raise UnsupportedError("torch interpolates integers in fixed point")
    sizes, counts = fixed_sizes(shape, count), fixed_sizes(resized, count)
    for dim, factor in zip(sorted(sizes), factors, strict=False):
        if factor and not align_corners and sizes[dim] * factor != counts[dim]:
            raise UnsupportedError("torch's kernels differ on a scale factor that gives no whole size")
    if interpolates and any(size == counts[dim] for dim, size in sizes.items()):
        raise UnsupportedError(
            "torch's kernels differ on whether an infinity spreads along an axis that keeps its size"
        )
    dtype = get_computation_dtype(dtype) if interpolates else torch.float32
    return [
        _Axis(mode, dim, size, counts[dim], align_corners, dtype) for dim, size in sizes.items() if size != counts[dim]
    ]


def _resize(name: str, b: Builder, x: Operand, _: object, *settings: Any) -> Any:
    result = b.widened(x, b.dtype)
    for axis in _axes(name, x.example.shape, b.result.shape, b.dtype, settings):
        result = axis.forward(b, result)
    return result


def _resize_backward(name: str, b: Builder, grad: Operand, _: object, __: object, *settings: Any) -> Any:
    result = b.widened(grad, b.dtype)
    for axis in _axes(name, b.result.shape, grad.example.shape, b.dtype, settings):
        result = axis.backward(b, result, hint(grad.example.numel()) >= _WORTH_A_TABLE)
    return result


for _name in _OPS:
    RESIZING.of(_name)(partial(_resize, _name))
    RESIZING.of(f"{_name}_backward")(partial(_resize_backward, _name))
