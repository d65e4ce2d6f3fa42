"""Constructors for primitives. They fold the degenerate cases, so that no later pass meets an empty axis."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod

from fuser.ir import DataType, Kind, Number
from fuser.ir.dtypes import convert
from fuser.ir.pointwise_rules import result_dtype
from fuser.lower.coordinates import coordinate_of, folded, is_clamped
from fuser.lower.graph import (
    Coordinate,
    Fill,
    Gather,
    Map,
    Overlay,
    Prim,
    Reduce,
    Reindexed,
    Scan,
    Scatter,
    Store,
    View,
)
from fuser.lower.index import ONE, ZERO, Expr, Index, axis_variables, flatten, unflatten
from fuser.lower.opcodes import Own, dtype_within, identity_of, row_of
from fuser.tuning import MAX_CAT


def fill(value: Number | complex, dtype: DataType, shape: Index = ()) -> Prim:
    if isinstance(value, complex) and dtype.kind is Kind.COMPLEX:  # a Fill holds no imaginary part
        return apply("complex", fill(value.real, dtype.real), fill(value.imag, dtype.real), shape=shape)
    return Fill(dtype, shape, (), convert(value, dtype))


def integer(extent: Expr) -> Prim:
    if extent.is_constant:
        return fill(extent.value, DataType.Int)
    return Coordinate(DataType.Int, (), (), lambda _: extent)


def coordinate(shape: Index, dim: int) -> Prim:
    """Each element's position along the axis `dim`."""
    return Coordinate(DataType.Int, shape, (), lambda index: index[dim])


def _is_empty(shape: Index) -> bool:
    return any(extent.value == 0 for extent in shape)


def view(source: Prim, shape: Index, source_index: Callable[[Index], Index], kind: type[View] = View) -> Prim:
    if _is_empty(shape):
        return fill(0, source.dtype, shape)
    if isinstance(source, Fill):
        return Fill(source.dtype, shape, (), source.value)
    if isinstance(source, Coordinate):
        axes = axis_variables(shape)
        if moved := coordinate_of(source.of(source_index(axes)), axes, source.dtype, shape):
            return moved
    return kind(source.dtype, shape, (source,), source_index)


def _same_sizes(first: Index, second: Index) -> bool:
    return [extent.value for extent in first] == [extent.value for extent in second]


def broadcast(source: Prim, shape: Index, dims: Sequence[int] | None = None) -> Prim:
    """`source` with its axes at `dims` of `shape` (the last ones by default), and stretched where their size is 1."""
    if _same_sizes(source.shape, shape):
        return source
    places = range(len(shape) - len(source.shape), len(shape)) if dims is None else dims
    axes = list(zip(places, source.shape, strict=True))
    return view(source, shape, lambda index: tuple(ZERO if size.value == 1 else index[dim] for dim, size in axes))


def permute(source: Prim, dims: Sequence[int]) -> Prim:
    inverse = [dims.index(dim) for dim in range(len(dims))]
    return view(source, tuple(source.shape[dim] for dim in dims), lambda index: tuple(index[dim] for dim in inverse))


def reshape(source: Prim, shape: Index) -> Prim:
    if _same_sizes(source.shape, shape):
        return source
    runs = _matching_runs(shape, source.shape)

    def source_index(index: Index) -> Index:
        found = [ZERO] * len(source.shape)
        index = tuple(ZERO if extent.value == 1 else at for at, extent in zip(index, shape, strict=True))
        for mine, theirs in runs:
            found[theirs] = unflatten(flatten(index[mine], shape[mine]), source.shape[theirs])
        return tuple(found)

    return view(source, shape, source_index)


def _matching_runs(first: Index, second: Index) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that hold equally many elements. Axes in different runs never mix."""
    ends = [
        {count: end for end, count in enumerate(accumulate((extent.value for extent in shape), int.__mul__), 1)}
        for shape in (first, second)
    ]
    cuts = [(0, 0), *((end, ends[1][count]) for count, end in ends[0].items() if count in ends[1])]
    return [(slice(a, b), slice(c, d)) for (a, c), (b, d) in pairwise(cuts)]


def elementwise(op: str, dtype: DataType, shape: Index, operands: Sequence[Prim]) -> Prim:
    if _is_empty(shape):
        return fill(0, dtype, shape)
    operands = tuple(broadcast(each, shape) if each.shape else each for each in operands)
    return folded(op, dtype, shape, operands) or Map(dtype, shape, operands, op)


def cast(source: Prim, dtype: DataType) -> Prim:
    if source.dtype is dtype:
        return source
    if isinstance(source, Fill):
        return fill(source.value, dtype, source.shape)
    if isinstance(source, Map) and source.op is Own.CAST:
        (original,) = source.operands
        if original.dtype.is_narrow and source.dtype is DataType.Float:  # widening lost nothing
            return cast(original, dtype)
    return elementwise(Own.CAST, dtype, source.shape, (source,))


def apply(op: str, *operands: Prim, shape: Index | None = None) -> Prim:
    """A pointwise op of the op table on operands of one dtype. They broadcast to `shape`, by default the first's."""
    dtype, typing = operands[0].dtype, row_of(op).typing
    working = dtype_within(op, dtype)
    shape = operands[0].shape if shape is None else shape
    result = elementwise(op, result_dtype(typing, working), shape, [cast(each, working) for each in operands])
    return cast(result, result_dtype(typing, dtype))


