"""All that the page shows of one finding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from corpus.entry import Entry, EntryError
from corpus.store import read_checked
from fuzz.campaign.files import Warn
from fuzz.campaign.ledger import Finding, Ledger
from fuzz.campaign.standing import standings
from fuzz.languages import language_of, op_names, repro_of
from fuzz.languages.drawing import Drawing
from fuzz.wording import DEFAULT_TIMEOUT, replay_command

_MAX_TEXT = 20_000  # characters of a failure's text
_MAX_DRAWN_OPS = 60


@dataclass(kw_only=True)
class Card:
    number: int
    finding: Finding
    first: int | None  # the number of the first card of its group, unless it is that
    reason: str | None  # why it is in its group
    known: Finding | None  # what makes its group no news
    command: str = ""
    text: str = ""
    script: str = ""
    drawing: Drawing | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    troubles: list[str] = field(default_factory=list)  # why a part is missing

    @property
    def title(self) -> str:
        return self.finding.signature.removeprefix(f"{self.finding.kind}: ")


def cards(ledger: Ledger, folder: Path, warn: Warn) -> list[Card]:
    """The findings that are not known from elsewhere, group by group."""
    made: list[Card] = []
    for standing, finding in ((each, own) for each in standings(ledger, folder) for own in each.own):
        first = None if finding is standing.own[0] else len(made) + 1 - standing.own.index(finding)
        reason = standing.group.reasons.get(finding)
        card = Card(number=len(made) + 1, finding=finding, first=first, reason=reason, known=standing.known)
        card.text = finding.message
        made.append(card)
        try:
            _fill(card, read_checked(folder / finding.entry))
        except EntryError as error:
            warn(str(error))
            card.troubles.append(f"Its entry cannot be read: {error}")
        timeout = ledger.conditions.timeout if ledger.conditions else DEFAULT_TIMEOUT
        card.command = replay_command(folder / finding.entry, finding.kind, card.environment.get("device"), timeout)
    return made


def _fill(card: Card, entry: Entry) -> None:
    card.text, card.environment = _shortened(entry.details or entry.message), entry.environment
    # Whatever is wrong with one entry must not cost the reader all the others.
    try:
        card.script = repro_of(entry)
    except Exception as error:
        card.troubles.append(f"No script could be made of it: {error}")
    if len(op_names(entry.case)) > _MAX_DRAWN_OPS:
        card.troubles.append(f"A program of over {_MAX_DRAWN_OPS} ops is not drawn.")
        return
    try:
        card.drawing = language_of(entry.case).draw(entry.case)
    except Exception as error:
        card.troubles.append(f"Its program cannot be drawn: {error}")


def _shortened(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    half = _MAX_TEXT // 2
    return f"{text[:half]}\n[{len(text) - _MAX_TEXT:,} characters left out; the entry has them]\n{text[-half:]}"
