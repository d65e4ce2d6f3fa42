"""New inputs, and the values that they hold."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from corpus.case import SameAs, ScalarRecipe, TensorRecipe, Values
from fuser.ir import DTYPES, Const, DataType, Kind, Number, ScalarInput, TensorInput
from fuser.ir.dtypes import INDEX_DTYPES
from fuzz.languages.fusion.grammar.builder import Builder, Reject, Shape, Size, Term, elements
from fuzz.languages.fusion.grammar.layouts import declare, draw_recipes, is_huge
from fuzz.languages.fusion.grammar.shapes import draw_shape
from fuzz.languages.fusion.grammar.style import Trait

Bounds = tuple[float, float]

FLOATS = tuple(dtype for dtype in DTYPES if dtype.kind is Kind.FLOAT)
INTEGERS = tuple(dtype for dtype in DTYPES if dtype.kind is Kind.INT)
NUMBERS = INTEGERS + FLOATS


def draw_dtype(builder: Builder, among: Collection[DataType] = DTYPES) -> DataType:
    weights = {dtype: weight for dtype, weight in builder.style.dtypes.items() if dtype in among}
    if not weights:
        raise Reject
    return builder.dice.weighted(weights)


def new_tensor(
    builder: Builder,
    shape: Shape | None = None,
    dtype: DataType | None = None,
    within: Bounds | None = None,
    values: Sequence[Values] | None = None,
    min_rank: int = 0,
) -> Term:
    """An input. It holds `values`, one for each call; or else values `within` bounds; or else any moderate ones."""
    may_stretch = shape is not None
    shape = draw_shape(builder, min_rank) if shape is None else shape
    dtype = dtype or draw_dtype(builder)
    if within is None and values is None and builder.has(Trait.SHARED, 0.7) and (twin := _twin(builder, shape, dtype)):
        return twin
    spec = declare(builder, shape, dtype, may_stretch)
    values = values or [draw_values(builder, dtype, elements(shape), within)] * builder.calls
    seeded = [_seeded(builder, each, dtype) for each in values]
    return builder.add_input(spec, draw_recipes(builder, spec, shape, seeded))


def host_tensor(builder: Builder, dtype: DataType, within: Bounds | None) -> Term:
    spec = TensorInput(builder.next_value(), (), (), dtype, (), is_cpu=True)
    values = [draw_values(builder, dtype, 1, within) for _ in range(builder.calls)]
    seeded = [_seeded(builder, each, dtype) for each in values]
    return builder.add_input(spec, [TensorRecipe(dtype=dtype, shape=(), strides=(), values=each) for each in seeded])


def _seeded(builder: Builder, values: Values, dtype: DataType) -> Values:
    """With a new seed, and bounds that `dtype` can hold."""
    if dtype.kind is Kind.INT:
        low, high = sorted(_held(bound, dtype) for bound in (values.low, values.high))
        values = replace(values, low=0 if values.low < 0 < values.high and low > 0 else low, high=high)
    return replace(values, seed=builder.dice.randrange(10000))


def _held(number: Number, dtype: DataType) -> Number:
    """The nearest number that an integer `dtype` holds; a negative one is mirrored if it holds none."""
    if dtype.kind is not Kind.INT:
        return number
    return min(max(number if dtype.lowest else abs(number), dtype.lowest), dtype.highest)


def _with_imaginary(builder: Builder, real: Number, dtype: DataType) -> Number | complex:
    return complex(real, draw_number(builder, Kind.FLOAT, (-2, 2))) if dtype.kind is Kind.COMPLEX else real


def new_scalar(builder: Builder, dtype: DataType, within: Bounds | None = None) -> Term:
    numbers = [_held(draw_number(builder, dtype.kind, within), dtype) for _ in range(builder.calls)]
    return builder.add_input(
        ScalarInput(builder.next_value(), dtype),
        [ScalarRecipe(_with_imaginary(builder, number, dtype)) for number in numbers],
    )


def size_input(builder: Builder, size: Size) -> Term:
    allowed = [dtype for dtype in INDEX_DTYPES if dtype in builder.limits.dtypes]
    if not allowed:
        raise Reject
    dtype = allowed[-1] if builder.dice.chance(0.85) else allowed[0]
    return builder.add_input(ScalarInput(builder.next_value(), dtype), [ScalarRecipe(number) for number in size])


def constant(builder: Builder, dtype: DataType, within: Bounds | None = None) -> Const:
    """A constant of `dtype`'s kind: mostly a bare Python number, sometimes one of that very dtype."""
    number = draw_number(builder, dtype.kind, within)
    if dtype.kind is Kind.COMPLEX:
        return Const(_with_imaginary(builder, number, dtype), dtype)
    return Const(_held(number, dtype), dtype) if builder.dice.chance(0.15) else Const.of(number)