def select(shape: Index, condition: Prim, chosen: Prim, other: Prim) -> Prim:
    if isinstance(condition, Fill) and isinstance(taken := chosen if condition.value else other, Coordinate):
        return broadcast(taken, shape)
    return elementwise(Own.SELECT, chosen.dtype, shape, (condition, chosen, other))


def pad(source: Prim, shape: Index, corner: Index, value: Prim) -> Prim:
    if _is_empty(shape) or _is_empty(source.shape):
        return broadcast(value, shape)
    return Overlay(source.dtype, shape, (source, value), (corner,), filled=True)


def cat(pieces: Sequence[Prim], shape: Index, dim: int) -> Prim:
    if _is_empty(shape):
        return fill(0, pieces[0].dtype, shape)
    pieces = [piece for piece in pieces if piece.count]
    while len(pieces) > MAX_CAT:
        groups = [pieces[start : start + MAX_CAT] for start in range(0, len(pieces), MAX_CAT)]
        pieces = [
            cat(group, with_item(shape, dim, sum((piece.shape[dim] for piece in group), ZERO)), dim) for group in groups
        ]
    if len(pieces) == 1:
        return pieces[0]
    starts = accumulate((piece.shape[dim] for piece in pieces[:-1]), initial=ZERO)
    corners = tuple(with_item((ZERO,) * len(shape), dim, start) for start in starts)
    return Overlay(pieces[0].dtype, shape, tuple(pieces), corners, filled=False)


def clamped(positions: Prim, extent: Expr) -> Prim:
    """A gather needs no check of these."""
    return apply("minimum", apply("maximum", positions, fill(0, DataType.Int)), integer(extent - 1))


def gather(table: Prim, positions: Prim, dim: int, label: str) -> Prim:
    if not positions.count:
        return fill(0, table.dtype, positions.shape)
    extent = table.shape[dim].value
    if isinstance(positions, Coordinate):
        at = positions.of(axis_variables(positions.shape))
        if at.low >= 0 and at.high < extent:
            return view(table, positions.shape, lambda index: with_item(index, dim, positions.of(index)), Reindexed)
    operands = (table, cast(positions, DataType.Int))
    return Gather(table.dtype, positions.shape, operands, dim, None if is_clamped(positions, extent) else label)


def reduce(source: Prim, dims: Sequence[int], combiner: str, kind: type[Reduce] = Reduce) -> Prim:
    shape = tuple(extent for dim, extent in enumerate(source.shape) if dim not in dims)
    if not source.count:
        return fill(identity_of(combiner, source.dtype), source.dtype, shape)
    if prod(source.shape[dim].value for dim in dims) == 1:
        return reshape(source, shape)
    return kind(source.dtype, shape, (source,), combiner, tuple(dims))


def scan(source: Prim, dim: int, combiner: str) -> Prim:
    """Inclusive, in `source`'s dtype."""
    if source.count <= 1 or source.shape[dim].value == 1:
        return source
    return Scan(source.dtype, source.shape, (source,), combiner, dim % len(source.shape))


def stored(source: Prim) -> Prim:
    """`source`, by way of memory."""
    return Store(source.dtype, source.shape, (source,)) if source.count else source


def scatter(base: Prim, positions: Prim, values: Prim, dim: int, label: str, combiner: str | None = None) -> Prim:
    """`values` has the shape of `positions`."""
    if not positions.count:
        return base
    operands = (values, cast(positions, DataType.Int))
    return Scatter(base.dtype, base.shape, operands, after=(stored(base),), dim=dim, label=label, combiner=combiner)


def with_item(index: Index, dim: int, item: Expr) -> Index:
    return (*index[:dim], item, *index[dim + 1 :])


def with_unit_axes(shape: Index, dims: Sequence[int]) -> Index:
    return tuple(ONE if dim in dims else extent for dim, extent in enumerate(shape))
