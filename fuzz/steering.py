"""Feedback for the grammar: how often each feature has been seen, and so how much to favour it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import median

__all__ = ["Steering"]

# Bounded, so that a feature that cannot be reached wastes little, and a common one never starves.
_LEAST, _MOST = 0.25, 4.0


@dataclass(frozen=True)
class Steering:
    """An immutable snapshot of how many cases showed each feature.

    Features are strings such as `op:pad`. Those with the same text before the first colon are a group, and a
    feature is rare or common relative to its group.
    """

    counts: tuple[tuple[str, int], ...] = ()

    @classmethod
    def from_counts(cls, counts: Mapping[str, int]) -> "Steering":
        return cls(tuple(sorted((feature, count) for feature, count in counts.items() if count)))

    def boost(self, feature: str) -> float:
        """What to multiply the odds of a choice by, if it leads to `feature`: above 1 for the rare."""
        typical = self._typical.get(feature.partition(":")[0])
        if typical is None:
            return 1.0
        return min(max((typical + 1) / (self._count.get(feature, 0) + 1), _LEAST), _MOST)

    @cached_property
    def _count(self) -> dict[str, int]:
        return dict(self.counts)

    @cached_property
    def _typical(self) -> dict[str, float]:
        groups = defaultdict(list)
        for feature, count in self.counts:
            groups[feature.partition(":")[0]].append(count)
        return {group: median(counts) for group, counts in groups.items()}
