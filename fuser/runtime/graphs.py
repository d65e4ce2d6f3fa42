"""Starts several launches as one CUDA graph, once they keep coming with the same arguments.

They do in a training loop, where torch's allocator hands out the same addresses at every step. A graph costs the host
less than one launch does.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from math import inf

from fuser.runtime.driver import Graph
from fuser.runtime.staging import Start

_GRAPHS_KEPT, _COUNTS_KEPT = 64, 256
_CALLS_BEFORE_A_GRAPH = 4


class Graphs:
    """`staged` gives the arguments that `launch` is about to read, and `build` makes a graph that has them."""

    def __init__(self, launch: Start, staged: Callable[[], bytes], build: Callable[[int], Graph]) -> None:
        self._launch, self._staged, self._build = launch, staged, build
        self._graphs: dict[Hashable, Graph] = {}
        self._counts = Counter[Hashable]()
        self._patience: float = _CALLS_BEFORE_A_GRAPH

    def start(self, stream: int, addresses: int, _extra: int) -> None:
        if stream:  # only the default stream is never being captured, and a graph must keep to one stream
            self._launch(stream, addresses, 0)
            return
        key = addresses, self._staged()  # each thread has its own addresses, and so its own graphs
        if (graph := self._graphs.get(key)) is not None:
            graph.launch()
        else:
            self._launch(stream, addresses, 0)
            self._count(key, addresses)

    def _count(self, key: Hashable, addresses: int) -> None:
        if len(self._counts) >= _COUNTS_KEPT:
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] < self._patience:
            return
        self._counts.pop(key, None)
        if len(self._graphs) >= _GRAPHS_KEPT:
            # Ever more rarely, so that a loop over more arguments than are kept spends ever less on building.
            self._graphs.clear()
            self._patience *= 2
        try:
            self._graphs[key] = self._build(addresses)
        except RuntimeError:  # out of memory, say; plain launches still work
            self._patience = inf
