"""The manager's loop. It hands out work and keeps the books; workers draw, run and judge the cases."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from corpus.entry import Entry
from fuzz.campaign.feedback import Feedback
from fuzz.campaign.findings import Findings
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Conditions, Finding, Incident, Ledger, Record, Tally
from fuzz.campaign.standing import standings
from fuzz.interrupts import Interrupts
from fuzz.languages import Case, with_failure
from fuzz.layout import FAULTS, UNCONFIRMED
from fuzz.workers.pool import Job, Outcome, Pool

_TICK_SECONDS = 0.2
_SAVE_SECONDS = 10
_MAX_BACKLOG = 64  # generation waits for minimizing beyond this
_MAX_INCIDENTS = 50
# After --time, cases in flight and minimizing get this share of it to finish, and at least so many seconds.
_GRACE_SHARE, _GRACE_SECONDS = 0.1, 10


@dataclass(frozen=True, kw_only=True)
class Budget:
    """For one invocation. None is no limit, except that it turns minimizing off."""

    seconds: float | None = None
    cases: int | None = None
    findings: int | None = None
    minimize_seconds: float | None = 60.0
    minimize_runs: int = 0  # a case may also take as long to minimize as this many runs do


class Campaign:
    """`tally` counts this invocation, and `ledger` all of them. `announce` hears of each new finding or fault."""

    def __init__(
        self,
        ledger: Ledger,
        folder: Folder,
        pool: Pool,
        budget: Budget,
        seeds: Sequence[Case] = (),
        announce: Callable[[Finding | Incident], None] = lambda _: None,
    ) -> None:
        self.ledger, self.folder, self.pool, self.budget = ledger, folder, pool, budget
        self.tally = Tally()
        self.findings = Findings(
            ledger, folder, pool, budget.minimize_seconds, announce, budget.minimize_runs, self._note_fault
        )
        self.faults = 0
        self._announce = announce
        self._feedback = Feedback(ledger, folder, pool.limits, seeds)
        self._indices = ledger.indices_to_run()
        self._next_index = next(self._indices)
        self._in_flight: set[Job] = set()
        self._counted: tuple[list[str], int] = [], 0

    @property
    def unfinished(self) -> int:
        """How many cases are in flight; after `run`, how many it cut off."""
        return len(self._in_flight)

    def run(self, interrupts: Interrupts, on_tick: Callable[[], None] = lambda: None) -> None:
        """Until the budget is spent or an interrupt comes. Cases still in flight then run when it resumes."""
        limit = self.budget.seconds or math.inf
        cutoff = limit + max(_GRACE_SECONDS, _GRACE_SHARE * limit)
        started, seconds_before, saved_at = time.monotonic(), self.ledger.tally.seconds, 0.0
        self.ledger.conditions = self._conditions()
        self.folder.save(self.ledger)
        try:
            while not interrupts.requested and self.tally.seconds < cutoff:
                self._submit()
                if not (self._wants_cases() or self._in_flight or self.findings.busy):
                    break
                finished = self.pool.poll(_TICK_SECONDS)
                self.tally.seconds = time.monotonic() - started
                self.ledger.tally.seconds = seconds_before + self.tally.seconds
                for job, outcome in finished:
                    if job in self._in_flight:
                        self._in_flight.remove(job)
                        self._count(job, outcome)
                    else:
                        self.findings.tell(job, outcome)
                self.ledger.mark_time()
                if self.tally.seconds - saved_at > _SAVE_SECONDS:
                    self.folder.save(self.ledger)
                    saved_at = self.tally.seconds
                on_tick()
        finally:
            self.pool.cancel(self._in_flight)
        self.findings.close()
        self.folder.save(self.ledger)

    def _conditions(self) -> Conditions:
        ops, dtypes = self.pool.limits.vocabulary()
        return Conditions(
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            workers=self.pool.workers,
            timeout=self.pool.timeout,
            environment=self.pool.environment,
            ops=ops,
            dtypes=dtypes,
        )

    def _news(self) -> int:
        """How many findings of this invocation are in no known group, if there is a limit on them."""
        entries = [finding.entry for finding in self.findings.new] if self.budget.findings else []
        if entries != self._counted[0]:
            news = [each for group in standings(self.ledger, self.folder.path) if group.is_news for each in group.own]
            self._counted = entries, sum(finding.entry in entries for finding in news)
        return self._counted[1]

    def _wants_cases(self) -> bool:
        return (
            self.tally.seconds < (self.budget.seconds or math.inf)
            and self.tally.cases + len(self._in_flight) < (self.budget.cases or math.inf)
            and self._news() < (self.budget.findings or math.inf)
        )

    def _submit(self) -> None:
        workers = self.pool.workers
        enough_in_hand = (
            self._news() + self.findings.unmatched >= (self.budget.findings or math.inf)
            or len(self.ledger.backlog) >= _MAX_BACKLOG + workers
        )
        generating = self._wants_cases() and not (self.findings.busy and enough_in_hand)
        # Minimizing gets half the workers, and all that it can use once it falls behind: so little is left at the end.
        keeping_up = generating and len(self.ledger.backlog) <= workers
        self.findings.submit(math.ceil(workers / 2) if keeping_up else workers)
        room = (workers - (self.pool.pending - len(self._in_flight))) * self.pool.batch
        while generating and self._wants_cases() and len(self._in_flight) < room:
            source = self._feedback.source(self._next_index, self._in_flight)
            if source is None:
                return
            self._in_flight.add(self.pool.submit(Job(source=source, index=self._next_index, confirm=True)))
            self._next_index = next(self._indices)

    def _count(self, job: Job, outcome: Outcome) -> None:
        record = Record(
            index=job.index, features=sorted(job.features), skipped=outcome.skipped, decided=outcome.decided
        )
        number = self.ledger.settings.case_number(job.index)
        entry = None if job.case is None else self._entry(job.case, number)
        news = False
        if entry and outcome.failure:
            repeated = self.findings.take(number, entry, outcome.failure)
            record = replace(record, hit=repeated.signature if repeated else None)
            news = repeated is None
        if entry and outcome.unconfirmed:
            failed = with_failure(entry, outcome.unconfirmed, outcome.unconfirmed.symptom)
            self._note(self.ledger.unconfirmed, UNCONFIRMED, outcome.unconfirmed.symptom, number, failed)
            news = True
        if fault := outcome.fault or (outcome.invalid and f"the grammar made an invalid case: {outcome.invalid}"):
            self._note_fault(number, entry, fault)
            news = True
        self._feedback.note(job, outcome)
        self.tally.add(record)
        self.ledger.add(record)
        if news:
            self.folder.save(self.ledger)
        else:
            self.folder.append(record)

    def _entry(self, case: Case, index: int) -> Entry:
        origin = {"source": "campaign", "seed": self.ledger.settings.seed, "case": index}
        return Entry(case, self.pool.target, origin=origin, environment=self.pool.environment)

    def _note_fault(self, index: int, entry: Entry | None, fault: str) -> None:
        self.faults += 1
        summary = re.sub(r"\d+", "N", fault.strip().splitlines()[-1])[:200]
        if incident := self._note(self.ledger.faults, FAULTS, summary, index, entry and replace(entry, message=fault)):
            self._announce(replace(incident, summary=fault))

    def _note(
        self, incidents: list[Incident], subfolder: str, summary: str, index: int, entry: Entry | None
    ) -> Incident | None:
        """Counts an incident, and returns it if it is the first of its kind."""
        if len(incidents) >= _MAX_INCIDENTS and all(known.summary != summary for known in incidents):
            summary, entry = "others", None
        for known in incidents:
            if known.summary == summary:
                known.hits += 1
                return None
        path = None if entry is None else self.folder.save_entry(entry, subfolder)
        incidents.append(Incident(summary=summary, first_case=index, entry=path))
        return incidents[-1]
