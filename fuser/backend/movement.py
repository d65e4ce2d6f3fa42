"""Rules for the ops that make a new tensor by placing, picking or generating elements."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuser.backend.builder import Builder, Extent, Operand, Rules, extents, fuser_dtype
from fuser.backend.values import hint, static
from fuser.backend.views import bounds, from_start, slice_, unsqueeze
from fuser.errors import UnsupportedError
from fuser.frontend.handles import Tensor

MOVEMENT = Rules()


@MOVEMENT.of("full")
def _full(b: Builder, size: Sequence[Extent], fill_value: Any, **_: object) -> Any:
    return b.ops.full(size, b.cast(fill_value, b.dtype), fuser_dtype(b.dtype))


MOVEMENT.of("zeros")(partial(_full, fill_value=0))
MOVEMENT.of("ones")(partial(_full, fill_value=1))


@MOVEMENT.of("new_empty", "new_empty_strided")
def _new_empty(b: Builder, x: Operand, size: Sequence[Extent], *_: object, **__: object) -> Any:
    return _full(b, size, 0)


@MOVEMENT.of("zero")
def _zero(b: Builder, x: Operand) -> Any:
    return _full(b, x.shape, 0)


@MOVEMENT.of("scalar_tensor")
def _scalar_tensor(b: Builder, value: Any, **_: object) -> Any:
    return _full(b, [], value)


@MOVEMENT.of("rand")
def _rand(b: Builder, size: Sequence[Extent], **_: object) -> Any:
    return b.ops.uniform(0.0, 1.0, size, dtype=fuser_dtype(b.dtype))


@MOVEMENT.of("prims::iota")
def _iota(b: Builder, length: Extent, start: Extent, step: Extent, **_: object) -> Any:
    return b.ops.iota(length, start, step, fuser_dtype(b.dtype))


@MOVEMENT.of("copy", "copy_", "fill.Tensor")
def _copy(b: Builder, x: Operand, src: Any, non_blocking: bool = False) -> Any:
    if not isinstance(src, Operand) or src.rank > x.rank:
        raise UnsupportedError("the source is no tensor that broadcasts to the destination")
    return b.ops.broadcast_in_dim(src.handle, x.shape, list(range(x.rank - src.rank, x.rank)))


@MOVEMENT.of("cat")
def _cat(b: Builder, tensors: Sequence[Operand], dim: int = 0) -> Any:
    # torch passes over a tensor of shape [0], whatever the rank of the others.
    return b.ops.cat([b.cast(each, b.dtype) for each in tensors if each.rank == b.result.ndim], dim)


@MOVEMENT.of("constant_pad_nd")
def _pad(b: Builder, x: Operand, pad: Sequence[Extent], value: Any = 0) -> Any:
    return b.ops.pad(x.handle, pad, b.cast(value, b.dtype))


@MOVEMENT.of("repeat")
def _repeat(b: Builder, x: Operand, repeats: Sequence[Extent]) -> Any:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.rank) + x.shape, strict=True))
    own = list(range(1, 2 * len(pairs), 2))[len(pairs) - x.rank :]
    tiles = b.ops.broadcast_in_dim(x.handle, [extent for pair in pairs for extent in pair], own)
    return b.ops.reshape(tiles, [b.product(pair) for pair in pairs])


@MOVEMENT.of("flip")
def _flip(b: Builder, x: Operand, dims: Sequence[int]) -> Any:
    return b.ops.flip(x.handle, dims)


@MOVEMENT.of("roll")
def _roll(b: Builder, x: Operand, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Any:
    if not dims or 0 in map(static, x.example.shape):
        raise UnsupportedError("it rolls a flattened or an empty tensor")
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.size(dim)
        if isinstance(shift, int) and isinstance(size, int) and hint(x.example.stride(dim)) > 1:
            # One load instead of one for each half; but along the innermost axis, the halves keep their vectors.
            positions = b.ops.mod(b.ops.iota(size, -shift % size), size)
            x = x._replace(handle=b.ops.index_select(x.handle, positions, dim))
            continue
        cut = -shift % size if isinstance(shift, int) and isinstance(size, int) else b.ops.remainder(-shift, size)
        x = x._replace(handle=b.ops.cat([slice_(b, x, dim, cut, None), slice_(b, x, dim, None, cut)], dim))
    return x.handle


@MOVEMENT.of("slice_scatter")
def _slice_scatter(
    b: Builder,
    x: Operand,
    src: Operand,
    dim: int = 0,
    start: Extent | None = None,
    end: Extent | None = None,
    step: Extent = 1,
) -> Any:
    if not isinstance(step, int) or step != 1:
        return _strided_scatter(b, x, src, dim % x.rank, *bounds(b, x, dim, start, end), step)
    return _replaced(b, x, b.cast(src, b.dtype), dim, *bounds(b, x, dim, start, end))


@MOVEMENT.of("select_scatter")
def _select_scatter(b: Builder, x: Operand, src: Operand, dim: int, index: Extent) -> Any:
    index = from_start(b, index, x, dim)
    return _replaced(b, x, b.cast(unsqueeze(b, src, dim), b.dtype), dim, index, index + 1)


@MOVEMENT.of("diagonal_scatter")
def _diagonal_scatter(b: Builder, x: Operand, src: Operand, offset: Extent = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """Spreads each element of `src` along its row, and keeps it where that meets the diagonal."""
    if not isinstance(offset, int) or 0 in map(static, src.example.shape):
        raise UnsupportedError("its diagonal varies, or is empty")
    if str(src.example.shape) != str(x.example.diagonal(offset, dim1, dim2).shape):
        raise UnsupportedError("the source may have another shape than the diagonal")
    dim1, dim2, start = dim1 % x.rank, dim2 % x.rank, max(-offset, 0)
    placed = b.ops.pad(b.cast(src, b.dtype), [start, x.size(dim1) - start - src.size(-1)])
    dims = [*(dim for dim in range(x.rank) if dim not in (dim1, dim2)), dim1]
    spread = b.ops.broadcast_in_dim(b.ops.permute(placed, [*map(dims.index, sorted(dims))]), x.shape, sorted(dims))
    rows, columns = b.ops.iota(x.size(dim1), offset), b.ops.iota(x.size(dim2))
    return b.ops.where(b.ops.eq(b.along(rows, dim1, x.rank), b.along(columns, dim2, x.rank)), spread, x.handle)


def _replaced(b: Builder, x: Operand, middle: Any, dim: int, start: Extent, end: Extent) -> Any:
    return b.ops.cat([slice_(b, x, dim, None, start), middle, slice_(b, x, dim, end, None)], dim)


def _strided_scatter(b: Builder, x: Operand, src: Operand, dim: int, start: Any, end: Extent, step: Any) -> Any:
    """Repeats each element of `src` over a whole step, and keeps the first of each run."""
    shape, length = src.shape, b.product([src.size(dim), step])
    own = [axis + (axis > dim) for axis in range(src.rank)]
    runs = b.ops.broadcast_in_dim(b.cast(src, b.dtype), [*shape[: dim + 1], step, *shape[dim + 1 :]], own)
    runs = b.ops.reshape(runs, [*shape[:dim], length, *shape[dim + 1 :]])
    placed = b.ops.pad(runs, [0, 0] * (x.rank - 1 - dim) + [start, x.size(dim) - start - length])
    position = b.ops.iota(x.size(dim))
    inside = b.ops.logical_and(b.ops.ge(position, start), b.ops.lt(position, end))
    hit = b.ops.logical_and(inside, b.ops.eq(b.ops.mod(b.ops.sub(position, start), step), 0))
    return b.ops.where(b.along(hit, dim, x.rank), placed, x.handle)


@MOVEMENT.of("gather")
def _gather(b: Builder, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Any:
    return b.ops.gather(x.handle, index.handle, dim)


@MOVEMENT.of("index_select")
def _index_select(b: Builder, x: Operand, dim: int, index: Operand) -> Any:
    return b.ops.index_select(x.handle, index.handle, dim)


@MOVEMENT.of("embedding")
def _embedding(b: Builder, weight: Operand, indices: Operand, *_: object, **__: object) -> Any:
    return pick(b, weight.handle, 0, indices.handle)


class Indexed:
    """A tensor with its indexed axes joined into the axis `dim` of `table`, and their indices into `positions`."""

    def __init__(self, b: Builder, x: Operand, indices: Sequence[Operand | None]) -> None:
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if not given or any(index.example.dtype not in (torch.int32, torch.int64) for index in given.values()):
            raise UnsupportedError("it has a mask, or no index")
        if 0 in map(static, x.example.shape):
            raise UnsupportedError("it indexes an empty tensor")
        positions = {dim: from_start(b, b.cast(index, torch.int64), x, dim) for dim, index in given.items()}
        first, *rest = given
        self._b, self._x, self._order = b, x, list(range(x.rank))
        self.table, self.dim, self.positions = x.handle, first, positions[first]
        if not rest:
            return
        for dim in rest:
            self.positions = b.ops.add(b.ops.mul(self.positions, x.size(dim)), positions[dim])
        for dim, position in positions.items():  # one index out of range must not pass for another's step
            inside = b.ops.logical_and(b.ops.ge(position, 0), b.ops.lt(position, x.size(dim)))
            self.positions = b.ops.where(inside, self.positions, -1)
        # The indices' axes take the place of the indexed ones if those are adjacent, and else go first.
        before = list(range(first)) if rest[-1] - first == len(rest) else []
        after = [dim for dim in range(len(before), x.rank) if dim not in given]
        shape = [*map(x.size, before), b.product([x.size(dim) for dim in given]), *map(x.size, after)]
        self._order, self.dim = [*before, *given, *after], len(before)
        self.table = b.ops.reshape(b.ops.permute(x.handle, self._order), shape)

    def restored(self, table: Tensor) -> Any:
        """One like `table`, with the tensor's own axes."""
        if self.table is self._x.handle:
            return table
        apart = self._b.ops.reshape(table, [self._x.size(dim) for dim in self._order])
        return self._b.ops.permute(apart, [self._order.index(dim) for dim in range(self._x.rank)])


@MOVEMENT.of("index.Tensor", "_unsafe_index.Tensor")
def _index(b: Builder, x: Operand, indices: Sequence[Operand | None]) -> Any:
    indexed = Indexed(b, x, indices)
    return pick(b, indexed.table, indexed.dim, indexed.positions)


def pick(b: Builder, table: Tensor, dim: int, positions: Tensor) -> Any:
    """`table` with axis `dim` replaced by the axes of `positions`."""
    if positions.ndim == 1:
        return b.ops.index_select(table, positions, dim)
    picked = b.ops.index_select(table, b.ops.reshape(positions, [-1]), dim)
    sizes = extents(table)
    return b.ops.reshape(picked, [*sizes[:dim], *extents(positions), *sizes[dim + 1 :]])
