"""Collects entries as tests: `pytest -n auto corpus/`. Each runs in a worker process, so a crash fails one test.

pytest loads this in every run on a machine that has fusefuzz, so torch is imported only once an entry runs.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from corpus.sniffing import SNIFFED_BYTES, looks_like_entry
from fuzz.errors import MissingTargetError, UnavailableError
from fuzz.layout import ENTRIES, LEDGER, is_bookkeeping

if TYPE_CHECKING:
    from fuzz.workers.pool import Pool

_HASHED_NAME = re.compile(r"[0-9a-f]{16}", re.IGNORECASE)  # as `save_entry` gives
_MAX_PARSED_BYTES = 2**22  # of JSON that shows no sign of being an entry
_HOLDS_ENTRIES = pytest.StashKey[dict[Path, bool]]()


class _Pools(ExitStack):
    """One worker for each target, kept for the session. xdist provides the parallelism."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        self._pools: dict[str, Pool | UnavailableError] = {}

    def get(self, target: str) -> "Pool":
        from fuzz.workers.pool import Pool

        if target not in self._pools:
            device, timeout = map(self._config.getoption, ("fusefuzz_device", "fusefuzz_timeout"))
            try:
                self._pools[target] = self.enter_context(Pool(target, device, 1, timeout, say=self._say))
            except UnavailableError as error:
                self._pools[target] = error
        if isinstance(pool := self._pools[target], UnavailableError):
            raise pool
        return pool

    def _say(self, message: str) -> None:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(f"\nfusefuzz: {message}", file=sys.stderr, flush=True)


_POOLS = pytest.StashKey[_Pools]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fusefuzz", "fusefuzz corpus entries").addoption
    add("--fusefuzz-target", metavar="NAME", help="run entries on this target instead of their own")
    add("--fusefuzz-device", choices=("auto", "cuda", "cpu"), default="auto", help="where entries run (default: auto)")
    add("--fusefuzz-timeout", type=float, default=60.0, metavar="SECONDS", help="for one entry (default: 60)")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_POOLS] = _Pools(config)
    config.add_cleanup(config.stash[_POOLS].close)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> "EntryFile | None":
    if file_path.suffix.lower() != ".json" or (is_bookkeeping(file_path) and not parent.session.isinitpath(file_path)):
        return None
    if _is_entry(file_path) or _is_damaged_entry(file_path, parent.session):
        return EntryFile.from_parent(parent, path=file_path)
    return None


def _is_entry(path: Path) -> bool:
    with suppress(OSError):
        if path.suffix.lower() == ".json" and path.is_file():
            with open(path, "rb") as file:
                return looks_like_entry(file.read(SNIFFED_BYTES))
    return False


def _is_damaged_entry(path: Path, session: pytest.Session) -> bool:
    """Other JSON is none of our business. But where an entry belongs, it may be one that is past recognition."""
    folder, holds_entries = path.parent, session.stash.setdefault(_HOLDS_ENTRIES, {})
    if folder not in holds_entries:
        holds_entries[folder] = any(map(_is_entry, folder.iterdir()))
    if folder.name == ENTRIES and (holds_entries[folder] or (folder.parent / LEDGER).exists()):
        return True
    if not (holds_entries[folder] or session.isinitpath(path) or _HASHED_NAME.fullmatch(path.stem)):
        return False
    with suppress(OSError, ValueError, RecursionError):
        if path.stat().st_size <= _MAX_PARSED_BYTES:
            json.loads(path.read_bytes())
        return False
    return True


class EntryFile(pytest.File):
    def collect(self) -> Iterator["EntryItem"]:
        yield EntryItem.from_parent(self, name="replay")


class EntryItem(pytest.Item):
    """Passes as `fusefuzz replay` would have it. A known failure that recurs is an xfail."""

    def runtest(self) -> None:
        from corpus.entry import EntryError
        from corpus.store import read_checked
        from fuzz.replay import replay_on

        asked = self.config.getoption("fusefuzz_target")
        try:
            entry = read_checked(self.path)
            [(_, result)] = replay_on(self.config.stash[_POOLS].get(asked or entry.target), [entry])
        except (EntryError, UnavailableError) as error:
            if isinstance(error, MissingTargetError) and not asked:
                pytest.skip(str(error))
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        outcome = result.outcome
        if result.surprise:
            seen = f"{result.signature}\n{outcome.failure.text}" if outcome.failure else "passes"
            pytest.fail(f"{seen}\n{result.surprise}\n{entry.title}".strip(), pytrace=False)
        if outcome.invalid:
            pytest.fail(f'expected a valid case, since its status is not "invalid": {outcome.invalid}', pytrace=False)
        if outcome.fault:
            pytest.fail(f"a bug in fusefuzz itself, not in the target:\n{outcome.fault}", pytrace=False)
        if outcome.skipped:
            pytest.skip(outcome.skipped)
        if outcome.failure:
            lead = (
                f"known on {result.target}" if result.as_recorded else f"{result.elsewhere}, where it fails otherwise"
            )
            pytest.xfail(f"{lead}: {result.signature}")

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.path.name
