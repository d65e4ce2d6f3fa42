"""The files of a campaign's folder, any of which may be damaged. Each such file is told of, and is never destroyed."""

import math
import os
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from corpus.entry import Entry, EntryError
from corpus.jsontext import MAX_FILE_BYTES, loads
from corpus.schema import Schema
from corpus.store import naming, read_checked, read_stored, write_atomically
from fuzz.languages import op_names

T = TypeVar("T")
Warn = Callable[[str], None]

MAX_LINES = 100_000
READ = Schema()


def is_missing(path: Path) -> bool:
    """Unlike `not path.exists()`, this does not take a file that cannot be reached for a deleted one."""
    try:
        os.lstat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)
    return False


class Files:
    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._damaged: set[Path] = set()

    def entry(self, path: Path, most_ops: float = math.inf) -> Entry | None:
        try:
            if (entry := read_checked(path)).status == "invalid":
                raise EntryError(f'{path}: status: expected "failing", got "invalid"')
            if (ops := len(op_names(entry.case))) > most_ops:
                raise EntryError(f"{path}: expected the case that the campaign saved, got one of {ops:,} ops")
        except EntryError as error:
            self._tell(path, str(error) if is_missing(path) else f"{error}. Restore it, or delete it to forget it")
            return None
        return entry

    def document(self, path: Path, kind: Any) -> Any:
        """A value of the annotated type `kind`; None if the file is missing or damaged."""
        try:
            with naming(path):
                return None if is_missing(path) else READ[kind](loads(read_stored(path)))
        except EntryError as error:
            self._tell(path, f"{error}. Going on without it")
            return None

    def each_line(self, path: Path, kind: type[T], take: Callable[[T], object]) -> None:
        """Gives `take` the value on each sound line. It may refuse one with a ValueError."""
        try:
            with naming(path):
                data = b"" if is_missing(path) else read_stored(path)
                if len(data) > MAX_FILE_BYTES or data.count(b"\n") > MAX_LINES:
                    raise EntryError(f"expected at most {MAX_FILE_BYTES >> 20} MiB and {MAX_LINES:,} lines, got more")
        except EntryError as error:
            self._tell(path, f"{error}. Going on without it")
            return
        first, bad = "", 0
        for number, line in enumerate(data.split(b"\n"), 1):
            try:
                if line.strip():
                    take(READ[kind](loads(line)))
            except ValueError as error:
                first, bad = first or f"line {number}: {error}", bad + 1
        if bad:
            self._tell(path, f"{path}: {first}. Going on without {'that line' if bad == 1 else f'{bad:,} bad lines'}")

    def write(self, path: Path, data: bytes) -> None:
        self.set_aside_if_damaged(path)
        write_atomically(path, data)

    def append(self, path: Path, data: bytes) -> None:
        if not path.is_file():
            self.set_aside_if_damaged(path)
        try:
            with open(path, "ab") as file:
                file.write(data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None

    def remove(self, path: Path) -> None:
        self.set_aside_if_damaged(path)
        path.unlink(missing_ok=True)

    def set_aside_if_damaged(self, path: Path) -> None:
        if path in self._damaged and os.path.lexists(path):
            names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
            kept = path.rename(next(filter(is_missing, names)))
            self._warn(f"the damaged {path} is kept as {kept.name}")
        self._damaged.discard(path)

    def _tell(self, path: Path, problem: str) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            self._warn(problem)
