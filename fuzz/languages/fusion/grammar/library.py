"""Productions for products of matrices, attention and sorting."""

from fuser.ir import Const, DataType
from fuser.ir.dtypes import widen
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


def _attended(builder: Builder, name: str) -> tuple[Term, Term, Term]:
    """A query, a key and a value."""
    if builder.has(Trait.EXACT):
        raise Reject
    query = fit(builder, pick(builder, name, min_rank=2), (-4, 4))
    batch, keys = query.shape[:-2], query.shape[-2] if builder.dice.chance(0.4) else _columns(builder, query)
    if elements((*query.shape[:-1], keys)) > builder.max_elements:
        raise Reject
    key, value = (new_tensor(builder, (*batch, keys, query.shape[-1]), query.dtype, (-1, 1)) for _ in range(2))
    return query, key, value


def _attention_settings(builder: Builder) -> list[Const | None]:
    choices, dice = ((0.0, 0.0, 0.25), (True, True, False), (0.125, 0.3)), builder.dice
    return [Const.of(dice.choice(each)) if dice.chance(0.4) else None for each in choices]


def attention(builder: Builder) -> Term:
    (query, key, value), dice = _attended(builder, "sdpfa_fwd"), builder.dice
    scores = (*query.shape[:-1], key.shape[-2])
    bias, mask = (
        new_tensor(builder, scores[dice.choice((0, -2)) :], dtype) if dice.chance(0.25) else None
        for dtype in (query.dtype, DataType.Bool)
    )
    return builder.emit("sdpfa_fwd", query, key, value, bias, mask, *_attention_settings(builder))


def attention_gradients(builder: Builder) -> Term:
    """What the forward call gave comes from one, or as inputs."""
    factors, (dropout, causal, scale) = _attended(builder, "sdpfa_bwd"), _attention_settings(builder)
    shape, dtype = factors[0].shape, factors[0].dtype
    incoming = new_tensor(builder, shape, dtype, (-2, 2))
    if builder.dice.chance(0.5):
        output, normalizer, *state = builder.emit_all("sdpfa_fwd", *factors, None, None, dropout, causal, scale)
    else:
        output = new_tensor(builder, shape, dtype, (-1, 1))
        normalizer = new_tensor(builder, shape[:-1], widen(dtype), (2, 6))
        state = [new_tensor(builder, (), DataType.Int) for _ in range(2)]
    return builder.dice.choice(
        builder.emit_all("sdpfa_bwd", incoming, *factors, output, normalizer, dropout, causal, *state, scale)
    )


def sort(builder: Builder, name: str) -> Term:
    tensor, dice = pick_line(builder, name), builder.dice
    shape, dim = tensor.shape or (builder.fixed(1),), dice.choice(some_axes(builder, tensor)) if tensor.rank else 0
    flags = (spell_dim(builder, dim, len(shape)), dice.chance(0.5), dice.chance(0.85))
    if name == "argsort":
        return builder.emit(name, tensor, *flags)
    count = min(dice.choice((1, 2, 3, 8, 50)), *shape[dim])
    return builder.emit(name, tensor, extent(builder, builder.fixed(count) if dice.chance(0.9) else shape[dim]), *flags)
