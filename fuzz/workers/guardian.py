"""The fork server's parent, which ends it and all that descends from it once the manager is gone.

The server cannot see to that itself: while it loads torch or a target, it may be stuck beyond the reach of a signal.
"""

import ctypes
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import wait

import psutil

from fuzz.interrupts import STOP_SIGNALS

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Those of this process's descendants become its children, whatever session they moved to."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def signal_sockets(*numbers: int) -> tuple[socket.socket, socket.socket]:
    """A connected pair. From now on these signals do nothing but make the first readable."""
    signals, signals_in = socket.socketpair()
    signals_in.setblocking(False)
    signal.set_wakeup_fd(signals_in.fileno(), warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return signals, signals_in


def fork_guarded(leash: int) -> str:
    """Returns only in a new child, with a temporary folder for it.

    This process waits for the other end of `leash` to close, for a signal to stop, or for the child to end. Then it
    kills all its descendants, removes the folder, and exits.
    """
    watched = (signal.SIGCHLD, *STOP_SIGNALS)
    adopt_orphans()
    signals, signals_in = signal_sockets(*watched)
    scratch = tempfile.mkdtemp(prefix="fusefuzz-")
    if (child := os.fork()) == 0:
        die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in watched:
            signal.signal(number, signal.SIG_DFL)
        for held in (signals.detach(), signals_in.detach(), leash):
            os.close(held)
        return scratch
    # SIGCHLD also comes when the child is only paused, as by a debugger.
    while wait([leash, signals]) == [signals] and set(signals.recv(4096)) == {signal.SIGCHLD}:
        if os.waitpid(child, os.WNOHANG)[0]:
            break
    with suppress(ChildProcessError):
        while True:  # again and again, as one may have forked while the others were killed
            kill_all(psutil.Process().children(recursive=True))
            os.wait()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
