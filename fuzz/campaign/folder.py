"""A campaign's folder. Whatever stops the campaign, the folder can be resumed; docs/campaigns.md lists its files."""

import fcntl
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Self, TypeVar, get_args, get_origin, get_type_hints

from corpus.entry import Entry, EntryError
from corpus.jsontext import Cursor, loads
from corpus.store import read_entry, save_entry, write_atomically
from fuser import __version__
from fuzz.campaign import ENTRIES, LEDGER, STEERING
from fuzz.campaign.avoidance import Rule, Sample
from fuzz.campaign.ledger import Ledger, Record
from fuzz.errors import UsageError
from fuzz.steering import Steering

T = TypeVar("T")

VERSION = 1
_JOURNAL = "journal.jsonl"
_LOCK = ".lock"
_DRAFTS = "." + "[0-9a-f]" * 16 + ".tmp"  # what `write_atomically` leaves if it is killed


class Folder:
    """Held by one campaign at a time, inside a `with` block.

    The ledger is saved whole now and then. Between saves, each finished case is a line of the journal.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path}: expected a folder for the campaign, got a file")
        journal = self.path / _JOURNAL
        if journal.is_file() and journal.stat().st_size and not (self.path / LEDGER).exists():
            raise UsageError(f"{journal}: a new campaign would overwrite it; move it, or give another --out")
        self._made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            try:
                # The kernel drops the lock when this process ends, so there is never a stale one.
                fcntl.flock(files.enter_context(open(self.path / _LOCK, "ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"{self.path}: another campaign is running here; give another --out") from None
            self._journal = files.enter_context(open(journal, "ab", buffering=0))
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._files, suppress(OSError):
            if not (self.path / _JOURNAL).stat().st_size:
                (self.path / _JOURNAL).unlink()
            if not (self.path / LEDGER).exists():  # the campaign never began
                (self.path / _LOCK).unlink()
                for folder in self._made:
                    folder.rmdir()

    def load(self) -> Ledger | None:
        """The campaign so far, or None in a new folder."""
        if not (self.path / LEDGER).exists():
            return None
        ledger = read_ledger(self.path)
        for draft in [*self.path.glob(_DRAFTS), *self.path.glob(f"*/{_DRAFTS}")]:
            draft.unlink()
        return ledger

    def save(self, ledger: Ledger) -> None:
        (self.path / ENTRIES).mkdir(exist_ok=True)
        document = {"version": VERSION, "fusefuzz": __version__, **vars(ledger)}
        write_atomically(self.path / LEDGER, json.dumps(document, indent=1, default=vars).encode() + b"\n")
        self._journal.truncate(0)

    def append(self, record: Record) -> None:
        self._journal.write(json.dumps(vars(record)).encode() + b"\n")

    def save_entry(self, entry: Entry, subfolder: str) -> str:
        """Returns the entry's path within the folder."""
        return f"{subfolder}/{save_entry(entry, self.path / subfolder).name}"

    def read_entry(self, name: str) -> Entry:
        return read_entry(self.path / name)

    def remove_entry(self, name: str) -> None:
        path = self.path / name
        if path.resolve().parent.parent == self.path.resolve():  # the name came from a file that anyone may edit
            path.unlink(missing_ok=True)

    def steering(self, epoch: int) -> Steering | None:
        path = self._steering_path(epoch)
        try:
            return Steering.from_json(loads(path.read_bytes()).data)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise UsageError(f"{path} is damaged ({error}). Delete it to go on") from None

    def rules(self, epoch: int) -> list[Rule]:
        return read_rules(self.path, epoch)

    def save_steering(self, epoch: int, steering: Steering, rules: Sequence[Rule] = ()) -> None:
        if rules:  # first, since the counts mark the snapshot as complete
            write_atomically(_rules_path(self.path, epoch), json.dumps(rules, indent=1, default=vars).encode() + b"\n")
        write_atomically(self._steering_path(epoch), json.dumps(steering.to_json()).encode() + b"\n")

    def append_sample(self, epoch: int, sample: Sample) -> None:
        (self.path / STEERING).mkdir(exist_ok=True)
        with open(self._samples_path(epoch), "ab") as file:
            file.write(b"\n" + json.dumps(vars(sample)).encode())  # on a line of its own, even after a torn one

    def samples(self, epochs: Iterable[int]) -> list[Sample]:
        """In order of index, and each once."""
        found = {each.index: each for epoch in epochs for each in _read_lines(Sample, self._samples_path(epoch))}
        return [found[index] for index in sorted(found)]

    def remove_samples(self, before: int) -> None:
        for epoch in range(before):
            self._samples_path(epoch).unlink(missing_ok=True)

    def _steering_path(self, epoch: int) -> Path:
        return self.path / STEERING / f"{epoch}.json"

    def _samples_path(self, epoch: int) -> Path:
        return self.path / STEERING / f"{epoch}-outcomes.jsonl"


def read_ledger(folder: Path) -> Ledger:
    """The campaign so far, which may still be running. A finding whose entry was deleted is forgotten."""
    path = folder / LEDGER
    try:
        document = loads(path.read_bytes())
        if (version := document["version"].integer(1, sys.maxsize)) > VERSION:
            raise UsageError(
                f"{path}: written in a newer format (version {version}) than fusefuzz {__version__} reads "
                f"(version {VERSION}): upgrade fusefuzz"
            )
        ledger: Ledger = _decode(Ledger, document)
        ledger.settings.limits()
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). The entries are untouched; `replay` still takes them") from None
    for record in _read_lines(Record, folder / _JOURNAL):
        ledger.add(record)
    ledger.findings = [finding for finding in ledger.findings if (folder / finding.entry).exists()]
    ledger.backlog = [each for each in ledger.backlog if not each.counted_as or ledger.finding(each.counted_as)]
    return ledger


def read_rules(folder: Path, epoch: int) -> list[Rule]:
    path = _rules_path(folder, epoch)
    try:
        return list(_decode(list[Rule], loads(path.read_bytes())))
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it to go on") from None


def _rules_path(folder: Path, epoch: int) -> Path:
    return folder / STEERING / f"{epoch}-avoid.json"


def _read_lines(kind: type[T], path: Path) -> list[T]:
    """Without any line that was cut short: its case runs again."""
    found = []
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with suppress(EntryError):
                found.append(_decode(kind, loads(line)))
    return found


def _decode(kind: Any, cursor: Cursor) -> Any:
    """A value of the annotated type `kind`. A field that an older release did not write takes its default."""
    arguments = get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        wanted = (
            each.name
            for each in fields(kind)
            if each.name in cursor.read(dict) or (each.default is MISSING and each.default_factory is MISSING)
        )
        return kind(**{name: _decode(hints[name], cursor[name]) for name in wanted})
    if isinstance(kind, UnionType):
        return None if cursor.data is None else _decode(arguments[0], cursor)
    if get_origin(kind) is list:
        return [_decode(arguments[0], item) for item in cursor.items(sys.maxsize)]
    if get_origin(kind) is dict:
        return {key: _decode(arguments[1], cursor[key]) for key in cursor.read(dict)}
    return float(cursor.number()) if kind is float else cursor.read(kind)
