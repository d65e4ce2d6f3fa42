"""A campaign's folder. Whatever stops the campaign, the folder can be resumed; docs/campaigns.md lists its files."""

import fcntl
import json
import sys
from contextlib import ExitStack, suppress
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Self, get_args, get_origin, get_type_hints

from corpus.entry import Entry, EntryError
from corpus.jsontext import Cursor, loads
from corpus.store import read_entry, save_entry, write_atomically
from fuser import __version__
from fuzz.campaign import ENTRIES, LEDGER, STEERING
from fuzz.campaign.ledger import Ledger, Record
from fuzz.errors import UsageError
from fuzz.steering import Steering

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
        self._made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            try:
                # The kernel drops the lock when this process ends, so there is never a stale one.
                fcntl.flock(files.enter_context(open(self.path / _LOCK, "ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"{self.path}: another campaign is running here; give another --out") from None
            self._journal = files.enter_context(open(self.path / _JOURNAL, "ab", buffering=0))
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
        """The campaign so far, or None in a new folder. A finding whose entry was deleted is forgotten."""
        path = self.path / LEDGER
        if not path.exists():
            return None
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
            raise UsageError(f"{path} is damaged ({error}). The entries are untouched; give another --out") from None
        for line in (self.path / _JOURNAL).read_bytes().splitlines():
            with suppress(EntryError):  # a line that was cut short: that case runs again
                ledger.add(_decode(Record, loads(line)))
        ledger.findings = [finding for finding in ledger.findings if (self.path / finding.entry).exists()]
        ledger.backlog = [each for each in ledger.backlog if not each.counted_as or ledger.finding(each.counted_as)]
        for draft in [*self.path.glob(_DRAFTS), *self.path.glob(f"*/{_DRAFTS}")]:
            draft.unlink()
        return ledger

    def save(self, ledger: Ledger) -> None:
        (self.path / ENTRIES).mkdir(exist_ok=True)
        document = {"version": VERSION, "fusefuzz": __version__, **vars(ledger)}
        write_atomically(self.path / LEDGER, json.dumps(document, indent=1, default=vars).encode() + b"\n")
        self._journal.truncate(0)

    def append(self, record: Record) -> None:
        self._journal.write(json.dumps(asdict(record)).encode() + b"\n")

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

    def save_steering(self, epoch: int, steering: Steering) -> None:
        write_atomically(self._steering_path(epoch), json.dumps(steering.to_json()).encode() + b"\n")

    def _steering_path(self, epoch: int) -> Path:
        return self.path / STEERING / f"{epoch}.json"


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
