"""Findings that probably share a cause, by the evidence that their entries hold. docs/nightly.md gives the rules."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from fuzz.campaign.ledger import Finding, severity
from fuzz.languages import LANGUAGES, kin
from fuzz.languages.edits import is_swap, swap_name
from fuzz.languages.outline import Kin, Outline
from fuzz.minimize.patterns import is_broader, needs
from fuzz.signatures import loosely, stage_in, without_stage

_IN_INPUT = re.compile(r"(call \d+ of \d+: )?input \d")
_OPENING_WORDS = 3  # of a symptom, with its kind: what follows them is often a dump of the compiler's state


@dataclass(eq=False)
class Group:
    """Its smallest finding comes first, unless it is a known finding's group."""

    findings: list[Finding]
    reasons: dict[Finding, str] = field(default_factory=dict)  # why each of the others is in it

    @property
    def first(self) -> Finding:
        return self.findings[0]


class _Strength(IntEnum):
    FIRST_OP = 1
    SAME_OPS = 2
    CONTAINED = 3  # from here on it is firm, and may put a finding with a known one
    COMPILE_ERROR = 4
    ASSERT = 5
    MARK = 6


class _Tie(NamedTuple):
    strength: _Strength
    closeness: tuple[int, ...]
    reason: str


@dataclass(frozen=True, eq=False)
class _Evidence:
    finding: Finding
    stage: str
    symptom: str  # loosely, and without the stage
    pattern: Outline
    core: Outline  # the ops that are no mere neighbours
    traits: frozenset[str]  # the remedies that cure it, those for ops aside

    @classmethod
    def of(cls, finding: Finding) -> "_Evidence":
        pattern = finding.outlines[0] if finding.outlines else Outline([], [], [])
        glue, needed = {op for language in LANGUAGES.values() for op in language.glue}, needs(pattern.cures)
        core = pattern.part([at for at, op in enumerate(pattern.ops) if op not in glue or swap_name(op) in needed])
        traits = frozenset(name for name in needed if not is_swap(name))
        stage = stage_in(finding.signature) or "backend"  # a fusion names none
        return cls(finding, stage, loosely(without_stage(finding.symptom)), pattern, core, traits)

    @property
    def is_named(self) -> bool:
        """Whether its message is all its signature. It is then that error, and stands for no other."""
        return self.finding.signature == self.finding.symptom

    @property
    def is_in_input(self) -> bool:
        """Whether what is wrong is a written input, and not an output."""
        return _IN_INPUT.match(self.finding.message) is not None

    @property
    def plainness(self) -> tuple[object, ...]:
        return len(self.core.ops), len(self.traits), self.finding.ops, severity(self.finding), self.finding.signature


def grouped(findings: Iterable[Finding], known: Iterable[Finding] = ()) -> list[Group]:
    """The worst groups first. One of `known` is in a group only to head the findings that are firmly tied to it."""
    kinds, settled = kin(), list(map(_Evidence.of, known))
    groups: dict[_Evidence, list[_Evidence]] = defaultdict(list)  # by the plainest in each, or by the known one
    head_of: dict[_Evidence, _Evidence] = {}
    reasons: dict[Finding, str] = {}
    # A duplicate comes after its original.
    for each in sorted(map(_Evidence.of, findings), key=lambda each: (bool(_original(each.finding)), each.plainness)):
        ties = [(tie, other) for other in settled if (tie := _tie(other, each, kinds))]
        ties = [(tie, other) for tie, other in ties if _is_firm(tie, other, each, kinds)] or [
            (tie, head)
            for other, head in head_of.items()
            if (tie := _tie(other, each, kinds)) and (other is head or tie.strength >= _Strength.COMPILE_ERROR)
            if head not in settled or tie.strength is _Strength.MARK
        ]
        tie, head_of[each] = max(ties, key=lambda pair: pair[0][:2], default=(None, each))
        groups[head_of[each]].append(each)
        reasons[each.finding] = tie.reason if tie else ""
    made = []
    for head, members in groups.items():
        ordered = sorted((each.finding for each in members), key=lambda each: (bool(_original(each)), each.ops))
        reasons[head.finding] = reasons[ordered[0]]  # the tie holds both ways
        made.append(Group([head.finding, *ordered] if head in settled else ordered))
        made[-1].reasons = {finding: reasons[finding] for finding in made[-1].findings[1:]}
    return sorted(made, key=lambda group: min((severity(each), each.first_case) for each in group.findings))


