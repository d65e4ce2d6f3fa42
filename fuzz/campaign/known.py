"""Findings from elsewhere, which a campaign counts and does not report again."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from corpus.entry import Entry
from corpus.store import write_entry
from corpus.targets import same_target
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Finding, Ledger
from fuzz.campaign.repeats import MAX_OUTLINED_OPS, free_signature, remember, stands_for
from fuzz.errors import UsageError
from fuzz.languages import op_names
from fuzz.layout import LEDGER
from fuzz.minimize.patterns import pattern_of
from fuzz.signatures import current_signature, symptom_in, unnumbered
from fuzz.sources import load
from oracles.failures import classify_text


def load_known(ledger: Ledger, warn: Callable[[str], None]) -> None:
    """Reads the failing entries that the settings name, as they are now. Those that were known keep their hits."""
    target = ledger.settings.target
    earlier = {finding.signature: finding for finding in ledger.known}
    known: dict[str, Finding] = {}
    for path in map(Path, ledger.settings.known or ()):
        if not path.exists():
            raise UsageError(f"--known: {path}: no such file or folder")
        sources = load(path)
        entries = {source.path: source.entry for source in sources if source.entry and source.entry.status == "failing"}
        for source in sources:
            if source.error and source.path != path:
                warn(f"--known: passing over {source.error}")
            elif source.error and not (path.is_dir() and os.access(path, os.R_OK)):  # a nightly job starts empty
                raise UsageError(f"--known: {source.error}")
        ours = {file: entry for file, entry in entries.items() if same_target(entry.target, target)}
        if entries and not ours:
            warn(f"--known: no entry in {path} is known to fail on {target}; they are for {_targets(entries.values())}")
        for file, entry in ours.items():
            if not entry.signature:
                warn(f"--known: passing over {file}: it is failing, and has no signature")
            elif not (entry.mark and entry.mark.state == "new"):
                read = finding_in(entry, str(file))
                for pattern in read.outlines:
                    remember(known.setdefault(read.signature, read), pattern)
                if not read.outlines:
                    known.setdefault(read.signature, read)
                    warn(f"--known: {file} has over {MAX_OUTLINED_OPS:,} ops, so only its signature is matched")
                elif read.is_bare:
                    warn(f"--known: {file} is not minimized, so other cases of its bug will be news")
        # A campaign has seen more minimal forms of a finding than the one in its entry.
        for theirs in Folder(path, warn).read_ledger().findings if ours and os.path.lexists(path / LEDGER) else ():
            for outline in theirs.outlines if theirs.signature in known else ():
                remember(known[theirs.signature], outline)
    for signature in known.keys() & earlier.keys():
        now, before = known[signature], earlier[signature]
        now.hits, now.presumed, now.first_case = before.hits, before.presumed, before.first_case
        now.samples = before.samples
    ledger.known = list(known.values())


def renumber_namesakes(ledger: Ledger, folder: Folder) -> None:
    """Findings made before the known ones were given get the numbers that they would have had after."""
    verdicts = {each: _standing_for(each, ledger, folder) for each in ledger.findings}
    for finding, fitting in verdicts.items():
        if ledger.is_known(finding) and finding.signature not in fitting:
            _rename(finding, free_signature(ledger, unnumbered(finding.signature)), ledger, folder)
    for finding, fitting in verdicts.items():
        free = [name for name in fitting if ledger.finding(name) not in ledger.findings]
        if free and finding.signature not in fitting:
            _rename(finding, free[0], ledger, folder)


def _standing_for(finding: Finding, ledger: Ledger, folder: Folder) -> list[str]:
    """The signatures of the known findings that are this one."""
    namesakes = [each for each in ledger.known if unnumbered(each.signature) == unnumbered(finding.signature)]
    if not namesakes or (entry := folder.read_entry(finding.entry, finding.ops)) is None:
        return [finding.signature]
    read = as_entry_says(finding, entry)
    if read.signature == read.symptom and not read.is_bare:  # its message is all that tells it from another
        return [finding.signature]
    path = (folder.path / finding.entry).resolve()
    return [each.signature for each in namesakes if Path(each.entry).resolve() == path or stands_for(each, read)]


def _rename(finding: Finding, signature: str, ledger: Ledger, folder: Folder) -> None:
    """Also where its duplicates and its waiting cases name it."""
    old, finding.signature = finding.signature, signature
    for each in ledger.findings:
        entry = folder.read_entry(each.entry, each.ops)
        if entry and each is finding:
            write_entry(replace(entry, signature=signature), folder.path / each.entry)
        elif entry and entry.mark and entry.mark.of == old:
            write_entry(replace(entry, mark=replace(entry.mark, of=signature)), folder.path / each.entry)
    ledger.backlog = [
        replace(each, counted_as=signature) if each.counted_as == old else each for each in ledger.backlog
    ]
    folder.save(ledger)


def as_entry_says(finding: Finding, entry: Entry) -> Finding:
    """A ledger's finding, with what its entry may have gained since, or what the first release did not record."""
    read = finding_in(entry, finding.entry)
    names_cause = finding.names_cause or read.names_cause
    return replace(finding, outlines=read.outlines, place=read.place, mark=read.mark, names_cause=names_cause)


def finding_in(entry: Entry, file: str) -> Finding:
    """What a failing entry records, with no hits."""
    signature, ops = current_signature(entry) or entry.title or file, len(op_names(entry.case))
    raised = classify_text(entry.details) if entry.kind in ("internal-assert", "rejected", "crash") else None
    return Finding(
        signature=signature,
        kind=entry.kind or signature.partition(":")[0],
        symptom=symptom_in(signature),
        message=entry.message,
        entry=file,
        ops=ops,
        first_case=0,
        first_seconds=0.0,
        hits=0,
        minimized=entry.cures is not None,
        outlines=[pattern_of(entry.case, entry.cures)] if ops <= MAX_OUTLINED_OPS else [],
        notes=list(entry.notes),
        place=f"{raised.file}:{raised.function}" if raised and raised.function else None,
        mark=entry.mark,
        names_cause=bool(raised and raised.names_cause and raised.kind == entry.kind),
    )


def _targets(entries: Iterable[Entry]) -> str:
    return ", ".join(sorted({entry.target for entry in entries}))
