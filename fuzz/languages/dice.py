"""The random source that productions draw from."""

from collections.abc import Mapping
from random import Random
from typing import TypeVar

T = TypeVar("T")


class Dice(Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def weighted(self, weights: Mapping[T, float]) -> T:
        return self.choices(list(weights), list(weights.values()))[0]

    def order(self, length: int) -> tuple[int, ...]:
        """A permutation, and not the identity if there is another."""
        order = self.sample(range(length), length)
        return tuple(reversed(order) if order == sorted(order) else order)

    def some(self, length: int) -> list[int]:
        """A few of `range(length)`, in order: at least one, if there is any."""
        return sorted(self.sample(range(length), min(length, self.weighted({1: 12, 2: 5, 3: 2, 8: 1}))))
