"""Joins campaigns and entries into one folder, which reads as a campaign's. It runs no case, and deletes no entry."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

from corpus.entry import Entry, EntryError
from corpus.store import entry_name, find_entries, read_checked, write_entry
from corpus.targets import same_target
from fuzz.campaign.files import Warn
from fuzz.campaign.folder import Folder
from fuzz.campaign.known import as_entry_says, finding_in
from fuzz.campaign.ledger import KEPT_SAMPLES, Finding, Ledger, Settings, Tally
from fuzz.campaign.repeats import free_signature, remember, stands_for
from fuzz.campaign.standing import Standing, standings_of
from fuzz.errors import UsageError
from fuzz.layout import BACKLOG, ENTRIES, LEDGER, SAMPLES
from fuzz.minimize.patterns import conflict, is_broader
from fuzz.signatures import unnumbered
from fuzz.sources import load


@dataclass(eq=False)
class _Item:
    """An entry on its way into the folder. A failing one has a finding."""

    path: Path
    entry: Entry
    finding: Finding | None
    is_in_place: bool
    duplicate_of: Finding | None = None

    @property
    def kept(self) -> Finding | None:
        return self.duplicate_of or self.finding


@dataclass(frozen=True)
class Merged:
    groups: list[Standing]
    others: list[str]  # the entries that are not failing, within the folder
    duplicates: int


def merge(paths: Sequence[Path], out: Path, warn: Warn) -> Merged:
    """The entries that `out` already has stay as they are, but for a mark that a duplicate brings."""
    with Folder(out, warn) as folder:
        if os.path.lexists(out / LEDGER) and not folder.read_ledger().merged:
            raise UsageError(f"--out: {out} holds a campaign, whose records would be replaced; give another folder")
        paths = list({path.resolve(): path for path in paths}.values())
        ledgers = {path: Folder(path, warn).read_ledger() for path in paths if os.path.lexists(path / LEDGER)}
        items = _items(paths, out, ledgers)
        unminimized = _entries_in([path / BACKLOG for path in ledgers if find_entries(path / BACKLOG)])
        kept = _distinct(items)
        ledger = _joined(ledgers, kept, folder, warn)
        originals = {(item.path.parent, item.finding.signature): item.kept for item in items if item.finding}
        by_target = _signed_apart(kept, ledger)
        _redirect_marks(items, originals)
        others = []
        for item in kept:
            if item.finding:
                item.finding.entry = _place(item, out)
            else:
                others.append(_place(item, out))
        for _, entry in unminimized:
            folder.save_entry(entry, BACKLOG)
        ledger.findings = [finding for findings in by_target.values() for finding in findings]
        folder.save(ledger)
    groups = [
        standing
        for target, findings in by_target.items()
        for standing in standings_of(findings, ledger.known if same_target(target, ledger.settings.target) else [])
    ]
    return Merged(groups, others, len(items) - len(kept))


def _entries_in(paths: Iterable[Path]) -> list[tuple[Path, Entry]]:
    """Raises UsageError if any cannot be read, since leaving it out would lose a finding."""
    found, errors = [], []
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")
        for source in load(path):
            if source.entry is not None and source.script is None:
                found.append((source.path, source.entry))
            elif not (source.path == path and path.is_dir() and os.access(path, os.R_OK)):  # empty after a quiet night
                errors.append(source.error or f"{path}: expected an entry, got a report; import it")
    if errors:
        raise UsageError("\n".join(dict.fromkeys([*errors, "Nothing was merged."])))
    return found


def _items(paths: Sequence[Path], out: Path, ledgers: dict[Path, Ledger]) -> list[_Item]:
    counted = {(path / each.entry).resolve(): each for path, ledger in ledgers.items() for each in ledger.findings}
    items = {}
    for path, entry in _entries_in([*[out] * out.is_dir(), *paths]):
        if entry.status != "failing":
            finding = None
        elif theirs := counted.get(path.resolve()):
            finding = as_entry_says(theirs, entry)
            for pattern in theirs.outlines:
                remember(finding, pattern)
        else:
            finding = finding_in(entry, "")
        items[path.resolve()] = _Item(path, entry, finding, out.resolve() in path.resolve().parents)
    return list(items.values())


def _distinct(items: list[_Item]) -> list[_Item]:
    """Of each set of duplicates, the one that is in place, or else the smallest. It takes over the others' hits."""

    def rank(item: _Item) -> tuple[object, ...]:
        size = (not item.finding.minimized, item.finding.ops, item.finding.first_case) if item.finding else ()
        return not item.is_in_place, size, entry_name(item.entry)

    kept: dict[str, list[_Item]] = defaultdict(list)
    for item in sorted(items, key=rank):
        namesakes = kept[unnumbered(item.finding.signature) if item.finding else entry_name(item.entry)]
        alike = (each for each in namesakes if same_target(each.entry.target, item.entry.target))
        first = next((each for each in alike if not _is_other_bug(item, each)), None)
        if first is None or item.is_in_place:
            namesakes.append(item)
        elif first.finding and item.finding:
            item.duplicate_of = first.finding
            _add_hits(first.finding, item.finding)
            if item.finding.mark and (first.finding.mark is None or first.finding.mark.state == "new"):
                first.finding.mark = item.finding.mark
    return sorted((item for namesakes in kept.values() for item in namesakes), key=rank)


