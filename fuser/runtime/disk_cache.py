"""Keeps compiled code between processes.

A file is named by the hash of all that went into it, starts with the hash of its own contents, and appears by an
atomic rename. So processes need no locks, and a damaged file is only a miss.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from fuser.errors import ToolchainError

_DEFAULT_BYTES = 512 * 2**20
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_DIGEST_BYTES = hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{64}\.(bin|\w+\.part)")  # nothing else in the folder is ever deleted

_written_since_trim: dict[Path, int] = {}


def _folder() -> Path:
    if chosen := os.environ.get("FUSER_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusefuzz", "kernels")


def _capacity() -> int:
    text = os.environ.get("FUSER_CACHE_SIZE") or str(_DEFAULT_BYTES)
    if not (found := re.fullmatch(r"(\d+)\s*([KMG]?)B?", text.strip().upper())):
        raise ToolchainError(f"FUSER_CACHE_SIZE: expected a size such as 512M, or 0 for no cache, got {text!r}")
    return int(found[1]) * _UNITS[found[2]]


def is_caching() -> bool:
    return _capacity() > 0


@cache
def own_source() -> str:
    """A hash of the compiler, among the inputs of whatever it has worked out."""
    package = Path(__file__).parents[1]
    files = sorted(each for each in package.rglob("*") if each.suffix in (".py", ".cuh") and each.is_file())
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def cached(inputs: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` gives, which must depend on `inputs` alone. A folder that cannot be used costs only the build."""
    if not (capacity := _capacity()):
        return build()
    name = hashlib.sha256("\0".join(inputs).encode()).hexdigest()
    path = _folder() / f"{name}.bin"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(name, stored[_DIGEST_BYTES:]):
            with suppress(OSError):
                path.touch()  # trimming goes by last use
            return stored[_DIGEST_BYTES:]
    built = build()
    with suppress(OSError):
        _store(path, _digest(name, built) + built, capacity)
    return built


def _digest(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _store(path: Path, contents: bytes, capacity: int) -> None:
    folder = path.parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # its files get run
    handle, partial = tempfile.mkstemp(".part", f"{path.stem}.", folder)
    try:
        with open(handle, "wb") as file:
            file.write(contents)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    # Listing the folder is slow, so each trim leaves room for this process to write a while.
    slack = capacity // 8
    written = _written_since_trim.get(folder, slack) + len(contents)
    if written > slack:
        _trim(folder, capacity - slack)
    _written_since_trim[folder] = 0 if written > slack else written


def _trim(folder: Path, capacity: int) -> None:
    """Deletes the least recently used files, down to `capacity` bytes."""
    files = []
    for entry in os.scandir(folder):
        with suppress(OSError):  # another process is trimming too
            if _OURS.fullmatch(entry.name):
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        capacity -= size
        if capacity < 0:
            Path(path).unlink(missing_ok=True)
