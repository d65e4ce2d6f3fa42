"""The `fusefuzz` command. Nothing slow is imported until `main` has taken over Ctrl-C."""

import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from fuzz.errors import BISECT_SKIP
from fuzz.interrupts import Interrupts

# Subcommand -> the module whose function `command` it is, in the order of --help.
COMMANDS: dict[str, str] = {
    "run": "fuzz.cli.run",
    "replay": "fuzz.cli.replay",
    "merge": "fuzz.cli.merge",
    "mark": "fuzz.cli.mark",
    "import": "fuzz.cli.import_",
    "capture": "fuzz.cli.capture",
    "minimize": "fuzz.cli.minimize",
    "classify": "fuzz.cli.classify",
    "show": "fuzz.cli.show",
    "report": "fuzz.cli.report",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a subcommand and exits. Errors in the user's input become one line on stderr and status 2."""
    if arguments is None:  # the process is ours
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # on the way out, Python's handler would print a traceback
        atexit.register(gc.freeze)  # collecting torch's objects would take most of the time to stop
    words = sys.argv[1:] if arguments is None else list(arguments)
    try:
        with Interrupts(at_once=True, abrupt=True), _for_git_bisect(words[:1] == ["replay"] and "--bisect" in words):
            from fuzz.cli.app import dispatch

            dispatch(COMMANDS, words)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        sys.exit(128 + signal.SIGPIPE)
    sys.exit(0)


@contextmanager
def _for_git_bisect(wanted: bool) -> Iterator[None]:
    """It would take a usage error, or a torch that fails to import, for the bug that it is looking for."""
    try:
        yield
    except SystemExit as error:
        raise SystemExit(BISECT_SKIP if wanted and error.code == 2 else error.code) from None
    except Exception:
        if not wanted:
            raise
        traceback.print_exc()
        sys.exit(BISECT_SKIP)