def _is_other_bug(item: _Item, kept: _Item) -> bool:
    """As a campaign would judge it, with the entries in place as known."""
    if item.finding and item.finding.is_bare and item.entry.case != kept.entry.case:
        return True
    if kept.is_in_place and kept.finding and item.finding and item.entry.cures is not None:
        patterns = zip(item.finding.outlines[:1], kept.finding.outlines[:1], strict=False)
        if any(is_broader(*pair, item.finding.symptom) for pair in patterns):
            return True
    return conflict(kept.entry.cures, item.entry.cures)


def _signed_apart(items: Sequence[_Item], ledger: Ledger) -> dict[str, list[Finding]]:
    """Their findings by target. One whose signature is another bug's gets a new number."""
    by_target: dict[str, list[Finding]] = defaultdict(list)
    for item in items:
        if (finding := item.finding) is None:
            continue
        target = next((each for each in by_target if same_target(each, item.entry.target)), item.entry.target)
        peers = Ledger(settings=ledger.settings, findings=by_target[target], known=ledger.known)
        namesake = peers.finding(finding.signature)
        if namesake and not item.is_in_place and (namesake in peers.findings or not stands_for(namesake, finding)):
            finding.signature = free_signature(peers, unnumbered(finding.signature))
            item.entry = replace(item.entry, signature=finding.signature)
        by_target[target].append(finding)
    return by_target


def _redirect_marks(items: Sequence[_Item], originals: dict[tuple[Path, str], Finding | None]) -> None:
    """A duplicate names its original by the signature that this had in their own folder."""
    for item in items:
        mark, finding = item.entry.mark, item.kept
        if mark and finding and finding.mark is mark and (original := originals.get((item.path.parent, mark.of))):
            finding.mark = replace(mark, of=original.signature)


def _add_hits(finding: Finding, other: Finding) -> None:
    if other.hits:
        finding.first_case = min(finding.first_case, other.first_case) if finding.hits else other.first_case
        finding.first_seconds = min(finding.first_seconds, other.first_seconds) if finding.hits else other.first_seconds
    finding.hits += other.hits
    finding.presumed += other.presumed
    for pattern in other.outlines:
        remember(finding, pattern)


def _place(item: _Item, out: Path) -> str:
    """Writes the entry, under its own name or else a numbered one. Returns its path within the folder."""
    entry = replace(item.entry, mark=item.finding.mark) if item.finding else item.entry
    if item.is_in_place:
        if entry.mark != item.entry.mark:
            write_entry(entry, item.path)
        return str(item.path.resolve().relative_to(out.resolve()))
    stems = chain([item.path.stem], (f"{item.path.stem}-{number}" for number in count(2)))
    name = next(each for stem in stems if not os.path.lexists(out / (each := f"{ENTRIES}/{stem}.json")))
    write_entry(entry, out / name)
    return name


def _joined(ledgers: dict[Path, Ledger], items: Sequence[_Item], folder: Folder, warn: Warn) -> Ledger:
    """With the first campaign's settings, and the counts of all. They are taken to have run side by side."""
    if not (ledgers or items):
        raise UsageError("expected entries or campaigns to merge, got none")
    every = list(ledgers.values()) or [Ledger(settings=Settings(seed=0, target=items[0].entry.target))]
    tallies = [each.tally for each in every]
    languages = list(dict.fromkeys(name for each in every for name in each.settings.languages))
    joined = Ledger(
        settings=replace(every[0].settings, shard=None, languages=languages),
        tally=Tally(
            **{
                name: sum(getattr(each, name) for each in tallies)
                for name in ("cases", "judged", "decided_sum", "attempts")
            },
            seconds=max(each.seconds for each in tallies),
            skipped=sum((Counter(each.skipped) for each in tallies), Counter()),
        ),
        features=sum((Counter(each.features) for each in every), Counter()),
        faults=[replace(fault, entry=None) for each in every for fault in each.faults],
        unconfirmed=[replace(incident, entry=None) for each in every for incident in each.unconfirmed],
        conditions=every[0].conditions,
        merged=True,
    )
    known: dict[str, Finding] = {}
    for path, ledger in ledgers.items():
        if ledger.untested:
            warn(f"{path} has {len(ledger.untested):,} failing cases that wait to be tested; resume it to count them")
        for theirs in ledger.known:
            _add_hits(
                ours := known.setdefault(theirs.signature, replace(theirs, hits=0, presumed=0, samples=[])), theirs
            )
            for name in theirs.samples[: KEPT_SAMPLES - len(ours.samples)]:
                try:
                    ours.samples.append(folder.save_entry(read_checked(path / name), SAMPLES))
                except EntryError as error:
                    warn(f"passing over a sample: {error}")
    joined.known = list(known.values())
    return joined
