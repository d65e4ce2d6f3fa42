"""Where a row's greatest is, its few greatest, and the order of a short row, by reductions."""

from collections.abc import Sequence

from fuser import tuning
from fuser.ir import DataType, Kind
from fuser.ir.dtypes import working_dtype
from fuser.lower import build
from fuser.lower.build import apply
from fuser.lower.graph import Prim
from fuser.lower.index import Index
from fuser.lower.library import in_memory
from fuser.lower.opcodes import Own

_POSITION_BITS = 32
LAST_POSITION = (1 << _POSITION_BITS) - 1


def is_short_topk(dtype: DataType, length: int, count: int) -> bool:
    return has_keys(dtype) and 0 < count <= tuning.MOST_PICKS and length <= tuning.LONGEST_FOR_PICKS


def is_short_sort(dtype: DataType, length: int) -> bool:
    return dtype.kind is not Kind.COMPLEX and length <= tuning.LONGEST_SORT


def is_sorted_topk(dtype: DataType, length: int, count: int) -> bool:
    """For a few results, comparing all pairs would waste too much."""
    return is_short_sort(dtype, length) and count > min(tuning.MOST_PICKS, tuning.PICKED_SHARE * length)


def topk(source: Prim, dim: int, largest: bool, shape: Index) -> tuple[Prim, Prim]:
    """Each pick is the greatest key below the last."""
    working, keys = working_dtype(source.dtype), _keys(source, build.coordinate(source.shape, dim), largest)
    picks: list[Prim] = []
    for _ in range(shape[dim].value):
        left = keys
        if picks:
            left = build.select(keys.shape, apply("lt", keys, picks[-1]), keys, _number(int(DataType.Int.lowest)))
        picks.append(build.reshape(build.reduce(left, [dim], "maximum"), build.with_unit_axes(shape, [dim])))
    chosen = build.cat(picks, shape, dim)
    values = _turned(build.cast(apply("bitwise_right_shift", chosen, _number(_POSITION_BITS)), DataType.Int32), largest)
    if working is DataType.Float:
        values = build.elementwise(Own.OF_RANK, working, shape, (values,))
    return build.cast(values, source.dtype), _positions_in(chosen)


def first_extreme(source: Prim, positions: Prim, dims: Sequence[int], largest: bool) -> Prim:
    """The least of the positions that hold a NaN, or failing that the greatest or the least value."""
    source = build.cast(source, working_dtype(source.dtype))
    if source.dtype is DataType.Float:  # either way, NaN stays the greatest, and the two zeros become one
        source, largest = apply("add" if largest else "sub", build.fill(0, source.dtype, source.shape), source), True
    keys = _keys(source, build.cast(positions, DataType.Int), largest)
    return build.cast(_positions_in(build.reduce(keys, dims, "maximum")), positions.dtype)


def argsort(source: Prim, dim: int, descending: bool) -> Prim:
    return _order(_compared(source, dim), dim, descending, source.shape)


def topk_by_sorting(source: Prim, dim: int, largest: bool, shape: Index) -> tuple[Prim, Prim]:
    source = _compared(source, dim)
    order = _order(source, dim, largest, shape)
    return build.gather(source, build.clamped(order, source.shape[dim]), dim, "topk"), order


def _compared(source: Prim, dim: int) -> Prim:
    """A loop over a row would work each element out again for every other one."""
    return in_memory(source) if source.shape[dim].value > tuning.SHORT_AXIS else source


def _order(source: Prim, dim: int, descending: bool, shape: Index) -> Prim:
    """An element's place is the number of those in its row that come before it. Each place looks for its element."""
    source = build.cast(source, working_dtype(source.dtype))
    rank, pairs, searches = len(shape), (*source.shape, source.shape[dim]), (*shape, source.shape[dim])

    def of_other(each: Prim, over: Index) -> Prim:
        return build.view(each, over, lambda index: build.with_item(index[:-1], dim, index[-1]))

    def total(terms: Prim) -> Prim:
        return build.reduce(build.cast(terms, DataType.Int32), [rank], "add")

    first, second = of_other(source, pairs), build.broadcast(source, pairs, range(rank))
    if not descending:
        first, second = second, first
    is_earlier = apply("lt", build.coordinate(pairs, rank), build.coordinate(pairs, dim))
    wins, ties_or_wins = _exceeds(first, second), apply("logical_not", _exceeds(second, first))
    places = total(build.select(pairs, is_earlier, ties_or_wins, wins))
    found = apply("eq", of_other(places, searches), build.cast(build.coordinate(searches, dim), DataType.Int32))
    return build.cast(total(build.select(searches, found, build.coordinate(searches, rank), _number(0))), DataType.Int)


def _exceeds(first: Prim, second: Prim) -> Prim:
    """NaN is the greatest."""
    if first.dtype.kind is not Kind.FLOAT:
        return apply("gt", first, second)
    return apply("logical_not", apply("logical_or", apply("le", first, second), apply("isnan", second)))


def has_keys(dtype: DataType) -> bool:
    return dtype.kind is not Kind.COMPLEX and 8 * dtype.itemsize <= 64 - _POSITION_BITS


def _keys(source: Prim, positions: Prim, largest: bool) -> Prim:
    """A key holds a value's rank above its position, so no two are equal. Of equal values, the first is greater."""
    ranks = build.cast(source, working_dtype(source.dtype))
    if ranks.dtype is DataType.Float:
        ranks = build.elementwise(Own.RANK, DataType.Int32, source.shape, (ranks,))
    high = apply("bitwise_left_shift", build.cast(_turned(ranks, largest), DataType.Int), _number(_POSITION_BITS))
    return apply("bitwise_or", high, apply("bitwise_xor", positions, _number(LAST_POSITION)))


def _positions_in(keys: Prim) -> Prim:
    return apply("bitwise_xor", apply("bitwise_and", keys, _number(LAST_POSITION)), _number(LAST_POSITION))


def _turned(rank: Prim, largest: bool) -> Prim:
    return rank if largest else apply("bitwise_not", rank)


def _number(value: int) -> Prim:
    return build.fill(value, DataType.Int)
