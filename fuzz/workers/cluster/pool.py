"""The manager's side: one actor on each node, found as nodes join and replaced as they fail."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Self

from fuzz.errors import HarnessError, UnavailableError
from fuzz.languages import Limits
from fuzz.workers.cluster.connection import connected, import_ray
from fuzz.workers.cluster.node import News, Node, Order, Started
from fuzz.workers.pool import Job, Outcome, Pool, Try, to_stderr
from fuzz.workers.worker import CaseSource

_SCAN_SECONDS = 2
_QUIET_SECONDS, _PATIENCE_SECONDS = 90, 600  # with no node at all, until a warning and until the end
_JOIN_SECONDS = _STOP_SECONDS = 10
_MOST_LOSSES = 3  # of nodes under one case, and of a node's actor before it has finished any


@dataclass(eq=False)
class _Link:
    """An actor, and the one call to it that may be under way."""

    node_id: str
    name: str
    actor: Any
    call: Any
    workers: int  # until it has started, what was asked of it
    born: float = field(default_factory=time.monotonic)
    started: bool = False
    tries: dict[int, Try] = field(default_factory=dict)
    orders: list[Order] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    source: CaseSource | None = None


class ClusterPool(Pool):
    """A Pool on the Ray cluster at `address`. `workers` is their total, and follows the nodes as they come and go.

    A lost node's jobs run again elsewhere. `warn` hears of nodes that are lost or left out.
    """

    def __init__(
        self,
        address: str,
        target: str = "fuser",
        device: str = "auto",
        workers: int | None = None,
        timeout: float = 60.0,
        *,
        limits: Limits | None = None,
        warn: Callable[[str], None] = lambda _: None,
        say: Callable[[str], None] = to_stderr,
    ) -> None:
        super().__init__(target, device, workers, timeout, limits=limits, say=say)
        self._address, self._wanted, self._asked_limits, self._warn = address, workers, self.limits, warn
        self._links: list[_Link] = []
        self._numbers = count()
        self._node_losses: Counter[str] = Counter()
        self._left_out: dict[str, str] = {}  # nodes, with the reason
        self._scan_at, self._warned_at, self._served_at = 0.0, 0.0, time.monotonic()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(connected(self._address, self.target))
            self._ray = import_ray()
            stack.callback(self._stop_actors)
            # The others get a while to follow the first, so that a short campaign is not over before they join.
            deadline = math.inf
            while not self.environment or (time.monotonic() < deadline and not all(x.started for x in self._links)):
                self.poll()
                if self.environment:
                    deadline = min(deadline, time.monotonic() + _JOIN_SECONDS)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def pending(self) -> int:
        return super().pending + sum(len(link.tries) for link in self._links)

    def cancel(self, jobs: Iterable[Job]) -> None:
        super().cancel(unwanted := set(jobs))
        for link in self._links:
            link.cancelled += [number for number, each in link.tries.items() if each.job in unwanted]
            link.tries = {number: each for number, each in link.tries.items() if each.job not in unwanted}

    def poll(self, seconds: float = 1.0) -> list[tuple[Job, Outcome]]:
        if time.monotonic() >= self._scan_at:
            self._scan()
        self._assign()
        for link in self._links:
            if link.call is None and (link.tries or link.cancelled):
                link.call = link.actor.exchange.remote(link.orders, link.cancelled)
                link.orders, link.cancelled = [], []
        calls = {link.call: link for link in self._links if link.call is not None}
        if not calls:
            time.sleep(seconds)
        elif self._ray.wait(list(calls), timeout=seconds)[0]:
            for call in self._ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
                self._hear(calls[call])
        if slow := next((link for link in self._links if not link.started), None):
            self._remind(f"node {slow.name} to be free and load target {self.target!r}", slow.born)
        self.workers = max(1, sum(link.workers for link in self._links if link.started))
        finished, self._finished = self._finished, []
        return finished

    def _scan(self) -> None:
        """Starts an actor on each suitable node that has none."""
        self._scan_at = time.monotonic() + _SCAN_SECONDS
        nodes = [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
        with_gpus = [node for node in nodes if node["Resources"].get("GPU", 0) >= 1]
        if self.device == "auto" and nodes:
            self.device = "cuda" if with_gpus else "cpu"
        nodes = [
            node for node in (with_gpus if self.device == "cuda" else nodes) if node["NodeID"] not in self._left_out
        ]
        total_cpus = sum(int(node["Resources"]["CPU"]) for node in nodes)
        for node in nodes:
            if all(link.node_id != node["NodeID"] for link in self._links):
                self._link(node, int(node["Resources"]["CPU"]) / total_cpus)
        if any(link.started for link in self._links):
            self._served_at = time.monotonic()
        elif not (self._links or self.environment):
            wanted = "a CPU and a GPU" if self.device == "cuda" else "a CPU"
            raise UnavailableError(next(iter(self._left_out.values()), f"no node of the Ray cluster has {wanted}"))
        elif time.monotonic() - self._served_at > _PATIENCE_SECONDS:
            raise HarnessError(f"no node of the Ray cluster has been alive and free for {_PATIENCE_SECONDS} seconds")
        elif time.monotonic() - max(self._served_at, self._warned_at) > _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            self._warn("waiting for a node of the Ray cluster to be alive, with CPUs and GPUs free")

    def _link(self, node: dict[str, Any], share: float) -> None:
        cpus, workers = int(node["Resources"]["CPU"]), None
        if self._wanted is not None:
            workers = min(math.ceil(self._wanted * share), self._wanted - sum(link.workers for link in self._links))
            if workers < 1:
                return
            cpus = min(cpus, workers)
        actor = self._ray.remote(
            num_cpus=cpus,
            num_gpus=min(int(node["Resources"]["GPU"]), cpus) if self.device == "cuda" else 0,
            scheduling_strategy=self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                node["NodeID"], soft=False
            ),
        )(Node).remote()
        call = actor.start.remote(self.target, self.device, workers, cpus, self.timeout, self._asked_limits)
        name = f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"
        self._links.append(_Link(node["NodeID"], name, actor, call, workers or cpus))

    def _assign(self) -> None:
        started = [link for link in self._links if link.started]
        while self._queue and started:
            link = max(started, key=lambda link: link.workers - len(link.tries))
            if len(link.tries) >= link.workers:
                return
            current, number = self._queue.popleft(), next(self._numbers)
            job, link.tries[number] = current.job, current
            news = job.source if job.case is None and job.source is not link.source else None
            link.source = news or link.source
            link.orders.append(Order(number, replace(job, source=None), news))

    def _hear(self, link: _Link) -> None:
        call, link.call = link.call, None
        try:
            answer = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            self._lose(link, str(error).strip())
            return
        if isinstance(answer, UnavailableError):
            self._leave_out(link, str(answer))
        elif isinstance(answer, Started):
            self._admit(link, answer)
        else:
            for news in answer:
                if isinstance(news, str):
                    self._say(f"node {link.name}: {news}")
                else:
                    self._learn(link, news)

    def _admit(self, link: _Link, started: Started) -> None:
        if not self.environment:
            self.limits, self.environment = started.limits, started.environment
        # A failure that shows on some nodes only could be neither confirmed nor minimized.
        differences = [
            f"{key} {started.environment.get(key)}, not {value}"
            for key, value in self.environment.items()
            if started.environment.get(key) != value
        ]
        if differences:
            self._leave_out(link, f"it has {'; '.join(differences)}")
        else:
            link.started, link.workers = True, started.workers

    def _learn(self, link: _Link, news: News) -> None:
        if news.number not in link.tries:  # cancelled meanwhile
            return
        job = link.tries[news.number].job
        job.case, job.planned = job.case or news.job.case, news.job.planned
        job.features, job.case_features = news.job.features, news.job.case_features
        if news.outcome is not None:
            del link.tries[news.number], self._node_losses[link.node_id]
            self._finished.append((job, news.outcome))

    def _lose(self, link: _Link, reason: str) -> None:
        self._node_losses[link.node_id] += 1
        if self._node_losses[link.node_id] >= _MOST_LOSSES:
            self._leave_out(link, reason)
        else:
            if link.started:
                self._warn(f"lost node {link.name}; its cases will run again")
            self._unlink(link)

    def _leave_out(self, link: _Link, reason: str) -> None:
        self._left_out[link.node_id] = f"node {link.name}: {reason}"
        self._unlink(link)
        if self._links or self.environment:  # or else it is about to be the error
            self._warn(f"leaving out {self._left_out[link.node_id]}")

    def _unlink(self, link: _Link) -> None:
        self._links.remove(link)
        self._ray.kill(link.actor)
        for current in reversed(link.tries.values()):
            current.lost_nodes += 1
            if current.lost_nodes < _MOST_LOSSES:
                self._queue.appendleft(current)
            else:
                self._finished.append((current.job, Outcome(skipped="each node that ran it was lost")))

    def _stop_actors(self) -> None:
        links, self._links = self._links, []
        with suppress(self._ray.exceptions.RayError):
            for link in links:
                if not link.started:  # it would answer nothing until its target has loaded
                    self._ray.kill(link.actor)
            if calls := [link.actor.stop.remote() for link in links if link.started]:
                self._ray.wait(calls, num_returns=len(calls), timeout=_STOP_SECONDS)
