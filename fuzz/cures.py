"""Finds out, by running them, which small edits end a failure. That is the evidence by which findings are grouped."""

from collections.abc import Callable, Iterator, Sequence

from corpus.entry import Cures
from fuzz.languages import Case
from fuzz.minimize.patterns import remedied
from fuzz.signatures import loosely
from fuzz.workers.pool import Job, Outcome, Pool


class Trial:
    """The remedies of one failing case. `launch` submits a job, whose outcome is then for `tell`."""

    def __init__(self, case: Case, symptom: str, launch: Callable[[Job], Job]) -> None:
        made = remedied(case)
        self.cures: dict[str, bool | None] = dict.fromkeys(sorted(made))
        self.jobs = {launch(Job(each)): name for name, cases in made.items() for each in cases}
        self._symptom = symptom

    def tell(self, job: Job, outcome: Outcome) -> None:
        name = self.jobs.pop(job)
        if outcome.failure or outcome.passed or outcome.excused:
            persists = outcome.failure is not None and loosely(outcome.failure.symptom) == loosely(self._symptom)
            self.cures[name] = self.cures[name] or not persists


def find_cures(pool: Pool, failing: Sequence[tuple[Case, str]]) -> Iterator[Cures]:
    """Of each case, with its symptom. The pool must have no other work."""
    trials = [Trial(case, symptom, pool.submit) for case, symptom in failing]
    owners = {job: trial for trial in trials for job in trial.jobs}
    try:
        for trial in trials:
            while trial.jobs:
                for job, outcome in pool.poll():
                    owners[job].tell(job, outcome)
            yield trial.cures
    finally:
        pool.cancel(owners)
