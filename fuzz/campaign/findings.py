"""Turns failures into findings: saves each at once, minimizes it between other cases, and matches repeats.

A failure that names its cause is a finding from the start. One that does not, such as a wrong result, waits in the
backlog until minimizing shows which ops are to blame. Minimizing every repeat of a common bug would starve the
search, so a case that holds all the ops of a known minimal program is presumed to repeat it, unless there is time
to spare.

A worker's caches outlive a case, so minimizing can drop a call that the failure needs and not notice. Each result
therefore runs once in a fresh worker; if it passes there, minimizing starts over with a fresh worker for each attempt.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from corpus.case import Case
from corpus.entry import Entry, EntryError
from corpus.recipes import RecipeError
from fuser import FusionError
from fuzz.campaign import BACKLOG, ENTRIES
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Finding, Ledger, Suspect
from fuzz.minimize import Attempt, Minimizer
from fuzz.pool import Job, Outcome, Pool
from fuzz.replay import with_failure
from oracles.failures import Failure, signature

_MAX_ATTEMPTS = 600
_SPARE_ATTEMPTS_A_CASE = 0.25  # likely repeats are minimized too, while attempts stay below this
_ATTEMPTS_AT_ONCE = 4  # for one case; more are mostly wasted on candidates that an earlier win makes moot
_TELLING_OPS = 6  # a program this small may name a finding even if minimizing was cut short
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
    """`minimize_seconds` is the budget for one case; None turns minimizing off. `announce` hears of new findings."""

    def __init__(
        self,
        ledger: Ledger,
        folder: Folder,
        pool: Pool,
        minimize_seconds: float | None,
        announce: Callable[[Finding], None],
    ) -> None:
        self._ledger, self._folder, self._pool = ledger, folder, pool
        self._minimize_seconds, self._announce = minimize_seconds, announce
        self._shrinking: list[_Shrinking] = []
        self._cases_before = ledger.tally.cases
        self.new: list[Finding] = []
        self.attempts = 0

    @property
    def unmatched(self) -> int:
        """How many failures may yet turn out to be new findings."""
        return sum(not suspect.names_cause for suspect in self._ledger.backlog)

    @property
    def busy(self) -> bool:
        return self._minimize_seconds is not None and bool(self._ledger.backlog)

    def match(self, case: Case, failure: Failure) -> tuple[Finding | None, bool]:
        """The known finding that this failure repeats, if any; and whether that is only presumed."""
        if failure.names_cause or self._minimize_seconds is None:
            return self._ledger.finding(failure.symptom), False
        if self._has_time() and not self._ledger.backlog:
            return None, False
        finding = self._likely_repeat(failure.symptom, _op_names(case))
        return finding, finding is not None

    def add(self, index: int, entry: Entry, failure: Failure) -> None:
        """Keeps a failure that `match` does not know. The caller saves the ledger."""
        at_once = failure.names_cause or self._minimize_seconds is None
        entry = with_failure(entry, failure, failure.symptom)
        suspect = Suspect(
            index=index,
            seconds=self._ledger.tally.seconds,
            entry=self._folder.save_entry(entry, ENTRIES if at_once else BACKLOG),
            kind=failure.kind,
            symptom=failure.symptom,
            names_cause=failure.names_cause,
            ops=_op_names(entry.case),
        )
        if at_once:
            self._open(suspect, entry, suspect.entry)
        if self._minimize_seconds is not None:
            self._ledger.backlog.append(suspect)

    def submit(self, slots: int) -> None:
        """Keeps up to `slots` attempts in the pool, as far as it has room."""
        while self._minimize_seconds is not None:
            room = min(slots - sum(len(each.jobs) for each in self._shrinking), self._room())
            for shrinking in list(self._shrinking):
                while room > 0 and len(shrinking.attempts) < _ATTEMPTS_AT_ONCE and (ask := shrinking.minimizer.ask()):
                    shrinking.attempts[self._pool.submit(Job(ask.case, fresh=shrinking.fresh))] = ask
                    self.attempts, room = self.attempts + 1, room - 1
                if shrinking.minimizer.done and shrinking.check is None:
                    result = shrinking.minimizer.result
                    if shrinking.fresh or result.flaky:
                        self._conclude(shrinking)
                    else:
                        shrinking.check = self._pool.submit(Job(result.case, fresh=True))
                        self.attempts, room = self.attempts + 1, room - 1
            if room <= 0 or not self._begin():
                return

    def tell(self, job: Job, outcome: Outcome) -> None:
        shrinking = next(each for each in self._shrinking if job in each.jobs)
        if job is not shrinking.check:
            shrinking.minimizer.tell(shrinking.attempts.pop(job), outcome.failure)
        elif outcome.failure is not None and outcome.failure.symptom == shrinking.suspect.symptom:
            self._conclude(shrinking)
        else:
            shrinking.minimizer = self._minimizer(shrinking.suspect, shrinking.entry)
            shrinking.fresh, shrinking.check = True, None

    def close(self) -> None:
        """Files everything as it stands. Findings that are not yet minimal go on when the campaign resumes."""
        for shrinking in list(self._shrinking):
            self._pool.cancel(shrinking.jobs)
            self._conclude(shrinking, interrupted=True)
        for suspect in self._by_size():
            if not (suspect.names_cause or suspect.counted_as) and (entry := self._read(suspect)):
                self._file(suspect, entry, minimized=False, again=True)

    def _room(self) -> int:
        return self._pool.workers - self._pool.pending

    def _has_time(self) -> bool:
        return self.attempts < _SPARE_ATTEMPTS_A_CASE * (self._ledger.tally.cases - self._cases_before)

    def _by_size(self) -> list[Suspect]:
        return sorted(self._ledger.backlog, key=lambda suspect: (len(suspect.ops), suspect.index))

    def _likely_repeat(self, symptom: str, ops: list[str]) -> Finding | None:
        """The finding with the largest minimal program whose ops are all among `ops`."""
        present, best, longest = set(ops), None, -1
        for finding in self._ledger.findings:
            if finding.symptom == symptom:
                # A hang that outlasted the budget once would only do so again.
                patterns = [[]] if finding.kind == "hang" and not finding.patterns else finding.patterns
                for pattern in patterns:
                    if len(pattern) > longest and present.issuperset(pattern):
                        best, longest = finding, len(pattern)
        return best

    def _begin(self) -> bool:
        """Takes up the smallest waiting case, if there is one. One a symptom at a time: it may explain the others."""
        taken = {shrinking.suspect.symptom for shrinking in self._shrinking}
        suspect = next((suspect for suspect in self._by_size() if suspect.symptom not in taken), None)
        if suspect is None:
            return False
        if (entry := self._read(suspect)) is None:
            return True
        if not suspect.names_cause and not self._has_time() and self._likely_repeat(suspect.symptom, suspect.ops):
            self._file(suspect, entry, minimized=False)
            return True
        try:
            self._shrinking.append(_Shrinking(suspect, entry, self._minimizer(suspect, entry)))
        except (FusionError, RecipeError):  # the file was edited while it waited
            self._file(suspect, entry, minimized=False)
        return True

    def _minimizer(self, suspect: Suspect, entry: Entry) -> Minimizer:
        failure = Failure(suspect.kind, suspect.symptom, entry.message, names_cause=suspect.names_cause)
        return Minimizer(entry.case, failure, seconds=self._minimize_seconds, max_attempts=_MAX_ATTEMPTS)

    def _read(self, suspect: Suspect) -> Entry | None:
        try:
            return self._folder.read_entry(suspect.entry)
        except EntryError:  # deleted or damaged since: there is nothing left to minimize
            self._ledger.backlog.remove(suspect)
            return None

    def _conclude(self, shrinking: _Shrinking, interrupted: bool = False) -> None:
        self._shrinking.remove(shrinking)
        suspect, entry, result = shrinking.suspect, shrinking.entry, shrinking.minimizer.result
        if result.case != entry.case:
            origin = {**entry.origin, "ops_before": entry.origin.get("ops_before", len(suspect.ops))}
            entry = with_failure(replace(entry, case=result.case, origin=origin), result.failure, suspect.symptom)
        if result.label:
            needs_history = shrinking.fresh and not result.reproduced
            entry = replace(entry, notes=(_NEEDS_HISTORY if needs_history else result.label,))
        self._file(suspect, entry, minimized=result.finished and result.reproduced > 0, again=interrupted)

    def _file(self, suspect: Suspect, entry: Entry, minimized: bool, again: bool = False) -> None:
        """Counts `entry`, the best form of `suspect`, toward a finding. With `again`, minimizing will go on."""
        self._ledger.backlog.remove(suspect)
        stale = []
        if (provisional := self._ledger.finding(suspect.counted_as)) is not None:
            provisional.hits -= 1
            if not provisional.hits:
                self._ledger.findings.remove(provisional)
                stale.append(provisional.entry)
        if suspect.names_cause:
            stale.append(suspect.entry)
            if finding := self._ledger.finding(suspect.symptom):
                stale.append(self._improve(finding, entry, minimized))
                if again:
                    self._ledger.backlog.append(replace(suspect, entry=finding.entry, ops=_op_names(entry.case)))
        elif not minimized and (repeat := self._likely_repeat(suspect.symptom, _op_names(entry.case))):
            repeat.hit(suspect.index, presumed=True)
            stale.append(suspect.entry)
        else:
            stale += self._file_causeless(suspect, entry, minimized, again)
        self._folder.save(self._ledger)
        held: list[Finding | Suspect] = [*self._ledger.findings, *self._ledger.backlog]
        for name in set(stale) - {each.entry for each in held}:
            self._folder.remove_entry(name)

    def _file_causeless(self, suspect: Suspect, entry: Entry, minimized: bool, again: bool) -> list[str]:
        """Returns the entries that are no longer needed."""
        ops = _op_names(entry.case)
        telling = minimized or ("ops_before" in entry.origin and len(ops) <= _TELLING_OPS)
        failure = Failure(suspect.kind, suspect.symptom, names_cause=False)
        name = signature(failure, entry.case.program) if telling else suspect.symptom
        entry, stale = replace(entry, signature=name), [suspect.entry]
        if finding := self._ledger.finding(name):
            finding.hit(suspect.index)
            if not (telling or again):
                stale = []  # it may be another bug, so its case stays where it is
            elif telling and (not minimized, len(ops)) < (not finding.minimized, finding.ops):
                stale.append(self._improve(finding, entry, minimized))
        else:
            finding = self._open(suspect, entry, self._folder.save_entry(entry, ENTRIES), minimized)
        if again:
            waiting = self._folder.save_entry(entry, BACKLOG)
            self._ledger.backlog.append(replace(suspect, entry=waiting, ops=ops, counted_as=name))
        elif telling and sorted(set(ops)) not in finding.patterns:
            finding.patterns.append(sorted(set(ops)))
        return stale

    def _open(self, suspect: Suspect, entry: Entry, path: str, minimized: bool = False) -> Finding:
        finding = Finding(
            signature=entry.signature or suspect.symptom,
            kind=suspect.kind,
            symptom=suspect.symptom,
            message=entry.message,
            entry=path,
            ops=len(entry.case.program.nodes),
            first_case=suspect.index,
            first_seconds=suspect.seconds,
            minimized=minimized,
            notes=list(entry.notes),
        )
        self._ledger.findings.append(finding)
        self.new.append(finding)
        self._announce(finding)
        return finding

    def _improve(self, finding: Finding, entry: Entry, minimized: bool) -> str:
        """Makes `entry` the finding's own. Returns the one that it had."""
        before, finding.entry = finding.entry, self._folder.save_entry(entry, ENTRIES)
        finding.message, finding.ops, finding.minimized = entry.message, len(entry.case.program.nodes), minimized
        finding.notes = list(entry.notes)
        return before


def _op_names(case: Case) -> list[str]:
    return [node.op for node in case.program.nodes]
