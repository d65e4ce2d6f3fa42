"""From float64 results to bounds in a dtype, and from one dtype to another."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from oracles import eager
from oracles.bounds.interval import Bounds, all_finite, between, bits, undecided
from oracles.promotion import FLOAT8


def outward(exact: Bounds, dtype: torch.dtype) -> Bounds:
    """Rounds the ends away from each other, so that the bounds hold the result both rounded and not.

    An end that `dtype` can represent stays where it is. That is all that makes small integers exact.
    """
    if exact.dtype is dtype:
        return exact
    closest = exact.map_ends(lambda end: end.to(dtype))
    back = closest.map_ends(lambda end: end.to(exact.dtype))
    if exact.is_point and torch.equal(back.low, exact.low):
        return closest
    low = bits(closest.low) - _step_up(closest.low) * (back.low > exact.low)
    high = bits(closest.high) + _step_up(closest.high) * (back.high < exact.high)
    return Bounds(low.view(dtype), high.view(dtype), exact.nan)


def _step_up(tensor: Tensor) -> Tensor:
    """What to add to a float's bits to get the next float above it."""
    return (bits(tensor) >> (8 * tensor.dtype.itemsize - 1)) | 1


def nearest(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Float64 results as IEEE rounds them to `dtype`. Subnormals are left for `rounded`, which lets them flush."""
    if dtype is torch.float64:
        return exact
    return torch.where(exact.abs() < torch.finfo(dtype).tiny, exact, exact.to(dtype))


def rounded(exact: Bounds, dtype: torch.dtype, ulps: int = 0, *, fusable: bool = False) -> Bounds:
    """The result in `dtype` of an op that errs by at most `ulps`, or gives either neighbour, from its exact result.

    A `fusable` result, which is a product, may reach an addition unrounded, and so need not overflow.
    """
    info = torch.finfo(dtype)
    low, high = exact.low, exact.high
    if ulps:
        # One more for the rounding that tables of errors leave out; doubled where our own result errs as much.
        ulps = (ulps + 1) * (2 if dtype is torch.float64 else 1)
        low, high = low * (1 - low.sign() * (ulps * info.eps)), high * (1 + high.sign() * (ulps * info.eps))
    result = outward(Bounds(low, high, exact.nan), dtype)
    if result.is_point or low.numel() == 0:
        return result
    if not fusable and dtype is not torch.float64 and not all_finite(result.high - result.low):
        overflow = info.max * (1 + info.eps)
        result = Bounds(
            result.low.masked_fill(low > overflow, inf), result.high.masked_fill(high < -overflow, -inf), exact.nan
        )
    if torch.minimum(result.low.abs().amin(), result.high.abs().amin()) >= info.tiny:
        return result
    return _underflowed(result, ulps)


def _underflowed(result: Bounds, ulps: int) -> Bounds:
    """An inexact subnormal may be flushed to zero, and its error is whole steps, no longer a share of its value."""
    info = torch.finfo(result.dtype)
    low, high, inexact = result.low, result.high, (result.low != result.high) | (ulps > 0)
    small_low, small_high = (inexact & (end != 0) & (end.abs() < info.tiny) for end in (low, high))
    slack = ulps * info.tiny * info.eps
    return Bounds(
        torch.where(small_low, torch.where(low > 0, 0.0, low - slack), low),
        torch.where(small_high, torch.where(high < 0, -0.0, high + slack), high),
        result.nan,
    )


def widened_by(arg: Bounds, slack: Tensor) -> Bounds:
    """With each end moved outward by a float64 `slack`. Infinities stay."""
    slack = slack.nan_to_num(0)
    low, high = (end.double() for end in (arg.low, arg.high))
    return outward(Bounds(low - slack, high.where(slack == 0, high + slack), arg.nan), arg.dtype)


def off_by(arg: Bounds, ulps: Tensor | float) -> Bounds:
    """With each end moved outward by a share of itself."""
    low, high, share = arg.low.double(), arg.high.double(), ulps * torch.finfo(arg.dtype).eps
    return outward(Bounds(low * (1 - low.sign() * share), high * (1 + high.sign() * share), arg.nan), arg.dtype)


def flushed(arg: Bounds) -> Bounds:
    """A subnormal may be the zero of its sign."""
    tiny = torch.finfo(arg.dtype).tiny
    falls, rises = (arg.low > 0) & (arg.low < tiny), (arg.high < 0) & (arg.high > -tiny)
    if not (falls | rises).any():
        return arg
    return replace(arg, low=arg.low.masked_fill(falls, 0.0), high=arg.high.masked_fill(rises, -0.0))


def or_left_over(result: Bounds, operand: Bounds) -> Bounds:
    """An op that takes a subnormal operand for zero may hand it on, with either sign, where zero is due."""
    tiny = torch.finfo(operand.dtype).tiny
    low, high = (end.abs().where(end.abs() < tiny, 0) for end in (operand.low, operand.high))
    size = torch.maximum(low, high)
    if not size.any():
        return result
    due = (size > 0) & (result.low <= 0) & (result.high >= 0)
    low, high = torch.minimum(result.low, -size), torch.maximum(result.high, size)
    return Bounds(low.where(due, result.low), high.where(due, result.high), result.nan)


def neighbours(closest: Tensor, exact: Tensor) -> list[Tensor]:
    """Float64 values on both sides of the real result that was rounded to `closest`."""
    if exact.all():
        return [closest]
    targets = (torch.full_like(closest, size).copysign(closest) for size in (0, inf))
    return [torch.where(exact, closest, closest.nextafter(target)) for target in targets]


def cast(arg: Bounds, dtype: torch.dtype, skips_rounding: bool) -> Bounds:
    """Between real dtypes."""
    if arg.dtype in FLOAT8:
        arg = arg.map_ends(Tensor.float)
    if dtype in FLOAT8:
        return _to_float8(arg, dtype, skips_rounding)
    if dtype is torch.bool:
        nonzero, zero = (arg.low != 0) | (arg.high != 0), (arg.low <= 0) & (arg.high >= 0)
        return between(~zero, nonzero if arg.nan is None else nonzero | arg.nan)
    if dtype.is_floating_point:
        if skips_rounding and dtype is not torch.float64:
            return outward(arg.map_ends(Tensor.double), dtype)
        result = arg.map_ends(lambda end: eager.cast(end, dtype))
        return _or_rounded_once(result, arg) if arg.dtype is torch.float64 and dtype.itemsize == 2 else result
    info = torch.iinfo(dtype)
    if arg.dtype.is_floating_point:
        whole = arg.map_ends(lambda end: end.double().trunc())
        fits = (whole.low >= float(info.min)) & (whole.high < float(info.max + 1)) & ~arg.nan_mask()
        low, high = (end.masked_fill(~fits, 0).to(dtype) for end in (whole.low, whole.high))
        return undecided(between(low, high), ~fits)
    result = arg.map_ends(lambda end: end.to(dtype))
    if arg.is_point or torch.promote_types(arg.dtype, dtype) is dtype:
        return result
    return undecided(result, (arg.low != arg.high) & ((arg.low.long() < info.min) | (arg.high.long() > info.max)))


def _or_rounded_once(twice: Bounds, doubles: Bounds) -> Bounds:
    """Torch takes a Double to 16 bits through Float, and nvFuser directly. They differ where that Float is a tie."""
    # Of the two Floats around a Double, the odd one is no tie, and rounds as the Double does.
    once = doubles.map_ends(lambda end: _odd(outward(Bounds(end, end), torch.float32)).to(twice.dtype))
    falls, rises = once.low < twice.low, once.high > twice.high
    if not (falls | rises).any():
        return twice
    return Bounds(torch.where(falls, once.low, twice.low), torch.where(rises, once.high, twice.high), twice.nan)


def _odd(around: Bounds) -> Tensor:
    return torch.where(bits(around.low) & 1 == 1, around.low, around.high)


def _to_float8(arg: Bounds, dtype: torch.dtype, skips_rounding: bool) -> Bounds:
    """What is too large may stop at the largest number, as in nvFuser, or overflow: to NaN if there is no infinity."""
    largest = torch.finfo(dtype).max
    wide = cast(arg, torch.float32, skips_rounding)
    stopped = wide.map_ends(lambda end: end.clamp(-largest, largest))
    result = outward(stopped, dtype) if skips_rounding else stopped.map_ends(lambda end: end.to(dtype))
    falls, rises = wide.low < -largest, wide.high > largest
    if not (falls | rises).any():
        return result
    if dtype is torch.float8_e4m3fn:
        return result.or_nan(falls | rises)
    low, high = result.low.float().masked_fill(falls, -inf), result.high.float().masked_fill(rises, inf)
    return Bounds(low.to(dtype), high.to(dtype), result.nan)
