"""How a campaign stands: which of its groups are news, and which were known."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from corpus.entry import EntryError
from corpus.store import read_checked
from fuzz.campaign.groups import Group, grouped
from fuzz.campaign.known import as_entry_says
from fuzz.campaign.ledger import Finding, Ledger
from fuzz.layout import BACKLOG

_UNTESTED = (
    f"its other hits may be other bugs, so it is news even if marked; `fusefuzz minimize` takes those in {BACKLOG}/"
)


@dataclass(frozen=True)
class Standing:
    """One group that holds a finding of the campaign. `own` are those, smallest first."""

    group: Group
    own: list[Finding]
    known: Finding | None  # the first in it that is known from elsewhere, or has been marked

    @property
    def name(self) -> str:
        return self.group.first.signature

    @property
    def is_news(self) -> bool:
        return self.known is None


def standings(ledger: Ledger, folder: Path) -> list[Standing]:
    """The news first, and the worst of it first. Marks and cures are read from the entries as they are now."""
    return standings_of([_read_again(finding, folder) for finding in ledger.news], ledger.known)


def standings_of(own: list[Finding], elsewhere: list[Finding]) -> list[Standing]:
    ours, found = set(own), []
    for group in grouped(own, elsewhere):
        if members := [each for each in group.findings if each in ours]:
            known = next((each for each in group.findings if each not in ours or _is_settled(each, members)), None)
            is_reopened = any(each.has_untested_hits or (each.mark and each.mark.state == "new") for each in members)
            found.append(Standing(group, members, None if is_reopened else known))
    return sorted(found, key=lambda each: not each.is_news)


def _is_settled(finding: Finding, beside: list[Finding]) -> bool:
    """A duplicate of a finding that still waits for a decision is not."""
    return finding.mark is not None and all(each.signature != finding.mark.of for each in beside)


def _read_again(finding: Finding, folder: Path) -> Finding:
    with suppress(EntryError):
        if (entry := read_checked(folder / finding.entry)).status == "failing":
            now = as_entry_says(finding, entry)
            return replace(now, notes=[*now.notes, _UNTESTED]) if now.has_untested_hits else now
    return replace(finding, outlines=[])
