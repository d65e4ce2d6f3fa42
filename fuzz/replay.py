"""Runs entries again, and compares what happens with what they expect."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from corpus.entry import Entry
from corpus.targets import plain_target
from fuzz.errors import MissingTargetError
from fuzz.languages import language_of, with_failure
from fuzz.workers.pool import Job, Outcome, Pool
from oracles.failures import Failure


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
        return self.entry.status == "failing" and plain_target(self.entry.target) == plain_target(self.target)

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
        return self.entry.signature if self._is_known(failure) else self._signature(failure)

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

    def _signature(self, failure: Failure) -> str:
        return language_of(self.entry.case).signature(failure, self.entry.case)

    def _is_known(self, failure: Failure) -> bool:
        # A finding that was never minimized is signed with its symptom alone.
        return self.known and self.entry.signature in (failure.symptom, self._signature(failure))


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
