"""Finding an op's arguments: a tensor to build on, others that fit it, and integers as literals or as scalars."""

import math
import operator
from collections.abc import Callable, Collection

from fuser.ir import DTYPES, OPS, Const, DataType, Family, Kind, ScalarType
from fuser.ir.pointwise_rules import meet
from fuzz.languages.fusion.features.forms import pair_feature
from fuzz.languages.fusion.grammar.builder import Builder, Operand, Reject, Shape, Size, Term
from fuzz.languages.fusion.grammar.inputs import (
    Bounds,
    constant,
    draw_dtype,
    host_tensor,
    new_scalar,
    new_tensor,
    size_input,
)
from fuzz.languages.fusion.grammar.shapes import each, is_fixed
from fuzz.languages.fusion.grammar.style import Trait


def pick(builder: Builder, op: str, min_rank: int = 0, dtypes: Collection[DataType] = DTYPES) -> Term:
    """A tensor for `op` to work on: mostly a recent one that nothing uses yet, so that graphs grow deep."""
    dice = builder.dice
    usable = set(builder.limits.usable.get(op, DTYPES)).intersection(dtypes)
    found = [term for term in builder.tensors()[-12:] if term.rank >= min_rank and term.dtype in usable]
    if found and dice.chance(0.96):
        used, weights = builder.used(), {}
        for age, term in enumerate(reversed(found)):
            weight = (1 if term.value in used else 14) / (2 + age) * builder.steering.boost(pair_feature(term.op, op))
            # A few elements, equal ones or random ones show few faults.
            dull = term.range.low == term.range.high or all(min(size) <= 1 for size in term.shape)
            dull = dull or (term.op in OPS and OPS[term.op].family is Family.RANDOM)
            weights[term] = weight * (0.15 if dull or any(0 in size for size in term.shape) else 1)
        return dice.weighted(weights)
    return new_tensor(builder, dtype=draw_dtype(builder, usable), min_rank=min_rank)


def pick_line(builder: Builder, op: str) -> Term:
    """For a scan or a sort. Now and then a 0-d tensor, which passes for a line of one element."""
    if builder.dice.chance(0.1):
        return new_tensor(builder, (), draw_dtype(builder, builder.limits.usable.get(op, DTYPES)))
    return pick(builder, op, min_rank=1)


def fits(first: Term, second: Term) -> bool:
    """Whether two tensors broadcast together, as declared and in every call."""
    for mine, theirs in zip((first.declared, *first.types), (second.declared, *second.types), strict=True):
        if None in map(meet, reversed(mine.axes), reversed(theirs.axes)):
            return False
    return True


def partner(builder: Builder, tensor: Term, dtypes: Collection[DataType], within: Bounds | None = None) -> Operand:
    """A second operand for a pointwise op on `tensor`."""
    dice = builder.dice
    dtype = tensor.dtype if tensor.dtype in dtypes and dice.chance(0.8) else draw_dtype(builder, dtypes)
    if dice.chance(0.55):
        used = builder.used()
        found = {
            term: (1 if term.value in used else 8) * (0.02 if term is tensor else 1)
            for term in builder.tensors()[-16:]
            if term.dtype in dtypes and (within is None or term.range.inside(*within)) and fits(tensor, term)
        }
        if len(found) > 1 or (found and (tensor not in found or dice.chance(0.15))):
            return dice.weighted(found)
    if builder.has(Trait.HOST, 0.35):
        return host_tensor(builder, dtype, within)
    if dice.chance(0.35):
        return scalar(builder, dtype, within)
    return new_tensor(builder, tensor.shape if dice.chance(0.6) else smaller_shape(builder, tensor), dtype, within)


def smaller_shape(builder: Builder, tensor: Term) -> Shape:
    """A shape that broadcasts to `tensor`'s. Where that has an axis that stretches, this may stretch it."""
    dice, shape = builder.dice, []
    for size, axis in zip(tensor.shape, tensor.axes, strict=True):
        if axis.stretches and dice.chance(0.5):
            shape.append(builder.fixed(dice.randint(2, 3)))
        else:
            shape.append(builder.fixed(1) if dice.chance(0.4) else size)
    return tuple(shape[dice.randint(0, len(shape)) if dice.chance(0.4) else 0 :])


