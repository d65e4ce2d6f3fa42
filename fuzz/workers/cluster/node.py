"""The actor on each node: an ordinary Pool, which the manager polls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuzz.errors import UnavailableError
from fuzz.languages import Limits
from fuzz.workers.pool import Job, Outcome, Pool
from fuzz.workers.worker import CaseSource

_POLL_SECONDS = 0.05  # the longest that a new job waits for the actor's attention


@dataclass(frozen=True)
class Started:
    workers: int
    limits: Limits
    environment: dict[str, str]


@dataclass(frozen=True)
class Order:
    """A job without its source, which is large and so is sent only when it changes."""

    number: int
    job: Job
    source: CaseSource | None


@dataclass(frozen=True)
class News:
    """A job has been planned; or, with `outcome`, has ended."""

    number: int
    job: Job
    outcome: Outcome | None


class Node:
    def __init__(self) -> None:
        self._numbers: dict[Job, int] = {}
        self._unplanned: set[Job] = set()
        self._source: CaseSource | None = None
        self._said: list[str] = []

    def start(
        self, target: str, device: str, workers: int | None, cpus: int, timeout: float, limits: Limits
    ) -> Started | UnavailableError:
        """Without `workers`, as many as fit the machine and its `cpus` in Ray."""
        try:
            self._pool = Pool(target, device, workers, timeout, limits=limits, say=self._said.append).__enter__()
        except UnavailableError as error:
            return error
        self._said.clear()  # the manager has spoken of this wait itself
        self._pool.workers = workers or min(self._pool.workers, cpus)
        return Started(self._pool.workers, self._pool.limits, self._pool.environment)

    def exchange(self, orders: Sequence[Order], cancelled: Sequence[int]) -> list[News | str]:
        """A string is for the user to read."""
        for order in orders:
            self._source = order.source or self._source
            job = self._pool.submit(replace(order.job, source=self._source))
            self._numbers[job] = order.number
            if job.case is None:
                self._unplanned.add(job)
        unwanted = [job for job, number in self._numbers.items() if number in cancelled]
        self._pool.cancel(unwanted)
        ended = dict(self._pool.poll(_POLL_SECONDS))
        changed = [*ended, *(job for job in self._unplanned if job.planned and job not in ended)]
        news = [News(self._numbers[job], replace(job, source=None), ended.get(job)) for job in changed]
        self._unplanned.difference_update(changed, unwanted)
        for job in (*ended, *unwanted):
            del self._numbers[job]
        answer: list[News | str] = [*news, *self._said]
        self._said.clear()
        return answer

    def stop(self) -> None:
        self._pool.__exit__()
