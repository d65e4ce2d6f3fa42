"""Bounds on complex numbers: a box for each, with a side for each part.

Sums and products follow from the bounds on their parts. Any other result is held to a share of its modulus, since
one part may be all cancellation. Where a NaN or an extreme size goes in or comes out, libraries differ and anything
is allowed. So it is with infinities, but for the limits of functions.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from math import inf

import torch
from torch import Tensor

from oracles import eager
from oracles.bounds import exact, floats, rounding
from oracles.bounds.interval import Bounds, any_of, between, bits, either_zero, hull, span, undecided, where
from oracles.eager import Function

_ULPS = 16  # of the modulus; the formulas chain a few real functions
# A box must be this small, and its image this small beside its distance from zero, for the corners to speak for it.
_SMALL = 2.0**-10
_WIDEST_ANGLE = 100


def parts(arg: Bounds) -> tuple[Bounds, Bounds]:
    return arg.map_ends(torch.real), arg.map_ends(torch.imag)


def joined(real: Bounds, imaginary: Bounds) -> Bounds:
    low = torch.complex(real.low, imaginary.low)
    high = low if real.is_point and imaginary.is_point else torch.complex(real.high, imaginary.high)
    return Bounds(low, high).or_nan(real.nan, imaginary.nan)


def partwise(function: Callable[..., Bounds], *operands: Bounds) -> Bounds:
    return joined(*(function(*same) for same in zip(*map(parts, operands), strict=True)))


def cast(arg: Bounds, dtype: torch.dtype, skips_rounding: bool) -> Bounds:
    def to(part: Bounds, real: torch.dtype) -> Bounds:
        return part if part.dtype is real else rounding.cast(part, real, skips_rounding)

    if not arg.dtype.is_complex:
        real = to(arg, dtype.to_real())
        return joined(real, floats.constant(0, real))
    if dtype.is_complex:
        return partwise(lambda part: to(part, dtype.to_real()), arg)
    return _either(*(to(part, dtype) for part in parts(arg))) if dtype is torch.bool else to(parts(arg)[0], dtype)


def _either(first: Bounds, second: Bounds) -> Bounds:
    return between(first.low | second.low, first.high | second.high)


def _both(first: Bounds, second: Bounds) -> Bounds:
    return between(first.low & second.low, first.high & second.high)


def eq(lhs: Bounds, rhs: Bounds) -> Bounds:
    return _both(*map(exact.eq, parts(lhs), parts(rhs)))


def ne(lhs: Bounds, rhs: Bounds) -> Bounds:
    return _either(*map(exact.ne, parts(lhs), parts(rhs)))


def isreal(arg: Bounds) -> Bounds:
    imaginary = parts(arg)[1]
    return exact.eq(imaginary, floats.constant(0, imaginary))


def classify(function: Function, arg: Bounds) -> Bounds:
    """isfinite asks it of both parts, isinf and isnan of either."""
    return (_both if function is torch.isfinite else _either)(*(floats.classify(function, part) for part in parts(arg)))


def _modulus(arg: Bounds) -> Bounds:
    real, imaginary = (floats.absolute(part).map_ends(Tensor.double) for part in parts(arg))
    return Bounds(real.low.hypot(imaginary.low), real.high.hypot(imaginary.high))


def _is_wild(arg: Bounds, root: int) -> Tensor:
    """Where that many such factors could overflow, or leave nothing but a subnormal."""
    info, size = torch.finfo(arg.dtype), _modulus(arg).high
    large, small = ~(size < (info.max / 4) ** (1 / root)), (size > 0) & (size < info.tiny ** (1 / root))
    return any_of((large, small, arg.nan_mask()))


def settled(real: Bounds, imaginary: Bounds, unsure: Tensor) -> Bounds:
    return joined(*(undecided(either_zero(part), unsure.expand(part.shape)) for part in (real, imaginary)))


def absolute(arg: Bounds) -> Bounds:
    return undecided(rounding.rounded(_modulus(arg), arg.dtype.to_real(), 3), _is_wild(arg, 2))


def linear(function: Callable[..., Bounds], *operands: Bounds) -> Bounds:
    """torch adds by way of a product with 1, through which an infinite part spoils the other."""
    unsure = any_of(~_modulus(each).high.isfinite() | each.nan_mask() for each in operands)
    return settled(*parts(partwise(function, *operands)), unsure)


add, sub = partial(linear, floats.add), partial(linear, floats.sub)


def mul(lhs: Bounds, rhs: Bounds) -> Bounds:
    (a, b), (c, d) = parts(lhs), parts(rhs)
    real, imaginary = floats.sub(floats.mul(a, c), floats.mul(b, d)), floats.add(floats.mul(a, d), floats.mul(b, c))
    return settled(real, imaginary, _is_wild(lhs, 2) | _is_wild(rhs, 2))


def _corners(arg: Bounds, ulps: int) -> list[Tensor]:
    """Of the box, grown by what rounding inside a formula does to its operand."""
    growth = ulps * torch.finfo(arg.dtype).eps
    sides = [
        [end.double() * (1 + step * growth * end.sign().double()) for end, step in ((part.low, -1), (part.high, 1))]
        for part in parts(arg)
    ]
    return [torch.complex(*corner) for corner in product(*sides)]


def _around(values: list[Tensor], radius: Tensor, dtype: torch.dtype, unsure: Tensor) -> Bounds:
    info = torch.finfo(dtype)
    unsure = unsure | ~(values[0].abs() + radius < info.max**0.5)
    sides = [span([part(value) for value in values]) for part in (torch.real, torch.imag)]
    grown = (Bounds(side.low - radius, side.high + radius) for side in sides)
    real, imaginary = (rounding.rounded(side, dtype.to_real()) for side in grown)
    return settled(real, imaginary, unsure)


def analytic(function: Function, *operands: Bounds, reach: float = inf, floor: float = 0) -> Bounds:
    """A function that is smooth but for poles and cuts, whose corners then lie far apart.

    Operands must be within `reach` of zero. `floor` is the least modulus that the error is a share of.
    """
    dtype = operands[0].dtype
    values = [function(*corner) for corner in product(*(_corners(operand, 2) for operand in operands))]
    size = values[0].abs().clamp(min=floor)
    spread = reduce(torch.maximum, [(value - values[0]).abs() for value in values])
    unsure = [~(spread <= _SMALL * size)]
    for operand in operands:
        width, modulus = (operand.high - operand.low).abs(), _modulus(operand).high
        allowed = _SMALL * (modulus if reach == inf else 1)
        unsure += [_is_wild(operand, 4), modulus > reach, ~(width <= allowed)]
    info = torch.finfo(dtype)
    result = _around(values, spread + _ULPS * info.eps * size + info.tiny, dtype, any_of(unsure))
    return _with_limits(function, operands[0], result) if len(operands) == 1 else result


def _with_limits(function: Function, arg: Bounds, result: Bounds) -> Bounds:
    """C fixes a function's value where a part is infinite. Libraries agree on those values that hold no NaN."""
    low, high = eager.plain(arg.low), eager.plain(arg.high)
    if not low.isinf().any():
        return result
    limit = function(arg.low).to(torch.complex128)
    # The other part is often an angle, which must be small enough to survive rounding.
    plain_angle = (low.isinf() | (low.abs() < _WIDEST_ANGLE)) & (bits(low) == bits(high))
    known = Bounds.of(low.isinf().any(-1) & plain_angle.all(-1) & ~arg.nan_mask() & ~limit.isnan())
    limits = (either_zero(rounding.rounded(Bounds.of(part), low.dtype, _ULPS)) for part in (limit.real, limit.imag))
    return partwise(partial(where, known), joined(*limits), result)


