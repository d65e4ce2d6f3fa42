"""Finds an argmax or an argmin, which `frontend/composites.py` spells as two passes over a row, and makes it one."""

from fuser.lower import selection
from fuser.lower.graph import Coordinate, Fill, Prim, Reduce
from fuser.lower.index import axis_variables
from fuser.lower.opcodes import Own
from fuser.schedule.patterns import is_op, of_each_row


def position_by_keys(reduction: Reduce) -> Prim | None:
    """If it is the least of the positions that hold their row's max or min or a NaN: the same, by one reduction."""
    if reduction.combiner != "minimum" or not is_op(Own.SELECT, terms := reduction.operands[0]):
        return None
    found, positions, otherwise = terms.operands
    if not is_op("logical_or", found) or not _are_positions(positions, otherwise):
        return None
    equal, undefined = found.operands
    if not is_op("eq", equal) or not is_op("isnan", undefined):
        return None
    values, extreme = equal.operands[0], of_each_row(equal.operands[1], reduction, None)
    if extreme is None or extreme.combiner not in ("maximum", "minimum") or not selection.has_keys(values.dtype):
        return None
    if not (values is extreme.operands[0] is undefined.operands[0] and values.count == terms.count):
        return None
    return selection.first_extreme(values, positions, reduction.dims, extreme.combiner == "maximum")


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
