"""Productions for products of matrices, attention and sorting."""

from fuser.ir import Const, DataType
from fuzz.languages.fusion.grammar.builder import Builder, Reject, Size, Term, elements
from fuzz.languages.fusion.grammar.inputs import new_tensor
from fuzz.languages.fusion.grammar.movement import some_axes
from fuzz.languages.fusion.grammar.operands import extent, fit, pick, pick_line, spell_dim
from fuzz.languages.fusion.grammar.shapes import draw_size
from fuzz.languages.fusion.grammar.style import Trait


def _columns(builder: Builder, tensor: Term) -> Size:
    """A size that fits beside any of `tensor`'s axes."""
    return draw_size(builder, min(builder.max_elements // max(elements(tensor.shape[:-1]), *tensor.shape[-1]), 40))


def matmul(builder: Builder) -> Term:
    lhs, dice = fit(builder, pick(builder, "matmul", min_rank=1), (-30, 30)), builder.dice
    batch = lhs.shape[:-2] if dice.chance(0.5) else ()
    batch = tuple(builder.fixed(1) if dice.chance(0.2) else size for size in batch)
    shape = lhs.shape[-1:] if dice.chance(0.15) else (*batch, lhs.shape[-1], _columns(builder, lhs))
    return builder.emit("matmul", lhs, new_tensor(builder, shape, lhs.dtype))


def linear(builder: Builder) -> Term:
    arg, dice = fit(builder, pick(builder, "linear", min_rank=1), (-30, 30)), builder.dice
    outer = () if dice.chance(0.1) else (_columns(builder, arg),)
    weight = new_tensor(builder, (*outer, arg.shape[-1]), arg.dtype)
    return builder.emit("linear", arg, weight, new_tensor(builder, outer, arg.dtype) if dice.chance(0.5) else None)


def attention(builder: Builder) -> Term:
    if builder.has(Trait.EXACT):
        raise Reject
    query, dice = fit(builder, pick(builder, "sdpfa_fwd", min_rank=2), (-4, 4)), builder.dice
    batch, keys = query.shape[:-2], query.shape[-2] if dice.chance(0.4) else _columns(builder, query)
    scores = (*query.shape[:-1], keys)
    if elements(scores) > builder.max_elements:
        raise Reject
    key, value = (new_tensor(builder, (*batch, keys, query.shape[-1]), query.dtype, (-1, 1)) for _ in range(2))
    bias, mask = (
        new_tensor(builder, scores[dice.choice((0, -2)) :], dtype) if dice.chance(0.25) else None
        for dtype in (query.dtype, DataType.Bool)
    )
    choices = ((0.0, 0.0, 0.25), (True, True, False), (0.125, 0.3))
    settings = (Const.of(dice.choice(each)) if dice.chance(0.4) else None for each in choices)
    return builder.emit("sdpfa_fwd", query, key, value, bias, mask, *settings)


def sort(builder: Builder, name: str) -> Term:
    tensor, dice = pick_line(builder, name), builder.dice
    shape, dim = tensor.shape or (builder.fixed(1),), dice.choice(some_axes(builder, tensor)) if tensor.rank else 0
    flags = (spell_dim(builder, dim, len(shape)), dice.chance(0.5), dice.chance(0.85))
    if name == "argsort":
        return builder.emit(name, tensor, *flags)
    count = min(dice.choice((1, 2, 3, 8, 50)), *shape[dim])
    return builder.emit(name, tensor, extent(builder, builder.fixed(count) if dice.chance(0.9) else shape[dim]), *flags)
