"""Productions for reductions, and for bringing their results back to the operand's shape."""

import math
from collections.abc import Sequence

from fuser.ir import DataType, Kind
from fuzz.languages.fusion.grammar.builder import Builder, Reject, Term
from fuzz.languages.fusion.grammar.inputs import NUMBERS, draw_dtype, new_tensor
from fuzz.languages.fusion.grammar.limits import VARIANCES
from fuzz.languages.fusion.grammar.movement import broadcast, broadcast_to, product, some_axes, with_size
from fuzz.languages.fusion.grammar.operands import fit, pick, pick_line, scalar, spell_dim
from fuzz.languages.fusion.grammar.style import Trait


def reduced_axes(builder: Builder, tensor: Term) -> list[int]:
    if tensor.rank and builder.dice.chance(0.9 if builder.has(Trait.LONG) else 0.25):
        return [max(range(tensor.rank), key=tensor.shape.__getitem__)]
    return some_axes(builder, tensor)


def reduce(
    builder: Builder,
    name: str | None = None,
    tensor: Term | None = None,
    dims: Sequence[int] | None = None,
    keepdim: bool | None = None,
) -> Term:
    dice = builder.dice
    name = name or dice.choice(("sum", "sum", "sum", "max", "min"))
    tensor = tensor or pick(builder, name, min_rank=dice.weighted({0: 1, 1: 12, 2: 7}))
    if dims is None:
        dims = range(tensor.rank) if not tensor.rank or dice.chance(0.08) else reduced_axes(builder, tensor)
    count = max(product(builder, tuple(tensor.shape[dim] for dim in dims)))
    keepdim = dice.chance(0.3) if keepdim is None else keepdim
    spelled: list[int] | None = [spell_dim(builder, dim, tensor.rank) for dim in dice.sample(dims, len(dims))]
    if len(dims) == tensor.rank and dice.chance(0.5):
        spelled = None

    if name in VARIANCES:
        if builder.has(Trait.EXACT) or (count < 2 and dice.chance(0.8)):
            raise Reject
        if dice.chance(0.25):
            tensor = _with_constant_rows(builder, tensor, dims)
        if name == "welford":
            return builder.emit(name, fit(builder, tensor, (-200, 200)), spelled)
        correction = dice.choice((0, 0, 1, 1, 2 if count > 2 or dice.chance(0.1) else 0))
        return builder.emit(name, fit(builder, tensor, (-200, 200)), spelled, correction, keepdim)

    if name == "prod" and count > 8 and tensor.is_float:
        spread = min(0.5, 1.5 / math.sqrt(count))
        tensor = fit(builder, tensor, (1 - spread, 1 + spread))
    elif name in ("max", "min") and dice.chance(0.3) and tensor.dtype in NUMBERS:
        # With every element on one side of zero, a wrong identity or a stray padding lane wins.
        tensor = fit(builder, tensor, (-60, -1) if name == "max" else (1, 60))
    dtype = DataType.Null
    widens = name in ("sum", "prod") and not tensor.is_float and DataType.Int not in builder.limits.dtypes
    if widens or dice.chance(0.15):
        lowest = tensor.dtype.kind if dice.chance(0.8) else Kind.BOOL
        dtype = draw_dtype(builder, [each for each in builder.style.dtypes if each.kind >= lowest])
    return builder.emit(name, tensor, spelled, keepdim, dtype)


def _with_constant_rows(builder: Builder, tensor: Term, dims: Sequence[int]) -> Term:
    """In `tensor`'s shape, as padding and dead channels are."""
    kept = [dim for dim in range(tensor.rank) if dim not in dims]
    levels = new_tensor(builder, tuple(tensor.shape[dim] for dim in kept), tensor.dtype, (-200, 200))
    return broadcast_to(builder, levels, tensor.shape, kept)


def scan(builder: Builder, name: str) -> Term:
    tensor, dice = pick_line(builder, name), builder.dice
    shape, dim = tensor.shape or (builder.fixed(1),), dice.choice(reduced_axes(builder, tensor)) if tensor.rank else 0
    if name == "cumprod" and tensor.is_float and (count := max(shape[dim])) > 8:
        spread = min(0.5, 1.5 / math.sqrt(count))
        tensor = fit(builder, tensor, (1 - spread, 1 + spread))
    init = scalar(builder, tensor.dtype) if dice.chance(0.25) else None
    return builder.emit(name, tensor, spell_dim(builder, dim, len(shape)), init)


def restore(builder: Builder, reduced: Term, source: Term, dims: Sequence[int]) -> Term:
    """`reduced`, a reduction of `source` over `dims`, with those axes put back in one of the ways that scripts do."""
    if reduced.rank == source.rank:
        return reduced
    if builder.dice.chance(0.4):
        return broadcast(builder, reduced, dims)
    shape = source.shape
    for dim in dims if builder.dice.chance(0.4) else ():
        shape = with_size(shape, dim, builder.fixed(1))
    return broadcast_to(builder, reduced, shape, [dim for dim in range(source.rank) if dim not in dims])


def row_statistic(builder: Builder, name: str, tensor: Term, dims: Sequence[int]) -> Term:
    """A reduction over `dims` that broadcasts against its operand."""
    reduced = builder.emit(
        name, tensor, [spell_dim(builder, dim, tensor.rank) for dim in dims], builder.dice.chance(0.5)
    )
    return restore(builder, reduced, tensor, dims)
