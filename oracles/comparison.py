"""Holds one tensor against its bounds."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import inf, prod

import torch
from torch import Tensor

from oracles import eager
from oracles.blocks import block_size, blocks, cut
from oracles.bounds.interval import Bounds, bits, plain, rearrange
from oracles.verdict import Problem

DECIDED_WIDTH = 0.002
DECIDED_ULPS = 4


def compare(name: str, actual: object, bounds: Bounds, stride_order: Sequence[int] | None = None) -> Problem | None:
    if not isinstance(actual, Tensor):
        return Problem("dtype", f"{name}: expected a {bounds.dtype} tensor, got {type(actual).__name__}")
    if actual.is_meta or actual.is_nested or actual.layout is not torch.strided:
        kind = "meta" if actual.is_meta else "nested" if actual.is_nested else actual.layout
        return Problem("dtype", f"{name}: expected a dense tensor with values, got a {kind} one")
    if actual.shape != bounds.shape:
        return Problem("shape", f"{name}: expected shape {list(bounds.shape)}, got {list(actual.shape)}")
    if actual.dtype != bounds.dtype:
        return Problem("dtype", f"{name}: expected dtype {bounds.dtype}, got {actual.dtype}")
    if stride_order is not None and not _follows(actual, stride_order):
        return Problem(
            "strides",
            f"{name}: expected stride order {list(stride_order)}, "
            f"got strides {list(actual.stride())} for shape {list(actual.shape)}",
        )
    heading = f"{name} ({actual.dtype}, shape {list(actual.shape)}{', in parts' * actual.is_complex()})"
    return _compare_elements(heading, eager.plain(actual.detach()), plain(bounds))


def _follows(tensor: Tensor, stride_order: Sequence[int]) -> bool:
    """Axes of one element and expanded ones have no place in memory."""
    placed = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1 and tensor.stride(dim)]
    strides = [tensor.stride(dim) for dim in sorted(placed, key=stride_order.__getitem__)]
    return tensor.numel() == 0 or all(inner < outer for inner, outer in pairwise(strides))


def _parts(bounds: Bounds) -> list[tuple[tuple[slice, ...], Bounds]]:
    device = bounds.low.device
    if prod(bounds.shape) <= block_size(device):
        return [((slice(0, None),) * len(bounds.shape), bounds)]
    return [(block, rearrange(partial(cut, block), bounds)) for block in blocks(bounds.shape, device)]


def _compare_elements(heading: str, actual: Tensor, bounds: Bounds) -> Problem | None:
    count, only_nans = 0, True
    misses: dict[str, float] = {}  # each with its distance from the bounds
    for block, part in _parts(bounds):
        values = actual[block].to(part.low.device)
        inside = (values >= part.low) & (values <= part.high)
        if part.nan is not None:
            inside |= part.nan & values.isnan()
        if inside.all():
            continue
        wrong = ~inside
        count += int(wrong.sum())
        only_nans &= bool((values.isnan() | part.low.isnan())[wrong].all())
        distance = torch.maximum(part.low.double() - values.double(), values.double() - part.high.double())
        distance = distance.nan_to_num(inf, inf, inf).clamp(min=0).masked_fill(inside, -1)
        for ranking in (wrong.to(torch.uint8), distance):  # the block's first, and its worst
            local = tuple(int(each) for each in torch.unravel_index(ranking.argmax(), wrong.shape)) if block else ()
            index = [piece.start + offset for piece, offset in zip(block, local, strict=True)]
            text = f"{index}: got {_show(values[local])}, allowed {_allowed(part, local)}"
            misses[text] = float(distance[local])
    if not count:
        return None
    first, worst = next(iter(misses)), max(misses, key=misses.__getitem__)
    return Problem(
        "nan" if only_nans else "values",
        f"{heading}: {count:,} of {actual.numel():,} elements are wrong\n  first at {first}\n  worst at {worst}",
    )


def _show(element: Tensor) -> str:
    """With the digits that tell neighbours in its dtype apart."""
    short = element.is_floating_point() and element.dtype is not torch.float64
    return f"{element.item():.9g}" if short else repr(element.item())


def _allowed(bounds: Bounds, index: tuple[int, ...]) -> str:
    low, high = bounds.low[index], bounds.high[index]
    if low.isnan():
        return "only nan"
    numbers = f"exactly {_show(high)}" if low == high else f"[{_show(low)}, {_show(high)}]"
    return f"{numbers} or nan" if bounds.nan_mask()[index] else numbers


def decided_share(bounds: Bounds) -> float:
    """The share of elements that are exact, or within 0.2% of their value or 4 ULPs. There must be elements."""
    if bounds.is_point and bounds.nan is None:
        return 1.0
    bounds = plain(bounds)
    return sum(int(_decided(part).sum()) for _, part in _parts(bounds)) / prod(bounds.shape)


def _decided(bounds: Bounds) -> Tensor:
    low, high = bounds.low, bounds.high
    tight = low == high
    if low.is_floating_point():
        low, high = (end.double() for end in (low, high))
        tight |= high - low < DECIDED_WIDTH * torch.minimum(low.abs(), high.abs())
        if not tight.all():
            # Magnitudes count up with their bits. Adding rather than subtracting them steps across zero.
            first, last = (bits(end.abs()).long() for end in (bounds.low, bounds.high))
            across = first.clamp(max=DECIDED_ULPS) + last.clamp(max=DECIDED_ULPS)
            tight |= torch.where((low < 0) & (high > 0), across, (last - first).abs()) < DECIDED_ULPS
    return tight if bounds.nan is None else torch.where(bounds.nan, low.isnan(), tight)
