"""Decides which failures to look into, and runs their attempts between the campaign's other cases.

A failure that names its cause is a finding from the start. One that does not, such as a wrong result, waits in the
backlog until it is known which ops are to blame. It counts as a hit on a finding only after two tests: it must shrink
to that finding's pattern, and it must pass once that pattern is cut out. What still fails then is another failure.

A worker's caches outlive a case, so minimizing can drop a call that the failure needs and not notice. Each result
therefore runs once in a fresh worker; if it passes there, minimizing starts over with a fresh worker for each attempt.
"""

import math
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from corpus.entry import Entry
from fuzz.campaign.filing import Filing
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Finding, Ledger, Suspect
from fuzz.campaign.repeats import contained_patterns, matching_pattern, same_finding
from fuzz.cures import Trial
from fuzz.languages import Case, outline_of, with_failure
from fuzz.languages.outline import Outline
from fuzz.minimize import Attempt, Minimizer
from fuzz.minimize.engine import FRUGAL_KINDS
from fuzz.minimize.patterns import isolated, pattern_of, without
from fuzz.signatures import loosely
from fuzz.workers.pool import Job, Outcome, Pool
from oracles.failures import Failure

_MAX_ATTEMPTS = 600
_TEST_ATTEMPTS = 24  # with minimizing off, to arrive at a known pattern
_GUESSED_PATTERNS = 2
_SPARE_ATTEMPTS_A_CASE = 0.25  # spent on second chances
_SMALL_OPS, _SECOND_CHANCES = 3, 2  # a larger finding is minimized again, from so many of its later hits
_NEEDS_HISTORY = "it fails only after other cases have run in the same process, so this entry alone will pass"


@dataclass(eq=False)
class _Inquiry:
    """Into one failing case. Each of its jobs comes with what to do with the outcome."""

    suspect: Suspect
    entry: Entry
    minimizer: Minimizer
    jobs: dict[Job, Callable[[Outcome], None]] = field(default_factory=dict)
    shrinking: bool = True
    fresh: bool = False  # whether each attempt gets a fresh worker
    is_repeat: bool = False  # it has shrunk to a finding's pattern, and the cut is yet to pass


