"""Folds runs of adjacent values whose lengths are data, in an order that repeats, and with no thread taking long.

The axis is cut into equal pieces. Each piece's *head* is the fold of the run that it starts in, as far as the piece
goes. A run's total is then its values up to the first cut, and the heads of the pieces that it reaches into. Those
heads are a run again, on a shorter axis.
"""

from functools import partial, reduce

from fuser import tuning
from fuser.ir import DataType
from fuser.lower import build
from fuser.lower.build import apply
from fuser.lower.graph import Prim, Ragged
from fuser.lower.index import ceil_div
from fuser.options import DeviceProfile

_LABEL = "a run"  # in no message, as every position here is in range


def _piece_length(profile: DeviceProfile) -> int:
    """A tiny device has short pieces, so that small tensors have heads of heads. Pieces of 1 would shorten nothing."""
    return max(min(tuning.RUN_PIECE, profile.block_elements), 2)


def is_cut(values: Prim, dim: int, profile: DeviceProfile) -> bool:
    """Whether that axis has more than one piece."""
    return values.shape[dim].value > _piece_length(profile)


def totals(values: Prim, wanted: Prim, ends: Prim, dim: int, combiner: str, profile: DeviceProfile) -> Prim:
    """Where `wanted` holds, the fold of the values from there to the end of their run; elsewhere, the identity.

    `ends` gives, for every element, the position along `dim` just past its run.
    """
    shape, piece = values.shape, _piece_length(profile)
    start, stop = build.coordinate(shape, dim), build.select(shape, wanted, ends, _number(0))
    parts = []
    while is_cut(values, dim, profile):
        next_piece = _pieces_before(start, piece)
        cut = apply("mul", next_piece, _number(piece))
        parts.append(_fold(values, start, apply("minimum", stop, cut), dim, combiner))
        values, ends = _heads(values, ends, dim, combiner, piece)
        start, stop = next_piece, _pieces_before(stop, piece)
    return reduce(partial(apply, combiner), [*parts, _fold(values, start, stop, dim, combiner)])


def _heads(values: Prim, ends: Prim, dim: int, combiner: str, piece: int) -> tuple[Prim, Prim]:
    """Each piece's head, and where its run ends among the heads."""
    shape = build.with_item(values.shape, dim, ceil_div(values.shape[dim], piece))
    ends = build.view(ends, shape, lambda index: build.with_item(index, dim, index[dim] * piece))
    cuts = apply("mul", build.coordinate(shape, dim), _number(piece))
    stops = apply("minimum", ends, apply("add", cuts, _number(piece)))
    return build.stored(_fold(values, cuts, stops, dim, combiner)), _pieces_before(ends, piece)


def _pieces_before(position: Prim, piece: int) -> Prim:
    """How many start before it."""
    return apply("div", apply("add", position, _number(piece - 1)), _number(piece))


def _number(value: int) -> Prim:
    return build.fill(value, DataType.Int)


def _fold(values: Prim, starts: Prim, stops: Prim, dim: int, combiner: str) -> Prim:
    """Of the values from each start up to its stop, in order; of none, if the stop comes first."""
    shape, length = starts.shape, values.shape[dim]
    each_term, own = (*shape, length), range(len(shape))
    ahead = apply("add", build.broadcast(starts, each_term, own), build.coordinate(each_term, -1))
    table = build.broadcast(values, (*values.shape, length), own)
    terms = build.gather(table, build.clamped(ahead, length), dim, _LABEL)
    return Ragged(values.dtype, shape, (terms, apply("sub", stops, starts)), combiner)
