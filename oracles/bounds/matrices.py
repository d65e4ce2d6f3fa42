"""Bounds on products of matrices and on attention, from midpoints and radii in float64."""

from collections.abc import Sequence
from math import expm1, inf

import torch
from torch import Tensor

from oracles.bounds.interval import Bounds, either_zero, rearrange, undecided
from oracles.bounds.rounding import cast, rounded
from oracles.matmul_settings import MatmulSettings
from oracles.promotion import NARROW, widened

# cuBLAS may cut a longer sum into pieces, and round each to the operands' dtype.
_NEVER_SPLIT = 32


def _ball(arg: Bounds) -> tuple[Tensor, Tensor, Tensor]:
    """(midpoint, radius, where it may not be finite); the first two are 0 there."""
    low, high = arg.low.double(), arg.high.double()
    wild = ~(low.isfinite() & high.isfinite()) | arg.nan_mask()
    low, high = low.masked_fill(wild, 0), high.masked_fill(wild, 0)
    return low + (high - low) / 2, (high - low) / 2, wild


def _shortened(arg: Bounds, digits: int | None) -> Bounds:
    """A factor that may be cut or rounded to that many significant bits. One that has no more stays exact."""
    if digits is None or arg.dtype is torch.float64:
        return arg
    ends = (end.double().frexp() for end in (arg.low, arg.high))
    low, high = (
        rounding(end.mantissa * 2**digits).ldexp(end.exponent - digits).to(arg.dtype)
        for end, rounding in zip(ends, (torch.floor, torch.ceil), strict=True)
    )
    return Bounds(low, high, arg.nan)


def _product(lhs: Bounds, rhs: Bounds) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of the exact product: midpoint, radius, the sum of its terms' magnitudes, and where it may not be finite."""
    (left, left_radius, left_wild), (right, right_radius, right_wild) = _ball(lhs), _ball(rhs)
    reach = right.abs() + right_radius
    radius = left.abs() @ right_radius + left_radius @ reach
    wild = left_wild.any(-1, keepdim=True) | right_wild.any(-2, keepdim=True)
    return left @ right, radius, (left.abs() + left_radius) @ reach, wild


def _is_whole(arg: Bounds) -> Tensor:
    return (arg.low == arg.high) & (arg.low.frac() == 0)


def _within(middle: Tensor, radius: Tensor, dtype: torch.dtype, unsure: Tensor, skips_rounding: bool = True) -> Bounds:
    result = rounded(Bounds(middle - radius, middle + radius), widened(dtype))
    result = cast(result, dtype, skips_rounding) if dtype in NARROW else result
    return undecided(either_zero(result), (unsure | ~(middle.abs() + radius < torch.finfo(dtype).max / 2)))


def matmul(lhs: Bounds, rhs: Bounds, bias: Bounds | None, skips_rounding: bool, settings: MatmulSettings) -> Bounds:
    """Terms are summed in any order, in Float at least; a narrow product may be rounded before its bias is added."""
    dtype, count = lhs.dtype, lhs.shape[-1]
    if dtype is torch.float32:
        lhs, rhs = _shortened(lhs, settings.digits), _shortened(rhs, settings.digits)
    middle, radius, size, wild = _product(lhs, rhs)
    whole = _is_whole(lhs).all(-1, keepdim=True) & _is_whole(rhs).all(-2, keepdim=True)
    unbiased = middle.abs() + radius
    if bias is not None:
        shift, play, bias_wild = _ball(bias)
        middle, radius, size = middle + shift, radius + play, size + shift.abs() + play
        wild, whole = wild | bias_wild, whole & _is_whole(bias)
    info, wide = torch.finfo(dtype), torch.finfo(widened(dtype))
    wide = info if settings.sums_in_half and dtype is torch.float16 else wide
    roundings = (count + 2) * (2 if dtype is torch.float64 else 1)  # our own float64 product errs too
    error = size * expm1(roundings * wide.eps / 2) + roundings * wide.tiny
    if dtype in NARROW and count > _NEVER_SPLIT:
        error = error + (size + count * info.tiny) * info.eps
    elif dtype in NARROW and bias is not None:
        error = error + (unbiased + error + info.tiny) * (info.eps / 2)
    # A kernel may also flush a subnormal factor, whatever it then multiplies.
    error = error + wide.tiny * (_ball(lhs)[0].abs().sum(-1, keepdim=True) + _ball(rhs)[0].abs().sum(-2, keepdim=True))
    error = error.masked_fill(whole & (size <= 2 / info.eps), 0)
    return _within(middle, radius + error, dtype, wild | ~(size < info.max / 2), skips_rounding)


def _transposed(arg: Bounds) -> Bounds:
    return rearrange(lambda plane: plane.mT, arg)


def _lost(dtype: torch.dtype, settings: MatmulSettings) -> float:
    """torch may scale attention's operands in Float before it multiplies them, and so use all their digits."""
    return 0 if settings.digits is None or dtype is torch.float64 else 2.0 ** (2 - settings.digits)


