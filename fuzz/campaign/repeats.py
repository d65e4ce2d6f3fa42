"""Which finding a failure probably repeats, when its symptom alone cannot say."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from corpus.entry import EntryError
from corpus.store import read_checked
from fuzz.campaign.ledger import Finding, Ledger
from fuzz.languages import op_names, outline_of
from fuzz.languages.outline import Outline

_MAX_OUTLINES = 32  # for one finding
MAX_OUTLINED_OPS = 1_000  # of a case that was read from a file: an outline takes memory in the square of its ops
_ANYTHING = Outline([], [], [])


def likely_repeat(ledger: Ledger, symptom: str, outline: Outline, whole: bool = False) -> Finding | None:
    """The finding with the largest minimal program that `outline` contains; with `whole`, and no op besides."""
    best, largest, pointwise = None, (-1, -1), ledger.pointwise
    for finding in (*ledger.findings, *ledger.known):
        if finding.symptom == symptom:
            # A hang that outlasted the budget once would only do so again.
            for part in finding.outlines or ([_ANYTHING] if finding.kind == "hang" else []):
                size = (len(part.ops), len(part.conditions))
                if size > largest and not (whole and size[0] < len(outline.ops)) and outline.contains(part, pointwise):
                    best, largest = finding, size
    return best


def remember(ledger: Ledger, finding: Finding, outline: Outline) -> None:
    """Notes one more minimal form of `finding`."""
    for position, known in enumerate(finding.outlines):
        if widened := known.widened(outline, ledger.pointwise):
            finding.outlines[position] = widened
            return
    if len(finding.outlines) < _MAX_OUTLINES:
        finding.outlines.append(outline)


class SpotChecks:
    """Picks the presumed repeats to minimize all the same, in case another bug hides behind the known one.

    Each check that finds the same bug lengthens the wait for the next by one hit, and a surprise ends the wait.
    """

    def __init__(self) -> None:
        self._borne_out: Counter[str] = Counter()
        self._passed_over: Counter[str] = Counter()

    def is_due(self, signature: str, affordable: bool) -> bool:
        due = affordable and self._passed_over[signature] >= self._borne_out[signature]
        self._passed_over[signature] = 0 if due else self._passed_over[signature] + 1
        return due

    def record(self, presumed: str, found: str) -> None:
        self._borne_out[presumed] = self._borne_out[presumed] + 1 if found == presumed else 0


def suspected_duplicates(findings: Iterable[Finding], folder: Path) -> dict[str, str]:
    """From each signature whose case contains another's, to the smallest such. Of equals, the first stands.

    They fail differently, so containing is the only evidence, and is taken more literally than for a repeat.
    """
    outlines = {}
    for finding in findings:
        with suppress(EntryError):
            entry = read_checked(folder / finding.entry)
            if entry.status != "invalid" and len(op_names(entry.case)) <= MAX_OUTLINED_OPS:
                outlines[finding.signature] = outline_of(entry.case, literal=True)
    distinct: list[str] = []
    duplicates = {}
    for signature in sorted(outlines, key=lambda each: (len(outlines[each].ops), len(outlines[each].conditions))):
        if original := next((other for other in distinct if outlines[signature].contains(outlines[other])), None):
            duplicates[signature] = original
        else:
            distinct.append(signature)
    return duplicates
