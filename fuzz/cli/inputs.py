"""Reading the files that a command names, where `-` is standard input."""

import sys
from pathlib import Path

from fuzz.errors import UsageError

STDIN = Path("-")


def named_or_piped(paths: list[Path] | None) -> list[Path]:
    if not paths and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("expected a file, or text on standard input")
    return paths or [STDIN]


def read_bytes(path: Path, limit: int) -> bytes:
    """At most one byte more than `limit`, which is enough to tell that the file is too large. Raises UsageError."""
    try:
        if path == STDIN:
            return sys.stdin.buffer.read(limit + 1)
        with open(path, "rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)
