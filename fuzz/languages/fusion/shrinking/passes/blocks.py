"""Bisection over names: all of them, then halves, quarters and so on, down to each alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fuser.ir import Value


@dataclass(frozen=True)
class Block:
    """The names whose numbers share all but their last `level` bits.

    Unlike a run of positions, a block stays the same block while others are removed, so a sweep that starts over
    after a win knows which ones it has tried.
    """

    level: int
    prefix: int

    @staticmethod
    def of(name: Value) -> "Block":
        return Block(0, name.id)

    def __contains__(self, name: Value) -> bool:
        return name.id >> self.level == self.prefix


def blocks(names: Iterable[Value]) -> Iterator[Block]:
    """Each distinct group of `names` that a block holds, largest and latest first."""
    groups = [ids] if (ids := sorted({name.id for name in names})) else []
    while groups:
        halves = []
        for group in groups:
            level = (group[0] ^ group[-1]).bit_length()
            yield Block(level, group[0] >> level)
            if level:
                halves += [[each for each in group if each >> (level - 1) & 1 == bit] for bit in (1, 0)]
        groups = halves
