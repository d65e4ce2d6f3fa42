"""Bounds on the ops whose operands decide where elements go: sorting and scattering."""

from math import inf

import torch
from torch import Tensor

from oracles.bounds.interval import Bounds, between, either_zero, nans_in, rearrange, undecided
from oracles.eager import with_plain_nans


def sort(arg: Bounds, count: int, descending: bool, stable: bool, ordered: bool) -> tuple[Bounds, Bounds]:
    """Along the last axis, with NaN as the greatest. The n-th value lies between the n-th low end and high end."""
    low, order = with_plain_nans(arg.low).sort(stable=True, dim=-1, descending=descending)
    high = low if arg.is_point else with_plain_nans(arg.high).sort(dim=-1, descending=descending).values
    vague = (arg.nan_mask() & ~arg.low.isnan()).any(-1, keepdim=True).expand(arg.shape)
    values = undecided(either_zero(Bounds(low, high, nans_in(low))), vague)

    sure = _stands_alone(low, arg.high.gather(-1, order), descending)
    if stable:
        sure = sure | ((arg.low == arg.high) | arg.low.isnan()).all(-1, keepdim=True)
    sure, last = sure & ~vague, arg.shape[-1] - 1
    indices = between(order.masked_fill(~sure, 0), order.masked_fill(~sure, last))
    values, indices = (rearrange(lambda plane: plane[..., :count], each) for each in (values, indices))
    return (values, indices) if ordered or count == 1 else (_in_any_order(values), _in_any_order(indices))


def _stands_alone(low: Tensor, high: Tensor, descending: bool) -> Tensor:
    """Where an interval, of those sorted by their low ends, meets no other."""
    if descending:
        return _stands_alone(low.flip(-1), high.flip(-1), False).flip(-1)
    reach = high.cummax(-1).values[..., :-1]
    gaps = (reach < low[..., 1:]) | (low[..., 1:].isnan() & ~reach.isnan())
    edge = torch.ones_like(low[..., :1], dtype=torch.bool)
    return torch.cat([edge, gaps], -1) & torch.cat([gaps, edge], -1)


def _in_any_order(arg: Bounds) -> Bounds:
    low, high = arg.low, arg.high
    if arg.nan is not None:
        low, high = (end.nan_to_num(inf, inf, -inf) for end in (low, high))
    ends = (low.amin(-1, keepdim=True).expand(arg.shape), high.amax(-1, keepdim=True).expand(arg.shape))
    return either_zero(Bounds(*ends)).or_nan(None if arg.nan is None else arg.nan.any(-1, keepdim=True))


def scatter(index: Bounds, dim: int, arg: Bounds, src: Bounds) -> Bounds:
    """Of several values for one element any may win; and a position that is not certain may hit anything."""
    places = index.low.clamp(0, arg.shape[dim] - 1)
    result = rearrange(lambda base, values: base.contiguous().scatter(dim, places, values), arg, src)
    hits = places.new_zeros(arg.shape).scatter_add(dim, places, torch.ones_like(places))
    alike = all(plane.stride(dim) == 0 for plane in (src.low, src.high, src.nan_mask()))
    return undecided(result, ((hits > 1) & (not alike)) | (index.low != index.high).any())
