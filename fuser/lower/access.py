"""Turns an element's place in a buffer into the widest memory instructions that provably reach it."""

from dataclasses import dataclass

from fuser.lower.graph import Buffer
from fuser.lower.index import ZERO, Expr, Index, Var, dot, is_multiple, unclamped
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Compute, Either, Load, Scalar, ScalarPool, Shifted, Straddling

VECTOR_BYTES = 16
_REGISTER_BYTES = 4


@dataclass(frozen=True)
class Lanes:
    """The unrolled variables along which a thread's elements may lie side by side in memory."""

    variables: tuple[Var, ...] = ()
    unaligned: bool = False  # whether to use vectors also where they straddle a boundary, or are not wanted whole
    valid: Predicate = ALWAYS  # which lanes exist; the others have clamped indices


def _granule(buffer: Buffer, lane: Var) -> int:
    """The elements that one instruction moves."""
    return min(lane.high + 1, VECTOR_BYTES // buffer.dtype.itemsize)


def _first_lane(offset: Expr, lane: Var) -> Expr | None:
    start = offset - lane.expr
    return None if lane in start.variables else start


def aligned_start(buffer: Buffer, offset: Expr, lane: Var) -> Expr | None:
    """Lane 0's offset, if the lanes of this access provably form one aligned vector."""
    start = _first_lane(offset, lane)
    return start if start is not None and is_multiple(start + buffer.lead, _granule(buffer, lane)) else None


def offset_in(buffer: Buffer, index: Index) -> Expr:
    """Holds only under the predicate that keeps `index` in range, as every access is."""
    return unclamped(dot(index, buffer.strides))


def load(pool: ScalarPool, buffer: Buffer, index: Index, predicate: Predicate, lanes: Lanes) -> Scalar:
    offset = offset_in(buffer, index)
    # Which lanes exist is nothing to a load that is the same for all, such as one of a row's own values.
    ignored = set(lanes.variables) - offset.variables
    predicate = predicate.beyond(Predicate(tuple(each for each in lanes.valid.bounds if each.variables & ignored)))
    predicate = predicate.relevant_to([offset])
    for lane in lanes.variables:
        if vector := _load_vector(pool, buffer, offset, predicate, lane, lanes.unaligned):
            return pool.make(Compute, buffer.dtype, "lane_of({0}, {1})", vector, lane.expr)
    return pool.make(Load, buffer, offset, predicate, 1, None)


def _load_vector(
    pool: ScalarPool, buffer: Buffer, offset: Expr, predicate: Predicate, lane: Var, unaligned: bool
) -> Scalar | None:
    width, granule = lane.high + 1, _granule(buffer, lane)
    aligned = aligned_start(buffer, offset, lane)
    if aligned is not None and lane not in predicate.variables:
        return pool.make(Load, buffer, aligned, predicate, width, None)
    start = _first_lane(offset, lane)
    if start is None or not unaligned or granule == 1 or width * buffer.dtype.itemsize < _REGISTER_BYTES:
        return None
    # Unwanted lanes are read along with the others, as long as they lie inside the buffer.
    excess = ZERO if aligned is not None else (start + buffer.lead) % granule
    reach = width if aligned is not None else width + granule
    wanted = predicate.for_any(lane)
    pieces = [_load_granule(pool, buffer, start - excess + at, wanted, granule) for at in range(0, reach, granule)]
    return pieces[0] if len(pieces) == 1 else pool.make(Shifted, width, excess, *pieces)


def _load_granule(pool: ScalarPool, buffer: Buffer, start: Expr, predicate: Predicate, width: int) -> Load:
    """The granules that straddle the buffer's ends are put together once, ahead, so that no load needs a branch."""
    span, lead = buffer.span, buffer.lead
    head, tail = -(lead % width), span - (span + lead) % width
    # Where sizes vary, an end is loaded whether or not this call needs it, so that the kernel stays the same.
    reaches_head = not head.is_constant or start.low < 0 > head.value
    reaches_tail = not tail.is_constant or start.high >= tail.value
    first = pool.make(Straddling, buffer, head, width) if reaches_head else None
    last = pool.make(Straddling, buffer, tail, width) if reaches_tail and tail != span else None
    otherwise = pool.make(Either, ALWAYS.requiring(start), last, first) if first and last else first or last
    return pool.make(Load, buffer, start, predicate.requiring(start).requiring(span - start - width), width, otherwise)
