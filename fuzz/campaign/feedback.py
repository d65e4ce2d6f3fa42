"""Steers generation toward rare features, without making the cases depend on timing or on the number of workers.

An epoch's snapshot counts exactly the cases up to two epochs back. Their features are known before they run, so
neither the epoch in progress nor a case that hangs holds the next one up.
"""

from collections.abc import Collection, Sequence
from functools import partial

from corpus.case import Case
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Ledger, epoch_of
from fuzz.grammar import Limits, case_at
from fuzz.pool import Job
from fuzz.steering import Steering
from fuzz.worker import CaseSource


class Feedback:
    def __init__(self, ledger: Ledger, folder: Folder, limits: Limits, seeds: Sequence[Case]) -> None:
        self._ledger, self._folder = ledger, folder
        self._case_at = partial(case_at, ledger.settings.seed, limits=limits, seeds=tuple(seeds))
        self._sources: dict[int, CaseSource] = {0: self._case_at, 1: self._case_at}

    def source(self, index: int, in_flight: Collection[Job]) -> CaseSource | None:
        """What draws case `index`; or None while a case that its snapshot counts has yet to give its features."""
        epoch = epoch_of(index)
        if epoch not in self._sources:
            steering = self._folder.steering(epoch)
            if steering is None:
                counted = [job for job in in_flight if epoch_of(job.index) < epoch - 1]
                if not all(job.planned for job in counted):
                    return None
                counts = self._ledger.features_before(epoch - 1)
                counts.update(feature for job in counted for feature in job.features)
                steering = Steering.from_counts(counts)
                self._folder.save_steering(epoch, steering)
            self._sources[epoch] = partial(self._case_at, steering=steering)
        return self._sources[epoch]
