"""Bounds on reductions, whatever the order in which terms are combined. Operands are not empty; `dims` are kept."""

from math import inf, nan, prod, sqrt

import torch
from torch import Tensor

from oracles import eager
from oracles.bounds import floats
from oracles.bounds.interval import Bounds, all_finite, either_zero, undecided
from oracles.bounds.rounding import rounded

Dims = tuple[int, ...]


def reduce(op: str, arg: Bounds, dims: Dims) -> Bounds:
    if op in ("max", "min"):
        return either_zero(_endwise(op, arg, dims))
    if not arg.dtype.is_floating_point:
        return _integers(op, arg, dims)
    return either_zero(_sum(arg, dims) if op == "sum" else _product(arg, dims))


def _count(arg: Bounds | Tensor, dims: Dims) -> int:
    return prod(arg.shape[dim] for dim in dims)


def _total(terms: Tensor, dims: Dims) -> Tensor:
    return terms.sum(dims, keepdim=True)


def _some(mask: Tensor, dims: Dims) -> Tensor:
    return mask.any(dims, keepdim=True)


def _some_nan(arg: Bounds, dims: Dims) -> Tensor | None:
    return None if arg.nan is None else _some(arg.nan, dims)


def _finite(tensor: Tensor) -> Tensor:
    """In float64, with 0 for NaN and the infinities."""
    return (tensor if all_finite(tensor) else tensor.nan_to_num(0, 0, 0)).double()


def _only_nan(arg: Bounds, mask: Tensor) -> Bounds:
    return Bounds(arg.low.masked_fill(mask, nan), arg.high.masked_fill(mask, nan), arg.nan).or_nan(mask)


def _endwise(op: str, arg: Bounds, dims: Dims) -> Bounds:
    ends = arg.map_ends(lambda end: eager.reduce(op, end, dims))
    return Bounds(ends.low, ends.high, _some_nan(arg, dims))


def _integers(op: str, arg: Bounds, dims: Dims) -> Bounds:
    """Wrapping arithmetic is associative. Ranges add and, if not negative, multiply end to end until they wrap."""
    result = _endwise(op, arg, dims)
    if arg.is_point:
        return result
    reach = eager.reduce(op, torch.maximum(arg.low.double().abs(), arg.high.double().abs()), dims)
    unordered = ~(reach < torch.iinfo(arg.dtype).max / 2)
    if op == "prod":
        unordered |= _some(arg.low < 0, dims)
    return undecided(result, unordered & _some(arg.low != arg.high, dims))


def _roundings(terms: Tensor, dims: Dims) -> Tensor | float:
    """How many times a sum may be off by a rounding of its terms' total magnitude.

    The worst case, n - 1, accepts anything for a long sum. Independent errors add up to less than 4 sqrt(n). A term
    that repeats its neighbour is not independent, as it rounds the same way, so each of those counts in full.
    """
    count = _count(terms, dims)
    if count - 1 <= 4 * sqrt(count):
        return count - 1
    roundings = terms.new_full((), 4 * sqrt(count))
    for dim in dims:
        later, earlier = (terms.narrow(dim, start, terms.shape[dim] - 1) for start in (1, 0))
        roundings = roundings + _total((later == earlier) & (later != 0), dims)
    return roundings.clamp(max=count - 1)


