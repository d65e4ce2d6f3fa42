"""Finds an argmax or an argmin, which `frontend/composites.py` spells as two passes over a row, and makes it one."""

from fuser.lower import build, selection
from fuser.lower.build import apply
from fuser.lower.graph import Coordinate, Fill, Prim, Reduce
from fuser.lower.index import axis_variables
from fuser.lower.opcodes import Own
from fuser.schedule.patterns import is_op, of_each_row
from fuser.schedule.pieces import Pieces


def extreme_of(reduction: Reduce) -> Reduce | None:
    """A max or a min, if `reduction` is the least of the positions that hold their row's, or a NaN."""
    if reduction.combiner != "minimum" or not is_op(Own.SELECT, terms := reduction.operands[0]):
        return None
    found, positions, otherwise = terms.operands
    if not is_op("logical_or", found) or not _are_positions(positions, otherwise):
        return None
    equal, undefined = found.operands
    if not is_op("eq", equal) or not is_op("isnan", undefined):
        return None
    values, extreme = equal.operands[0], of_each_row(equal.operands[1], reduction, None)
    if extreme is None or extreme.combiner not in ("maximum", "minimum"):
        return None
    return extreme if values is extreme.operands[0] is undefined.operands[0] and values.count == terms.count else None


def position_by_keys(reduction: Reduce) -> Prim | None:
    """The same by one reduction, if it is such a position, and a key has room for it beside a value."""
    if (extreme := extreme_of(reduction)) is None or not selection.has_keys(extreme.dtype):
        return None
    positions = reduction.operands[0].operands[1]
    return selection.first_extreme(extreme.operands[0], positions, reduction.dims, extreme.combiner == "maximum")


def position_in_pieces(pieces: Pieces, reduction: Reduce, cut: Prim, tops: Prim, top: Prim) -> Prim:
    """Each piece finds its own extreme, `tops`. Of those that are the row's, `top`, the first wins."""

    def holding(values: Prim, extreme: Prim, positions: Prim) -> Prim:
        found = apply("logical_or", apply("eq", values, extreme), apply("isnan", values))
        return build.select(values.shape, found, positions, build.fill(reduction.identity, positions.dtype))

    positions = pieces.cut(reduction.operands[0].operands[1], reduction.identity)
    firsts = pieces.within(holding(cut, pieces.to_elements(tops), positions), reduction)
    return pieces.across(holding(tops, pieces.to_pieces(top), firsts), reduction)


def _are_positions(positions: Prim, otherwise: Prim) -> bool:
    """Whether they are known to fit in a key, and `otherwise` to be less than none of them."""
    if not isinstance(positions, Coordinate) or not positions.shape or otherwise.shape:
        return False
    span = positions.of(axis_variables(positions.shape))
    if not 0 <= span.low <= span.high <= selection.LAST_POSITION:
        return False
    if isinstance(otherwise, Coordinate):
        return span.high <= otherwise.of(()).value
    return isinstance(otherwise, Fill) and span.high <= otherwise.value
