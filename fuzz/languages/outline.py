"""What is left of a case without its sizes and values: enough to ask whether one holds another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from corpus.entry import Cures

Kin = Mapping[str, str]  # from an op to the name that stands for any op of its kind, such as "pointwise"
OTHER_VALUES = "values other than ones"  # a condition, in any language
_MAX_STEPS = 20_000  # of one search, which is exponential at worst


@dataclass(frozen=True)
class Outline:
    """Part of a campaign's stored format. That of a finding has its `cures`, and may name kinds of op."""

    ops: list[str]
    feeders: list[list[int]]  # for each op, the earlier ones whose results it reads
    conditions: list[str]
    cures: Cures | None = None

    def contains(self, part: "Outline", kin: Kin) -> bool:
        """Whether this meets the conditions of `part`, and has its ops."""
        return set(part.conditions) <= set(self.conditions) and next(self.placements(part, kin), None) is not None

    def placements(self, part: "Outline", kin: Kin) -> Iterator[tuple[int, ...]]:
        """Each way to find the ops of `part` among these, downstream of those that feed them there.

        Other ops may lie between them, since minimizing joins ops that were apart.
        """
        if len(part.ops) > len(self.ops) or not {*self.ops, *map(kin.get, self.ops)}.issuperset(part.ops):
            return iter(())
        return (places for places in islice(self._beginnings(part, kin), _MAX_STEPS) if len(places) == len(part.ops))

    def part(self, positions: Sequence[int]) -> "Outline":
        """Of the ops at these positions alone, each fed by all of them that lead to it."""
        upstream = self.upstream()
        feeders = [[place for place, at in enumerate(positions) if at in upstream[each]] for each in positions]
        return Outline([self.ops[at] for at in positions], feeders, [])

    def upstream(self) -> list[set[int]]:
        """For each op, all that lead to it."""
        found: list[set[int]] = []
        for feeders in self.feeders:
            found.append(set(feeders).union(*(found[feeder] for feeder in feeders)))
        return found

    def _beginnings(self, part: "Outline", kin: Kin) -> Iterator[tuple[int, ...]]:
        """Each way to place the first few ops of `part`, depth first."""
        upstream = self.upstream()
        stack: list[tuple[int, ...]] = [()]
        while stack:
            yield (places := stack.pop())
            if len(places) < len(part.ops):
                wanted, needed = part.ops[len(places)], {places[feeder] for feeder in part.feeders[len(places)]}
                stack += [
                    (*places, place)
                    for place, op in reversed(list(enumerate(self.ops)))
                    if wanted in (op, kin.get(op)) and place not in places and needed <= upstream[place]
                ]

    def __post_init__(self) -> None:
        if len(self.ops) != len(self.feeders) or any(
            not 0 <= feeder < position for position, feeders in enumerate(self.feeders) for feeder in feeders
        ):
            raise ValueError("outline: expected each op's feeders to be earlier ops")
