"""Bounds on pointwise ops in Float and Double.

Most rules evaluate the op in float64 at a few samples of each operand: its ends, and the points inside at which the
op turns, jumps or leaves its domain. The op is monotonic between samples, so their results span all others.
"""

from collections.abc import Iterable
from itertools import product
from math import inf, nan, pi

import torch
from torch import Tensor

from oracles import eager
from oracles.bounds.interval import Bounds, all_finite, between, either_zero, hull, span, undecided
from oracles.bounds.rounding import nearest, neighbours, rounded
from oracles.eager import Function

ZEROS = (-0.0, 0.0)
_LEAST_GAMMA = 1.4616321449683623


def _samples(arg: Bounds, *inside: float) -> list[Tensor]:
    return [sample.double() for sample in arg.samples(*inside)]


def _result(candidates: Iterable[Tensor], *operands: Bounds, ulps: int = 0, fusable: bool = False) -> Bounds:
    exact = span(list(candidates)).or_nan(*(operand.nan for operand in operands))
    return rounded(exact, operands[0].dtype, ulps, fusable=fusable)


def library(function: Function, ulps: int, turns: tuple[float, ...], arg: Bounds) -> Bounds:
    """A function of the math library that is monotonic between its `turns`."""
    return _result(map(function, _samples(arg, *turns)), arg, ulps=ulps)


def wave(function: Function, slope: Function, ulps: int, arg: Bounds) -> Bounds:
    """sin or cos."""
    ends = _samples(arg)
    candidates = [function(end) for end in ends]
    if not arg.is_point:
        rises_first, rises_last = (slope(end) > 0 for end in ends)
        wide = ends[1] - ends[0] > 3
        candidates.append(candidates[0].masked_fill(wide | (rises_first & ~rises_last), 1))
        candidates.append(candidates[0].masked_fill(wide | (rises_last & ~rises_first), -1))
    return _result(candidates, arg, ulps=ulps)


def tan(ulps: int, arg: Bounds) -> Bounds:
    ends = _samples(arg)
    candidates = [end.tan() for end in ends]
    if not arg.is_point:
        pole = (ends[1] - ends[0] > 3) | (ends[0].cos() * ends[1].cos() < 0)
        candidates += [candidates[0].masked_fill(pole, limit) for limit in (-inf, inf)]
    return _result(candidates, arg, ulps=ulps)


def lgamma(ulps: int, arg: Bounds) -> Bounds:
    """Below zero it has a pole at each integer, and near its roots there the error is no share of the result."""
    exact = span([sample.lgamma() for sample in _samples(arg, _LEAST_GAMMA)]).or_nan(arg.nan)
    slack = ((arg.low > -24) & (arg.low < -2)).double() * (64 * torch.finfo(arg.dtype).eps)
    result = rounded(Bounds(exact.low - slack, exact.high + slack, exact.nan), arg.dtype, ulps)
    return undecided(either_zero(result), (arg.low <= 0) & (arg.low < arg.high))


def nextafter(start: Bounds, toward: Bounds) -> Bounds:
    corners = [one.nextafter(other) for one, other in product(start.ends, toward.ends)]
    return either_zero(span(corners).or_nan(start.nan, toward.nan))


def _is_short(tensor: Tensor) -> Tensor:
    """Where a float64 is a float32 too. The product of two such is exact."""
    return tensor.float() == tensor


def sqrt(arg: Bounds) -> Bounds:
    """Perfect squares are exact. torch's CPU kernel may round the others to the farther neighbour."""
    candidates = []
    for sample in _samples(arg, -0.0):
        root = sample.sqrt()
        if arg.dtype is torch.float64:
            candidates += neighbours(root, _is_short(root) & (root * root == sample))
        else:
            candidates.append(root)
    return _result(candidates, arg)


def reciprocal(arg: Bounds) -> Bounds:
    return div(constant(1, arg), arg)


def neg(arg: Bounds) -> Bounds:
    low = -arg.high
    return Bounds(low, low if arg.is_point else -arg.low, arg.nan)


def absolute(arg: Bounds) -> Bounds:
    return span([sample.abs() for sample in arg.samples(0.0)]).or_nan(arg.nan)


def classify(function: Function, arg: Bounds) -> Bounds:
    """An exact function that tells apart only infinities, signs, zero and NaN, and never gives NaN."""
    samples = arg.samples(0.0)
    if arg.nan is not None:
        samples.append(arg.low.masked_fill(arg.nan, nan))
    return either_zero(span([function(sample) for sample in samples]))


def signbit(arg: Bounds) -> Bounds:
    unknown = arg.nan_mask()
    return between(arg.high.signbit() & ~unknown, arg.low.signbit() | unknown)


def add(lhs: Bounds, rhs: Bounds) -> Bounds:
    """IEEE addition never decreases, so the ends are added in their own dtype."""
    low = lhs.low + rhs.low
    high = low if lhs.is_point and rhs.is_point else lhs.high + rhs.high
    if all_finite(low) and (high is low or all_finite(high)):
        return rounded(Bounds(low, high).or_nan(lhs.nan, rhs.nan), lhs.dtype)
    return _result((one + other for one, other in product(lhs.ends, rhs.ends)), lhs, rhs)


def sub(lhs: Bounds, rhs: Bounds) -> Bounds:
    return add(lhs, neg(rhs))


