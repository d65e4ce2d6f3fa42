"""Findings from elsewhere, which a campaign counts and does not report again."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from corpus.entry import Entry
from corpus.spelling import NVFUSER_MODULES
from corpus.targets import plain_target
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Finding, Ledger
from fuzz.campaign.repeats import MAX_OUTLINED_OPS, remember
from fuzz.errors import UsageError
from fuzz.languages import op_names, outline_of
from fuzz.layout import LEDGER
from fuzz.sources import load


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
        ours = {file: entry for file, entry in entries.items() if _same_target(entry.target, target)}
        if entries and not ours:
            warn(f"--known: no entry in {path} is known to fail on {target}; they are for {_targets(entries.values())}")
        for file, entry in ours.items():
            if not entry.signature:
                warn(f"--known: passing over {file}: it is failing, and has no signature")
                continue
            finding = known.setdefault(entry.signature, _finding(file, entry, entry.signature))
            if finding.symptom == finding.signature:
                continue
            if len(op_names(entry.case)) <= MAX_OUTLINED_OPS:
                remember(ledger, finding, outline_of(entry.case))
            else:
                warn(f"--known: {file} has over {MAX_OUTLINED_OPS:,} ops, so only its signature is matched")
        # A campaign has seen more minimal forms of a finding than the one in its entry.
        for theirs in Folder(path, warn).read_ledger().findings if ours and os.path.lexists(path / LEDGER) else ():
            for outline in theirs.outlines if theirs.signature in known else ():
                remember(ledger, known[theirs.signature], outline)
    for signature in known.keys() & earlier.keys():
        now, before = known[signature], earlier[signature]
        now.hits, now.presumed, now.first_case = before.hits, before.presumed, before.first_case
    ledger.known = list(known.values())


def _finding(file: Path, entry: Entry, signature: str) -> Finding:
    # Only the signature of a failure without a cause ends in ops. Cutting another's tail gives no such symptom.
    symptom, bracket, _ = signature.rpartition(" (")
    return Finding(
        signature=signature,
        kind=entry.kind or signature.partition(":")[0],
        symptom=symptom if bracket and signature.endswith(")") else signature,
        message=entry.message,
        entry=str(file),
        ops=len(op_names(entry.case)),
        first_case=0,
        first_seconds=0.0,
        hits=0,
    )


def _same_target(first: str, second: str) -> bool:
    return plain_target(first) == plain_target(second) or {first, second} <= set(NVFUSER_MODULES)


def _targets(entries: Iterable[Entry]) -> str:
    return ", ".join(sorted({entry.target for entry in entries}))
