"""A campaign: generates cases, runs them in a pool, and keeps what it finds in a folder that it can resume from."""

from pathlib import Path

LEDGER = "campaign.json"
ENTRIES = "entries"
BACKLOG, UNCONFIRMED, FAULTS, STEERING = _BOOKKEEPING = "unminimized", "unconfirmed", "faults", "steering"


def is_bookkeeping(path: Path) -> bool:
    """Whether `path` is a file of a campaign's folder that is not one of its findings."""
    folder = path.absolute().parent
    return path.name == LEDGER or (folder.name in _BOOKKEEPING and (folder.parent / LEDGER).is_file())
