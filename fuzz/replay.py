"""Runs entries again, and compares what happens with what they expect."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from corpus.decoding import decode_entry
from corpus.entry import Entry, EntryError
from corpus.importer import import_report
from corpus.jsontext import parse
from corpus.sniffing import looks_like_entry
from corpus.store import find_entries, naming, read_bytes, read_checked
from corpus.validity import checked
from fuzz.campaign import LEDGER, is_bookkeeping
from fuzz.errors import MissingTargetError
from fuzz.pool import Job, Outcome, Pool
from oracles.failures import Failure, signature


@dataclass(frozen=True)
class Source:
    """An entry and its file; or why there is none, in an `error` that names the file."""

    path: Path
    entry: Entry | None = None
    error: str | None = None
    script: int | None = None  # which script of a report, from 1; None for an entry's own file

    @property
    def name(self) -> str:
        return f"{self.path} (script {self.script})" if self.script and self.script > 1 else str(self.path)


def load(path: Path) -> list[Source]:
    """What an entry, a report, a folder of entries or a campaign's folder holds. Nothing in it is executed."""
    if path.is_dir():
        # A campaign's other files count only where their own folder is asked for.
        found = [
            each
            for each in find_entries(path)
            if not is_bookkeeping(each) or (each.parent == path and each.name != LEDGER)
        ]
        return list(map(_load_entry, found)) or [Source(path, error=f"{path}: no entries (.json files) in this folder")]
    try:
        with naming(path):
            data = read_bytes(path)
    except EntryError as error:
        return [Source(path, error=str(error))]
    try:
        return [Source(path, checked(decode_entry(data)))]
    except EntryError as error:
        damaged = Source(path, error=f"{path}: {error}")
    return [damaged] if _is_entry(path, data) else list(_load_report(path, data))


def _is_entry(path: Path, data: bytes) -> bool:
    """An issue saved as JSON is a report; a `.json` file that does not parse is a damaged entry."""
    if looks_like_entry(data):
        return True
    with suppress(ValueError):
        return isinstance(document := parse(data), dict) and not {"version", "program"}.isdisjoint(document)
    return path.suffix.lower() == ".json"


def _load_entry(path: Path) -> Source:
    try:
        return Source(path, read_checked(path))
    except EntryError as error:
        return Source(path, error=str(error))


def _load_report(path: Path, data: bytes) -> Iterator[Source]:
    for number, imported in enumerate(import_report(data), 1):
        source = Source(path, imported.entry, script=number)
        if imported.entry is None:
            source = replace(source, error=f"{source.name}: {'; '.join([imported.status, *imported.notes])}")
        yield source


def with_failure(entry: Entry, failure: Failure, name: str | None = None) -> Entry:
    """`entry` as known to fail in this way. `name` is its signature, by default the one for its program."""
    return replace(
        entry,
        status="failing",
        signature=name or signature(failure, entry.case.program),
        kind=failure.kind,
        message=failure.message,
        details=failure.text,
    )


@dataclass(frozen=True)
class Replayed:
    """How an entry did on `target`, over one or more runs."""

    entry: Entry
    target: str
    outcomes: Sequence[Outcome]
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def known(self) -> bool:
        """Whether it is recorded as failing on this target. On any other it is expected to pass."""
        return self.entry.status == "failing" and self.entry.target == self.target

    @property
    def outcome(self) -> Outcome:
        """The run that says most: a new failure, else the known one, else trouble of ours, else a pass."""
        return max(
            self.outcomes,
            key=lambda each: (
                each.failure is not None and not self._is_known(each.failure),
                each.failure is not None,
                bool(each.fault or each.invalid),
                each.passed,
            ),
        )

    @property
    def signature(self) -> str | None:
        if (failure := self.outcome.failure) is None:
            return None
        return self.entry.signature if self._is_known(failure) else signature(failure, self.entry.case.program)

    @property
    def surprise(self) -> str | None:
        """How the target did other than expected, if it did."""
        outcome = self.outcome
        if outcome.failure is not None and not self._is_known(outcome.failure):
            return f"was {self.entry.signature}" if self.known else "a new failure"
        return f"was known to fail with {self.entry.signature}" if self.known and outcome.passed else None

    def recorded(self) -> Entry:
        """The entry, changed to expect what happened."""
        entry = replace(self.entry, environment=self.environment)
        if (failure := self.outcome.failure) is not None:
            return with_failure(entry, failure)
        title = entry.title or f"once failed with {entry.signature}"
        return replace(entry, status="passing", signature=None, kind=None, message="", details="", title=title)

    def _is_known(self, failure: Failure) -> bool:
        # A finding that was never minimized is signed with its symptom alone.
        return self.known and self.entry.signature in (failure.symptom, signature(failure, self.entry.case.program))


def _unless_pinned_elsewhere(result: Replayed) -> Replayed:
    """The findings that ship are pinned to their environment. Others' compilers get fixed, which is no news of ours."""
    entry = result.entry
    if not (entry.origin.get("pinned") is True and result.known and result.surprise):
        return result
    for name, then in entry.environment.items():
        if name not in ("fusefuzz", "python") and (now := result.environment.get(name)) != then:
            here = f"fails with {result.signature}" if result.signature else "passes"
            reason = f"recorded with {name} {then}; with {now or 'none'} it {here}"
            return replace(result, outcomes=[Outcome(skipped=reason)])
    return result


def replay_on(pool: Pool, entries: Sequence[Entry], repeat: int = 1) -> Iterator[tuple[int, Replayed]]:
    """Yields each entry's position and result as soon as it has run `repeat` times."""
    waiting = (position for position in range(len(entries)) for _ in range(repeat))
    running: dict[Job, int] = {}
    outcomes: dict[int, list[Outcome]] = {}
    try:
        while True:
            for position in islice(waiting, 2 * pool.workers - len(running)):
                entry = entries[position]
                running[pool.submit(Job(entry.case, expects_error=entry.status == "invalid", confirm=True))] = position
            if not running:
                return
            for job, outcome in pool.poll():
                position = running.pop(job)
                outcomes.setdefault(position, []).append(outcome)
                if len(outcomes[position]) == repeat:
                    result = Replayed(entries[position], pool.target, outcomes.pop(position), pool.environment)
                    yield position, _unless_pinned_elsewhere(result)
    finally:
        pool.cancel(running)


def replay(
    entries: Sequence[Entry],
    *,
    target: str | None = None,
    device: str = "auto",
    workers: int | None = None,
    timeout: float = 60.0,
    repeat: int = 1,
) -> Iterator[tuple[int, Replayed]]:
    """As `replay_on`, on `target` or else on each entry's own. Entries whose own target is missing are skipped."""
    groups: dict[str, list[int]] = {}
    for position, entry in enumerate(entries):
        groups.setdefault(entry.target if target is None else target, []).append(position)
    for name, positions in groups.items():
        try:
            with Pool(name, device, workers, timeout) as pool:
                for place, replayed in replay_on(pool, [entries[position] for position in positions], repeat):
                    yield positions[place], replayed
        except MissingTargetError as error:
            if target is not None:
                raise
            for position in positions:
                yield position, Replayed(entries[position], name, [Outcome(skipped=str(error))])
