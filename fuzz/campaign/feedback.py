"""Steers generation toward rare features and away from common failures, whatever the timing and the number of workers.

An epoch's snapshot counts exactly the cases up to two epochs back. Their features are known before they run, so
neither the epoch in progress nor a case that hangs holds the next one up. What to avoid is learned from how those
cases ended, without the few that still run.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from fuzz.campaign.avoidance import Rule, Sample, draw, learn
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Ledger, Settings, epoch_of
from fuzz.languages import Case, Limits, case_at
from fuzz.steering import Steering
from fuzz.workers.pool import Job, Outcome
from fuzz.workers.worker import CaseSource

_SAMPLED_CASES, _SAMPLED_EPOCHS = 1000, 4  # the first cases of each of the last epochs


class Feedback:
    def __init__(self, ledger: Ledger, folder: Folder, limits: Limits, seeds: Sequence[Case]) -> None:
        self._ledger, self._folder = ledger, folder
        self._case_at = partial(case_at, limits=limits, seeds=tuple(seeds))
        self._sources = dict.fromkeys((0, 1), self._source(None, []))

    def note(self, job: Job, outcome: Outcome) -> None:
        epoch = epoch_of(job.index)
        is_sampled = job.index < _SAMPLED_CASES or epoch_of(job.index - _SAMPLED_CASES) < epoch
        if is_sampled and self._ledger.settings.steering:
            symptom = outcome.failure.symptom if outcome.failure else None
            self._folder.append_sample(epoch, Sample(job.index, sorted(job.case_features), symptom))

    def source(self, index: int, in_flight: Collection[Job]) -> CaseSource | None:
        """What draws case `index`; or None while a case that its snapshot counts has yet to give its features."""
        epoch = epoch_of(index) if self._ledger.settings.steering else 0
        if epoch not in self._sources:
            steering = self._folder.steering(epoch)
            if steering is None:
                counted = [job for job in in_flight if epoch_of(job.index) < epoch - 1]
                if not all(job.planned for job in counted):
                    return None
                counts = self._ledger.features_before(epoch - 1)
                counts.update(feature for job in counted for feature in job.features)
                steering = Steering.from_counts(counts)
                sampled = range(epoch - 1 - _SAMPLED_EPOCHS, epoch - 1)
                rules = learn(self._folder.samples(sampled), self._folder.rules(epoch - 1))
                self._folder.save_steering(epoch, steering, rules)
                self._folder.remove_samples(before=sampled[1])
            self._sources[epoch] = self._source(steering, self._folder.rules(epoch))
        return self._sources[epoch]

    def _source(self, steering: Steering | None, rules: list[Rule]) -> CaseSource:
        return partial(_drawn, partial(self._case_at, steering=steering), self._ledger.settings, rules)


def _drawn(case_at: Callable[[int, int], Case], settings: Settings, rules: list[Rule], index: int) -> Case:
    return draw(case_at, settings.seed, rules, settings.case_number(index))
