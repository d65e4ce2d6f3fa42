"""Reductions that are centred on another's result, and so would read a row again. In pieces, they need not.

Each piece is centred on its own result, and put right once the row's is known.
"""

from collections.abc import Sequence
from math import inf

import torch

from fuser.ir import DataType
from fuser.lower import build
from fuser.lower.build import apply
from fuser.lower.graph import Deviations, Fill, Map, Prim, Reduce
from fuser.lower.index import ONE
from fuser.lower.selection import has_keys
from fuser.schedule.extremes import extreme_of, position_in_pieces
from fuser.schedule.patterns import is_op, of_each_row
from fuser.schedule.pieces import Pieces


def centred_on(second: Reduce) -> Reduce | None:
    """The sum in a variance; or the max in sum(exp((x - max(x)) * c)), in the sum of a log-softmax, or in an argmax."""
    if extreme := extreme_of(second):
        return None if has_keys(extreme.dtype) else extreme
    if second.combiner != "add" or second.dtype not in (DataType.Float, DataType.Double):
        return None
    summand = second.operands[0]
    if isinstance(second, Deviations):
        return _subtracted(summand.operands[0], second, "add") if is_op("mul", summand) else None
    if total := exponentials_of(second):
        return centred_on(total)
    if not is_op("exp", summand):
        return None
    exponent = summand.operands[0]
    return _subtracted(exponent.operands[0] if _is_scaled(exponent) else exponent, second, "maximum")


def exponentials_of(second: Reduce) -> Reduce | None:
    """The inner sum, if `second` sums y - log(sum(exp(y))), as label smoothing does."""
    summand = second.operands[0]
    total = of_each_row(summand.operands[1], second, "log") if is_op("sub", summand) else None
    if total and total.combiner == "add" and is_op("exp", terms := total.operands[0]):
        return total if terms.operands[0] is summand.operands[0] and not _is_scaled(terms.operands[0]) else None
    return None


def _subtracted(difference: Prim, second: Reduce, combiner: str) -> Reduce | None:
    if not is_op("sub", difference):
        return None
    source, centre = difference.operands
    first = of_each_row(centre, second, "div" if combiner == "add" else None)
    return first if first and first.operands[0] is source and first.combiner == combiner else None


def _is_scaled(prim: Prim) -> bool:
    """Whether it is its first operand times or over a positive number."""
    if not (is_op("mul", prim) or is_op("div", prim) or is_op("truediv", prim)):
        return False
    return isinstance(factor := prim.operands[1], Fill) and 0 < factor.value < inf


def in_one_pass(pieces: Pieces, seconds: Sequence[Reduce], source: Prim) -> dict[Prim, Prim]:
    """What to compute for the reduction of `pieces`, and for each of the `seconds` that are centred on it."""
    first = pieces.reduction
    if first.combiner == "add":
        total, squares = _sum_and_deviations(pieces, source)
        return {first: total, **dict.fromkeys(seconds, squares)}
    cut = pieces.cut(source, first.identity)
    tops = pieces.within(cut, first)
    new: dict[Prim, Prim] = {first: pieces.across(tops, first)}
    new |= {each: position_in_pieces(pieces, each, cut, tops, new[first]) for each in seconds if extreme_of(each)}
    if not (seconds := [each for each in seconds if each not in new]):
        return new
    # A piece that is all -inf must add nothing, where -inf less -inf would be NaN.
    shifts = apply("maximum", tops, build.fill(torch.finfo(source.dtype.torch).min, source.dtype))
    near, far = apply("sub", cut, pieces.to_elements(shifts)), apply("sub", shifts, pieces.to_pieces(new[first]))
    for second in seconds:
        if total_of := exponentials_of(second):  # no term is positive, so nothing cancels
            behind = apply("sub", far, pieces.to_pieces(apply("log", new[total_of])))
            sums = pieces.within(_without_padding(pieces, near), second)
            new[second] = pieces.across(apply("add", sums, _times_sizes(behind, pieces)), second)
        else:  # sum(exp(x - top)) = sum over pieces of exp(shift - top) * sum(exp(x - shift))
            sums = pieces.within(_exponential(near, second), second)
            new[second] = pieces.across(apply("mul", sums, _exponential(far, second)), second)
    return new


def _exponential(difference: Prim, like: Reduce) -> Prim:
    exponent = like.operands[0].operands[0]
    if isinstance(exponent, Map) and _is_scaled(exponent) and isinstance(factor := exponent.operands[1], Fill):
        difference = apply(exponent.op, difference, build.fill(factor.value, factor.dtype))
    return apply("exp", difference)


def _times_sizes(each: Prim, pieces: Pieces) -> Prim:
    """An empty piece adds nothing, even where `each` is infinite."""
    sizes, zero = pieces.sizes(each.dtype), build.fill(0, each.dtype)
    product = apply("mul", sizes, each)
    return product if pieces.run == ONE else build.select(each.shape, apply("gt", sizes, zero), product, zero)


def _without_padding(pieces: Pieces, terms: Prim) -> Prim:
    real = pieces.cut(build.fill(True, DataType.Bool, pieces.reduction.operands[0].shape), False)
    return build.select(terms.shape, real, terms, build.fill(0, terms.dtype))


def _sum_and_deviations(pieces: Pieces, source: Prim) -> tuple[Prim, Prim]:
    """Chan's formula: each piece adds its own deviations, and its size times its mean's deviation squared."""
    first, dtype = pieces.reduction, source.dtype
    cut, sizes = pieces.cut(source, 0), pieces.sizes(dtype)
    sums = pieces.within(cut, first)
    divisors = sizes if pieces.run == ONE else apply("maximum", sizes, build.fill(1, dtype))
    total, means = pieces.across(sums, first), apply("div", sums, divisors)
    near = _without_padding(pieces, apply("sub", cut, pieces.to_elements(means)))
    far = apply(
        "sub", means, pieces.to_pieces(apply("div", total, build.cast(build.integer(pieces.order.extent), dtype)))
    )
    squares = apply("add", pieces.within(apply("mul", near, near), first), _times_sizes(apply("mul", far, far), pieces))
    return total, pieces.across(squares, first)
