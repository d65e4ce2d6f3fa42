"""Which features the cases had, and which they could have had and did not."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from fuzz.campaign.ledger import Ledger

_SHADES = 5
_SHOWN_ELSEWHERE = ("op", "dtype", "family", "input", "trait", "pair", "typed")


@dataclass(frozen=True)
class Group:
    title: str
    seen: dict[str, int]  # cases by feature, rarest first
    holes: list[str] | None  # None where nothing lists what there is to see


@dataclass(frozen=True)
class Pairs:
    """For each producer, and each consumer in order, how many cases had the one feed the other."""

    consumers: list[str]
    rows: dict[str, list[int]]

    @property
    def counts(self) -> list[int]:
        return [number for row in self.rows.values() for number in row]

    @cached_property
    def _most(self) -> int:
        return max(self.counts)

    def shade(self, number: int) -> int:
        """From 0 for none to 5 for the commonest, on a logarithmic scale."""
        return math.ceil(_SHADES * math.log1p(number) / math.log1p(self._most)) if number > 0 else 0


def groups(ledger: Ledger) -> list[Group]:
    ops, dtypes = _allowed(ledger)
    possible: dict[str, Collection[str]] = {
        "Ops": [f"op:{name}" for name in ops],
        "Dtypes": [f"dtype:{name}" for name in dtypes],
        **{title: group for each in ledger.languages for title, group in each.feature_groups.items()},
    }
    others = [feature for feature in ledger.features if feature.partition(":")[0] not in _SHOWN_ELSEWHERE]
    return [
        *(_group(title, features, ledger) for title, features in possible.items()),
        Group("Ranks, argument forms and the target's own choices", _rarest_first(others, ledger), None),
    ]


def pairs(ledger: Ledger) -> Pairs:
    sides = zip(*(language.pair_sides(_allowed(ledger)[0]) for language in ledger.languages), strict=True)
    producers, consumers = (list(dict.fromkeys(name for names in side for name in names)) for side in sides)
    rows = {
        producer: [ledger.features.get(f"pair:{producer}>{consumer}", 0) for consumer in consumers]
        for producer in producers
    }
    return Pairs(consumers, rows)


def _allowed(ledger: Ledger) -> tuple[list[str], list[str]]:
    """The ops and dtypes that could be generated. An older campaign did not record what its target ruled out."""
    if ledger.conditions:
        return ledger.conditions.ops, ledger.conditions.dtypes
    return ledger.settings.limits().vocabulary()


def _group(title: str, possible: Collection[str], ledger: Ledger) -> Group:
    seen = _rarest_first((feature for feature in possible if feature in ledger.features), ledger)
    holes = sorted(feature.partition(":")[2] for feature in possible if feature not in seen)
    return Group(title, {feature.partition(":")[2]: number for feature, number in seen.items()}, holes)


def _rarest_first(features: Iterable[str], ledger: Ledger) -> dict[str, int]:
    return {name: ledger.features[name] for name in sorted(features, key=lambda name: (ledger.features[name], name))}
