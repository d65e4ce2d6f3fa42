"""Rules for views. Inside a region they are index arithmetic; where torch needs one, torch makes it."""

from collections.abc import Sequence
from typing import Any

from fuser.backend.builder import Builder, Extent, Operand, Rules
from fuser.backend.values import static

VIEWS = Rules()


@VIEWS.of("alias", "detach")
def _alias(b: Builder, x: Operand) -> Any:
    return x.handle


@VIEWS.of("view", "_unsafe_view")
def _view(b: Builder, x: Operand, size: Sequence[Extent]) -> Any:
    return b.ops.reshape(x.handle, size)


@VIEWS.of("permute")
def _permute(b: Builder, x: Operand, dims: Sequence[int]) -> Any:
    return b.ops.permute(x.handle, dims)


@VIEWS.of("transpose.int", "t")
def _transpose(b: Builder, x: Operand, dim0: int = 0, dim1: int = -1) -> Any:
    if x.rank < 2:
        return x.handle
    dims = list(range(x.rank))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return b.ops.permute(x.handle, dims)


@VIEWS.of("expand")
def _expand(b: Builder, x: Operand, size: Sequence[Extent], implicit: bool = False) -> Any:
    return b.ops.broadcast_in_dim(x.handle, size, list(range(len(size) - x.rank, len(size))))


@VIEWS.of("prims::broadcast_in_dim")
def _broadcast_in_dim(b: Builder, x: Operand, shape: Sequence[Extent], broadcast_dimensions: Sequence[int]) -> Any:
    return b.ops.broadcast_in_dim(x.handle, shape, broadcast_dimensions)


@VIEWS.of("unsqueeze")
def unsqueeze(b: Builder, x: Operand, dim: int) -> Any:
    return b.ops.broadcast(x.handle, [axis == dim % (x.rank + 1) for axis in range(x.rank + 1)])


@VIEWS.of("squeeze", "squeeze.dim", "squeeze.dims")
def _squeeze(b: Builder, x: Operand, dim: int | Sequence[int] | None = None) -> Any:
    named = range(x.rank) if dim is None or not x.rank else [dim] if isinstance(dim, int) else dim
    dims = [axis for axis in named if static(x.example.size(axis)) == 1]
    return b.ops.squeeze(x.handle, dims) if dims else x.handle


@VIEWS.of("select.int")
def _select(b: Builder, x: Operand, dim: int, index: Extent) -> Any:
    return b.ops.select(x.handle, from_start(b, index, x, dim), dim)


@VIEWS.of("slice.Tensor")
def slice_(
    b: Builder, x: Operand, dim: int = 0, start: Extent | None = None, end: Extent | None = None, step: Extent = 1
) -> Any:
    starts: list[Extent] = [0] * x.rank
    steps: list[Extent] = [1] * x.rank
    ends = x.shape
    (starts[dim], ends[dim]), steps[dim] = bounds(b, x, dim, start, end), step
    return b.ops.slice(x.handle, starts, ends, steps)


def from_start(b: Builder, position: Any, x: Operand, dim: int) -> Any:
    """`position`, a number or a tensor of them, with negative ones counted from the end of the axis."""
    if isinstance(position, int):
        return position if position >= 0 else x.size(dim) + position
    return b.ops.where(b.ops.lt(position, 0), b.ops.add(position, x.size(dim)), position)


def bounds(b: Builder, x: Operand, dim: int, start: Extent | None, end: Extent | None) -> tuple[Extent, Extent]:
    """A Python slice's bounds, brought to 0 <= start <= end <= size."""

    def clamp(position: Extent, low: Extent) -> Any:
        position = from_start(b, position, x, dim)
        if isinstance(position, int) and isinstance(low, int) and isinstance(size, int):
            return min(max(position, low), size)
        return b.ops.minimum(b.ops.maximum(position, low), size)

    size = x.size(dim)
    first = 0 if start is None or (isinstance(start, int) and start == 0) else clamp(start, 0)
    return first, size if end is None else clamp(end, first)
