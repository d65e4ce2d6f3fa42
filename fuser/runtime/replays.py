"""Replays several launches as one CUDA graph, once they keep coming with the same arguments.

They do in a training loop, where torch's allocator hands out the same addresses at every step. A graph costs the host
less than one launch does.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from math import inf
from typing import Any

from fuser.runtime.staging import Start

_GRAPHS_KEPT, _COUNTS_KEPT = 64, 256
_CALLS_BEFORE_CAPTURE = 4


class _Graph:
    def __init__(self, runtime: Any, launch: Start, addresses: int) -> None:
        stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        try:
            runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
            try:
                launch(stream, addresses, 0)
            finally:
                captured = runtime.streamEndCapture(stream)
        finally:
            runtime.streamDestroy(stream)
        try:
            self.handle = runtime.graphInstantiate(captured)
        finally:
            runtime.graphDestroy(captured)
        # The driver lets a launch in flight finish first. At exit it may be gone already.
        weakref.finalize(self, runtime.graphExecDestroy, self.handle).atexit = False


class Replays:
    """`runtime` is CuPy's binding of CUDA's, and `staged` gives the arguments that `launch` is about to read."""

    def __init__(self, runtime: Any, launch: Start, staged: Callable[[], bytes]) -> None:
        self._runtime, self._launch, self._staged = runtime, launch, staged
        self._graphs: dict[Hashable, _Graph] = {}
        self._counts = Counter[Hashable]()
        self._patience: float = _CALLS_BEFORE_CAPTURE

    def start(self, stream: int, addresses: int, _extra: int) -> None:
        if stream:  # only the default stream is never being captured, and a graph must keep to one stream
            return self._launch(stream, addresses, 0)
        key = addresses, self._staged()  # each thread has its own addresses, and so its own graphs
        if (graph := self._graphs.get(key)) is not None:
            self._runtime.graphLaunch(graph.handle, 0)
            return None
        self._launch(0, addresses, 0)
        if len(self._counts) >= _COUNTS_KEPT:
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] >= self._patience:
            self._capture(key, addresses)
        return None

    def _capture(self, key: Hashable, addresses: int) -> None:
        if len(self._graphs) >= _GRAPHS_KEPT:
            # Ever more rarely, so that a loop over more arguments than are kept spends ever less on capturing.
            self._graphs.clear()
            self._patience *= 2
        try:
            self._graphs[key] = _Graph(self._runtime, self._launch, addresses)
        except RuntimeError:  # out of memory, say; plain launches still work
            self._patience = inf
        self._counts.pop(key, None)
