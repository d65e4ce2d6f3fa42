"""Turns an element's place in a buffer into the widest memory instructions that provably reach it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fuser.ir import DataType, Kind
from fuser.ir.dtypes import convert
from fuser.lower.graph import Buffer
from fuser.lower.index import ZERO, Expr, Index, Var, as_expr, dot, flatten, is_multiple, substituted, unclamped
from fuser.lower.opcodes import Own
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Compute, Lane, Literal, Load, Picked, Scalar, ScalarPool, Straddling, Vector
from fuser.tuning import LONGEST_STRIDE

VECTOR_BYTES = 16
ATOMIC_LANES = 4  # floats that one instruction adds
_REGISTER_BYTES = 4
_LAST_PLACE = 255  # a kernel keeps the places of its lanes as bytes


@dataclass(frozen=True)
class Lanes:
    """The unrolled variables along which a thread's elements may lie side by side in memory."""

    variables: tuple[Var, ...] = ()
    unaligned: bool = False  # whether to use vectors also where they straddle a boundary, or are not wanted whole
    valid: Predicate = ALWAYS  # which lanes exist; the others have clamped indices
    chunk: Var | None = None  # which of the row's vectors they are
    held: bool = False  # whether all loads are made ahead of the loops over the lanes


def _granule(buffer: Buffer, lane: Var) -> int:
    """The elements that one instruction moves."""
    return min(lane.high + 1, VECTOR_BYTES // buffer.dtype.itemsize)


def _first_lane(offset: Expr, lane: Var) -> Expr | None:
    start = offset - lane.expr
    return None if lane in start.variables or lane.high & (lane.high + 1) else start  # no vector has an odd width


def aligned_start(buffer: Buffer, offset: Expr, lane: Var) -> Expr | None:
    """Lane 0's offset, if the lanes of this access provably form one aligned vector."""
    start = _first_lane(offset, lane)
    return start if start is not None and is_multiple(start + buffer.lead, _granule(buffer, lane)) else None


class Granules(NamedTuple):
    """The aligned vectors in which a thread's elements lie, however they are spread over them."""

    width: int
    starts: tuple[Expr, ...]
    which: Expr  # numbers the elements
    places: tuple[int, ...]  # of each, in the vectors laid end to end

    @property
    def are_full(self) -> bool:
        return len(set(self.places)) == self.width * len(self.starts)


def granules_of(buffer: Buffer, offset: Expr, variables: Sequence[Var], partly: bool) -> Granules | None:
    """The widest that are worth it. With `partly`, they may have elements that are not wanted."""
    lanes = [lane for lane in variables if lane in offset.variables]
    moving = Expr(
        {term: factor for term, factor in offset.terms.items() if any(atom.variables & {*lanes} for atom in term)}
    )
    if not lanes or not moving.variables <= {*lanes}:
        return None
    sizes = [as_expr(lane.high + 1) for lane in lanes]
    points = product(*(map(as_expr, range(size.value)) for size in sizes))
    offsets = [offset - moving + substituted(moving, dict(zip(lanes, point, strict=True))) for point in points]
    constants = [each.terms.get((), 0) for each in offsets]
    bases = [each - constant for each, constant in zip(offsets, constants, strict=True)]
    distinct, lead = len(set(offsets)), buffer.lead.terms.get((), 0)
    near = len(set(bases)) == 1 and max(constants) - min(constants) <= LONGEST_STRIDE * (distinct - 1)
    found, width = None, 2
    while width * buffer.dtype.itemsize <= VECTOR_BYTES and all(
        is_multiple(base + buffer.lead - lead, width) for base in set(bases)
    ):
        within = [(constant + lead) % width for constant in constants]
        firsts = [each - at for each, at in zip(offsets, within, strict=True)]
        starts = {start: number for number, start in enumerate(dict.fromkeys(firsts))}
        places = tuple(starts[first] * width + at for first, at in zip(firsts, within, strict=True))
        wider = Granules(width, tuple(starts), flatten([lane.expr for lane in lanes], sizes), places)
        if max(places) <= _LAST_PLACE and (wider.are_full or (partly and near and len(starts) > 1)):
            found = wider
        width *= 2
    return found


def offset_in(buffer: Buffer, index: Index) -> Expr:
    """Holds only under the predicate that keeps `index` in range, as every access is."""
    return unclamped(dot(index, buffer.strides))


def load(pool: ScalarPool, buffer: Buffer, index: Index, predicate: Predicate, lanes: Lanes) -> Scalar:
    offset = offset_in(buffer, index)
    # Which columns exist is nothing to a load that is the same for all, such as one of a row's own values.
    ignored = {*lanes.variables, lanes.chunk} - offset.variables
    predicate = predicate.beyond(Predicate(tuple(each for each in lanes.valid.bounds if each.variables & ignored)))
    predicate = predicate.relevant_to([offset])
    whole = predicate.variables.isdisjoint(lanes.variables)
    if not whole and lanes.unaligned and offset.variables.isdisjoint(lanes.variables):  # once will do for all lanes
        return pool.make(Load, buffer, offset, _for_any(predicate, lanes).within(offset, buffer.span), 1, None)
    tiled = sum(lane in offset.variables for lane in lanes.variables) > 1
    for lane in lanes.variables:
        if vector := _load_vector(pool, buffer, offset, predicate, lane, lanes.unaligned):
            # A tile may have wider vectors than one lane has; and one of the outer lane would be loaded in each turn.
            repeats = lane is not lanes.variables[0] and not lanes.held
            if tiled and (repeats or vector.width * buffer.dtype.itemsize < VECTOR_BYTES):
                return _load_picked(pool, buffer, offset, predicate, lanes, False) or pool.make(Lane, vector, lane)
            return pool.make(Lane, vector, lane)
    picked = _load_picked(pool, buffer, offset, predicate, lanes, lanes.unaligned) if whole or lanes.unaligned else None
    return picked or pool.make(Load, buffer, offset, predicate, 1, None)


def _for_any(predicate: Predicate, lanes: Lanes) -> Predicate:
    for lane in lanes.variables:
        predicate = predicate.for_any(lane) if lane in predicate.variables else predicate
    return predicate


def _load_picked(
    pool: ScalarPool, buffer: Buffer, offset: Expr, predicate: Predicate, lanes: Lanes, partly: bool
) -> Scalar | None:
    """For lanes that step by a few elements, go backwards, repeat, or interleave."""
    if (granules := granules_of(buffer, offset, lanes.variables, partly)) is None:
        return None
    inside = granules.are_full and predicate.variables.isdisjoint(lanes.variables)
    predicate = _for_any(predicate, lanes)
    pieces = [
        _load_granule(pool, buffer, start, predicate, granules.width, not inside, not inside)
        for start in granules.starts
    ]
    return pool.make(Picked, granules.which, granules.places, *pieces)


def padded(pool: ScalarPool, inside: Predicate, value: Scalar, filler: Scalar) -> Scalar | None:
    """`value` where `inside` holds and else `filler`, if a vector's load can give that, with no test for each lane."""
    element = value.uses[0] if isinstance(value, Compute) and value.op is Own.CAST else value
    if not (isinstance(element, Lane) and isinstance(old := element.vector, Load) and isinstance(filler, Literal)):
        return None
    if old.otherwise or inside.beyond(old.predicate).bounds or {old.dtype.kind, value.dtype.kind} != {Kind.FLOAT}:
        return None
    stored = convert(filler.value, old.dtype)
    if repr(stored) != repr(filler.value):
        return None
    splat = pool.make(Vector, old.width, Own.SPLAT, pool.literal(stored, old.dtype))
    padding = pool.make(Lane, pool.make(Load, old.buffer, old.offset, old.predicate, old.width, splat), element.lane)
    return padding if element is value else pool.make(Compute, value.dtype, Own.CAST, padding)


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
    last = width - granule if aligned is not None else width
    wanted, whole = predicate.for_any(lane), lane not in predicate.variables
    pieces = []
    for at in range(0, last + 1, granule):
        # If every lane is wanted, only the outer pieces can stick out of the buffer.
        before, after = not whole or (at == 0 and buffer.lead % granule != ZERO), not whole or at == last
        pieces.append(_load_granule(pool, buffer, start - excess + at, wanted, granule, before, after))
    return pieces[0] if len(pieces) == 1 else pool.make(Vector, width, Own.SHIFTED, excess, *pieces)


def _load_granule(
    pool: ScalarPool, buffer: Buffer, start: Expr, predicate: Predicate, width: int, before: bool, after: bool
) -> Load:
    """`before` and `after` say at which ends it may stick out of the buffer.

    The granules that straddle those ends are put together once, ahead, so that no load needs a branch.
    """
    span, lead = buffer.span, buffer.lead
    head, tail = -(lead % width), span - (span + lead) % width
    first = last = None
    # Where sizes vary, an end is loaded whether or not this call needs it, so that the kernel stays the same.
    if before:
        predicate = predicate.requiring(start)
        if not head.is_constant or start.low < 0 > head.value:
            first = pool.make(Straddling, buffer, head, width)
    if after:
        predicate = predicate.requiring(span - start - width)
        if tail != span and (not tail.is_constant or start.high >= tail.value):
            last = pool.make(Straddling, buffer, tail, width)
    either = first and last and pool.make(Vector, width, Own.SELECT, ALWAYS.requiring(start), last, first)
    return pool.make(Load, buffer, start, predicate, width, either or first or last)


def has_vector_atomic(combiner: str | None, dtype: DataType) -> bool:
    return (combiner, dtype) == ("add", DataType.Float)
