"""Collects entries as tests: `pytest -n auto corpus/`. Each runs in a worker process, so a crash fails one test.

pytest loads this in every run on a machine that has fusefuzz, so torch is imported only once an entry runs.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from fuzz.campaign import ENTRIES, is_bookkeeping
from fuzz.errors import MissingTargetError, UnavailableError

if TYPE_CHECKING:
    from fuzz.pool import Pool

_SNIFFED_BYTES = 2**16
_MARKS = [re.compile(mark) for mark in (r'"version"', r'"target"', r'"status"\s*:\s*"(passing|failing|invalid)"')]


class _Pools(ExitStack):
    """One worker for each target, kept for the session. xdist provides the parallelism."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        self._pools: dict[str, Pool | UnavailableError] = {}

    def get(self, target: str) -> "Pool":
        from fuzz.pool import Pool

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
    # Other JSON is none of our business; but among entries, it is an entry damaged past recognition.
    candidates = file_path.parent.glob("*.json") if file_path.parent.name == ENTRIES else ()
    if _looks_like_entry(file_path) or any(map(_looks_like_entry, candidates)):
        return EntryFile.from_parent(parent, path=file_path)
    return None


def _looks_like_entry(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            head = file.read(_SNIFFED_BYTES)
    except OSError:
        return False
    text = head.decode(json.detect_encoding(head), errors="replace")
    return all(mark.search(text) for mark in _MARKS)


class EntryFile(pytest.File):
    def collect(self) -> Iterator["EntryItem"]:
        yield EntryItem.from_parent(self, name="replay")


class EntryItem(pytest.Item):
    """Passes as `fusefuzz replay` would have it. A known failure that recurs is an xfail."""

    def runtest(self) -> None:
        from corpus.entry import EntryError
        from corpus.store import read_entry
        from fuzz.replay import replay_on

        asked = self.config.getoption("fusefuzz_target")
        try:
            entry = read_entry(self.path)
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
            pytest.xfail(f"known on {result.target}: {result.signature}")

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.path.name