def _is_firm(tie: _Tie, known: _Evidence, other: _Evidence, kinds: Kin) -> bool:
    """By containing, a known finding explains only one that has all its ops, and needs no particular op besides."""
    if tie.strength is not _Strength.CONTAINED:
        return tie.strength > _Strength.CONTAINED
    if known.symptom == other.symptom and is_broader(other.pattern, known.pattern, other.finding.symptom):
        return False
    may_need = {name for name, cured in (known.pattern.cures or {}).items() if cured is not False}  # or never tried
    own_ops = needs(other.pattern.cures) - other.traits - may_need
    return not own_ops and (bool(known.core.ops) or any(True for _ in other.pattern.placements(known.pattern, kinds)))


def _original(finding: Finding) -> str:
    return finding.mark.of if finding.mark else ""


def _tie(plain: _Evidence, other: _Evidence, kinds: Kin) -> _Tie | None:
    """The strongest sign that `other` has the cause of `plain`."""
    first, second = plain.finding, other.finding
    if _original(second):
        return _Tie(_Strength.MARK, (), "marked as a duplicate") if _original(second) == first.signature else None
    if first.is_bare or second.is_bare:  # its ops and traits are a whole program's, and so no evidence
        return None
    if plain.stage != other.stage or (
        {"crash", "slow"} & {first.kind, second.kind} and first.symptom != second.symptom
    ):
        return None
    is_cured_alike, cure = plain.traits == other.traits, f"both pass with {' or '.join(sorted(plain.traits))}"
    closeness = (len(plain.core.ops), len(plain.traits), first.kind == second.kind)
    if first.place and first.place == second.place:
        is_worded_alike = first.symptom.split()[:_OPENING_WORDS] == second.symptom.split()[:_OPENING_WORDS]
        if (is_worded_alike and (plain.is_named or is_cured_alike)) or (is_cured_alike and plain.traits):
            return _Tie(_Strength.ASSERT, closeness, f"both assert in {first.place}")
    if second.kind == "compile-error":
        is_arithmetic = all(op in kinds or op in kinds.values() for op in (*plain.core.ops, *other.core.ops))
        is_tied = first.kind == second.kind and is_arithmetic and is_cured_alike and bool(plain.traits)
        return _Tie(_Strength.COMPILE_ERROR, closeness, f"neither compiles, and {cure}") if is_tied else None
    if second.kind == "wrong-result" != first.kind:  # the worst kind of failure is never put down to a lesser
        return None
    if plain.is_named:
        start = plain.core.ops[:1]
        begins_alike = (
            bool(start) and start == plain.pattern.ops[:1] == other.pattern.ops[:1] and len(other.core.ops) == 2
        )
        is_tied = begins_alike and other.is_named and is_cured_alike
        return _Tie(_Strength.FIRST_OP, closeness, f"both fail on the result of {start[0]}") if is_tied else None
    is_alike = plain.symptom == other.symptom
    if is_alike and _is_variant(plain, other, kinds):
        return _Tie(_Strength.CONTAINED, closeness, f"both fail alike in {', '.join(plain.core.ops)}")
    # A pattern with no ops of its own is in every program, so the failures themselves must be closer.
    is_same_failure = is_alike and plain.is_in_input == other.is_in_input
    is_inside = other.core.contains(plain.core, kinds) if plain.core.ops else is_same_failure
    # An error with words of its own must be close: with no other trait, and one more op at most.
    is_near = not other.is_named or (is_cured_alike and len(other.core.ops) <= len(plain.core.ops) + 1)
    if is_inside and is_near and plain.traits and plain.traits <= other.traits:
        shared = "one has the other's ops" if plain.core.ops else "both fail alike"
        return _Tie(_Strength.CONTAINED, closeness, f"{shared}, and {cure}")
    if plain.core.ops and plain.core.ops == other.core.ops and is_cured_alike:
        return _Tie(_Strength.SAME_OPS, closeness, f"both need {', '.join(plain.core.ops)}")
    return None


def _is_variant(plain: _Evidence, other: _Evidence, kinds: Kin) -> bool:
    """Whether the two need the same ops, one perhaps standing for its kin, and the same traits.

    Whether memory is misused tends to hang on a layout by chance, so there one may need more traits than the other.
    """
    cores = plain.core, other.core
    is_same_core = 0 < len(plain.core.ops) == len(other.core.ops) and any(
        one.contains(two, kinds) for one, two in (cores, cores[::-1])
    )
    if plain.finding.kind in ("wrong-result", "slow"):
        return (
            is_same_core
            and plain.traits == other.traits
            and (bool(plain.traits) or plain.pattern.ops == other.pattern.ops)
        )
    return is_same_core and (plain.traits <= other.traits or other.traits <= plain.traits)
