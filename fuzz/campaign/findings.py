"""Decides which failures to minimize, and runs their attempts between the campaign's other cases.

A failure that names its cause is a finding from the start. One that does not, such as a wrong result, waits in the
backlog until minimizing shows which ops are to blame. Minimizing every repeat of a common bug would starve the
search, so a case that contains a known minimal program is presumed to repeat it, and minimizing stops once it arrives
at one.

A worker's caches outlive a case, so minimizing can drop a call that the failure needs and not notice. Each result
therefore runs once in a fresh worker; if it passes there, minimizing starts over with a fresh worker for each attempt.
"""

import math
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from corpus.entry import Entry
from fuzz.campaign.filing import Filing
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Finding, Ledger, Suspect
from fuzz.campaign.repeats import SpotChecks, likely_repeat
from fuzz.languages import Case, outline_of, with_failure
from fuzz.languages.outline import Outline
from fuzz.minimize import Attempt, Minimizer
from fuzz.workers.pool import Job, Outcome, Pool
from oracles.failures import Failure

_MAX_ATTEMPTS = 600
_SPARE_ATTEMPTS_A_CASE = 0.25  # spent on cases that are probably nothing new
_SMALL_OPS, _SECOND_CHANCES = 3, 2  # a larger finding is minimized again, from so many of its later hits
_NEEDS_HISTORY = "it fails only after other cases have run in the same process, so this entry alone will pass"