def mul(lhs: Bounds, rhs: Bounds, *, fusable: bool = True) -> Bounds:
    """If `fusable`, it holds the unrounded product too, which is what a fused multiply-add sees."""

    def products(*inside: float) -> list[Tensor]:
        pairs = product(_samples(lhs, *inside), _samples(rhs, *inside))
        if not fusable:
            return [nearest(one * other, lhs.dtype) for one, other in pairs]
        if lhs.dtype is torch.float64:
            return [each for pair in pairs for each in _double_product(*pair)]
        return [one * other for one, other in pairs]

    candidates = products()
    if not all(map(all_finite, candidates)):
        candidates = products(*ZEROS)  # a zero inside one operand may meet an infinity
    return _result(candidates, lhs, rhs, fusable=fusable)


def _double_product(lhs: Tensor, rhs: Tensor) -> list[Tensor]:
    result = lhs * rhs
    exact = _is_short(lhs) & _is_short(rhs)
    if not exact.all():
        exact |= (lhs.frac() == 0) & (rhs.frac() == 0) & (result.abs() < 2**53)
        exact |= (lhs == 0) | (rhs == 0) | lhs.isinf() | rhs.isinf()
    return neighbours(result, exact)


def div(lhs: Bounds, rhs: Bounds) -> Bounds:
    divisors = _samples(rhs, *ZEROS)
    candidates = [one / other for one, other in product(_samples(lhs), divisors)]
    if not all(map(all_finite, candidates)):
        candidates = [one / other for one, other in product(_samples(lhs, *ZEROS), divisors)]
    return _result((nearest(quotient, lhs.dtype) for quotient in candidates), lhs, rhs)


def _single(arg: Bounds) -> Tensor:
    return arg.low == arg.high


def modulo(function: Function, lhs: Bounds, rhs: Bounds) -> Bounds:
    """fmod or remainder, which is linear as long as the whole quotient stays the same."""
    pairs = list(product(_samples(lhs), _samples(rhs)))
    candidates = [function(*pair) for pair in pairs]
    if len(pairs) == 1:
        return _result(candidates, lhs, rhs)
    quotients = span([((one - rest) / other).round() for (one, other), rest in zip(pairs, candidates, strict=True)])
    by_zero = (rhs.low <= 0) & (rhs.high >= 0)
    linear = _single(quotients) & (quotients.low.abs() < 2**40) & ~quotients.nan_mask() & ~by_zero
    jumps = ~(linear | (_single(lhs) & _single(rhs)) | lhs.low.isnan() | rhs.low.isnan())
    if not jumps.any():
        return _result(candidates, lhs, rhs)
    reach = torch.maximum(rhs.low.abs(), rhs.high.abs()).double()
    signs = rhs if function is eager.remainder else lhs
    limits = (torch.where(signs.low.signbit(), -reach, 0.0), torch.where(signs.high.signbit(), -0.0, reach))
    candidates += [torch.where(jumps, limit, candidates[0]) for limit in limits]
    return _result(candidates, lhs, rhs).or_nan(jumps & by_zero)


def power(ulps: int, base: Bounds, exponent: Bounds) -> Bounds:
    bases, exponents = _samples(base, *ZEROS), _samples(exponent)
    # pow(NaN, 0) and pow(1, NaN) are 1, so here NaN is a sample like any other, and so are the points that absorb it.
    if exponent.nan is not None:
        bases, exponents = _samples(base, *ZEROS, 1), [*exponents, exponents[0].masked_fill(exponent.nan, nan)]
    if base.nan is not None:
        bases.append(bases[0].masked_fill(base.nan, nan))
        exponents += _samples(exponent, *ZEROS)[len(exponent.ends) :]
    exact = span([one.pow(other) for one, other in product(bases, exponents)])
    result = rounded(exact, base.dtype, ulps)
    if base.is_point and exponent.is_point:
        return result
    # On negative bases the sign and the NaNs come and go with the exponent; and -inf alone has real roots.
    negative = base.low.signbit() & ~base.low.isnan()
    roots = (base.low == -inf) & (base.high > -inf) & (exponent.low != exponent.low.trunc())
    return undecided(result, negative & ((exponent.low < exponent.high) | roots))


def atan2(ulps: int, rise: Bounds, run: Bounds) -> Bounds:
    candidates = [one.atan2(other) for one, other in product(_samples(rise), _samples(run))]
    if not rise.is_point:
        crosses_cut = rise.holds(-0.0) & rise.holds(0.0) & run.low.signbit() & ~run.low.isnan()
        candidates += [torch.where(crosses_cut, limit, candidates[0]) for limit in (-pi, pi)]
    return _result(candidates, rise, run, ulps=ulps)


def constant(number: float, like: Bounds) -> Bounds:
    tensor = like.low.new_full((), number)
    return Bounds(tensor, tensor)


def frac(arg: Bounds) -> Bounds:
    return sub(arg, arg.map_ends(torch.trunc))


def silu(sigmoid_ulps: int, arg: Bounds) -> Bounds:
    return mul(arg, library(eager.sigmoid, sigmoid_ulps, (), arg))


def lerp(start: Bounds, end: Bounds, weight: Bounds) -> Bounds:
    """Implementations go from the nearer end, and differ on which that is."""
    step = sub(end, start)
    from_end = sub(end, mul(step, sub(constant(1, weight), weight)))
    return either_zero(hull(add(start, mul(step, weight)), from_end))


def addcmul(arg: Bounds, lhs: Bounds, rhs: Bounds, scale: Bounds) -> Bounds:
    return add(arg, hull(mul(lhs, mul(rhs, scale)), mul(mul(lhs, scale), rhs), mul(mul(lhs, rhs), scale)))
