"""The oracle's pointwise ops, one row each: how the op is typed, computed and bounded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from oracles import eager
from oracles.bounds import complexes, exact, floats
from oracles.bounds.interval import Bounds, either_zero
from oracles.eager import Function
from oracles.promotion import Rule

Enclosure = Callable[..., Bounds]


@dataclass(frozen=True)
class Row:
    rule: Rule
    eager: Function
    on_floats: Enclosure | None  # None if the op takes no floats
    on_integers: Enclosure
    name: str = ""  # its key in POINTWISE


def _row(
    rule: Rule,
    function: Function,
    on_floats: Enclosure | None = None,
    *,
    monotonic: bool = False,
    unspecified: Function | None = None,
) -> Row:
    """The keywords describe the op on integers; see `exact.integers`."""
    on_integers = partial(exact.integers, function, monotonic=monotonic, unspecified=unspecified)
    return Row(rule, function, on_floats, on_integers)


def _library(function: Function, ulps: int, *turns: float) -> Row:
    """`ulps` is the larger of the CUDA C++ Programming Guide's maximum errors for Float and for Double.

    `turns` are the points where the function turns, jumps, or enters or leaves its domain.
    """
    return _row(Rule.FLOATING, function, partial(floats.library, function, ulps, turns))


def _ordering(rule: Rule, function: Function, bounds: Enclosure) -> Row:
    return Row(rule, function, bounds, bounds)


def _rounding(function: Function) -> Row:
    return _ordering(Rule.KEEP, function, lambda arg: arg.map_ends(function))


def _classifying(rule: Rule, function: Function) -> Row:
    return _row(rule, function, partial(floats.classify, function), monotonic=True)


def _remainder(lhs: Bounds, rhs: Bounds) -> Bounds:
    return either_zero(floats.modulo(eager.remainder, lhs, rhs))


def _erfcinv(arg: Bounds) -> Bounds:
    return either_zero(floats.library(eager.erfcinv, 6, (*floats.ZEROS, 2), arg))


_SIGMOID_ULPS = 4  # exp, an addition and a division
_WAVE_ULPS = 4  # CUDA's sin and cos err by 2, but torch's CPU kernels may be SLEEF's 3.5-ULP ones

_ROWS = {
    "acos": _library(torch.acos, 2, -1, 1),
    "acosh": _library(torch.acosh, 4, 1),
    "asin": _library(torch.asin, 2, -1, 1),
    "asinh": _library(torch.asinh, 3),
    "atan": _library(torch.atan, 2),
    "atanh": _library(torch.atanh, 3, -1, 1),
    "cosh": _library(eager.cosh, 2, 0),
    "sinh": _library(eager.sinh, 3),
    "tanh": _library(torch.tanh, 2),
    "erf": _library(torch.erf, 2),
    "erfc": _library(torch.erfc, 5),
    "erfinv": _library(eager.erfinv, 5, -1, 1),
    "erfcinv": _row(Rule.FLOATING, eager.erfcinv, _erfcinv),
    "lgamma": _row(Rule.FLOATING, torch.lgamma, partial(floats.lgamma, 6)),
    "nextafter": _row(Rule.FLOATING, torch.nextafter, floats.nextafter),
    "exp": _library(torch.exp, 2),
    "exp2": _library(torch.exp2, 2),
    "expm1": _library(torch.expm1, 1),
    "log": _library(torch.log, 1, *floats.ZEROS),
    "log10": _library(torch.log10, 2, *floats.ZEROS),
    "log1p": _library(eager.log1p, 1, -1),
    "log2": _library(torch.log2, 1, *floats.ZEROS),
    "rsqrt": _library(torch.rsqrt, 2, *floats.ZEROS),
    "sigmoid": _library(eager.sigmoid, _SIGMOID_ULPS),
    "sin": _row(Rule.FLOATING, torch.sin, partial(floats.wave, torch.sin, torch.cos, _WAVE_ULPS)),
    "cos": _row(Rule.FLOATING, torch.cos, partial(floats.wave, torch.cos, lambda angle: -angle.sin(), _WAVE_ULPS)),
    "tan": _row(Rule.FLOATING, torch.tan, partial(floats.tan, 4)),
    "atan2": _row(Rule.FLOATING, torch.atan2, partial(floats.atan2, 3)),
    "pow": _row(Rule.ARITHMETIC, torch.pow, partial(floats.power, 4)),
    "silu": _row(Rule.KEEP_FLOATING, torch.nn.functional.silu, partial(floats.silu, _SIGMOID_ULPS)),
    "sqrt": _row(Rule.FLOATING, torch.sqrt, floats.sqrt),
    "reciprocal": _row(Rule.FLOATING, torch.reciprocal, floats.reciprocal),
    "truediv": _row(Rule.FLOATING, torch.div, floats.div),
    "lerp": _row(Rule.FLOATING, torch.lerp, floats.lerp),
    "neg": _row(Rule.ARITHMETIC, torch.neg, floats.neg, monotonic=True),
    "add": _row(Rule.ARITHMETIC, torch.add, floats.add, monotonic=True),
    "sub": _row(Rule.ARITHMETIC, torch.sub, floats.sub, monotonic=True),
    "mul": _row(Rule.ARITHMETIC, torch.mul, floats.mul, monotonic=True),
    "addcmul": _row(Rule.ARITHMETIC, eager.addcmul, floats.addcmul),
    "div": _row(Rule.ARITHMETIC, eager.div, floats.div, unspecified=exact.by_zero),
    "mod": _row(Rule.ARITHMETIC, eager.fmod, unspecified=exact.by_zero),
    "fmod": _row(Rule.ARITHMETIC, eager.fmod, partial(floats.modulo, eager.fmod), unspecified=exact.by_zero),
    "remainder": _row(Rule.ARITHMETIC, eager.remainder, _remainder, unspecified=exact.by_zero),
    "real": _ordering(Rule.KEEP, torch.real, lambda arg: arg),
    "imag": _ordering(Rule.KEEP, eager.imag, lambda arg: Bounds.of(torch.zeros_like(arg.low))),
    "isreal": _classifying(Rule.PREDICATE, torch.isreal),
    "complex": _row(Rule.FLOATING, torch.complex, complexes.joined),
    "abs": _row(Rule.KEEP, torch.abs, floats.absolute),
    "frac": _row(Rule.KEEP, eager.frac, floats.frac),
    "ceil": _rounding(torch.ceil),
    "floor": _rounding(torch.floor),
    "round": _rounding(torch.round),
    "trunc": _rounding(torch.trunc),
    "sign": _classifying(Rule.KEEP, eager.sign),
    "isfinite": _classifying(Rule.PREDICATE, torch.isfinite),
    "isinf": _classifying(Rule.PREDICATE, torch.isinf),
    "isnan": _classifying(Rule.PREDICATE, torch.isnan),
    "isneginf": _classifying(Rule.PREDICATE, torch.isneginf),
    "isposinf": _classifying(Rule.PREDICATE, torch.isposinf),
    "signbit": _row(Rule.PREDICATE, torch.signbit, floats.signbit, monotonic=True),
    "eq": _ordering(Rule.PREDICATE, torch.eq, exact.eq),
    "ne": _ordering(Rule.PREDICATE, torch.ne, exact.ne),
    "lt": _ordering(Rule.PREDICATE, torch.lt, exact.lt),
    "le": _ordering(Rule.PREDICATE, torch.le, exact.le),
    "gt": _ordering(Rule.PREDICATE, torch.gt, exact.gt),
    "ge": _ordering(Rule.PREDICATE, torch.ge, exact.ge),
    "maximum": _ordering(Rule.ARITHMETIC, torch.maximum, exact.maximum),
    "minimum": _ordering(Rule.ARITHMETIC, torch.minimum, exact.minimum),
    "relu": _ordering(Rule.KEEP, torch.relu, exact.relu),
    "clamp": _ordering(Rule.FIRST, eager.clamp, exact.clamp),
    "threshold": _ordering(Rule.FIRST, eager.threshold, exact.threshold),
    "bitwise_not": _row(Rule.KEEP, torch.bitwise_not, monotonic=True),
    "bitwise_and": _row(Rule.KEEP, torch.bitwise_and),
    "bitwise_or": _row(Rule.KEEP, torch.bitwise_or),
    "bitwise_xor": _row(Rule.KEEP, torch.bitwise_xor),
    "bitwise_left_shift": _row(Rule.KEEP, torch.bitwise_left_shift, unspecified=exact.oversized_shift),
    "bitwise_right_shift": _row(Rule.KEEP, torch.bitwise_right_shift, unspecified=exact.oversized_shift),
    "logical_right_shift": _row(Rule.KEEP, eager.logical_right_shift, unspecified=exact.oversized_shift),
    "gcd": _row(Rule.KEEP, eager.gcd),
    "logical_not": _row(Rule.LOGICAL, torch.logical_not),
    "logical_and": _row(Rule.LOGICAL, torch.logical_and),
    "logical_or": _row(Rule.LOGICAL, torch.logical_or),
}
POINTWISE = {name: replace(row, name=name) for name, row in _ROWS.items()}


def _analytic(function: Function, **keywords: float) -> tuple[Function, Enclosure]:
    return function, partial(complexes.analytic, function, **keywords)


_EXP_REACH = 40  # twice as far, an exponential inside the formula overflows Float

# The ops that take complex operands: how each is computed, and bounded.
ON_COMPLEX: dict[str, tuple[Function, Enclosure]] = {
    **{op: _analytic(getattr(torch, op)) for op in ("sqrt", "rsqrt", "reciprocal", "div")},
    **{
        op: _analytic(getattr(torch, op), floor=1)
        for op in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "log", "log10", "log1p", "log2")
    },
    **{
        op: _analytic(getattr(torch, op), reach=_EXP_REACH)
        for op in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "exp", "exp2", "sigmoid", "pow")
    },
    "expm1": _analytic(torch.expm1, reach=_EXP_REACH, floor=1),
    "silu": _analytic(lambda arg: arg * arg.sigmoid(), reach=_EXP_REACH),
    "truediv": _analytic(torch.div),
    "neg": (torch.neg, lambda arg: complexes.partwise(lambda part: either_zero(floats.neg(part)), arg)),
    "abs": (torch.abs, complexes.absolute),
    "real": (torch.real, lambda arg: complexes.parts(arg)[0]),
    "imag": (torch.imag, lambda arg: complexes.parts(arg)[1]),
    "isreal": (torch.isreal, complexes.isreal),
    **{test.__name__: (test, partial(complexes.classify, test)) for test in (torch.isfinite, torch.isinf, torch.isnan)},
    "add": (torch.add, complexes.add),
    "sub": (torch.sub, complexes.sub),
    "mul": (torch.mul, complexes.mul),
    "eq": (torch.eq, complexes.eq),
    "ne": (torch.ne, complexes.ne),
    "lerp": (torch.lerp, complexes.lerp),
    "addcmul": (eager.addcmul, complexes.addcmul),
}


def row_for(op: str, dtype: torch.dtype) -> Row:
    """The row for operands of `dtype`."""
    if not dtype.is_complex:
        return POINTWISE[op]
    return replace(POINTWISE[op], eager=ON_COMPLEX[op][0], on_floats=ON_COMPLEX[op][1])


# For a real product that reaches no addition.
ROUNDED_PRODUCT = replace(POINTWISE["mul"], on_floats=partial(floats.mul, fusable=False))
