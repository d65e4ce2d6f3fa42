"""Other extents for a program, and the arguments that its shape ops then need."""

import math
from collections.abc import Sequence
from typing import Any

from fuser.ir import Family, Op
from fuser.ir.shape_rules import wrap_dims
from fuzz.languages.fusion.grammar import movement
from fuzz.languages.fusion.grammar.builder import Builder, Reject, Shape, Size, Term
from fuzz.languages.fusion.grammar.operands import extent
from fuzz.languages.fusion.grammar.shapes import each, vary


class Sizes:
    """Maps equal extents to equal extents, so that what fitted together mostly still does."""

    def __init__(self, builder: Builder, largest: int) -> None:
        """`largest` is the most elements that a tensor of the original has."""
        self._builder = builder
        wanted = max(min(max(builder.style.elements, 2048), builder.max_elements // 4), 1)
        # Every extent is raised to this power, and so is every product of extents.
        self._power = math.log(wanted) / math.log(largest) if largest > wanted else 1.0
        self._known = {0: builder.fixed(0), 1: builder.fixed(1)}

    def size(self, old: int) -> Size:
        if old not in self._known:
            dice, scaled = self._builder.dice, old**self._power
            if self._power == 1:
                new = dice.choice((old, old, old + math.gcd(old, 8), 2 * old if old < 64 else old - math.gcd(old, 8)))
            else:
                new = 2 ** round(math.log2(scaled)) if old % 4 == 0 else round(scaled)
            new = max(new, 4 if old >= 16 and old % 4 == 0 and self._builder.max_elements > 1000 else 2)
            self._known[old] = vary(self._builder, new, 2 * new, dice.chance(0.3))
        return self._known[old]

    def shape(self, old: Sequence[int]) -> Shape:
        return tuple(map(self.size, old))

    def refit(self, op: Op, tensor: Term, args: Sequence[Any], old: Sequence[int], result: Sequence[int]) -> Term:
        """`op` on `tensor`, doing in proportion what it did to a tensor of shape `old`.

        `args` are the original's with every extent an integer, and `result` is the shape that it gave.
        """
        builder = self._builder

        def scaled(dim: int, position: int) -> Size:
            """Rounded away from zero, so that no piece vanishes."""
            sign = -1 if position < 0 else 1
            return tuple(sign * -(-abs(position) * size // max(old[dim], 1)) for size in tensor.shape[dim])

        if op.name == "reshape":
            return movement.reshape_to(builder, tensor, self._regrouped(tensor.shape, old, result))
        if op.family is Family.BROADCAST:
            dims = wrap_dims(args[2], len(result)) if op.name == "broadcast_in_dim" else range(len(result))
            kept = {dim: size for dim, size, was in zip(dims, tensor.shape, old, strict=True) if was == result[dim]}
            shape = tuple(kept.get(dim) or self.size(size) for dim, size in enumerate(result))
            if op.name == "expand":
                return movement.expand_to(builder, tensor, shape)
            return movement.broadcast_to(builder, tensor, shape, dims)
        if op.name == "slice":
            cuts = {}
            for dim, bounds in enumerate(zip(args[1], args[2], args[3] or [1] * len(old), strict=True)):
                if result[dim] != old[dim]:
                    first, last, stride = slice(*bounds).indices(old[dim])
                    start, end = scaled(dim, first), scaled(dim, max(first, last))
                    if first < last:
                        start = each(lambda start, end: max(min(start, end - 1), 0), start, end)
                    cuts[dim] = (start, end, stride)
            return movement.slice_axes(builder, tensor, cuts)
        if op.name == "pad" and args[1]:
            pairs = zip(reversed(range(len(old))), args[1][::2], args[1][1::2], strict=False)
            widths = {dim: (scaled(dim, left), scaled(dim, right)) for dim, left, right in pairs}
            return movement.pad_axes(builder, tensor, widths, args[2])
        if op.name == "select":
            position = each(lambda at, size: min(at, size - 1), scaled(args[2], args[1]), tensor.shape[args[2]])
            return builder.emit("select", tensor, extent(builder, position), args[2])
        raise Reject

    def _regrouped(self, shape: Shape, old: Sequence[int], result: Sequence[int]) -> Shape:
        """Each run of axes that the reshape turned into another run shares its new extent out among that one."""
        if 0 in old:
            return self.shape(result)
        new: list[Size] = []
        taken = 0
        for end in range(1, len(result) + 1):
            count = math.prod(result[:end])
            upto = next((at for at in range(len(old), taken - 1, -1) if math.prod(old[:at]) == count), None)
            if upto is None:
                continue
            rest, inner = movement.product(self._builder, shape[taken:upto]), []
            for size in reversed(result[len(new) + 1 : end]):
                inner.append(each(math.gcd, rest, self.size(size)))
                rest = each(lambda whole, part: whole // max(part, 1), rest, inner[-1])
            new += [rest, *reversed(inner)]
            taken = upto
        return tuple(new)
