"""Bounds that also hold what a floating-point op gives once it is rewritten together with its neighbours.

Each op is allowed its share of the error that rewriting moves about, so no rule needs to know the rewrite. Small whole
numbers stay exact under addition and multiplication, as they are in any order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, sqrt

import torch
from torch import Tensor

from oracles.bounds import complexes
from oracles.bounds.interval import Bounds, any_of, either_zero, undecided
from oracles.bounds.rounding import off_by, widened_by

_ULPS = 2  # what a product or a quotient gains from being regrouped


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Sum(Bounds):
    """A result of additions, with what is needed of its terms to bound another grouping of them."""

    mass: Tensor  # the total of their magnitudes
    fractions: Tensor  # how many may not be whole
    terms: int  # the most that an element has


def _as_sum(arg: Bounds) -> Sum:
    if isinstance(arg, Sum):
        return arg
    return Sum(arg.low, arg.high, arg.nan, mass=_size(arg), fractions=(~_is_whole(arg)).double(), terms=1)


def _size(arg: Bounds) -> Tensor:
    """The largest finite magnitude at an end, of either part."""
    if arg.dtype.is_complex:
        return torch.maximum(*map(_size, complexes.parts(arg)))
    low, high = (end.double().abs().nan_to_num(0, 0) for end in (arg.low, arg.high))
    return torch.maximum(low, high)


def _is_whole(arg: Bounds) -> Tensor:
    if arg.dtype.is_complex:
        return torch.logical_and(*map(_is_whole, complexes.parts(arg)))
    return (arg.low == arg.high) & (arg.low.frac() == 0)


def _each_part(function: Callable[[Bounds], Bounds], arg: Bounds) -> Bounds:
    return complexes.partwise(function, arg) if arg.dtype.is_complex else function(arg)


def _with_terms(result: Bounds, combine: Callable[..., Tensor], parts: Sequence[Sum], terms: int) -> Sum:
    mass, fractions = combine(*(part.mass for part in parts)), combine(*(part.fractions for part in parts))
    return Sum(result.low, result.high, result.nan, mass=mass, fractions=fractions, terms=terms)


def moved(result: Bounds, function: Callable[..., Tensor], operands: Sequence[Bounds]) -> Bounds:
    """`result`, which `function` made by moving elements, with the terms behind them."""
    if not any(isinstance(operand, Sum) for operand in operands):
        return result
    parts = list(map(_as_sum, operands))
    return _with_terms(result, function, parts, max(part.terms for part in parts))


def summed(result: Bounds, add: Callable[..., Tensor], operands: Sequence[Bounds], each: int = 1) -> Bounds:
    """`result`, for which `add` added `each` elements of every operand, in any grouping of all terms so far."""
    info, parts = torch.finfo(result.dtype), list(map(_as_sum, operands))
    total = _with_terms(result, add, parts, each * sum(part.terms for part in parts))
    # x + 0 may become x, whose zero has another sign.
    result = _each_part(either_zero, result)
    if any(isinstance(operand, Sum) for operand in operands):
        exact = (total.fractions == 0) & (total.mass <= 2 / info.eps)
        roundings = min(total.terms, 4 * sqrt(total.terms))
        slack = (total.mass * (roundings * info.eps / 2)).masked_fill(exact, 0)
        result = _each_part(lambda part: undecided(widened_by(part, slack), total.mass > info.max), result)
    return Sum(result.low, result.high, result.nan, mass=total.mass, fractions=total.fractions, terms=total.terms)


def _rounded_again(result: Bounds, ulps: Tensor | float, operands: Sequence[Bounds]) -> Bounds:
    """A value that overflows or underflows may never be computed, as in log(exp(x)): it is only large, or small."""
    info = torch.finfo(result.dtype)
    result = off_by(result, ulps)
    ordinary = ~any_of((each.low == each.high) & ((each.low == 0) | each.low.isinf()) for each in operands)
    low = result.low.masked_fill(ordinary & (result.low == inf), info.max)
    high = result.high.masked_fill(ordinary & (result.high == -inf), -info.max)
    low = low.masked_fill(ordinary & (low == 0) & low.signbit() & (high == 0), -info.tiny)
    high = high.masked_fill(ordinary & (high == 0) & ~high.signbit() & (result.low == 0), info.tiny)
    return Bounds(low, high, result.nan)


def _sum(result: Bounds, *operands: Bounds) -> Bounds:
    return summed(result, torch.add, operands)


def _negation(result: Bounds, arg: Bounds) -> Bounds:
    return moved(result, lambda plane: plane, [arg])


def _product(result: Bounds, lhs: Bounds, rhs: Bounds) -> Bounds:
    exact = _is_whole(lhs) & _is_whole(rhs) & (_size(result) <= 2 / torch.finfo(result.dtype).eps)
    loose = _rounded_again(result, _ULPS, (lhs, rhs))
    return Bounds(result.low.where(exact, loose.low), result.high.where(exact, loose.high), result.nan)


def _complex_product(result: Bounds, lhs: Bounds, rhs: Bounds) -> Bounds:
    """Each part is a sum of two products, and may be all cancellation."""
    eps, mass = torch.finfo(result.dtype).eps, 2 * _size(lhs) * _size(rhs)
    slack = (mass * (_ULPS * eps)).masked_fill(_is_whole(lhs) & _is_whole(rhs) & (mass <= 2 / eps), 0)
    return complexes.partwise(lambda part: widened_by(part, slack), result)


def _quotient(result: Bounds, *operands: Bounds) -> Bounds:
    """An extreme operand may overflow in a reciprocal, or in the product of two divisors."""
    info, sizes = torch.finfo(result.dtype), list(map(_size, operands))
    extreme = any_of([*(size > sqrt(info.max) for size in sizes), (sizes[-1] > 0) & (sizes[-1] < sqrt(info.tiny))])
    return undecided(_rounded_again(result, _ULPS, operands), extreme)


def _exponential(result: Bounds, arg: Bounds) -> Bounds:
    """exp(a) * exp(b) may become exp(a + b), which rounds the exponent."""
    return _rounded_again(result, _size(arg).clamp(max=1000), [arg])


def _power(result: Bounds, *operands: Bounds) -> Bounds:
    return _rounded_again(result, _ULPS, operands)


_LINEAR: dict[str, Callable[..., Bounds]] = {"add": _sum, "sub": _sum, "neg": _negation}
# The usual bounds of other complex ops are wide enough.
_ON_COMPLEX: dict[str, Callable[..., Bounds]] = {**_LINEAR, "mul": _complex_product}
_ON_REALS: dict[str, Callable[..., Bounds]] = {
    **_LINEAR,
    "mul": _product,
    **dict.fromkeys(("div", "truediv", "reciprocal"), _quotient),
    "exp": _exponential,
    **dict.fromkeys(("pow", "sqrt"), _power),
}


def pointwise(op: str, result: Bounds, operands: Sequence[Bounds]) -> Bounds:
    """From an op's usual bounds, the looser ones."""
    rule = (_ON_COMPLEX if result.dtype.is_complex else _ON_REALS).get(op)
    return rule(result, *operands) if rule else result
