"""Learns which cases only fall into a bucket that keeps being hit, and draws most of those again.

A rule is a few features that together predict one symptom. It is learned from which cases failed and not from minimal
programs, so it needs no minimizing and does not depend on when that finished.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

from fuzz.campaign.ledger import Count, Share
from fuzz.languages import Case, language_of

_LEAST_HITS = 8
_LEAST_SHARE = 0.25  # below this, a rule would mostly turn away cases that pass
_MOST_SHARE = 0.9  # some still run: they may show another bug, or that this one is gone
_MAX_FEATURES, _MAX_RULES, _MAX_DRAWS = 4, 64, 8
_DOUBT = 2  # passing cases that a rule is assumed to have missed


@dataclass(frozen=True)
class Sample:
    """One finished case, and its symptom if it failed."""

    index: Count
    features: list[str]
    symptom: str | None


@dataclass(frozen=True)
class Rule:
    """Of the cases with all these features, `share` fail with `symptom`; and as many are drawn again."""

    symptom: str
    features: list[str]
    share: Share


def draw(case_at: Callable[[int, int], Case], seed: int, rules: Sequence[Rule], index: int) -> Case:
    """`case_at(seed, index)`, unless a rule turns it away."""
    rng = Random(f"{seed}/{index}/avoid")
    for tries in range(_MAX_DRAWS):
        case = case_at(seed + (tries << 64), index)
        present = language_of(case).features(case) if rules else frozenset()
        if rng.random() >= max((rule.share for rule in rules if present.issuperset(rule.features)), default=0):
            break
    return case


def learn(samples: Sequence[Sample], earlier: Sequence[Rule]) -> list[Rule]:
    """The earlier rules that still hold, and new ones for the hits that those leave."""
    having: dict[str, int] = defaultdict(int)  # sets of samples, as bits
    hits: dict[str | None, int] = defaultdict(int)
    for position, sample in enumerate(samples):
        hits[sample.symptom] |= 1 << position
        for feature in sample.features:
            having[feature] |= 1 << position
    having = defaultdict(int, sorted(having.items()))
    rules, left = [], (1 << len(samples)) - 1
    for rule in earlier:
        # An avoided bucket has few hits, which is no sign that it has gone. Passing cases are.
        matched = _matching(rule.features, having, (1 << len(samples)) - 1)
        share = ((matched & hits[rule.symptom]).bit_count() + _DOUBT * rule.share) / (matched.bit_count() + _DOUBT)
        if share >= _LEAST_SHARE:
            rules.append(replace(rule, share=round(min(share, _MOST_SHARE), 3)))
            left &= ~matched
    for symptom, _ in Counter(sample.symptom for sample in samples if sample.symptom).most_common():
        while len(rules) < _MAX_RULES and (found := _best_rule(symptom, hits[symptom], having, left)):
            rules.append(found)
            left &= ~_matching(found.features, having, left)
    return rules


def _matching(wanted: Sequence[str], having: Mapping[str, int], among: int) -> int:
    for feature in wanted:
        among &= having[feature]
    return among


def _best_rule(symptom: str, hits: int, having: Mapping[str, int], matched: int) -> Rule | None:
    """Adds one feature at a time, while that raises the hits that the rule would spare."""

    def share(cases: int) -> float:
        return (cases & hits).bit_count() / (cases.bit_count() + _DOUBT)

    def spared(cases: int) -> float:
        number = (cases & hits).bit_count()
        return number * share(cases) if number >= _LEAST_HITS else 0

    chosen: list[str] = []
    while len(chosen) < _MAX_FEATURES and spared(matched):
        gains = {feature: spared(matched & cases) for feature, cases in having.items()}
        best = max(gains, key=gains.__getitem__, default="")
        if gains.get(best, 0) <= 1.05 * spared(matched):
            break
        chosen.append(best)
        matched &= having[best]
    if not chosen or share(matched) < _LEAST_SHARE:
        return None
    return Rule(symptom, chosen, round(min(share(matched), _MOST_SHARE), 3))