def lerp(start: Bounds, end: Bounds, weight: Bounds) -> Bounds:
    step = sub(end, start)
    from_end = sub(end, mul(step, sub(floats.constant(1, weight), weight)))
    return partwise(hull, add(start, mul(step, weight)), from_end)


def addcmul(arg: Bounds, lhs: Bounds, rhs: Bounds, scale: Bounds) -> Bounds:
    return add(arg, partwise(hull, mul(lhs, mul(rhs, scale)), mul(mul(lhs, scale), rhs), mul(mul(lhs, rhs), scale)))


def multiplied(arg: Bounds, fold: Callable[[str, Tensor], Tensor]) -> Bounds:
    """A product of many factors. `fold` takes the sum, prod, max or min of each result's factors."""
    info = torch.finfo(arg.dtype)
    low, high = (eager.cast(end, torch.complex128) for end in (arg.low, arg.high))
    centre, radius = (low + high) / 2, (high - low).abs() / 2
    size = centre.abs() + radius
    drift = fold("sum", torch.where(radius > 0, radius / size, 0) + 4 * info.eps)
    ordinary = size.masked_fill(size == 0, 1)
    peak, trough = fold("prod", ordinary.clamp(min=1)), fold("prod", ordinary.clamp(max=1))
    unsure = ~(peak < info.max**0.5) | (trough < info.tiny**0.5) | fold("max", arg.nan_mask()) | (drift > 0.5)
    return _around([fold("prod", centre)], fold("prod", size) * drift.expm1(), arg.dtype, unsure)