def _sum_error(sizes: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    """The most that rounding may move a sum of terms with these magnitudes."""
    rounding = _total(sizes, dims) * (torch.finfo(dtype).eps / 2)
    roundings = _roundings(sizes, dims)
    error = rounding * roundings
    if isinstance(roundings, Tensor):  # terms too small to move the sum are all lost in the same direction
        error += _total(sizes * (sizes < rounding), dims)
    return error * (2.001 if dtype is torch.float64 else 1.001)  # our own float64 sum errs too


def _adds_exactly(terms: Tensor, reach: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    """Where every partial sum, being at most `reach`, is representable: the terms are whole multiples of its ULP."""
    info = torch.finfo(dtype)
    reach = reach.clamp(min=info.tiny)
    ulp = reach / reach.frexp().mantissa * (info.eps / 2)
    return ~_some((terms / ulp).round_().mul_(ulp) != terms, dims)


def _sum(arg: Bounds, dims: Dims) -> Bounds:
    ends = arg.map_ends(_finite)
    sizes = ends.low.abs() if arg.is_point else torch.maximum(ends.low.abs(), ends.high.abs())
    error = _sum_error(sizes, dims, arg.dtype)
    gains, losses = _total(ends.high.clamp(min=0), dims), -_total(ends.low.clamp(max=0), dims)
    known = torch.ones_like(error, dtype=torch.bool) if arg.is_point else ~_some(arg.low != arg.high, dims)
    if known.any():
        error = error.masked_fill(known & _adds_exactly(ends.low, torch.maximum(gains, losses), dims, arg.dtype), 0)
    low, high = _total(ends.low, dims) - error, _total(ends.high, dims) + error

    largest = torch.finfo(arg.dtype).max
    may_rise, may_fall = ~(gains + error <= largest), ~(losses + error <= largest)
    if all(map(all_finite, arg.ends)) and not (may_rise | may_fall).any():
        return rounded(Bounds(low, high, _some_nan(arg, dims)), arg.dtype)
    may_rise, may_fall = may_rise | _some(arg.high == inf, dims), may_fall | _some(arg.low == -inf, dims)
    rises, falls = _some(arg.low == inf, dims), _some(arg.high == -inf, dims)
    low = low.masked_fill(may_fall | low.isnan(), -inf).masked_fill(rises, inf).masked_fill(falls, -inf)
    high = high.masked_fill(may_rise | high.isnan(), inf).masked_fill(falls, -inf).masked_fill(rises, inf)
    result = rounded(Bounds(low, high, may_rise & may_fall).or_nan(_some_nan(arg, dims)), arg.dtype)
    return _only_nan(result, (rises & falls) | _some(arg.low.isnan(), dims))


def _product(arg: Bounds, dims: Dims) -> Bounds:
    info, count = torch.finfo(arg.dtype), _count(arg, dims)
    sizes = floats.absolute(arg).map_ends(Tensor.double)

    def multiplied(factors: Tensor) -> Tensor:
        return eager.reduce("prod", factors, dims)

    # Zeros and infinities aside, every partial product lies between these two.
    ordinary = sizes.map_ends(lambda end: end.masked_fill(~((end > 0) & (end < inf)), 1))
    peak = multiplied(torch.maximum(ordinary.low, ordinary.high).clamp(min=1))
    trough = multiplied(torch.minimum(ordinary.low, ordinary.high).clamp(max=1))
    overflows, underflows = peak > info.max / 2, trough < info.tiny * 2
    may_soar, may_vanish = overflows | _some(sizes.high == inf, dims), underflows | _some(sizes.low == 0, dims)

    exact = ~_some(sizes.low != sizes.high, dims) & (multiplied(_odd_part(ordinary.low)) < 2 / info.eps)
    growth = (1 + info.eps * (2 if arg.dtype is torch.float64 else 1)) ** (count - 1)
    least, most = multiplied(ordinary.low), multiplied(ordinary.high)
    least = torch.minimum(least, trough * torch.finfo(torch.float64).max / 2).where(least == inf, least)
    least, most = least.where(exact, least / growth), most.where(exact, most * growth)
    most = torch.where(underflows, most + peak * (2 * count * info.tiny), most)

    is_zero, is_infinite = _some(sizes.high == 0, dims), _some(sizes.low == inf, dims)
    least = least.masked_fill(may_vanish, 0).masked_fill(is_infinite, inf)
    most = most.masked_fill(may_soar, inf).masked_fill(is_zero, 0)
    either_sign = _some((arg.low < 0) & (arg.high > 0), dims)
    negative = _total(arg.low < 0, dims) % 2 == 1
    low = torch.where(negative | either_sign, -most, least)
    high = torch.where(negative & ~either_sign, -least, most)
    # Fusable: a kernel may feed its last multiplication to an addition.
    result = rounded(Bounds(low, high, may_soar & may_vanish).or_nan(_some_nan(arg, dims)), arg.dtype, fusable=True)
    return _only_nan(result, (is_zero & is_infinite) | _some(arg.low.isnan(), dims))


def _odd_part(positive: Tensor) -> Tensor:
    """The significand as an odd integer. A product is exact while that of these fits."""
    significand = (positive.frexp().mantissa * 2.0**53).long()
    return (significand // (significand & -significand)).double()


def var_mean(arg: Bounds, dims: Dims, divisor: int) -> tuple[Bounds, Bounds]:
    """Covers two passes, and Welford's updates with any tree of merges. Not the sum of squares less the squared sum."""
    info, count = torch.finfo(arg.dtype), _count(arg, dims)
    ends = arg.map_ends(_finite)
    sizes = torch.maximum(ends.low.abs(), ends.high.abs())
    largest = sizes.amax(dims, keepdim=True)
    subnormal = (largest > 0).double() * (count * info.tiny * info.eps)
    drift = (2 * _sum_error(sizes, dims, arg.dtype) / count + 4 * info.eps * largest + subnormal) * (count > 1)
    means = ends.map_ends(lambda end: _total(end, dims) / count)

    # The root of the squared deviations is a seminorm: it moves no farther than the terms do, or a wrong mean does.
    squares = (ends.low - means.low).square()
    total = _total(squares, dims)
    play = sqrt(count) * drift
    if not arg.is_point:
        play = play + _total((ends.high - ends.low).square(), dims).sqrt() * (count > 1)
    error = _sum_error(squares, dims, arg.dtype) + 8 * info.eps * total + 4 * subnormal * (count > 1)
    least = ((total - error).clamp(min=0).sqrt() - play).clamp(min=0).square()
    most = ((total + error).sqrt() + play).square()
    spread = floats.div(Bounds(least, most), floats.constant(divisor, means))

    variance = rounded(spread, arg.dtype, ulps=1)
    mean = rounded(Bounds(means.low - drift, means.high + drift), arg.dtype)
    may_overflow = (2 * count * largest > sqrt(info.max)) | _some(arg.low.isinf() | arg.high.isinf(), dims)
    variance, mean = (undecided(moment, may_overflow) for moment in (variance, mean))
    if (infinite := _some((arg.low == inf) | (arg.high == -inf), dims)).any():
        # An infinite term leaves no finite result, though the algorithms differ on whether it is NaN.
        variance = Bounds(variance.low.masked_fill(infinite, inf), variance.high, variance.nan)
    if arg.nan is not None:
        is_nan, may_be_nan = _some(arg.low.isnan(), dims), _some(arg.nan, dims)
        variance, mean = (_only_nan(moment.or_nan(may_be_nan), is_nan) for moment in (variance, mean))
    return either_zero(variance), either_zero(mean)
