"""Productions for the ops that move elements. Each works on the tensor it is given, or picks one."""

import operator
from collections.abc import Mapping, Sequence
from math import gcd, prod

from fuser.ir import Const, DataType
from fuzz.languages.fusion.grammar.builder import Builder, Operand, Reject, Shape, Size, Term, elements
from fuzz.languages.fusion.grammar.inputs import constant, draw_dtype, new_tensor, size_input
from fuzz.languages.fusion.grammar.operands import extent, pick, scalar, spell_dim
from fuzz.languages.fusion.grammar.shapes import draw_size, each, is_fixed
from fuzz.languages.fusion.grammar.style import Trait

Cut = tuple[Size, Size, int]  # a slice's start, end and stride on one axis


def with_size(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def product(builder: Builder, shape: Shape) -> Size:
    return tuple(prod(size[call] for size in shape) for call in range(builder.calls))


def new_size(builder: Builder, shape: Shape) -> Size:
    """The extent of an axis to add to `shape`."""
    return draw_size(builder, builder.max_elements // elements(shape))


def some_axes(builder: Builder, tensor: Term) -> list[int]:
    """A few axes, the last one more often than not, since vectors run along it."""
    if not tensor.rank:
        raise Reject
    return [tensor.rank - 1] if builder.dice.chance(0.35) else builder.dice.some(tensor.rank)


def permute(builder: Builder, tensor: Term | None = None) -> Term:
    tensor = tensor or pick(builder, "permute", min_rank=2 if builder.dice.chance(0.95) else 0)
    return builder.emit(
        "permute", tensor, [spell_dim(builder, dim, tensor.rank) for dim in builder.dice.order(tensor.rank)]
    )


def reshape_to(builder: Builder, tensor: Term, shape: Shape) -> Term:
    varying = [dim for dim, size in enumerate(shape) if not is_fixed(size)]
    inferred = None
    if shape and builder.dice.chance(0.8 if varying else 0.3):
        inferred = builder.dice.choice(varying or range(len(shape)))
        if 0 in product(builder, shape[:inferred] + shape[inferred + 1 :]):
            inferred = None
    return builder.emit(
        "reshape", tensor, [-1 if dim == inferred else extent(builder, size) for dim, size in enumerate(shape)]
    )


def split_size(builder: Builder, size: Size) -> Shape:
    """Two factors of `size`, of which one is the same in every call."""
    common = gcd(*size) or 6
    factors = [factor for factor in range(2, min(common, 64) + 1) if common % factor == 0 and factor < max(*size, 3)]
    factor = builder.dice.choice(factors or [1])
    parts = (builder.fixed(factor), tuple(number // factor for number in size))
    return parts if builder.dice.chance(0.5) else parts[::-1]


def reshape(builder: Builder, tensor: Term | None = None, dim: int | None = None) -> Term:
    """Merges a run of axes, from `dim` if given, and splits it anew."""
    tensor, dice = tensor or pick(builder, "reshape"), builder.dice
    shape = tensor.shape
    for _ in range(dice.choice((1, 1, 2)) if shape else 0):
        start = dice.randrange(len(shape)) if dim is None else min(dim, len(shape) - 1)
        end = min(start + dice.choice((1, 2, 2, 3, 8)), len(shape))
        if end - start == 1 and start and dice.chance(0.4):
            start -= 1
        parts: Shape = (product(builder, shape[start:end]),)
        for _ in range(dice.choice((1, 1, 2) if end - start == 1 else (0, 0, 1, 1, 2))):
            at = max(range(len(parts)), key=parts.__getitem__)
            parts = (*parts[:at], *split_size(builder, parts[at]), *parts[at + 1 :])
        shape = (*shape[:start], *parts, *shape[end:])
    if shape == tensor.shape or builder.has(Trait.UNIT, 0.3):
        at = dice.randint(0, len(shape))
        without = tuple(size for size in shape if size != builder.fixed(1))
        shape = without if without != shape and dice.chance(0.6) else (*shape[:at], builder.fixed(1), *shape[at:])
    return reshape_to(builder, tensor, shape)


def squeeze(builder: Builder, tensor: Term | None = None) -> Term:
    tensor, dice = tensor or pick(builder, "squeeze"), builder.dice

    def droppable(term: Term) -> list[int]:
        pairs = enumerate(zip(term.shape, term.axes, strict=True))
        return [dim for dim, (size, axis) in pairs if size == builder.fixed(1) or (axis.expanded and min(size))]

    if not droppable(tensor):
        dim = dice.randint(0, tensor.rank)
        first = {dim: (builder.fixed(0), builder.fixed(1), 1)}
        made = builder.attempt(slice_axes, tensor, first) if dim < tensor.rank else None
        tensor = made or new_tensor(builder, with_size(tensor.shape, dim, builder.fixed(1)), tensor.dtype)
    found = droppable(tensor)
    if not found:
        raise Reject
    dims = [found[at] for at in dice.some(len(found))]
    expanded = any(max(tensor.shape[dim]) > 1 for dim in dims) or dice.chance(0.1)
    return builder.emit("squeeze", tensor, [spell_dim(builder, dim, tensor.rank) for dim in dims], expanded)


def broadcast(builder: Builder, tensor: Term | None = None, dims: Sequence[int] | None = None) -> Term:
    """Adds axes of extent 1, which land at `dims`."""
    tensor = tensor or pick(builder, "broadcast")
    rank = tensor.rank + (builder.dice.choice((1, 1, 2)) if dims is None else len(dims))
    dims = builder.dice.sample(range(rank), rank - tensor.rank) if dims is None else dims
    return builder.emit("broadcast", tensor, [dim in dims for dim in range(rank)])


def _target(builder: Builder, shape: Shape, kept: Mapping[int, Size]) -> list[int | Term]:
    """`shape` as an argument, with -1 for some axes that keep their size."""
    return [
        -1 if kept.get(dim) == size and builder.dice.chance(0.2 if is_fixed(size) else 0.7) else extent(builder, size)
        for dim, size in enumerate(shape)
    ]


def broadcast_to(builder: Builder, tensor: Term, shape: Shape, dims: Sequence[int]) -> Term:
    """`broadcast_in_dim`, with `tensor`'s axes landing at `dims`."""
    target = _target(builder, shape, dict(zip(dims, tensor.shape, strict=True)))
    return builder.emit("broadcast_in_dim", tensor, target, [spell_dim(builder, dim, len(shape)) for dim in dims])


def expand_to(builder: Builder, tensor: Term, shape: Shape) -> Term:
    return builder.emit("expand", tensor, _target(builder, shape, dict(enumerate(tensor.shape))))


def _stretched(builder: Builder, shape: Shape) -> Shape:
    for dim, size in enumerate(shape):
        if size == builder.fixed(1) and builder.dice.chance(0.8):
            shape = with_size(shape, dim, new_size(builder, shape))
    return shape


def broadcast_in_dim(builder: Builder, tensor: Term | None = None) -> Term:
    tensor = tensor or pick(builder, "broadcast_in_dim")
    rank = tensor.rank + builder.dice.choice((0, 1, 1, 1, 2) if builder.fixed(1) in tensor.shape else (1, 1, 1, 2))
    dims = sorted(builder.dice.sample(range(rank), tensor.rank))
    shape = tuple(tensor.shape[dims.index(dim)] if dim in dims else builder.fixed(1) for dim in range(rank))
    return broadcast_to(builder, tensor, _stretched(builder, shape), dims)


def expand(builder: Builder, tensor: Term | None = None) -> Term:
    tensor = tensor or pick(builder, "expand")
    if builder.fixed(1) not in tensor.shape:
        shape = with_size(tensor.shape, builder.dice.randint(0, tensor.rank), builder.fixed(1))
        tensor = builder.attempt(broadcast, tensor) or new_tensor(builder, shape, tensor.dtype)
    return expand_to(builder, tensor, _stretched(builder, tensor.shape))


def slice_axes(builder: Builder, tensor: Term, cuts: Mapping[int, Cut]) -> Term:
    dice = builder.dice
    starts: list[int | Term] = []
    ends: list[int | Term] = []
    strides: list[int | Term] = []
    normalized = True
    for dim, size in enumerate(tensor.shape):
        start, end, stride = cuts.get(dim, (builder.fixed(0), size, 1))
        if end == size and dice.chance(0.04 if is_fixed(size) else 0.85):
            end = builder.fixed(max(size) + dice.choice((0, 0, 1, 100, 2**31, 2**63 - 1 - max(size))))  # which clamps
        normalized &= all(0 <= first <= last <= most for first, last, most in zip(start, end, size, strict=True))
        for bounds, bound in ((starts, start), (ends, end)):
            from_end = each(operator.sub, bound, size)
            if dim in cuts and max(from_end) < 0 and builder.has(Trait.COMPUTED_SIZES, 0.2):
                bounds.append(size_input(builder, from_end))  # which wraps
                normalized = False
            else:
                plain = is_fixed(bound) and (dim not in cuts or bound[0] >= 2**31)
                bounds.append(bound[0] if plain else extent(builder, bound))
        strides.append(extent(builder, builder.fixed(stride)) if stride > 1 else 1)
    spelled = None if strides == [1] * tensor.rank and dice.chance(0.5) else strides
    return builder.emit("slice", tensor, starts, ends, spelled, normalized and dice.chance(0.2))


def draw_cut(builder: Builder, size: Size) -> Cut:
    dice, least = builder.dice, min(size)
    stride = dice.choice((2, 2, 3, 4)) if dice.chance(0.2) else 1
    if builder.has(Trait.EMPTY, 0.3):
        start = dice.randint(0, least + 1)
        return builder.fixed(start), builder.fixed(start), stride
    start = min(dice.choice((0, 0, 1, 1, 2, 3, 4, 8, least // 2, dice.randint(0, least))), max(least - 1, 0))
    if builder.has(Trait.ALIGNED, 0.7) and least - start >= 4:
        # A length that vectors divide, from a start that they may not.
        unit = 8 if least - start >= 8 and dice.chance(0.6) else 4
        end = tuple(start + (number - start) // unit * unit for number in size)
        return builder.fixed(start), end if dice.chance(0.5) else builder.fixed(min(end)), 1
    trimmed = dice.choice((0, 0, 1, 2)) if start or stride > 1 else dice.randint(1, 3)
    end = tuple(max(number - trimmed, start + 1) for number in size)
    return builder.fixed(start), end if dice.chance(0.6) else builder.fixed(dice.randint(start + 1, max(end))), stride


def slice_(builder: Builder, tensor: Term | None = None) -> Term:
    tensor = tensor or pick(builder, "slice", min_rank=1)
    return slice_axes(
        builder, tensor, {dim: draw_cut(builder, tensor.shape[dim]) for dim in some_axes(builder, tensor)}
    )


def select(builder: Builder, tensor: Term | None = None) -> Term:
    tensor = tensor or pick(builder, "select", min_rank=2 if builder.dice.chance(0.8) else 1)
    dim = builder.dice.choice(some_axes(builder, tensor))
    size = tensor.shape[dim]
    if 0 in size:
        raise Reject
    last = tuple(number - 1 for number in size)
    position = last if builder.dice.chance(0.25) else builder.fixed(builder.dice.randrange(min(size)))
    return builder.emit("select", tensor, extent(builder, position), spell_dim(builder, dim, tensor.rank))


def pad_axes(builder: Builder, tensor: Term, widths: Mapping[int, tuple[Size, Size]], value: Operand | None) -> Term:
    outermost = 0 if builder.dice.chance(0.3) else min(widths)
    pairs = [widths.get(dim) for dim in reversed(range(outermost, tensor.rank))]
    listed = [extent(builder, width) if any(width) else 0 for pair in pairs for width in pair or ((), ())]
    return builder.emit("pad", tensor, listed, value)


def pad_value(builder: Builder, tensor: Term) -> Operand | None:
    if builder.dice.chance(0.4):
        return None
    return (
        scalar(builder, tensor.dtype) if builder.dice.chance(0.9) else constant(builder, draw_dtype(builder), (-4, 4))
    )


def pad(builder: Builder, tensor: Term | None = None, dims: Sequence[int] = (), crop: bool = False) -> Term:
    tensor, dice = tensor or pick(builder, "pad", min_rank=1), builder.dice
    widths = {}
    for dim in dims or some_axes(builder, tensor):
        least = min(tensor.shape[dim])
        pair = [dice.choice((0, 1, 1, 2, 3, 4, 8)), dice.choice((0, 1, 1, 2, 3, 5, min(least, 40)))]
        if crop or dice.chance(0.15):
            spare = least if builder.has(Trait.EMPTY) else max(least - 1, 0)
            for side in dice.some(2):
                pair[side] = -min(dice.choice((1, 1, 2, 3, 4)), spare)
                spare += pair[side]
        if builder.has(Trait.ALIGNED, 0.6) and pair[1] >= 0:
            pair[1] += -(least + sum(pair)) % dice.choice((4, 8))
        left, right = map(builder.fixed, pair)
        if not is_fixed(size := tensor.shape[dim]) and dice.chance(0.2):
            right = tuple(max(size) - number + pair[1] for number in size)  # to the same length in every call
        elif builder.calls > 1 and dice.chance(0.15):
            shifts = [dice.choice((-5, -3, -2, 0, 1, 4)) for _ in range(builder.calls)]  # a window that slides
            left, right = tuple(pair[0] + shift for shift in shifts), tuple(pair[1] - shift for shift in shifts)
        widths[dim] = (left, right)
    return pad_axes(builder, tensor, widths, pad_value(builder, tensor))


def cat_along(builder: Builder, tensors: Sequence[Term], dim: int) -> Term:
    padded = builder.attempt(_padded_to_result, tensors, dim) if builder.dice.chance(0.12) else None
    return builder.emit("cat", padded or tensors, spell_dim(builder, dim, tensors[0].rank), bool(padded))


def _padded_to_result(builder: Builder, tensors: Sequence[Term], dim: int) -> list[Term]:
    def length(some: Sequence[Term]) -> Size:
        return tuple(sum(term.shape[dim][call] for term in some) for call in range(builder.calls))

    zero = Const.of(False) if tensors[0].dtype is DataType.Bool else None
    return [
        pad_axes(builder, term, {dim: (length(tensors[:at]), length(tensors[at + 1 :]))}, zero)
        for at, term in enumerate(tensors)
    ]


def cat(builder: Builder, tensor: Term | None = None) -> Term:
    tensor, dice = tensor or pick(builder, "cat", min_rank=1), builder.dice
    dim = dice.choice(some_axes(builder, tensor))
    rest = with_size(tensor.shape, dim, builder.fixed(1))
    found = [
        term
        for term in builder.tensors()[-16:]
        if (term.dtype, term.rank) == (tensor.dtype, tensor.rank)
        and with_size(term.shape, dim, builder.fixed(1)) == rest
        and (term is not tensor or dice.chance(0.2))
    ]
    tensors = [tensor]
    for _ in range(dice.weighted({0: 1, 1: 14, 2: 5, 3: 1, 6: 0.5})):
        if found and dice.chance(0.6):
            tensors.append(dice.choice(found))
        else:
            room = min(builder.max_elements // elements(rest) // 2, 2 * max(tensor.shape[dim]) + 8)
            size = builder.fixed(0) if dice.chance(0.05) else draw_size(builder, room, main=dice.chance(0.5))
            tensors.append(new_tensor(builder, with_size(rest, dim, size), tensor.dtype))
    dice.shuffle(tensors)
    return cat_along(builder, tensors, dim)


def triu(builder: Builder) -> Term:
    tensor, dice = pick(builder, "triu", min_rank=2), builder.dice
    rows, columns = (max(size) for size in tensor.shape[-2:])
    return builder.emit("triu", tensor, dice.choice((0, 0, 1, -1, dice.randint(-rows, columns))))
