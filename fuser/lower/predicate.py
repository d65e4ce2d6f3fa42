"""Conditions on indices."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fuser.lower.index import Expr, Var, as_expr, coarsened, unclamped


@dataclass(frozen=True, slots=True)
class Predicate:
    """Holds where every one of `bounds` is 0 or more."""

    bounds: tuple[Expr, ...] = ()

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset[Var]().union(*(bound.variables for bound in self.bounds))

    def __and__(self, other: Predicate) -> Predicate:
        """Both, with their bounds as they are written, so that `beyond` still finds those of either."""
        return Predicate(self.bounds + other.beyond(self).bounds)

    def requiring(self, bound: Expr) -> Predicate:
        """This, and `bound` >= 0."""
        if bound.low >= 0 or self == NEVER:
            return self
        if parts := coarsened(bound):
            bound = parts[1]  # x >= 0 exactly when x // g >= 0
        if bound.high < 0 or any((bound + known).high < 0 for known in self.bounds):
            return NEVER
        if any((bound - known).low >= 0 for known in self.bounds):
            return self
        return Predicate((*(known for known in self.bounds if (known - bound).low < 0), bound))

    def within(self, position: Expr, extent: Expr) -> Predicate:
        """This, and 0 <= `position` < `extent`."""
        return self.requiring(position).requiring(extent - position - 1)

    def beyond(self, known: Predicate) -> Predicate:
        """What is left to test where `known` holds already."""
        return Predicate(tuple(bound for bound in self.bounds if bound not in known.bounds))

    def for_any(self, lane: Var) -> Predicate:
        """A predicate without `lane` that holds wherever this does for some lane."""
        found = ALWAYS
        for bound in map(unclamped, self.bounds):
            rest, reach = _without_lane(bound, lane)
            if lane not in rest.variables:
                found = found.requiring(rest + max(reach, 0))
        return found

    def is_linear_in(self, lane: Var) -> bool:
        return all(lane not in _without_lane(bound, lane)[0].variables for bound in self.bounds)

    def for_all(self, lane: Var) -> Predicate:
        """Holds exactly where this does for every lane. Each bound must be linear in `lane`."""
        found = ALWAYS
        for bound in self.bounds:
            rest, reach = _without_lane(bound, lane)
            assert lane not in rest.variables, "a bound is not linear in the lane"
            found = found.requiring(rest + min(reach, 0))
        return found

    def relevant_to(self, index: Iterable[Expr]) -> Predicate:
        """A weaker predicate that still keeps `index` in range, so that a value leaves the loops it ignores.

        Bounds that share no variable with the index or with those kept say nothing about it, provided that
        they can hold at all; holding at the origin shows that they can.
        """
        if not self.bounds:
            return self
        linked = frozenset[Var]().union(*(position.variables for position in index))
        loose = list(self.bounds)
        while touching := [bound for bound in loose if bound.variables & linked]:
            linked = linked.union(*(bound.variables for bound in touching))
            loose = [bound for bound in loose if bound not in touching]
        if not loose or any(bound.at({}) < 0 for bound in loose):
            return self
        return self.beyond(Predicate(tuple(loose)))


def _without_lane(bound: Expr, lane: Var) -> tuple[Expr, int]:
    """`bound` less its term in `lane`, and that term's value in the last lane."""
    slope = bound.terms.get((lane,), 0)
    return bound - lane.expr * slope, slope * lane.high


ALWAYS = Predicate()
NEVER = Predicate((as_expr(-1),))
