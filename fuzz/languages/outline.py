"""What is left of a case without its sizes and values: enough to ask whether one holds another."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice

ANY_POINTWISE = "pointwise"
_MAX_STEPS = 20_000  # of one search, which is exponential at worst


@dataclass(frozen=True)
class Outline:
    """Part of a campaign's stored format. The methods' `pointwise` are the ops that ANY_POINTWISE stands for."""

    ops: list[str]
    feeders: list[list[int]]  # for each op, the earlier ones whose results it reads
    conditions: list[str]

    def contains(self, part: "Outline", pointwise: Collection[str] = ()) -> bool:
        """Whether this meets the conditions of `part`, and has its ops, each downstream of those that feed it there.

        Other ops may lie between them, since minimizing joins ops that were apart.
        """
        lacking = Counter(part.ops) - Counter(self.ops)
        if lacking.keys() - {ANY_POINTWISE} or not set(part.conditions) <= set(self.conditions):
            return False
        return any(len(places) == len(part.ops) for places in islice(self._placements(part, pointwise), _MAX_STEPS))

    def widened(self, other: "Outline", pointwise: Collection[str]) -> "Outline | None":
        """One outline for both, if they differ only in which pointwise ops they have."""
        if (self.feeders, self.conditions) != (other.feeders, other.conditions):
            return None
        pairs = list(zip(self.ops, other.ops, strict=True))
        if any(op not in (*pointwise, ANY_POINTWISE) for pair in pairs if pair[0] != pair[1] for op in pair):
            return None
        return replace(self, ops=[mine if mine == theirs else ANY_POINTWISE for mine, theirs in pairs])

    def _placements(self, part: "Outline", pointwise: Collection[str]) -> Iterator[tuple[int, ...]]:
        """Each way to place the first few ops of `part` among these, depth first."""
        upstream: list[set[int]] = []
        for feeders in self.feeders:
            upstream.append(set(feeders).union(*(upstream[feeder] for feeder in feeders)))
        stack: list[tuple[int, ...]] = [()]
        while stack:
            yield (places := stack.pop())
            wanted, needed = part.ops[len(places)], {places[feeder] for feeder in part.feeders[len(places)]}
            fitting = pointwise if wanted == ANY_POINTWISE else [wanted]
            stack += [
                (*places, place)
                for place, op in reversed(list(enumerate(self.ops)))
                if op in fitting and place not in places and needed <= upstream[place]
            ]

    def __post_init__(self) -> None:
        if len(self.ops) != len(self.feeders) or any(
            not 0 <= feeder < position for position, feeders in enumerate(self.feeders) for feeder in feeders
        ):
            raise ValueError("outline: expected each op's feeders to be earlier ops")
