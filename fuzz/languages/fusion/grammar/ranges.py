"""Where a value's elements lie: roughly, to keep operands in their domains, and for certain, to keep indices safe."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from statistics import NormalDist
from typing import Any, NamedTuple

from corpus.case import Values
from fuser.ir import DataType, Family, Kind, Number, Op, ScalarType, Type, Typing


class Range(NamedTuple):
    low: float
    high: float
    whole: bool = False  # holds whole numbers only
    sure: bool = False  # the bounds are proven, which is tracked for integers and bools only

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def inside(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


_FAR = 1e30
_UNKNOWN = Range(-4, 4)
_EITHER = Range(0, 1, whole=True, sure=True)
_ZERO = Range(0, 0, whole=True, sure=True)

# Their results hold only elements of their first operand.
_MOVES = (Family.CAST, Family.IDENTITY, Family.BROADCAST, Family.RESHAPE, Family.PERMUTE, Family.SLICE, Family.GATHER)
# Python's versions of the ops that neither the op table nor the math module has one of.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "silu": lambda x: x * (1 + math.tanh(x / 2)) / 2,
    "erfinv": lambda x: NormalDist().inv_cdf((x + 1) / 2) / math.sqrt(2),
    "erfcinv": lambda x: -NormalDist().inv_cdf(x / 2) / math.sqrt(2),
    "signbit": lambda x: x < 0,
    "bitwise_not": lambda x: -1 - x,
    "bitwise_left_shift": lambda x, count: x * 2.0**count,
    "bitwise_right_shift": lambda x, count: x // 2.0**count,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, lhs, rhs, scale: x + lhs * rhs * scale,
    "threshold": lambda x, threshold, value: value if x <= threshold else x,
}
# Ops whose extremes lie at their operands' bounds or at zero, so that trying those points is a proof.
_PROVEN_AT_CORNERS = frozenset({"add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "clamp"})


def of_number(number: Number | complex) -> Range:
    if isinstance(number, complex):
        return hull([of_number(number.real), of_number(number.imag)])
    if isinstance(number, float):
        return Range(number, number, number.is_integer()) if abs(number) < _FAR else _UNKNOWN
    return Range(int(number), int(number), whole=True, sure=True)


def of_values(values: Values, dtype: DataType) -> Range:
    if values.kind == "constant":
        found = of_number(values.low)
    elif values.kind == "normal":
        found = Range(values.low - 3.5 * values.high, values.low + 3.5 * values.high)
    else:
        whole = values.kind != "uniform"
        found = Range(values.low, values.high, whole, sure=whole)
    return cast(found._replace(sure=found.sure and not values.special), dtype)


def hull(ranges: Sequence[Range]) -> Range:
    lows, highs, wholes, sures = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), all(wholes), all(sures))


def cast(found: Range, dtype: DataType) -> Range:
    low, high = min(max(found.low, -_FAR), _FAR), max(min(found.high, _FAR), -_FAR)
    if dtype.kind >= Kind.FLOAT:
        return Range(low, high, found.whole)
    if dtype.kind is Kind.BOOL:
        if low > 0 or high < 0 or low == high or (low < 0 and not found.whole):
            return Range(int(low != 0), int(low != 0), whole=True, sure=found.sure)
        return _EITHER
    fits = dtype.lowest <= low and high <= dtype.highest
    if not fits and dtype.itemsize < 4:  # it wraps, as narrow integers often do
        return Range(dtype.lowest, dtype.highest, whole=True)
    return Range(int(low), int(high), whole=True, sure=found.sure and fits)


def estimate(op: Op, args: Sequence[Any], shape: Sequence[int], results: Sequence[Type]) -> list[Range]:
    """The ranges of `op`'s results. `args` has ranges in place of values; `shape` is the first argument's."""
    result = results[0]
    if isinstance(result, ScalarType) and result.value is not None:
        return [of_number(result.value)]
    count = math.prod(shape) // max(math.prod(result.shape), 1)  # of the elements that a reduction combines
    if op.name == "sdpfa_fwd":
        return [args[2]._replace(whole=False), Range(-4, 8), *[Range(0, 1, whole=True)] * 2]
    if op.name == "sdpfa_bwd":
        return [Range(-4, 4)] * 3
    first = cast(_first_result(op, args, shape or [1], count, result), result.dtype)
    if op.name == "welford":
        return [args[0]._replace(whole=False), Range(0, first.high * count), Range(count, count, whole=True)]
    if op.name in ("topk", "argsort"):
        return [first, Range(0, max((shape or [1])[args[-3]] - 1, 0), whole=True, sure=True)][-len(results) :]
    return [first, args[0]._replace(whole=False)] if op.name == "var_mean" else [first]


def _first_result(op: Op, args: Sequence[Any], shape: Sequence[int], count: int, result: Type) -> Range:
    if op.family is Family.POINTWISE:
        return _pointwise(op, args, result.dtype)
    if op.family in _MOVES or op.name in ("topk", "argsort"):
        return Range(*args[0])
    if op.family is Family.REDUCTION:
        return _reduction(op.name, cast(args[0], result.dtype), count)
    if op.family is Family.SCAN:
        return hull([args[0], _reduction(op.name.removeprefix("cum"), args[0], shape[args[1]]), args[2] or args[0]])
    if op.name in ("pad", "scatter", "scatter_max", "scatter_min"):
        return hull([args[0], cast(args[2] or _ZERO, result.dtype)])
    if op.name == "cat":
        found = hull(args[0])
        return found._replace(sure=found.sure and not args[2])  # manual padding adds its operands
    if op.family is Family.MASK:
        return hull([args[0], _ZERO])
    if op.name == "embedding_fwd":
        return args[1] if args[3] is None else hull([args[1], _ZERO])._replace(whole=False)
    if op.name in ("index_put_accumulate", "scatter_add", "scatter_prod"):
        terms = hull([args[0], cast(args[2], result.dtype)])
        return hull([args[0], _reduction("prod" if op.name == "scatter_prod" else "sum", terms, 3)])
    if op.name in ("uniform", "normal", "rand_like", "randn_like"):
        first, second = (_ZERO, of_number(1)) if op.name.endswith("_like") else args[:2]
        normal = op.name in ("normal", "randn_like")
        return Range(first.low - 3.5 * second.high * normal, first.high + 3.5 * second.high if normal else second.high)
    if op.name in ("matmul", "linear"):
        size = args[0].magnitude * args[1].magnitude * math.sqrt(shape[-1])
        return Range(-size, size, all(each.whole for each in args if each))
    if op.name == "full":
        return Range(*args[1])
    if op.name == "iota":
        start, step, last = args[1] or _ZERO, args[2] or of_number(1), max(result.shape[0] - 1, 0)
        low, high = start.low + min(step.low * last, 0), start.high + max(step.high * last, 0)
        return hull([start, step])._replace(low=low, high=high)
    raise NotImplementedError(f"{op.name}: the grammar has no rule for the range of its elements")


def _reduction(name: str, operand: Range, count: int) -> Range:
    low, high = operand.low, operand.high
    middle, radius = (low + high) / 2, (high - low) / 2
    if name in ("max", "min"):
        # The extreme of many elements lies near the operand's bound.
        inward = 2 * radius * (1 - min(1, 4 / max(count, 1)))
        low, high = (low + inward, high) if name == "max" else (low, high - inward)
        return Range(math.floor(low), math.ceil(high), whole=True) if operand.whole else Range(low, high)
    if name == "sum":
        spread = radius * min(count, 2 * math.sqrt(count))
        return Range(middle * count - spread, middle * count + spread, operand.whole)
    if name == "prod":
        typical = max(abs(middle), radius / 2, 1 / _FAR)
        largest = max(operand.magnitude, 1) * math.exp(min(math.log(typical) * max(count - 1, 0), 60))
        return Range(0 if low >= 0 else -largest, largest, operand.whole)
    if name in ("var", "var_mean", "welford"):
        return Range(0, radius**2)
    raise NotImplementedError(f"{name}: the grammar has no rule for the range of its elements")


def _pointwise(op: Op, operands: Sequence[Range], dtype: DataType) -> Range:
    name, rule = op.name, op.pointwise
    if rule is None:
        return hull(operands[1:])
    first, last = operands[0], operands[-1]
    whole = dtype.kind < Kind.FLOAT or (keeps_whole(op) and all(operand.whole for operand in operands))
    if dtype.kind is Kind.INT:
        operands = [cast(operand, dtype) for operand in operands]
        first, last = operands[0], operands[-1]
        if name == "remainder" and last.sure and last.low > 0:
            return Range(0, last.high - 1, whole=True, sure=True)
        if name == "div" and first.sure and last.sure and first.low >= 0 and last.low > 0:
            return Range(first.low // last.high, first.high // last.low, whole=True, sure=True)
        if name == "bitwise_and" and last.sure and last.low >= 0:
            return Range(0, last.high, whole=True, sure=True)
        if name == "clamp" and not first.sure:
            return hull(operands[1:])
    if name in ("sin", "cos") or (name == "frac" and not whole):
        return Range(-1, 1)
    if name in ("mod", "fmod", "remainder"):
        signs = last if name == "remainder" else first
        return Range(-last.magnitude * (signs.low < 0), last.magnitude * (signs.high > 0), whole)
    if name in ("eq", "ne"):
        may_tie = first.low <= last.high and last.low <= first.high and first.whole and last.whole
        return _EITHER if may_tie else Range(int(name == "ne"), int(name == "ne"), whole=True)
    if rule.typing is Typing.LOGICAL:
        operands = [cast(operand, DataType.Bool) for operand in operands]
    function = _FUNCTIONS.get(name) or rule.host or getattr(math, name, None)
    if (
        function is None
        or (Kind.FLOAT not in rule.kinds and len(operands) > 1)
        or name in ("isnan", "isinf", "isfinite")
    ):
        return _EITHER if dtype is DataType.Bool else hull([*operands, _ZERO])._replace(whole=whole, sure=False)

    results = []
    kind = float if dtype.kind >= Kind.FLOAT else lambda number: number
    corners = [(each.low, each.high, 0) if each.low < 0 < each.high else each[:2] for each in operands]
    for point in product(*corners):
        with suppress(ArithmeticError, TypeError, ValueError):  # outside its domain
            results.append(function(*map(kind, point)))
    if not results:
        return _UNKNOWN
    if dtype is DataType.Bool and min(results) != max(results):
        return _EITHER
    sure = name in _PROVEN_AT_CORNERS and dtype.kind is Kind.INT and all(operand.sure for operand in operands)
    return Range(min(results), max(results), whole, sure)


def keeps_whole(op: Op) -> bool:
    """Whether a pointwise op gives whole numbers for whole numbers, held in floats."""
    rule = op.pointwise
    return rule is None or (min(rule.kinds) < Kind.FLOAT and op.name not in ("div", "pow"))
