"""Entries on disk."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from corpus.encoding import checked, decode_entry, encode_entry
from corpus.entry import Entry, EntryError
from corpus.formats import FORMATS, language_name
from corpus.jsontext import MAX_FILE_BYTES


def shipped_corpus() -> Path:
    """The folder of entries that comes with fusefuzz, in a checkout and in an installed wheel alike."""
    return Path(__file__).parent / "entries"


def find_entries(folder: Path) -> list[Path]:
    """The `.json` files in `folder` and below it, in order of name. Hidden files and folders are passed over.

    So that none is missed in silence, a folder that cannot be listed counts as one, and so does an empty `.json` one.
    """
    found: list[Path] = []
    errors: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=errors.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
        found += [] if folders or names else [Path(parent)]
    unlisted = [Path(error.filename) for error in errors if isinstance(error, PermissionError)]
    return sorted([path for path in found if path.suffix.lower() == ".json"] + unlisted)


def read_entry(path: Path | str) -> Entry:
    """Raises EntryError, which names the file and the cause."""
    with naming(path):
        return decode_entry(read_bytes(path), beside(path))


def read_checked(path: Path) -> Entry:
    """As `read_entry`, for a file met in a folder, whose case is about to be used."""
    with naming(path):
        return checked(decode_entry(read_stored(path), beside(path)))


def beside(path: Path | str) -> Callable[[str], bytes]:
    """Reads the attachments of the entry at `path`."""

    def read(digest: str) -> bytes:
        file = _attachment(path, digest)
        if not file.is_file():
            raise EntryError(f"its values are missing: expected the file {file}; copy that folder along with the entry")
        if not _is_intact(file):
            raise EntryError(f"its values are damaged: the SHA-256 of {file} is not the one in its name")
        return file.read_bytes()

    return read


def _attachment(entry: Path | str, digest: str) -> Path:
    return Path(os.path.realpath(entry)).with_name("tensors") / f"{digest}.bin"


def _is_intact(attachment: Path) -> bool:
    with open(attachment, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == attachment.stem


def read_bytes(path: Path | str) -> bytes:
    """At most one byte past the limit, which is enough to tell that the file is too large."""
    with open(path, "rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def read_stored(path: Path) -> bytes:
    """For a file that nobody named. A pipe in its place would never end."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise EntryError("expected a file, got a pipe or a device")
    return read_bytes(path)


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Turns what goes wrong in reading `path` into an EntryError that names it."""
    try:
        yield
    except OSError as error:
        raise EntryError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise EntryError(f"{path}: {error}") from None


def write_entry(entry: Entry, path: Path | str) -> dict[Path, bool]:
    """Raises EntryError, and writes nothing, for an entry that `read_entry` would refuse.

    Returns the files of its attachments, each with whether it is new.
    """
    attachments = FORMATS[language_name(entry.case)].attachments(entry.case)
    with naming(f"{path}: not written, since it could not be read back"):
        decode_entry(data := encode_entry(entry), attachments.__getitem__)
    if attachments and Path(path).exists() and not Path(path).is_file():
        raise EntryError(f"{path}: expected a file, since the entry's larger tensors go into a folder beside it")
    written = {}
    for digest, content in attachments.items():
        file = _attachment(path, digest)
        written[file] = not file.exists()
        if written[file] or not _is_intact(file):
            write_atomically(file, content)
    write_atomically(Path(path), data)
    return written


def save_entry(entry: Entry, folder: Path | str) -> Path:
    """Writes `entry` into `folder` under a name that its case, its target and its failure decide."""
    write_entry(entry, path := Path(folder) / entry_name(entry))
    return path


def entry_name(entry: Entry) -> str:
    case = FORMATS[language_name(entry.case)].encode(entry.case)
    content = [case, entry.target, entry.signature, entry.origin.get("signature")]
    return f"{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}.json"


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever interrupts this, `path` holds either what it held before or all of `data`."""
    target = Path(os.path.realpath(path))  # unlike `resolve`, it leaves a loop of links to the system to refuse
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
