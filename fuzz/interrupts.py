"""Ctrl-C, SIGTERM and SIGHUP as a request to stop. This loads before anything slow, so it imports little."""

import os
import signal
import threading
import time
from traceback import walk_stack
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_SAME_REQUEST_SECONDS = 1.0


class Interrupts:
    """Inside a `with` block, the first signal sets `requested`; a second raises KeyboardInterrupt as usual.

    While `at_once` is set, nothing is waiting to be saved: the first signal ends the program, with the status that a
    shell would give for it. With `abrupt`, nothing needs tidying either, so that it can end in the midst of an import.
    """

    def __init__(self, *, at_once: bool = False, abrupt: bool = False) -> None:
        self.requested = False
        self.at_once, self._abrupt = at_once, abrupt
        self._first, self._status = 0.0, 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
            heeded = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
            self._previous = {number: signal.signal(number, self._note) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.requested and self.at_once:  # whatever libraries have made of the KeyboardInterrupt on its way here
            raise SystemExit(self._status) from None

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.requested:
            self.requested, self._first, self._status = True, time.monotonic(), 128 + number
            if not self.at_once:
                return
        elif time.monotonic() - self._first < _SAME_REQUEST_SECONDS:
            return  # `timeout` and process managers signal the process and then its group: that is one request
        if self._abrupt and _is_importing(frame):  # torch would swallow an exception there, or abort on it in C++
            os._exit(self._status)
        raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    return any(caller.f_code.co_filename == "<frozen importlib._bootstrap>" for caller, _ in walk_stack(frame))
