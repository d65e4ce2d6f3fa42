"""Makes Ctrl-C end `python -m fuser` while torch loads, which would swallow a KeyboardInterrupt or die of it noisily.

Python imports the package, and so torch, before it runs `__main__`: only a module that loads first can see to this.
"""

import os
import signal
import sys


def _exit(number: int, frame: object) -> None:
    os._exit(128 + number)


def finish() -> None:
    """Gives Ctrl-C back to Python."""
    if signal.getsignal(signal.SIGINT) is _exit:
        signal.signal(signal.SIGINT, signal.default_int_handler)


# Until Python has found the module to run, "-m" stands in `argv` for the word that names it.
_is_the_program = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv) :][:1] in (["fuser"], ["-mfuser"])
if _is_the_program and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _exit)
