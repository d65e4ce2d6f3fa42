"""The interval type, and the set operations on it."""

from cmath import isfinite
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import copysign, inf, nan

import torch
from torch import Tensor

from oracles import eager
from oracles.promotion import FLOAT8, is_whole

_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, slots=True, eq=False)
class Bounds:
    """Each element is a number from `low` to `high`, where -0 is below +0; or, where `nan` is set, perhaps NaN.

    The ends have the value's own dtype. Where they are NaN, the element is certainly NaN, and `nan` is set.
    Complex ends bound each part, and `nan` stands for both.
    Two shortcuts carry most of the speed: `nan` is None if nothing is NaN, and `high` is `low` if all is exact.
    """

    low: Tensor
    high: Tensor
    nan: Tensor | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Bounds":
        return Bounds(tensor, tensor, nans_in(tensor))

    @property
    def dtype(self) -> torch.dtype:
        return self.low.dtype

    @property
    def shape(self) -> torch.Size:
        return self.low.shape

    @property
    def is_point(self) -> bool:
        return self.low is self.high

    @property
    def ends(self) -> list[Tensor]:
        return [self.low] if self.is_point else [self.low, self.high]

    def nan_mask(self) -> Tensor:
        return self.low.new_zeros((), dtype=torch.bool).expand(self.shape) if self.nan is None else self.nan

    def map_ends(self, function: Callable[[Tensor], Tensor]) -> "Bounds":
        """The image under a function that never decreases and keeps NaN."""
        low = function(self.low)
        return Bounds(low, low if self.is_point else function(self.high), self.nan)

    def or_nan(self, *masks: Tensor | None) -> "Bounds":
        present = [mask for mask in (self.nan, *masks) if mask is not None]
        return Bounds(self.low, self.high, any_of(present).expand(self.shape)) if present else self

    def holds(self, number: float) -> Tensor:
        """Where `number` is inside, minding the sign of a zero."""
        if number != 0:
            return (self.low <= number) & (self.high >= number)
        if copysign(1, number) < 0:
            return self.low.signbit() & (self.high >= 0)
        return (self.low <= 0) & ~self.high.signbit()

    def samples(self, *numbers: float) -> list[Tensor]:
        """The ends, and each of `numbers` where it is inside."""
        found = self.ends
        if not self.is_point:
            for number in numbers:
                if (inside := self.holds(number)).any():
                    found.append(self.low.masked_fill(inside, number))
        return found


def any_of(masks: Iterable[Tensor]) -> Tensor:
    return reduce(torch.logical_or, masks)


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_SAME_WIDTH[tensor.dtype.itemsize])


def all_finite(tensor: Tensor) -> bool:
    """One pass where isfinite takes four. It may say no when the total overflows, which only costs time."""
    return isfinite(tensor.sum().item())


def nans_in(tensor: Tensor) -> Tensor | None:
    if is_whole(tensor.dtype) or (tensor.dtype not in FLOAT8 and all_finite(tensor)):
        return None
    found = tensor.isnan()
    return found if found.any() else None


def rearrange(function: Callable[..., Tensor], *operands: Bounds) -> Bounds:
    """Applies a function that only moves elements."""
    low = function(*(operand.low for operand in operands))
    exact = all(operand.is_point for operand in operands)
    high = low if exact else function(*(operand.high for operand in operands))
    if all(operand.nan is None for operand in operands):
        return Bounds(low, high)
    return Bounds(low, high, function(*(operand.nan_mask() for operand in operands)))


def plain(arg: Bounds) -> Bounds:
    """Bounds on `eager.plain` of the value."""
    ends = arg.map_ends(eager.plain)
    nans = arg.nan[..., None] if arg.nan is not None and arg.dtype.is_complex else arg.nan
    return Bounds(ends.low, ends.high).or_nan(nans)


def span(candidates: Sequence[Tensor]) -> Bounds:
    """The least bounds that hold all the candidates, NaN included."""
    if len(candidates) == 1:
        return Bounds.of(candidates[0])
    low, high = reduce(torch.minimum, candidates), reduce(torch.maximum, candidates)
    if not low.is_floating_point():
        return Bounds(low, high)
    lows = highs = candidates
    if (some_nan := nans_in(low)) is not None:
        lows = [each.nan_to_num(inf, inf, -inf) for each in candidates]
        highs = [each.nan_to_num(-inf, inf, -inf) for each in candidates]
        low, high = reduce(torch.minimum, lows), reduce(torch.maximum, highs)
        all_nan = low > high
        low, high = low.masked_fill(all_nan, nan), high.masked_fill(all_nan, nan)
    # minimum and maximum pick either zero. The least is negative if any is, and the greatest if all are.
    low = low.copysign(reduce(torch.bitwise_or, map(bits, lows)).view(low.dtype))
    high = high.copysign(reduce(torch.bitwise_and, map(bits, highs)).view(low.dtype))
    return Bounds(low, high, some_nan)


def hull(*options: Bounds) -> Bounds:
    return span([end for option in options for end in option.ends]).or_nan(*(option.nan for option in options))


def either_zero(arg: Bounds) -> Bounds:
    """Leaves the sign of a zero open."""
    if not arg.dtype.is_floating_point or all(end.count_nonzero() == end.numel() for end in arg.ends):
        return arg
    return Bounds(-(0.0 - arg.low), arg.high + 0.0, arg.nan)


def undecided(arg: Bounds, mask: Tensor) -> Bounds:
    """Allows any value at all where `mask` is set."""
    if not mask.any():
        return arg
    lowest, highest = eager.limits(arg.dtype)
    result = Bounds(torch.where(mask, lowest, arg.low), torch.where(mask, highest, arg.high))
    return result.or_nan(arg.nan, mask) if arg.dtype.is_floating_point else result


def where(condition: Bounds, chosen: Bounds, other: Bounds) -> Bounds:
    """A condition too close to call takes both branches."""

    def select(mask: Tensor) -> Bounds:
        return rearrange(lambda first, second: torch.where(mask, first, second), chosen, other)

    return select(condition.low) if condition.is_point else hull(select(condition.low), select(condition.high))


def between(low: Tensor, high: Tensor) -> Bounds:
    """Bounds on integers or bools, taking the shortcut if they are exact."""
    return Bounds(low, low if torch.equal(low, high) else high)
