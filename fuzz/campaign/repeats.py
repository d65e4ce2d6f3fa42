"""Which finding a failure may repeat, when its symptom alone cannot say."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import count

from fuzz.campaign.ledger import Finding, Ledger
from fuzz.languages import Case, kin, language_of
from fuzz.languages.outline import Outline
from fuzz.minimize.patterns import conflict, has_other_traits, is_broader
from fuzz.signatures import loosely, numbered, unnumbered

_MAX_OUTLINES = 32  # for one finding
MAX_OUTLINED_OPS = 1_000  # of a case that was read from a file: an outline takes memory in the square of its ops


def contained_patterns(ledger: Ledger, symptom: str, outline: Outline) -> list[Outline]:
    """Those of the findings with that symptom, the most exacting first. Containing one is a suspicion, and no proof."""
    kinds = kin()
    return [pattern for _, pattern in _patterns(ledger, symptom) if outline.contains(pattern, kinds)]


def matching_pattern(ledger: Ledger, symptom: str, case: Case) -> tuple[Finding, Outline] | None:
    """That of a finding that `case` has, with no op or trait besides."""
    language = language_of(case)
    wiring, outline = language.wiring(case), cache(partial(language.outline, case))  # which few attempts need
    for finding, pattern in _patterns(ledger, symptom):
        if (
            len(pattern.ops) == len(wiring.ops)
            and (finding.minimized or ledger.is_known(finding))
            and next(wiring.placements(pattern, language.kin), None) is not None
            and outline().contains(pattern, language.kin)
            and not has_other_traits(case, pattern)
        ):
            return finding, pattern
    return None


def _patterns(ledger: Ledger, symptom: str) -> list[tuple[Finding, Outline]]:
    wanted = loosely(symptom)
    alike = (each for each in (*ledger.findings, *ledger.known) if each.outlines and loosely(each.symptom) == wanted)
    found = [(finding, pattern) for finding in alike for pattern in finding.outlines]
    return sorted(found, key=lambda pair: (-len(pair[1].ops), -len(pair[1].conditions)))


def same_finding(ledger: Ledger, symptom: str, signature: str, pattern: Outline | None) -> Finding | None:
    """The one with that signature, unless the `pattern` of a minimal case shows it to be another bug.

    A bare symptom says too little to take a failure for a known one.
    """
    for finding in _namesakes(ledger, signature):
        is_known = ledger.is_known(finding)
        if signature == symptom and is_known:
            continue
        if _admits(finding, pattern, symptom, is_known):
            return finding
    return None


def stands_for(known: Finding, finding: Finding) -> bool:
    """Whether `finding`, which got the same signature elsewhere, would have counted as a hit on `known`."""
    pattern = next(iter(finding.outlines), None)
    if finding.is_bare:
        return pattern in known.outlines and not finding.has_untested_hits
    return finding.signature == finding.symptom or _admits(known, pattern, finding.symptom, is_known=True)


def _admits(finding: Finding, pattern: Outline | None, symptom: str, is_known: bool) -> bool:
    if pattern is None or not finding.outlines:
        return True
    return any(
        not (conflict(each.cures, pattern.cures) or (is_known and is_broader(pattern, each, symptom)))
        for each in finding.outlines
    )


def free_signature(ledger: Ledger, signature: str) -> str:
    taken = {finding.signature for finding in _namesakes(ledger, signature)}
    return next(name for number in count(1) if (name := numbered(signature, number)) not in taken)


def _namesakes(ledger: Ledger, signature: str) -> Iterator[Finding]:
    return (each for each in (*ledger.findings, *ledger.known) if unnumbered(each.signature) == signature)


def remember(finding: Finding, pattern: Outline) -> None:
    """Notes one more minimal form of `finding`."""
    if pattern not in finding.outlines and len(finding.outlines) < _MAX_OUTLINES:
        finding.outlines.append(pattern)