def draw_number(builder: Builder, kind: Kind, within: Bounds | None = None) -> Number:
    dice = builder.dice
    low, high = within or (-4, 4)
    if kind is Kind.BOOL:
        return low > 0 or dice.chance(0.5)
    if within is None and builder.has(Trait.SPECIAL, 0.15):
        awkward = (math.inf, -math.inf, math.nan, -0.0, 1e-40, 65520.0) if kind >= Kind.FLOAT else (2**31 - 1, -(2**31))
        return dice.choice(awkward)
    if kind is Kind.INT or builder.has(Trait.EXACT) or dice.chance(0.25):
        first, last = _whole(low, high)
        number = dice.randint(first, last) or dice.randint(first, last)  # zero, but not often
        if kind is Kind.INT:
            return number
        if low <= number <= high:
            return float(number)
    return min(max(round(dice.uniform(low, high), dice.choice((1, 2, 7))), float(low)), float(high))


def draw_values(builder: Builder, dtype: DataType, count: int, within: Bounds | None = None) -> Values:
    dice = builder.dice
    if dtype is DataType.Bool:
        return Values(kind="integers", low=int(within is not None and within[0] > 0), high=1)
    whole = dtype.kind is Kind.INT or builder.has(Trait.EXACT)
    special = 0.0
    if builder.has(Trait.SPECIAL, 0.6):
        # A few to a tensor, mostly: any more and every reduction is NaN.
        special = min(round(dice.choice((2, 6, 6, count / 8)) / count, 6), 0.3)
        if within is None and dtype.kind >= Kind.FLOAT and dice.chance(0.04):
            return Values(kind="constant", low=dice.choice((-math.inf, -math.inf, math.inf, -0.0)))
    if within is None and builder.has(Trait.NEGATIVE, 0.8):
        within = (-9, -1) if whole else (-4, -0.25)
    if whole:
        if within is None and dice.chance(0.1):
            return Values(kind="arange", low=-6, high=dice.choice((6, 10, 54)), special=special)
        wide = dtype.kind is Kind.INT and dice.chance(0.3)
        low, high = _whole(*(within or ((-100, 100) if wide else dice.choice(((-3, 3), (-8, 8), (-2, 5), (1, 6))))))
        return Values(kind="integers", low=low, high=high, special=special)
    if within is None and dice.chance(0.5):
        return Values(
            kind="normal", low=dice.choice((0.0, 0.0, 1.0)), high=dice.choice((0.5, 1.0, 2.0)), special=special
        )
    bounds = within or dice.choice(((-1, 1), (-2, 2), (-6, 6), (0.25, 3), (0.1, 0.9)))
    return Values(kind="uniform", low=float(bounds[0]), high=float(bounds[1]), special=special)


def _whole(low: float, high: float) -> tuple[int, int]:
    """The first and last whole number between two bounds, or the next one up if there is none."""
    return math.ceil(low), max(math.ceil(low), math.floor(high))


def _twin(builder: Builder, shape: Shape, dtype: DataType) -> Term | None:
    """A second input that gets the very tensor of an earlier one."""
    for position, (spec, recipes) in enumerate(builder.inputs):
        term = builder.terms[spec.value.id]
        if term.is_tensor and not term.on_host and (term.shape, term.dtype) == (shape, dtype):
            assert isinstance(spec, TensorInput)
            stretches = all(declared == 1 for declared, size in zip(spec.shape, shape, strict=True) if max(size) == 1)
            if stretches and isinstance(recipes[0], TensorRecipe) and not is_huge(recipes[-1]):
                return builder.add_input(replace(spec, value=builder.next_value()), [SameAs(position)] * builder.calls)
    return None
