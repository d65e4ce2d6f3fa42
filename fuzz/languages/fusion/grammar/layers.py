"""Layers that a compiler needs paths of their own for: windows, short axes, operands in other orders, long rows."""

from collections.abc import Callable
from math import prod

from fuser.ir import Const, DataType
from fuser.ir.dtypes import INDEX_DTYPES
from fuzz.languages.fusion.grammar.builder import Builder, Reject, Size, Term
from fuzz.languages.fusion.grammar.inputs import FLOATS, NUMBERS, draw_dtype, new_tensor
from fuzz.languages.fusion.grammar.motifs import normalized, shifted_exponentials, widened
from fuzz.languages.fusion.grammar.movement import (
    broadcast,
    broadcast_to,
    pad_axes,
    pad_value,
    reshape_to,
    some_axes,
    with_size,
)
from fuzz.languages.fusion.grammar.operands import extent, extent_operand, pick
from fuzz.languages.fusion.grammar.pointwise import arithmetic, join
from fuzz.languages.fusion.grammar.reductions import reduce, row_statistic
from fuzz.languages.fusion.grammar.shapes import draw_shape, draw_size
from fuzz.languages.fusion.grammar.style import Trait

_SHORT = (2, 2, 3, 3, 4, 4, 5, 7, 8, 8, 12, 16)
_LONG = (64, 65, 96, 128, 200, 257, 512, 1000, 1024, 2049)


