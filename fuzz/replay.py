"""Runs entries again, and compares what happens with what they expect."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from corpus.entry import Cures, Entry
from corpus.targets import plain_target
from fuzz.cures import find_cures
from fuzz.errors import MissingTargetError
from fuzz.languages import language_of, with_failure
from fuzz.signatures import current_signature, unnumbered
from fuzz.workers.pool import Job, Outcome, Pool
from oracles.failures import Failure


@dataclass(frozen=True)
class Replayed:
    """How an entry did on `target`, over one or more runs."""

    entry: Entry
    target: str
    outcomes: Sequence[Outcome]
    environment: Mapping[str, str] = field(default_factory=dict)
    elsewhere: str | None = None  # how this environment differs from the one that the entry is pinned to
    cures: Cures | None = None

    @property
    def known(self) -> bool:
        """Whether it is recorded as failing on this target. On any other it is expected to pass."""
        return self.entry.status == "failing" and plain_target(self.entry.target) == plain_target(self.target)

    @property
    def outcome(self) -> Outcome:
        """The run that says most: a new failure, else the known one, else trouble of ours, else a pass."""
        outcome = max(
            self.outcomes,
            key=lambda each: (
                each.failure is not None and not self._is_known(each.failure),
                each.failure is not None,
                bool(each.fault or each.invalid),
                each.passed,
            ),
        )
        # It has run, and its failure is gone. That the run says little else is beside the point.
        return Outcome() if outcome.excused and self.known else outcome

    @property
    def as_recorded(self) -> bool:
        """Whether it failed as its entry or its report says, on whichever target."""
        failure, recorded = self.outcome.failure, (current_signature(self.entry), self.entry.origin.get("signature"))
        return failure is not None and any(self._is_signed(failure, each) for each in recorded if isinstance(each, str))

    @property
    def signature(self) -> str | None:
        if (failure := self.outcome.failure) is None:
            return None
        return self.entry.signature if self._is_known(failure) else self._signature(failure)

    @property
    def surprise(self) -> str | None:
        """How the target did other than expected, if it did."""
        outcome = self.outcome
        if self.elsewhere and self.known:  # others' compilers get fixed and broken, which is no news of ours
            return None
        if outcome.failure is not None and not self._is_known(outcome.failure):
            return f"was {self.entry.signature}" if self.known else "a new failure"
        return f"was known to fail with {self.entry.signature}" if self.known and outcome.passed else None

    def recorded(self) -> Entry:
        """The entry, changed to expect what happened."""
        entry = replace(self.entry, environment=self.environment)
        if (failure := self.outcome.failure) is not None:
            return replace(with_failure(entry, failure), cures=None, mark=None)
        title = entry.title or f"once failed with {entry.signature}"
        return replace(
            entry,
            status="passing",
            signature=None,
            kind=None,
            message="",
            details="",
            title=title,
            cures=None,
            mark=None,
        )

    def _signature(self, failure: Failure) -> str:
        return language_of(self.entry.case).signature(failure, self.entry.case)

    def _is_signed(self, failure: Failure, signature: str) -> bool:
        # A finding that was never minimized is signed with its symptom alone.
        return unnumbered(signature) in (failure.symptom, self._signature(failure))

    def _is_known(self, failure: Failure) -> bool:
        return self.known and self._is_signed(failure, current_signature(self.entry) or "")


def _elsewhere(entry: Entry, environment: Mapping[str, str]) -> str | None:
    """The findings that ship are pinned to their environment."""
    for name, then in entry.environment.items() if entry.origin.get("pinned") is True else ():
        if name not in ("fusefuzz", "python") and (now := environment.get(name)) != then:
            return f"recorded with {name} {then}, and this is {now or 'none'}"
    return None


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
                    entry, here = entries[position], pool.environment
                    yield position, Replayed(entry, pool.target, outcomes.pop(position), here, _elsewhere(entry, here))
    finally:
        pool.cancel(running)


def _with_cures(pool: Pool, results: Iterable[tuple[int, Replayed]]) -> Iterator[tuple[int, Replayed]]:
    failing = []
    for place, result in results:
        if (failure := result.outcome.failure) and failure.kind != "hang" and result.known and result.as_recorded:
            failing.append((place, result, failure.symptom))
        else:
            yield place, result
    found = find_cures(pool, [(result.entry.case, symptom) for _, result, symptom in failing])
    yield from ((place, replace(result, cures=cures)) for (place, result, _), cures in zip(failing, found, strict=True))


def replay(
    entries: Sequence[Entry],
    *,
    target: str | None = None,
    device: str = "auto",
    workers: int | None = None,
    timeout: float = 60.0,
    repeat: int = 1,
    cures: bool = False,
) -> Iterator[tuple[int, Replayed]]:
    """As `replay_on`, on `target` or else on each entry's own. Entries whose own target is missing are skipped.

    With `cures`, those of each known failure that recurs are found too.
    """
    groups: dict[str, list[int]] = {}
    for position, entry in enumerate(entries):
        groups.setdefault(entry.target if target is None else target, []).append(position)
    for name, positions in groups.items():
        try:
            with Pool(name, device, workers, timeout) as pool:
                results = replay_on(pool, [entries[position] for position in positions], repeat)
                for place, replayed in _with_cures(pool, results) if cures else results:
                    yield positions[place], replayed
        except MissingTargetError as error:
            if target is not None:
                raise
            for position in positions:
                yield position, Replayed(entries[position], name, [Outcome(skipped=str(error))])
