"""Bounds on the pointwise ops that never round: all those on integers, and those that only compare."""

from functools import partial
from itertools import product

import torch
from torch import Tensor

from oracles.bounds.interval import Bounds, any_of, between, either_zero, span, undecided, where
from oracles.eager import Function


def integers(
    function: Function, *operands: Bounds, monotonic: bool = False, unspecified: Function | None = None
) -> Bounds:
    """Evaluates at the operands' ends, which settles an element if they are all the values that there are.

    It also does if the op is `monotonic` in each operand, and the numbers are too small to wrap. `unspecified` marks
    the operands for which any result will do.
    """
    corners = list(product(*(operand.ends for operand in operands)))
    result = span([function(*corner) for corner in corners])
    masks = [unspecified(*corner) for corner in corners] if unspecified else []
    if len(corners) > 1:
        gaps = any_of([(each.low != each.high) & (each.low + 1 != each.high) for each in operands])
        if monotonic:
            safe = 1 << (4 * operands[0].dtype.itemsize - 1)
            gaps = gaps & any_of([(each.low < -safe) | (each.high > safe) for each in operands])
        masks.append(gaps)
    return undecided(result, any_of(masks)) if masks else result


def by_zero(_dividend: Tensor, divisor: Tensor) -> Tensor:
    return divisor == 0


def oversized_shift(arg: Tensor, count: Tensor) -> Tensor:
    return (count < 0) | (count >= 8 * arg.dtype.itemsize)


def _truth(certain: Tensor, possible: Tensor, *operands: Bounds) -> Bounds:
    """A comparison's bounds, given those for numbers. With NaN it is false."""
    for operand in operands:
        if operand.nan is not None:
            certain = certain & ~operand.nan
    return between(certain, possible)


def lt(lhs: Bounds, rhs: Bounds) -> Bounds:
    return _truth(lhs.high < rhs.low, lhs.low < rhs.high, lhs, rhs)


def le(lhs: Bounds, rhs: Bounds) -> Bounds:
    return _truth(lhs.high <= rhs.low, lhs.low <= rhs.high, lhs, rhs)


def gt(lhs: Bounds, rhs: Bounds) -> Bounds:
    return lt(rhs, lhs)


def ge(lhs: Bounds, rhs: Bounds) -> Bounds:
    return le(rhs, lhs)


def eq(lhs: Bounds, rhs: Bounds) -> Bounds:
    certain = (lhs.high <= rhs.low) & (rhs.high <= lhs.low)
    return _truth(certain, (lhs.low <= rhs.high) & (rhs.low <= lhs.high), lhs, rhs)


def ne(lhs: Bounds, rhs: Bounds) -> Bounds:
    equal = eq(lhs, rhs)
    return between(~equal.high, ~equal.low)


def _extreme(function: Function, lhs: Bounds, rhs: Bounds) -> Bounds:
    low = function(lhs.low, rhs.low)
    high = low if lhs.is_point and rhs.is_point else function(lhs.high, rhs.high)
    return either_zero(Bounds(low, high).or_nan(lhs.nan, rhs.nan))


maximum, minimum = partial(_extreme, torch.maximum), partial(_extreme, torch.minimum)


def relu(arg: Bounds) -> Bounds:
    return either_zero(arg.map_ends(torch.relu))


def clamp(arg: Bounds, low: Bounds, high: Bounds) -> Bounds:
    return minimum(maximum(arg, low), high)


def threshold(arg: Bounds, limit: Bounds, value: Bounds) -> Bounds:
    return where(le(arg, limit), value, arg)
