"""A campaign's folder. Whatever stops the campaign, the folder can be resumed; docs/campaigns.md lists its files."""

import fcntl
import json
import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from corpus.entry import Entry, EntryError
from corpus.jsontext import loads
from corpus.schema import check_keys, check_version
from corpus.store import entry_name, find_entries, naming, read_stored, write_atomically, write_entry
from fuser import __version__
from fuzz.campaign.avoidance import Rule, Sample
from fuzz.campaign.files import READ, Files, Warn, is_missing
from fuzz.campaign.ledger import Count, Ledger, Record, epoch_of
from fuzz.campaign.repeats import MAX_OUTLINED_OPS
from fuzz.errors import UsageError
from fuzz.layout import BACKLOG, ENTRIES, LEDGER, STEERING, UNCONFIRMED
from fuzz.steering import Steering

VERSION = 1
_JOURNAL = "journal.jsonl"
_COUNTS, _RULES, _SAMPLES = "{}.json", "{}-avoid.json", "{}-outcomes.jsonl"
_LOCK = ".lock"
_DRAFTS = "." + "[0-9a-f]" * 16 + ".tmp"  # what `write_atomically` leaves if it is killed
_ALWAYS_WRITTEN = ["tally", "next_index", "unfinished", "findings", "backlog"]  # no default may stand in for these


