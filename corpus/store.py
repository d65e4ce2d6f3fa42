"""Entries on disk."""

import hashlib
import json
import os
import secrets
from importlib.resources import files
from pathlib import Path

from corpus.encoding import MAX_FILE_BYTES, decode_entry, encode_case, encode_entry
from corpus.entry import Entry, EntryError


def shipped_corpus() -> Path:
    """The folder of entries that comes with fusefuzz, in a checkout and in an installed wheel alike."""
    return Path(str(files("corpus") / "entries"))


def find_entries(folder: Path) -> list[Path]:
    """The `.json` files in `folder` and below it, in order of name. Hidden files and folders are passed over."""
    return sorted(
        path
        for path in folder.rglob("*.[jJ][sS][oO][nN]")
        if not path.is_dir() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def read_entry(path: Path | str) -> Entry:
    """Raises EntryError, which names the file and the cause."""
    try:
        with open(path, "rb") as file:
            return decode_entry(file.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise EntryError(f"{path}: {error.strerror}") from None
    except EntryError as error:
        raise EntryError(f"{path}: {error}") from None


def write_entry(entry: Entry, path: Path | str) -> None:
    write_atomically(Path(path), encode_entry(entry))


def save_entry(entry: Entry, folder: Path | str) -> Path:
    """Writes `entry` into `folder` under a name that its case, its target and its failure decide."""
    content = [encode_case(entry.case), entry.target, entry.signature, entry.origin.get("signature")]
    path = Path(folder) / f"{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}.json"
    write_entry(entry, path)
    return path


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever interrupts this, `path` holds either what it held before or all of `data`."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        target.write_bytes(data)  # a device or a pipe, which must not be replaced; a folder raises
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
