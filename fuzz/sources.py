"""The entries that a path on the command line stands for."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from corpus.encoding import checked, decode_entry
from corpus.entry import Entry, EntryError
from corpus.importer import import_report
from corpus.jsontext import parse
from corpus.sniffing import looks_like_entry
from corpus.store import beside, find_entries, naming, read_bytes, read_checked
from fuzz.layout import LEDGER, is_bookkeeping


@dataclass(frozen=True)
class Source:
    """An entry and its file; or why there is none, in an `error` that names the file."""

    path: Path
    entry: Entry | None = None
    error: str | None = None
    script: int | None = None  # which script of a report, from 1; None for an entry's own file

    @property
    def name(self) -> str:
        return f"{self.path} (script {self.script})" if self.script and self.script > 1 else str(self.path)


def load(path: Path) -> list[Source]:
    """What an entry, a report, a folder of entries or a campaign's folder holds. Nothing in it is executed."""
    if path.is_dir():
        # A campaign's other files count only where their own folder is asked for.
        found = [
            each
            for each in find_entries(path)
            if not is_bookkeeping(each) or (each.parent == path and each.name != LEDGER)
        ]
        return list(map(_load_entry, found)) or [Source(path, error=f"{path}: no entries (.json files) in this folder")]
    try:
        with naming(path):
            data = read_bytes(path)
    except EntryError as error:
        return [Source(path, error=str(error))]
    try:
        return [Source(path, checked(decode_entry(data, beside(path))))]
    except EntryError as error:
        damaged = Source(path, error=f"{path}: {error}")
    return [damaged] if _is_entry(path, data) else list(_load_report(path, data))


def _is_entry(path: Path, data: bytes) -> bool:
    """An issue saved as JSON is a report; a `.json` file that does not parse is a damaged entry."""
    if looks_like_entry(data):
        return True
    with suppress(ValueError):
        return isinstance(document := parse(data), dict) and not {"version", "program"}.isdisjoint(document)
    return path.suffix.lower() == ".json"


def _load_entry(path: Path) -> Source:
    try:
        return Source(path, read_checked(path))
    except EntryError as error:
        return Source(path, error=str(error))


def _load_report(path: Path, data: bytes) -> Iterator[Source]:
    for number, imported in enumerate(import_report(data), 1):
        source = Source(path, imported.entry, script=number)
        if imported.entry is None:
            source = replace(source, error=f"{source.name}: {'; '.join([imported.status, *imported.notes])}")
        yield source
