"""The names in a campaign's folder. This imports no torch."""

from pathlib import Path

LEDGER = "campaign.json"
ENTRIES = "entries"
_BOOKKEEPING = "unminimized", "unconfirmed", "faults", "steering", "samples"
BACKLOG, UNCONFIRMED, FAULTS, STEERING, SAMPLES = _BOOKKEEPING


def is_bookkeeping(path: Path) -> bool:
    """Whether `path` is a file of a campaign's folder that is not one of its findings."""
    folder = path.absolute().parent
    return path.name == LEDGER or (folder.name in _BOOKKEEPING and (folder.parent / LEDGER).is_file())