class Findings:
    """`minimize_seconds` is the budget for one case; None turns minimizing off. `announce` hears of new findings.

    On a slow target, the budget grows to what `minimize_runs` runs take. `on_fault` hears of a bug in the minimizer,
    with the case's index, its entry and the traceback; that case is filed as it stands.
    """

    def __init__(
        self,
        ledger: Ledger,
        folder: Folder,
        pool: Pool,
        minimize_seconds: float | None,
        announce: Callable[[Finding], None],
        minimize_runs: int,
        on_fault: Callable[[int, Entry, str], None],
    ) -> None:
        self._ledger, self._folder, self._pool = ledger, folder, pool
        self._minimize_seconds, self._minimize_runs = minimize_seconds, minimize_runs
        self._on_fault = on_fault
        self._filing = Filing(ledger, folder, announce)
        self._inquiries: list[_Inquiry] = []
        self._before = replace(ledger.tally)
        self._second_chances: Counter[str] = Counter()
        self._spare: set[int] = set()  # the cases that are a second chance
        self._spare_attempts = 0
        self._outlines: dict[int, Outline] = {}  # of waiting cases
        self._familiar: set[int] = set()  # those of them that contain a finding's pattern
        self.new = self._filing.new
        self.attempts = 0
        for finding in ledger.findings:
            if finding.minimized and finding.signature != finding.symptom and not finding.outlines:
                self._restore_outline(finding)
        for suspect in ledger.untested:
            entry = folder.read_entry(suspect.entry, len(suspect.ops))
            if entry and contained_patterns(ledger, suspect.symptom, outline_of(entry.case)):
                self._familiar.add(suspect.index)

    @property
    def unmatched(self) -> int:
        """How many failures are likely to turn out to be new findings."""
        return sum(not (each.names_cause or each.index in self._familiar) for each in self._ledger.backlog)

    @property
    def busy(self) -> bool:
        return bool(self._waiting())

    def take(self, index: int, entry: Entry, failure: Failure) -> Finding | None:
        """The finding that a failure repeats, for the caller to count.

        Any other failure is kept, and the caller saves the ledger.
        """
        minimize, finding = self._minimize_seconds is not None, None
        if failure.names_cause:
            finding = self._ledger.finding(failure.symptom)
            if finding and minimize and self._gets_second_chance(finding):
                self._spare.add(index)
                finding = None
        elif contained_patterns(self._ledger, failure.symptom, outline := outline_of(entry.case)):
            self._familiar.add(index)
        elif minimize:
            self._outlines[index] = outline
        elif finding := same_finding(self._ledger, failure.symptom, failure.symptom, None):
            self._filing.keep_unminimized(finding, with_failure(entry, failure, failure.symptom))
        if finding:
            self._filing.keep_sample(finding, with_failure(entry, failure, failure.symptom))
        else:
            self._filing.admit(index, entry, failure, wait=minimize or index in self._familiar)
        return finding

    def submit(self, slots: int) -> None:
        """Keeps up to `slots` attempts in the pool."""

        def has_room() -> bool:
            return sum(len(each.jobs) for each in self._inquiries) < slots

        while True:
            # A win makes the attempts beside it moot, so one case gets several only while no other waits.
            at_once = 1 if self._next_suspect() else 4
            for inquiry in [each for each in self._inquiries if each.shrinking]:
                while has_room() and len(inquiry.jobs) < at_once and (attempt := self._ask(inquiry)):
                    self._launch(inquiry, Job(attempt.case), partial(self._attempted, inquiry, attempt))
                if inquiry.minimizer.done:
                    self._check(inquiry)
            if not has_room() or (suspect := self._next_suspect()) is None:
                return
            self._begin(suspect)

    def tell(self, job: Job, outcome: Outcome) -> None:
        if inquiry := next((each for each in self._inquiries if job in each.jobs), None):
            inquiry.jobs.pop(job)(outcome)

    def close(self) -> None:
        """Files everything as it stands. What is not yet minimal or tested goes on when the campaign resumes."""
        for inquiry in list(self._inquiries):
            self._pool.cancel(inquiry.jobs)
            if not inquiry.is_repeat:
                self._file(inquiry, self._result(inquiry), again=True)
        begun = {inquiry.suspect.index for inquiry in self._inquiries}
        for suspect in self._by_priority():
            is_filed = suspect.names_cause or suspect.counted_as
            if not (is_filed or suspect.index in begun) and (entry := self._read(suspect)):
                self._filing.file(suspect, entry, minimized=False, again=True)

    def _waiting(self) -> list[Suspect]:
        everything = self._minimize_seconds is not None
        return [each for each in self._ledger.backlog if everything or each.index in self._familiar]

    def _width(self) -> int:
        """How many unfamiliar cases of one symptom are minimized at once: few, as the first may explain the others."""
        return math.ceil(self._pool.workers / 3)

    def _gets_second_chance(self, finding: Finding) -> bool:
        cases = self._ledger.tally.cases - self._before.cases
        wanted = (
            (finding.ops > _SMALL_OPS or not finding.minimized)
            and self._second_chances[finding.signature] < _SECOND_CHANCES
            and self._spare_attempts < _SPARE_ATTEMPTS_A_CASE * cases
            and len(self._ledger.backlog) < self._width()
            and not self._ledger.is_known(finding)
            and all(suspect.symptom != finding.symptom for suspect in self._ledger.backlog)
        )
        self._second_chances[finding.signature] += wanted
        return wanted

    def _by_priority(self) -> list[Suspect]:
        return sorted(self._waiting(), key=lambda each: (each.index in self._spare, len(each.ops), each.index))

    def _next_suspect(self) -> Suspect | None:
        begun = {inquiry.suspect.index for inquiry in self._inquiries}
        taken = Counter(each.suspect.symptom for each in self._inquiries if each.suspect.index not in self._familiar)
        for suspect in self._by_priority():
            width = 1 if suspect.names_cause or suspect.kind == "hang" else self._width()
            if suspect.index not in begun and (suspect.index in self._familiar or taken[suspect.symptom] < width):
                return suspect
        return None

    def _read(self, suspect: Suspect) -> Entry | None:
        if (entry := self._folder.read_entry(suspect.entry, len(suspect.ops))) is None:
            self._ledger.backlog.remove(suspect)  # there is nothing left to minimize
        return entry

    def _restore_outline(self, finding: Finding) -> None:
        """Earlier releases kept none."""
        if entry := self._folder.read_entry(finding.entry, finding.ops):
            finding.outlines.append(pattern_of(entry.case, entry.cures))

    def _launch(self, inquiry: _Inquiry, job: Job, then: Callable[[Outcome], None]) -> Job:
        self.attempts += 1
        self._ledger.tally.attempts += 1
        self._spare_attempts += inquiry.suspect.index in self._spare
        job.fresh |= inquiry.fresh
        inquiry.jobs[job] = then
        return self._pool.submit(job)

    # The steps of an inquiry, in order.

    def _begin(self, suspect: Suspect) -> None:
        if entry := self._read(suspect):
            self._outlines.pop(suspect.index, None)
            self._inquiries.append(inquiry := _Inquiry(suspect, entry, self._minimizer(suspect, entry)))
            self._stop_at_pattern(inquiry, entry.case)

    def _minimizer(self, suspect: Suspect, entry: Entry, fresh: bool = False) -> Minimizer:
        tally, before = self._ledger.tally, self._before
        runs = tally.cases - before.cases + self.attempts
        run_seconds = (tally.seconds - before.seconds) * self._pool.workers / max(runs, self._pool.workers)
        budget = self._minimize_seconds
        costs_workers = fresh or suspect.kind in ("crash", "device-fault")
        likely = (
            [] if suspect.names_cause else contained_patterns(self._ledger, suspect.symptom, outline_of(entry.case))
        )
        return Minimizer(
            entry.case,
            Failure(suspect.kind, suspect.symptom, entry.message, names_cause=suspect.names_cause),
            seconds=budget and max(budget, self._minimize_runs * run_seconds),
            max_attempts=_MAX_ATTEMPTS if budget else _TEST_ATTEMPTS,
            frugal=suspect.kind in FRUGAL_KINDS or (costs_workers and self._pool.starts_slowly),
            guesses=(case for pattern in likely[:_GUESSED_PATTERNS] for case in isolated(entry.case, pattern)),
        )

    def _ask(self, inquiry: _Inquiry) -> Attempt | None:
        try:
            return inquiry.minimizer.ask()
        except Exception:  # that ends its search, and must not end the campaign
            self._on_fault(inquiry.suspect.index, inquiry.entry, traceback.format_exc())
            return None

    def _attempted(self, inquiry: _Inquiry, attempt: Attempt, outcome: Outcome) -> None:
        inquiry.minimizer.tell(attempt, outcome.failure)
        if outcome.failure and loosely(outcome.failure.symptom) == loosely(inquiry.suspect.symptom):
            self._stop_at_pattern(inquiry, attempt.case)

    def _stop_at_pattern(self, inquiry: _Inquiry, failing: Case) -> None:
        suspect = inquiry.suspect
        if not suspect.names_cause and (found := matching_pattern(self._ledger, suspect.symptom, failing)):
            inquiry.shrinking = False
            inquiry.jobs.clear()  # they finish unheard, as stopping them would cost their workers
            self._cut(inquiry, found[1], partial(self._count_hit, inquiry, found[0]))

    def _check(self, inquiry: _Inquiry) -> None:
        def checked(outcome: Outcome) -> None:
            if outcome.failure is not None and outcome.failure.symptom == inquiry.suspect.symptom:
                self._try_cures(inquiry)
            else:
                inquiry.minimizer = self._minimizer(inquiry.suspect, inquiry.entry, fresh=True)
                inquiry.shrinking = inquiry.fresh = True

        inquiry.shrinking, result = False, inquiry.minimizer.result
        if inquiry.fresh or result.flaky:
            self._try_cures(inquiry)
        else:
            self._launch(inquiry, Job(result.case, fresh=True), checked)

    def _try_cures(self, inquiry: _Inquiry) -> None:
        def tried(job: Job, outcome: Outcome) -> None:
            trial.tell(job, outcome)
            if not trial.jobs:
                self._conclude(inquiry, replace(entry, cures=trial.cures))

        entry, result = self._result(inquiry), inquiry.minimizer.result
        if result.flaky or not result.finished or inquiry.suspect.kind == "hang":
            self._conclude(inquiry, entry)
            return
        trial = Trial(entry.case, inquiry.suspect.symptom, lambda job: self._launch(inquiry, job, partial(tried, job)))
        if not trial.jobs:
            self._conclude(inquiry, replace(entry, cures=trial.cures))

    def _result(self, inquiry: _Inquiry) -> Entry:
        suspect, entry, result = inquiry.suspect, inquiry.entry, inquiry.minimizer.result
        if result.case != entry.case:
            origin = {**entry.origin, "ops_before": entry.origin.get("ops_before", len(suspect.ops))}
            entry = with_failure(replace(entry, case=result.case, origin=origin), result.failure, suspect.symptom)
        if result.label:
            needs_history = inquiry.fresh and not result.reproduced
            entry = replace(entry, notes=(_NEEDS_HISTORY if needs_history else result.label,))
        return entry

    def _conclude(self, inquiry: _Inquiry, entry: Entry) -> None:
        if not inquiry.suspect.names_cause and self._filing.repeated(inquiry.suspect, entry, _is_minimal(inquiry)):
            self._cut(inquiry, pattern_of(entry.case, entry.cures), partial(self._file, inquiry, entry))
        else:
            self._file(inquiry, entry)

    def _cut(self, inquiry: _Inquiry, pattern: Outline, if_cured: Callable[[], None]) -> None:
        """Runs the failing case without the pattern. If that fails too, it takes the case's place."""

        def run_next() -> None:
            if rests:
                self._launch(inquiry, Job(rests[0], confirm=True), partial(ran, rests.pop(0)))
            else:
                if_cured()

        def ran(rest: Case, outcome: Outcome) -> None:
            failure, index = outcome.failure, inquiry.suspect.index
            if failure is None or (failure.names_cause and self._ledger.finding(failure.symptom)):
                run_next()
                return
            self._filing.drop(inquiry.suspect)
            self._end(inquiry)
            if finding := self.take(index, replace(inquiry.entry, case=rest), failure):
                finding.hit(index)
            self._folder.save(self._ledger)

        inquiry.is_repeat, rests = True, without(inquiry.entry.case, pattern)
        run_next()

    def _count_hit(self, inquiry: _Inquiry, finding: Finding) -> None:
        self._filing.file_repeat(inquiry.suspect, inquiry.entry, finding)
        self._end(inquiry)

    def _file(self, inquiry: _Inquiry, entry: Entry, again: bool = False) -> None:
        symptom = inquiry.suspect.symptom
        if finding := self._filing.file(inquiry.suspect, entry, _is_minimal(inquiry), again):
            self._filing.keep_sample(finding, inquiry.entry)
        self._end(inquiry)
        for waiting in self._ledger.backlog:
            outline = self._outlines.get(waiting.index)
            if outline and waiting.symptom == symptom and contained_patterns(self._ledger, symptom, outline):
                self._familiar.add(waiting.index)

    def _end(self, inquiry: _Inquiry) -> None:
        self._inquiries.remove(inquiry)
        self._spare.discard(inquiry.suspect.index)
        self._familiar.discard(inquiry.suspect.index)


def _is_minimal(inquiry: _Inquiry) -> bool:
    result = inquiry.minimizer.result
    return result.finished and result.reproduced > 0