def scalar(builder: Builder, dtype: DataType, within: Bounds | None = None) -> Operand:
    """A scalar of `dtype`'s kind: a constant, an input or an earlier scalar."""
    if not builder.has(Trait.SCALARS, 0.6):
        return constant(builder, dtype, within)
    found = [
        term
        for term in builder.terms
        if not term.is_tensor and term.dtype.kind is dtype.kind and term.range.inside(*(within or (-16, 16)))
    ]
    if found and builder.dice.chance(0.4):
        return builder.dice.choice(found)
    widest = {Kind.FLOAT: DataType.Double, Kind.INT: DataType.Int}.get(dtype.kind, dtype)
    return new_scalar(
        builder, widest if widest in builder.limits.dtypes and builder.dice.chance(0.6) else dtype, within
    )


def fit(builder: Builder, tensor: Term, within: Bounds) -> Term:
    """`tensor` brought within bounds; or, if the limits leave no way to do that, an input like it."""
    if tensor.range.inside(*within):
        return tensor
    return builder.attempt(_rescale, tensor, *within) or new_tensor(builder, tensor.shape, tensor.dtype, within)


def _rescale(builder: Builder, tensor: Term, low: float, high: float) -> Term:
    if tensor.dtype is DataType.Bool:
        raise Reject
    if not tensor.is_float or (tensor.range.whole and builder.has(Trait.EXACT)):
        low, high = math.ceil(low), math.floor(high)
        if tensor.range.high - tensor.range.low > high - low:
            tensor = builder.emit("remainder", tensor, Const.of(min(max(high - low + 1, 2), 13)))
        shift: float = low - int(tensor.range.low)
    else:
        if tensor.range.low < 0 <= low and builder.dice.chance(0.6):
            tensor = builder.emit("abs", tensor)
        if (width := tensor.range.high - tensor.range.low) > 0.9 * (high - low):
            tensor = builder.emit("mul", tensor, Const.of(float(f"{0.8 * min(high - low, 8) / width:.2g}")))
        margin = min(0.05 * (high - low), 0.25)
        shift = round(max(low + margin - tensor.range.low, 0) or high - margin - tensor.range.high, 3)
    return tensor if tensor.range.inside(low, high) else builder.emit("add", tensor, Const.of(shift))


def spell_dim(builder: Builder, dim: int, rank: int) -> int:
    return dim - rank if builder.has(Trait.NEGATIVE_DIMS, 0.6) else dim


def extent(builder: Builder, size: Size) -> int | Term:
    """An argument that has the value `size[call]` in each call."""
    if not is_fixed(size):
        return computed_extent(builder, size)
    return (builder.has(Trait.COMPUTED_SIZES, 0.3) and builder.attempt(computed_extent, size)) or size[0]


def extent_operand(builder: Builder, size: Size) -> Operand:
    found = extent(builder, size)
    return Const.of(found) if isinstance(found, int) else found


def computed_extent(builder: Builder, size: Size) -> Term:
    """A scalar with these values: an earlier one, arithmetic on the sizes of tensors, or failing that an input."""
    for term in builder.terms:
        if not term.is_tensor and term.dtype.kind is Kind.INT and _values(term) == size:
            return term
    return (builder.dice.chance(0.85) and builder.attempt(_from_sizes, size)) or size_input(builder, size)


def _values(term: Term) -> tuple[object, ...]:
    return tuple(found.value for found in term.types if isinstance(found, ScalarType))


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "mul": operator.mul, "div": operator.floordiv, "add": operator.add, "sub": operator.sub,
}  # fmt: skip


def _from_sizes(builder: Builder, wanted: Size) -> Term:
    axes = {size: (term, dim) for term in builder.tensors()[-12:] for dim, size in enumerate(term.shape)}

    def measure(size: Size) -> Term:
        term, dim = axes[size]
        return builder.emit("size", term, spell_dim(builder, dim, term.rank))

    if wanted in axes:
        return measure(wanted)
    for size in axes:
        have, want = max(size), max(wanted)
        numbers = (want // max(have, 1), have // max(want, 1), want - have, have - want)
        for (name, function), number in zip(_ARITHMETIC.items(), numbers, strict=True):
            if number > 0 and each(function, size, builder.fixed(number)) == wanted:
                return builder.emit(name, measure(size), Const.of(number))
        for other in axes:
            for name in ("mul", "add", "sub"):
                if each(_ARITHMETIC[name], size, other) == wanted:
                    return builder.emit(name, measure(size), measure(other))
    raise Reject
