"""Where Inductor keeps, from one command to the next, what is slow to make and the same for every case."""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

# Taken before the fork server or a worker gets a temporary folder of its own.
_USUAL = Path(tempfile.gettempdir(), f"torchinductor_fusefuzz_{os.geteuid()}")


def shared_folder() -> Path:
    """One that no other user can enter, for what is in it gets loaded and run. Anyone may have taken the usual name."""
    with suppress(OSError):
        _USUAL.mkdir(mode=stat.S_IRWXU, exist_ok=True)
        found = _USUAL.lstat()
        if found.st_uid == os.geteuid() and found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | stat.S_IRWXU:
            return _USUAL
    return _substitute()


@cache
def _substitute() -> Path:
    """Made in the fork server, it serves all its workers and goes with it."""
    return Path(tempfile.mkdtemp(prefix="inductor-"))
