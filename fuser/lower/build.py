"""Constructors for primitives. They fold the degenerate cases, so that no later pass meets an empty axis."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod

from fuser.ir import OPS, DataType, Kind, Number
from fuser.ir.dtypes import complex_of, convert, working_dtype
from fuser.lower.graph import Coordinate, Fill, Gather, Map, Overlay, Prim, Reduce, View
from fuser.lower.index import ONE, ZERO, Expr, Index, flatten, unflatten

CAST = "cast<{type}>({0})"
SELECT = "{0} ? {1} : {2}"

# A longer cat becomes a tree of them, which bounds the buffers that one primitive reads.
_MAX_PIECES = 16


def fill(value: Number | complex, dtype: DataType, shape: Index = ()) -> Prim:
    if isinstance(value, complex) and dtype.kind is Kind.COMPLEX:  # a Fill holds no imaginary part
        return from_parts(shape, fill(value.real, dtype.real), fill(value.imag, dtype.real))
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


def view(source: Prim, shape: Index, source_index: Callable[[Index], Index]) -> Prim:
    if _is_empty(shape):
        return fill(0, source.dtype, shape)
    if isinstance(source, Fill):
        return Fill(source.dtype, shape, (), source.value)
    return View(source.dtype, shape, (source,), source_index)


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
    if _is_empty(shape):
        return fill(0, source.dtype, shape)
    runs = _matching_runs(shape, source.shape)

    def source_index(index: Index) -> Index:
        found = [ZERO] * len(source.shape)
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


def apply(code: str, dtype: DataType, shape: Index, operands: Sequence[Prim]) -> Prim:
    if _is_empty(shape):
        return fill(0, dtype, shape)
    return Map(dtype, shape, tuple(broadcast(each, shape) if each.shape else each for each in operands), code)


def cast(source: Prim, dtype: DataType) -> Prim:
    if source.dtype is dtype:
        return source
    if isinstance(source, Fill):
        return fill(source.value, dtype, source.shape)
    if isinstance(source, Map) and source.code == CAST:
        (original,) = source.operands
        if original.dtype.is_narrow and source.dtype is DataType.Float:  # widening lost nothing
            return cast(original, dtype)
    return apply(CAST, dtype, source.shape, (source,))


def element_code(op: str, dtype: DataType) -> tuple[str, DataType]:
    """The op table's expression for operands of `dtype`, and the dtype in which it works."""
    rule = OPS[op].pointwise
    assert rule is not None, f"{op} has no pointwise rule"
    if dtype.kind is Kind.BOOL and rule.bools is not None:
        return rule.bools, dtype
    working = working_dtype(dtype)
    code = {Kind.INT: rule.ints, Kind.FLOAT: rule.floats, Kind.COMPLEX: rule.complexes}[working.kind]
    assert code is not None, f"{op} has no code for {dtype.name}"
    return code.replace("{f}", "f" if working.real is DataType.Float else ""), working


def arithmetic(op: str, shape: Index, *operands: Prim) -> Prim:
    """The pointwise `op` on operands of one dtype, in that dtype."""
    dtype = operands[0].dtype
    code, working = element_code(op, dtype)
    return cast(apply(code, working, shape, [cast(operand, working) for operand in operands]), dtype)


def from_parts(shape: Index, real: Prim, imaginary: Prim) -> Prim:
    return apply(element_code("complex", real.dtype)[0], complex_of(real.dtype), shape, (real, imaginary))


def pad(source: Prim, shape: Index, corner: Index, value: Prim) -> Prim:
    if _is_empty(shape) or _is_empty(source.shape):
        return broadcast(value, shape)
    return Overlay(source.dtype, shape, (source, value), (corner,), filled=True)


def cat(pieces: Sequence[Prim], shape: Index, dim: int) -> Prim:
    if _is_empty(shape):
        return fill(0, pieces[0].dtype, shape)
    pieces = [piece for piece in pieces if piece.count]
    while len(pieces) > _MAX_PIECES:
        groups = [pieces[start : start + _MAX_PIECES] for start in range(0, len(pieces), _MAX_PIECES)]
        pieces = [
            cat(group, with_item(shape, dim, sum((piece.shape[dim] for piece in group), ZERO)), dim) for group in groups
        ]
    if len(pieces) == 1:
        return pieces[0]
    starts = accumulate((piece.shape[dim] for piece in pieces[:-1]), initial=ZERO)
    corners = tuple(with_item((ZERO,) * len(shape), dim, start) for start in starts)
    return Overlay(pieces[0].dtype, shape, tuple(pieces), corners, filled=False)


def gather(table: Prim, positions: Prim, dim: int, label: str) -> Prim:
    if not positions.count:
        return fill(0, table.dtype, positions.shape)
    return Gather(table.dtype, positions.shape, (table, cast(positions, DataType.Int)), dim, label)


def reduce(source: Prim, dims: Sequence[int], combiner: str, identity: Number, kind: type[Reduce] = Reduce) -> Prim:
    shape = tuple(extent for dim, extent in enumerate(source.shape) if dim not in dims)
    if not source.count:
        return fill(identity, source.dtype, shape)
    if prod(source.shape[dim].value for dim in dims) == 1:
        return reshape(source, shape)
    return kind(source.dtype, shape, (source,), combiner, convert(identity, source.dtype), tuple(dims))


def with_item(index: Index, dim: int, item: Expr) -> Index:
    return (*index[:dim], item, *index[dim + 1 :])


def with_unit_axes(shape: Index, dims: Sequence[int]) -> Index:
    return tuple(ONE if dim in dims else extent for dim, extent in enumerate(shape))
