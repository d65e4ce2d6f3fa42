"""Other extents for a program, and the arguments that its shape ops then need."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fuser.ir import Node
from fuser.ir.axes import AxisOf, Cut, Given, Padded, Pair, Picked, Product, Slot
from fuser.ir.nodes import named_args, with_extents
from fuser.ir.shape_rules import wrap_dims
from fuzz.languages.fusion.grammar import movement
from fuzz.languages.fusion.grammar.builder import Builder, Shape, Size, Term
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

    def refit(self, node: Node, related: Sequence[Any], old: Mapping[AxisOf, int], now: dict[AxisOf, Size]) -> Term:
        """An op, doing in proportion to operands of the sizes `now` what it did to the `old` ones.

        `node` has the new operands, and the original's extents as integers. `related` are its relations.
        """
        builder, args, extents = self._builder, named_args(node), self._extents(related, old, now)
        # The grammar spells the extents of these ops in several ways. Any other op takes them as they are.
        shape = tuple(extents.values())
        if node.op == "reshape":
            return movement.reshape_to(builder, args["arg"], shape)
        if node.op == "expand":
            return movement.expand_to(builder, args["arg"], shape)
        if node.op == "broadcast_in_dim":
            return movement.broadcast_to(builder, args["arg"], shape, wrap_dims(args["broadcast_dims"], len(shape)))
        if node.op == "slice":
            made = (cut for cut in related if old[cut.source] != old[cut.target])
            cuts = {cut.source.dim: (extents[cut.start], extents[cut.end], cut.step.number) for cut in made}
            return movement.slice_axes(builder, args["arg"], cuts)
        if node.op == "pad" and extents:
            widths = {pad.source.dim: (extents[pad.before], extents[pad.after]) for pad in related if pad.before.param}
            return movement.pad_axes(builder, args["arg"], widths, args["value"])
        spelled = {slot: extent(builder, size) for slot, size in extents.items()}
        return builder.emit(node.op, *with_extents(node, spelled).args)

    def _extents(self, related: Sequence[Any], old: Mapping[AxisOf, int], now: dict[AxisOf, Size]) -> dict[Slot, Size]:
        def scaled(axis: AxisOf, position: int) -> Size:
            """Rounded away from zero, so that no piece vanishes."""
            sign = -1 if position < 0 else 1
            return tuple(sign * -(-abs(position) * size // max(old[axis], 1)) for size in now[axis])

        extents: dict[Slot, Size] = {}
        for relation in related:
            match relation:
                case Pair(source, _, target) if source in now and old[source] == old[target]:
                    now[target] = now[source]
                case Product(sources, targets):
                    was, result = ([old[axis] for axis in side] for side in (sources, targets))
                    now.update(zip(targets, self._regrouped([now[axis] for axis in sources], was, result), strict=True))
                case Given(axis, size):
                    extents[size] = now.get(axis) or self.size(old[axis])
                case Cut(source, _, start, end):
                    first, last, _ = slice(start.number, end.number).indices(old[source])
                    extents[start], extents[end] = scaled(source, first), scaled(source, max(first, last))
                    if first < last:
                        extents[start] = each(lambda at, end: max(min(at, end - 1), 0), extents[start], extents[end])
                case Padded(source, _, before, after):
                    extents.update({width: scaled(source, width.number) for width in (before, after)})
                case Picked(axis, index):
                    extents[index] = each(lambda at, size: min(at, size - 1), scaled(axis, index.number), now[axis])
        return {slot: size for slot, size in extents.items() if slot.param}

    def _regrouped(self, shape: Sequence[Size], old: Sequence[int], result: Sequence[int]) -> Shape:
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
            rest, inner = movement.product(self._builder, tuple(shape[taken:upto])), []
            for size in reversed(result[len(new) + 1 : end]):
                inner.append(each(math.gcd, rest, self.size(size)))
                rest = each(lambda whole, part: whole // max(part, 1), rest, inner[-1])
            new += [rest, *reversed(inner)]
            taken = upto
        return tuple(new)
