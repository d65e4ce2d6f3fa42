"""Ctrl-C and SIGTERM as a request to stop at the next safe point."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_SAME_REQUEST_SECONDS = 1.0


class Interrupts:
    """Inside a `with` block, the first signal sets `requested`; a second raises KeyboardInterrupt as usual."""

    def __init__(self) -> None:
        self.requested = False
        self._first = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # `timeout` and process managers signal the process and then its group: that is one request, not two.
        if self.requested and time.monotonic() - self._first > _SAME_REQUEST_SECONDS:
            raise KeyboardInterrupt
        if not self.requested:
            self.requested, self._first = True, time.monotonic()