def attention(
    query: Bounds, key: Bounds, value: Bounds, bias: Bounds, dropout: float, scale: float, settings: MatmulSettings
) -> tuple[Bounds, Bounds]:
    """If no score moves by more than d, no weight moves by more than a factor of exp(2 d)."""
    dtype, (keys, width) = query.dtype, key.shape[-2:]
    info, wide = torch.finfo(dtype), torch.finfo(widened(dtype))
    lost = _lost(dtype, settings)
    scores, radius, size, wild = _product(query, _transposed(key))
    shift, play, bias_wild = _ball(bias)
    left_out = (bias.high == -inf) & ~bias.nan_mask()
    scores, size = scores * scale + shift, size * abs(scale) + shift.abs() + play
    drift = radius * abs(scale) + play + (size + 1) * ((width + 16) * wide.eps + lost)
    drift = drift.masked_fill(left_out, 0).amax(-1, keepdim=True)
    unsure = (wild | (bias_wild & ~left_out) | ~(size < info.max**0.5)).any(-1, keepdim=True)
    unsure = unsure | left_out.expand(scores.shape).all(-1, keepdim=True) | ~(drift < 1)
    scores = scores.masked_fill(left_out, -inf)

    values, spread, value_wild = _ball(value)
    weights, reach = scores.softmax(-1), values.abs() + spread
    # Fused kernels round the weights to the operands' dtype, and small ones to nothing.
    share = (2 * drift).expm1() + (keys + 16) * wide.eps + 2 * info.eps + lost
    middle, radius = weights @ values, weights @ spread + share * (weights @ reach)
    radius = radius + info.tiny * (reach.sum(-2, keepdim=True) * (info.eps if dtype is torch.float16 else 1) + 1)
    if dropout:  # any of the terms may be missing, and the rest are scaled up
        gains, losses = (weights @ (sign * values).clamp(min=0) for sign in (1, -1))
        middle, radius = (gains - losses) / (2 - 2 * dropout), ((gains + losses) / 2 + radius) / (1 - dropout)
    overflows = (value_wild | ~(reach * keys < info.max / 2)).any(-2, keepdim=True)
    output = _within(middle, radius, dtype, unsure | overflows)
    slack = drift + (keys + 16) * wide.eps
    return output, _within(scores.logsumexp(-1), slack[..., 0], widened(dtype), unsure[..., 0])


def attention_gradients(
    operands: Sequence[Bounds], kept: Tensor, dropout: float, scale: float, settings: MatmulSettings
) -> tuple[Bounds, ...]:
    """Each is a `matmul` by the weights or by the scores' gradient, which may be rounded to the operands' dtype."""
    incoming, query, key, value, output, normalizer = operands
    dtype, lost = query.dtype, _lost(query.dtype, settings)
    info, wide = torch.finfo(dtype), torch.finfo(widened(dtype))

    def product(lhs: Bounds, rhs: Bounds) -> tuple[Tensor, Tensor, Tensor]:
        middle, radius, size, wild = _product(lhs, rhs)
        error = size * ((lhs.shape[-1] + 16) * wide.eps + lost) + wide.tiny**0.5  # a subnormal factor may be flushed
        large = [~(each.low.abs().maximum(each.high.abs()).double() < wide.max**0.4) for each in (lhs, rhs)]
        return middle, radius + error, wild | large[0].any(-1, keepdim=True) | large[1].any(-2, keepdim=True)

    scores, radius, unsure = product(query, _transposed(key))
    shift, play, shift_wild = (each[..., None] for each in _ball(normalizer))
    drift = radius * abs(scale) + play + 16 * wide.eps * (shift.abs() + 1)
    weights = (scores * scale - shift).exp().where(kept, 0)
    weights_radius = (weights * drift.expm1()).where(kept, 0) + wide.tiny
    # A kernel multiplies the weights that it leaves out by 0, so whatever is not finite there spreads too.
    unsure = unsure | shift_wild | (kept & ~(drift < 1))

    # Dropout multiplies each weight by 0 or by 1 / (1 - dropout).
    factor, doubt = (0.5 / (1 - dropout),) * 2 if dropout else (1, 0)
    pulls, pulls_radius, pulls_wild = product(incoming, _transposed(value))
    rows, columns = (
        rearrange(lambda plane: plane[..., None, :], incoming),
        rearrange(lambda plane: plane[..., None], output),
    )
    mean, mean_radius, mean_wild = (each[..., 0] for each in product(rows, columns))
    excess = factor * pulls - mean
    excess_radius = (factor + doubt) * pulls_radius + doubt * pulls.abs() + mean_radius
    of_scores = weights * excess, weights * excess_radius + weights_radius * (excess.abs() + excess_radius)
    dropped = factor * weights, doubt * weights + (factor + doubt) * weights_radius

    def stored(middle: Tensor, radius: Tensor, times: float, wild: Tensor) -> Bounds:
        """A kernel may round it before or after it multiplies by `times`."""
        size, least = middle.abs() + radius, info.tiny * (info.eps if dtype is torch.float16 else 1)
        radius = (radius + size * (info.eps + 16 * wide.eps + lost)) * abs(times)
        radius = radius + least * (1 + abs(times)) / (1 - dropout)
        return _within(middle * times, radius, dtype, wild | ~(size < info.max / 2))

    by_scores = stored(*of_scores, scale, unsure | pulls_wild | mean_wild)
    factors = ((by_scores, key), (_transposed(by_scores), query), (_transposed(stored(*dropped, 1, unsure)), incoming))
    return tuple(matmul(lhs, rhs, None, True, settings) for lhs, rhs in factors)