def _batch(builder: Builder, *inner: int, real: bool = False) -> Term:
    """An input with one axis before the `inner` ones. `real` values are floats that need not be whole."""
    if real and builder.has(Trait.EXACT):
        raise Reject
    outer = draw_shape(builder, 1, 1, room=builder.style.elements // prod(inner))
    return new_tensor(builder, (*outer, *map(builder.fixed, inner)), draw_dtype(builder, FLOATS if real else NUMBERS))


def _counting(builder: Builder, length: Size, dtype: DataType) -> Term:
    return builder.emit("iota", extent(builder, length), None, None, dtype)


def _picked(builder: Builder, table: Term, positions: Term, dim: int) -> Term:
    if builder.dice.chance(0.6):
        return builder.emit("index_select", table, positions, dim)
    index = broadcast_to(builder, positions, with_size(table.shape, dim, positions.shape[0]), [dim])
    return builder.emit("gather", table, index, dim)


def resampling(builder: Builder) -> Term:
    """A flip, a stride, a repeat, or a replicated or circular border, each as a gather."""
    table, dice = pick(builder, "index_select", min_rank=1), builder.dice
    for dim in some_axes(builder, table)[:2]:
        size, factor, dtype = table.shape[dim], dice.randint(2, 4), draw_dtype(builder, INDEX_DTYPES)
        way = dice.choice(("flip", "mul", "div", "clamp", "wrap"))
        lengths = {"flip": size, "mul": [-(-n // factor) for n in size], "div": [n * factor for n in size]}
        positions = _counting(builder, tuple(lengths.get(way, [n + 2 * factor for n in size])), dtype)
        if way in ("mul", "div"):
            positions = builder.emit(way, positions, Const.of(factor))
        elif way == "flip":
            positions = builder.emit("sub", extent_operand(builder, tuple(n - 1 for n in size)), positions)
        elif way == "wrap":
            positions = builder.emit("sub", positions, Const.of(factor))
            if dice.chance(0.5):  # `div` truncates, so positions below 0 join those just above
                positions = builder.emit("div", positions, Const.of(factor))
            positions = builder.emit("remainder", positions, extent_operand(builder, size))
        else:
            positions = builder.emit("maximum", builder.emit("sub", positions, Const.of(factor)), Const.of(0))
            positions = builder.emit("minimum", positions, extent_operand(builder, tuple(n - 1 for n in size)))
        table = _picked(builder, table, positions, dim)
    return table


def pooling(builder: Builder) -> Term:
    table, dice = pick(builder, "index_select", 1, NUMBERS), builder.dice
    dim, dtype = dice.choice(some_axes(builder, table)), draw_dtype(builder, INDEX_DTYPES)
    width, stride = dice.choice((2, 3, 3, 5)), dice.randint(1, 3)
    if dice.chance(0.7):
        table = pad_axes(builder, table, {dim: (builder.fixed(width // 2),) * 2}, pad_value(builder, table))
    if min(table.shape[dim]) < width:
        raise Reject
    count, window = tuple((n - width) // stride + 1 for n in table.shape[dim]), builder.fixed(width)
    starts = builder.emit("mul", _counting(builder, count, dtype), Const.of(stride))
    positions = builder.emit("add", broadcast(builder, starts, [1]), _counting(builder, window, dtype))
    picked = _picked(builder, table, builder.emit("reshape", positions, [-1]), dim)
    windows = reshape_to(builder, picked, (*table.shape[:dim], count, window, *table.shape[dim + 1 :]))
    return builder.emit(dice.choice(("sum", "sum", "max")), windows, [dim + 1])


def short_rows(builder: Builder) -> Term:
    """Distances between points, or each point scaled by its own statistic."""
    points = _batch(builder, builder.dice.choice(_SHORT))
    if builder.dice.chance(0.5):
        return join(builder, points, row_statistic(builder, builder.dice.choice(("sum", "max")), points, [1]))
    count = draw_size(builder, builder.max_elements // (max(*points.shape[0], 1) * max(points.shape[1])))
    others = new_tensor(builder, (count, points.shape[1]), points.dtype)
    apart = builder.emit("sub", broadcast(builder, points, [1]), others)
    distances = builder.emit("sum", builder.emit("mul", apart, apart), [2])
    return builder.emit("min", distances, [1]) if builder.dice.chance(0.4) else distances


def channels_last_norm(builder: Builder) -> Term:
    """A batch, instance or group norm. A group's channels are a short run in memory."""
    dice = builder.dice
    pixels, groups, run = dice.choice((4, 9, 16, 49, 64)), dice.choice((2, 3, 4, 8)), dice.choice((2, 4, 4, 8, 10))
    images = builder.emit("permute", _batch(builder, pixels, groups * run, real=True), [0, 2, 1])
    if dice.chance(0.4):
        return normalized(builder, images, dice.choice(([0, 2], [2], [1])))
    inner = (groups, run, pixels) if dice.chance(0.5) else (groups, run * pixels)
    grouped = reshape_to(builder, images, (images.shape[0], *map(builder.fixed, inner)))
    return reshape_to(builder, normalized(builder, grouped, list(range(2, grouped.rank))), images.shape)


def crossed_reduction(builder: Builder) -> Term:
    """A reduction beside a transposed output, or of operands that lie in different orders."""
    tensor, dice = pick(builder, "sum", 2, NUMBERS), builder.dice
    turn = [*range(tensor.rank - 2), tensor.rank - 1, tensor.rank - 2]
    dims = [dice.choice(turn[-2:])]
    if dice.chance(0.5):
        other = new_tensor(builder, tuple(tensor.shape[dim] for dim in turn), tensor.dtype)
        return reduce(builder, tensor=join(builder, tensor, builder.emit("permute", other, turn)), dims=dims)
    scaled = join(builder, tensor, row_statistic(builder, dice.choice(("sum", "max")), tensor, dims))
    return _in_memory(builder, builder.emit("permute", scaled, turn))


def _in_memory(builder: Builder, tensor: Term) -> Term:
    """Flattened, so that no output can take a view's order for its own."""
    return builder.emit("reshape", tensor, [-1])


def narrow_transpose(builder: Builder) -> Term:
    """From interleaved channels to planes, or back; or a pixel shuffle, or its inverse."""
    dice = builder.dice
    few, height, width = dice.choice((2, 2, 3, 4, 8)), dice.randint(1, 6), dice.choice((4, 7, 8, 16, 32))
    if dice.chance(0.5):
        inner, order = dice.sample((few, height * width), 2), [0, 2, 1]
    elif dice.chance(0.6):
        inner, order = [few, few, height, width], [0, 3, 1, 4, 2]
    else:
        inner, order = [height, few, width, few], [0, 2, 4, 1, 3]
    tensor = _batch(builder, *inner)
    tensor = arithmetic(builder, tensor) if dice.chance(0.4) else tensor
    return _in_memory(builder, builder.emit("permute", tensor, order))


def _logits(builder: Builder) -> Term:
    fitting = [length for length in _LONG if length <= builder.style.elements] or _LONG[:1]
    return widened(builder, _batch(builder, builder.dice.choice(fitting), real=True))


def tempered_softmax(builder: Builder) -> Term:
    logits, dice = _logits(builder), builder.dice
    if dice.chance(0.3):  # a soft cap
        logits = builder.emit("mul", builder.emit("tanh", logits), Const.of(5.0))
    shifted = builder.emit("sub", logits, row_statistic(builder, "max", logits, [1]))
    scaled = builder.emit(dice.choice(("mul", "div")), shifted, Const.of(dice.choice((0.5, 0.7, 2.0, 2.0, -0.5))))
    powers = builder.emit("exp", scaled)
    total = row_statistic(builder, "sum", powers, [1])
    return builder.emit("div", powers, total) if dice.chance(0.4) else builder.emit("log", total)


def label_smoothing(builder: Builder) -> Term:
    shifted, powers = shifted_exponentials(builder, _logits(builder), [1])
    logs = builder.emit("sub", shifted, builder.emit("log", row_statistic(builder, "sum", powers, [1])))
    return builder.emit("sum", logs, [1])


def position_of_extreme(builder: Builder) -> Term:
    dice = builder.dice
    tensor = _batch(builder, dice.choice(_LONG[:3]), dice.choice(_SHORT)) if dice.chance(0.5) else None
    tensor = widened(builder, tensor or pick(builder, "max", 1, NUMBERS))
    return _position(builder, tensor, dice.choice(some_axes(builder, tensor)))


def position_among_64_bits(builder: Builder) -> Term:
    """Along an axis that is long enough to be cut into pieces."""
    length = builder.dice.choice(_LONG[:4])
    (rows,) = draw_shape(builder, 1, 1, room=builder.style.elements // length)
    dim = builder.dice.randint(0, 1)
    shape = with_size((rows, rows), dim, builder.fixed(length))
    return _position(builder, new_tensor(builder, shape, draw_dtype(builder, (DataType.Double, DataType.Int))), dim)


def _position(builder: Builder, tensor: Term, dim: int) -> Term:
    """An argmax or an argmin, as it is spelled without an op of its own."""
    dice = builder.dice
    extreme = row_statistic(builder, dice.choice(("max", "min")), tensor, [dim])
    found = builder.emit("logical_or", builder.emit("eq", tensor, extreme), builder.emit("isnan", tensor))
    length = tensor.shape[dim]
    positions = broadcast_to(builder, _counting(builder, length, dice.choice(INDEX_DTYPES)), tensor.shape, [dim])
    return builder.emit("min", builder.emit("where", found, positions, extent_operand(builder, length)), [dim])


def scan_with_consumers(builder: Builder) -> Term:
    tensor, dice = pick(builder, "cumsum", 1, NUMBERS), builder.dice
    tensor = arithmetic(builder, tensor) if dice.chance(0.4) else tensor
    running = builder.emit(dice.choice(("cumsum", "cumsum", "cummax")), tensor, dice.choice(some_axes(builder, tensor)))
    if dice.chance(0.3):
        arithmetic(builder, running)
    return join(builder, running, tensor)


# Each production, by a feature of the fuser's plans that it leads to, if any.
LAYERS: list[tuple[str, Callable[[Builder], Term]]] = [
    ("load:picked", resampling),
    ("motif:pooling", pooling),
    ("motif:short_rows", short_rows),
    ("split:variance-in-runs", channels_last_norm),
    ("reduce:in-tiles", crossed_reduction),
    ("store:dealt-to-vectors", narrow_transpose),
    ("split:max-and-sum", tempered_softmax),
    ("split:log-softmax-sum", label_smoothing),
    ("reduce:keyed", position_of_extreme),
    ("split:position", position_among_64_bits),
    ("motif:scan_with_consumers", scan_with_consumers),
]