class Folder:
    """Anyone may read it. One campaign at a time may change it, inside a `with` block. `warn` hears of damaged files.

    The ledger is saved whole now and then. Between saves, each finished case is a line of the journal.
    """

    def __init__(self, path: Path, warn: Warn = warnings.warn) -> None:
        self.path, self._warn, self._files = path, warn, Files(warn)

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path}: expected a folder for the campaign, got a file")
        journal = self.path / _JOURNAL
        if is_missing(self.path / LEDGER) and journal.exists() and (not journal.is_file() or journal.stat().st_size):
            raise UsageError(
                f"{journal}: {LEDGER} is missing, and a new campaign would overwrite it; move it, or give another --out"
            )
        self._made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            # The kernel drops the lock when this process ends, so there is never a stale one.
            lock = os.open(self.path / _LOCK, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
            held.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"{self.path}: another campaign is running here; give another --out") from None
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._held, suppress(OSError):
            if is_missing(self.path / LEDGER):  # the campaign never began
                (self.path / _LOCK).unlink()
                for folder in self._made:
                    folder.rmdir()

    def load(self) -> Ledger | None:
        """The campaign to resume, or None in a new folder. Damage is told of now, and not hours into the run."""
        if is_missing(self.path / LEDGER):
            if any((self.path / name).exists() for name in (ENTRIES, BACKLOG, STEERING)):
                self._warn(f"{self.path / LEDGER} is missing, so a new campaign starts beside the old one's files")
            return None
        ledger = self.read_ledger()
        for draft in [*self.path.glob(_DRAFTS), *self.path.glob(f"*/{_DRAFTS}")]:
            draft.unlink()
        paths = [path for name in (ENTRIES, BACKLOG, UNCONFIRMED) for path in find_entries(self.path / name)]
        paths += [self.path / name for name in ledger.entries]
        damaged = {path for path in dict.fromkeys(paths) if self._files.entry(path) is None}
        for finding in ledger.findings:
            finding.minimized &= self.path / finding.entry not in damaged  # so that a later hit replaces its entry
        last = epoch_of(max(ledger.next_index - 1, 0))
        if last >= 2 and ledger.settings.steering and is_missing(counts := self._of_epoch(_COUNTS, last)):
            self._warn(f"{counts} is missing, so later cases may differ from the seed's")
        for epoch in range(last + 2):
            self.steering(epoch), self.rules(epoch), self.samples([epoch])
        return ledger

    def read_ledger(self) -> Ledger:
        """The campaign so far, which may still be running. A finding whose entry was deleted is forgotten."""
        try:
            with naming(self.path / LEDGER):
                document = loads(read_stored(self.path / LEDGER))
                check_version(document, VERSION)
                ledger: Ledger = READ[Ledger](document)
                check_keys(document, _ALWAYS_WRITTEN, document)
                ledger.settings.limits()
        except EntryError as error:
            raise UsageError(
                f"{error}\nThe ledger is damaged or too new, but `replay` still takes the entries"
            ) from None
        self._files.each_line(self.path / _JOURNAL, Record, ledger.add)
        gone = [finding for finding in ledger.findings if is_missing(self.path / finding.entry)]
        for finding in gone:
            self._warn(f"{self.path / finding.entry} is gone, so its finding is forgotten: {finding.signature:.200}")
        ledger.forget(gone)
        return ledger

    def save(self, ledger: Ledger) -> None:
        (self.path / ENTRIES).mkdir(exist_ok=True)
        document = {"version": VERSION, "fusefuzz": __version__, **vars(ledger)}
        write_atomically(self.path / LEDGER, _json(document))  # indenting takes five times as long
        self._files.remove(self.path / _JOURNAL)

    def append(self, record: Record) -> None:
        self._files.append(self.path / _JOURNAL, _json(record))

    def save_entry(self, entry: Entry, subfolder: str) -> str:
        """Returns the entry's path within the folder."""
        name = f"{subfolder}/{entry_name(entry)}"
        self._keep_if_damaged(self.path / name)
        write_entry(entry, self.path / name)
        return name

    def read_entry(self, name: str, ops: int) -> Entry | None:
        """One that was saved with so many ops. None, after a warning, if it is gone or damaged."""
        return self._files.entry(self.path / name, max(ops, MAX_OUTLINED_OPS))

    def remove_entry(self, name: str) -> None:
        path = self.path / name
        # The name came from a file that anyone may edit.
        if os.path.lexists(path) and path.parent.resolve().parent == self.path.resolve():
            self._keep_if_damaged(path)
            path.unlink(missing_ok=True)

    def steering(self, epoch: int) -> Steering | None:
        counts = self._files.document(self._of_epoch(_COUNTS, epoch), dict[str, Count])
        return None if counts is None else Steering.from_counts(counts)

    def rules(self, epoch: int) -> list[Rule]:
        return self._files.document(self._of_epoch(_RULES, epoch), list[Rule]) or []

    def save_steering(self, epoch: int, steering: Steering, rules: Sequence[Rule] = ()) -> None:
        if rules:  # first, since the counts mark the snapshot as complete
            self._files.write(self._of_epoch(_RULES, epoch), _json(rules, indent=1))
        self._files.write(self._of_epoch(_COUNTS, epoch), _json(dict(steering.counts)))

    def append_sample(self, epoch: int, sample: Sample) -> None:
        (self.path / STEERING).mkdir(exist_ok=True)
        # On a line of its own, even after a torn one.
        self._files.append(self._of_epoch(_SAMPLES, epoch), b"\n" + json.dumps(vars(sample)).encode())

    def samples(self, epochs: Iterable[int]) -> list[Sample]:
        """In order of index, and each once."""
        found: list[Sample] = []
        for epoch in epochs:
            self._files.each_line(self._of_epoch(_SAMPLES, epoch), Sample, found.append)
        return [sample for _, sample in sorted({each.index: each for each in found}.items())]

    def remove_samples(self, before: int) -> None:
        for epoch in range(before):
            self._files.remove(self._of_epoch(_SAMPLES, epoch))

    def _keep_if_damaged(self, path: Path) -> None:
        if os.path.lexists(path) and self._files.entry(path) is None:
            self._files.set_aside_if_damaged(path)

    def _of_epoch(self, name: str, epoch: int) -> Path:
        return self.path / STEERING / name.format(epoch)


def _json(value: object, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent, default=vars).encode() + b"\n"