@dataclass(eq=False)
class _Shrinking:
    suspect: Suspect
    entry: Entry
    minimizer: Minimizer
    attempts: dict[Job, Attempt] = field(default_factory=dict)
    fresh: bool = False  # whether each attempt gets a fresh worker
    check: Job | None = None  # the result's run in a fresh worker

    @property
    def jobs(self) -> list[Job]:
        return [*self.attempts, *filter(None, [self.check])]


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
        self._shrinking: list[_Shrinking] = []
        self._before = replace(ledger.tally)
        self._spot_checks = SpotChecks()
        self._second_chances: Counter[str] = Counter()
        self._spare: dict[int, str] = {}  # the cases that are probably nothing new, with the signature expected
        self._spare_attempts = 0
        self._outlines: dict[int, Outline] = {}  # of waiting cases
        self.new = self._filing.new
        self.attempts = 0
        for finding in ledger.findings:
            if finding.minimized and finding.signature != finding.symptom and not finding.outlines:
                self._restore_outline(finding)

    @property
    def unmatched(self) -> int:
        """How many failures may yet turn out to be new findings."""
        return sum(not suspect.names_cause for suspect in self._ledger.backlog)

    @property
    def busy(self) -> bool:
        return self._minimize_seconds is not None and bool(self._ledger.backlog)

    def take(self, job: Job, entry: Entry, failure: Failure) -> tuple[Finding | None, bool]:
        """The finding that a failure repeats, for the caller to count, and whether that is only presumed.

        Any other failure is kept, and the caller saves the ledger.
        """
        minimize = self._minimize_seconds is not None
        if failure.names_cause:
            finding = self._ledger.finding(failure.symptom)
            if finding and not (minimize and self._gets_second_chance(finding)):
                return finding, False
        elif finding := likely_repeat(self._ledger, failure.symptom, outline_of(entry.case, job.case_features)):
            if not (minimize and self._gets_spot_check(finding)):
                return finding, True
        elif not minimize and (finding := self._ledger.finding(failure.symptom)):
            return finding, False
        self._filing.admit(job.index, entry, failure, minimize)
        if finding:
            self._spare[job.index] = finding.signature
        return None, False

    def submit(self, slots: int) -> None:
        """Keeps up to `slots` attempts in the pool, as far as it has room."""
        while self._minimize_seconds is not None:
            room = min(slots - sum(len(each.jobs) for each in self._shrinking), self._pool.workers - self._pool.pending)
            # A win makes the attempts beside it moot, so one case gets several only while no other waits.
            at_once = 1 if self._next_suspect() else 4
            for shrinking in list(self._shrinking):
                while room > 0 and len(shrinking.attempts) < at_once and (ask := self._ask(shrinking)):
                    shrinking.attempts[self._launch(shrinking, Job(ask.case, fresh=shrinking.fresh))] = ask
                    room -= 1
                if shrinking.minimizer.done and shrinking.check is None:
                    result = shrinking.minimizer.result
                    if shrinking.fresh or result.flaky:
                        self._conclude(shrinking)
                    else:
                        shrinking.check = self._launch(shrinking, Job(result.case, fresh=True))
                        room -= 1
            if room <= 0 or (suspect := self._next_suspect()) is None:
                return
            self._begin(suspect)

    def tell(self, job: Job, outcome: Outcome) -> None:
        shrinking = next((each for each in self._shrinking if job in each.jobs), None)
        if shrinking is None:  # minimizing stopped while it ran
            return
        if job is not shrinking.check:
            attempt = shrinking.attempts.pop(job)
            shrinking.minimizer.tell(attempt, outcome.failure)
            if outcome.failure and not shrinking.suspect.names_cause:
                self._stop_if_known(shrinking, shrinking.minimizer.result.case)
        elif outcome.failure is not None and outcome.failure.symptom == shrinking.suspect.symptom:
            self._conclude(shrinking)
        else:
            shrinking.minimizer = self._minimizer(shrinking.suspect, shrinking.entry, fresh=True)
            shrinking.fresh, shrinking.check = True, None

    def close(self) -> None:
        """Files everything as it stands. Findings that are not yet minimal go on when the campaign resumes."""
        for shrinking in list(self._shrinking):
            self._pool.cancel(shrinking.jobs)
            self._conclude(shrinking, interrupted=True)
        for suspect in self._by_priority():
            if not (suspect.names_cause or suspect.counted_as) and (entry := self._read(suspect)):
                self._filing.file(suspect, entry, minimized=False, again=True)

    def _has_time(self) -> bool:
        cases = self._ledger.tally.cases - self._before.cases
        return self._spare_attempts < _SPARE_ATTEMPTS_A_CASE * cases and len(self._ledger.backlog) < self._width()

    def _width(self) -> int:
        """How many cases of one symptom are minimized at once: few, since the first may explain the others."""
        return math.ceil(self._pool.workers / 3)

    def _gets_spot_check(self, finding: Finding) -> bool:
        affordable = self._has_time() and bool(finding.outlines) and not self._ledger.is_known(finding)
        return self._spot_checks.is_due(finding.signature, affordable)

    def _gets_second_chance(self, finding: Finding) -> bool:
        wanted = (
            (finding.ops > _SMALL_OPS or not finding.minimized)
            and self._second_chances[finding.signature] < _SECOND_CHANCES
            and self._has_time()
            and not self._ledger.is_known(finding)
            and all(suspect.symptom != finding.symptom for suspect in self._ledger.backlog)
        )
        self._second_chances[finding.signature] += wanted
        return wanted

    def _by_priority(self) -> list[Suspect]:
        return sorted(self._ledger.backlog, key=lambda each: (each.index in self._spare, len(each.ops), each.index))

    def _next_suspect(self) -> Suspect | None:
        begun = {shrinking.suspect.index for shrinking in self._shrinking}
        taken = Counter(shrinking.suspect.symptom for shrinking in self._shrinking)
        for suspect in self._by_priority():
            width = 1 if suspect.names_cause or suspect.kind == "hang" else self._width()
            if suspect.index not in begun and taken[suspect.symptom] < width:
                return suspect
        return None

    def _ask(self, shrinking: _Shrinking) -> Attempt | None:
        try:
            return shrinking.minimizer.ask()
        except Exception:  # that ends its search, and must not end the campaign
            self._on_fault(shrinking.suspect.index, shrinking.entry, traceback.format_exc())
            return None

    def _launch(self, shrinking: _Shrinking, job: Job) -> Job:
        self.attempts += 1
        self._ledger.tally.attempts += 1
        self._spare_attempts += shrinking.suspect.index in self._spare
        return self._pool.submit(job)

    def _begin(self, suspect: Suspect) -> None:
        if self._dismiss_if_repeat(suspect) or (entry := self._read(suspect)) is None:
            return
        self._outlines.pop(suspect.index, None)
        self._shrinking.append(_Shrinking(suspect, entry, self._minimizer(suspect, entry)))

    def _dismiss_if_repeat(self, suspect: Suspect) -> bool:
        """Whether a waiting case has left the backlog, as a finding made since it failed explains it."""
        if suspect.names_cause or suspect.index in self._spare:
            return False
        if suspect.index not in self._outlines:
            if (entry := self._read(suspect)) is None:
                return True
            self._outlines[suspect.index] = outline_of(entry.case)
        repeat = likely_repeat(self._ledger, suspect.symptom, self._outlines[suspect.index])
        if repeat is None or repeat.signature == suspect.counted_as:
            return False
        del self._outlines[suspect.index]
        self._filing.file_repeat(suspect, repeat, presumed=True)
        return True

    def _minimizer(self, suspect: Suspect, entry: Entry, fresh: bool = False) -> Minimizer:
        tally, before = self._ledger.tally, self._before
        runs = tally.cases - before.cases + self.attempts
        run_seconds = (tally.seconds - before.seconds) * self._pool.workers / max(runs, self._pool.workers)
        seconds = max(self._minimize_seconds or 0, self._minimize_runs * run_seconds)
        failure = Failure(suspect.kind, suspect.symptom, entry.message, names_cause=suspect.names_cause)
        costs_workers = fresh or suspect.kind in ("crash", "device-fault")
        frugal = suspect.kind == "hang" or (costs_workers and self._pool.starts_slowly)
        return Minimizer(entry.case, failure, seconds=seconds, max_attempts=_MAX_ATTEMPTS, frugal=frugal)

    def _read(self, suspect: Suspect) -> Entry | None:
        if (entry := self._folder.read_entry(suspect.entry, len(suspect.ops))) is None:
            self._ledger.backlog.remove(suspect)  # there is nothing left to minimize
        return entry

    def _restore_outline(self, finding: Finding) -> None:
        """Earlier releases kept none."""
        if entry := self._folder.read_entry(finding.entry, finding.ops):
            finding.outlines.append(outline_of(entry.case))

    def _stop_if_known(self, shrinking: _Shrinking, best: Case) -> None:
        repeat = likely_repeat(self._ledger, shrinking.suspect.symptom, outline_of(best), whole=True)
        if repeat and (repeat.minimized or self._ledger.is_known(repeat)):
            self._filing.file_repeat(shrinking.suspect, repeat, presumed=False)
            self._end(shrinking, repeat)

    def _conclude(self, shrinking: _Shrinking, interrupted: bool = False) -> None:
        suspect, entry, result = shrinking.suspect, shrinking.entry, shrinking.minimizer.result
        if result.case != entry.case:
            origin = {**entry.origin, "ops_before": entry.origin.get("ops_before", len(suspect.ops))}
            entry = with_failure(replace(entry, case=result.case, origin=origin), result.failure, suspect.symptom)
        if result.label:
            needs_history = shrinking.fresh and not result.reproduced
            entry = replace(entry, notes=(_NEEDS_HISTORY if needs_history else result.label,))
        minimized = result.finished and result.reproduced > 0
        self._end(shrinking, self._filing.file(suspect, entry, minimized, again=interrupted))
        begun = {each.suspect.index for each in self._shrinking}
        for waiting in list(self._ledger.backlog):
            if waiting.symptom == suspect.symptom and waiting.index not in {*begun, suspect.index}:
                self._dismiss_if_repeat(waiting)

    def _end(self, shrinking: _Shrinking, finding: Finding | None) -> None:
        self._shrinking.remove(shrinking)
        if (expected := self._spare.pop(shrinking.suspect.index, None)) and finding:
            self._spot_checks.record(expected, finding.signature)
