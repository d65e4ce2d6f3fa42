"""The `fusefuzz` command. Nothing slow is imported until `main` has taken over Ctrl-C."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from fuzz.interrupts import Interrupts

# Subcommand -> the module whose function `command` it is, in the order of --help.
COMMANDS: dict[str, str] = {
    "run": "fuzz.cli.run",
    "replay": "fuzz.cli.replay",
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
    try:
        with Interrupts(at_once=True, abrupt=True):
            from fuzz.cli.app import dispatch

            dispatch(COMMANDS, sys.argv[1:] if arguments is None else list(arguments))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        sys.exit(128 + signal.SIGPIPE)
    sys.exit(0)
