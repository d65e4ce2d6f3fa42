"""Python's tracebacks in a log, and how one is chained to the one before it."""

import re
from collections.abc import Iterator

from oracles.failures.log import Log, Place

ANY_EXCEPTION = re.compile(r"((?:\w{1,60}\.){0,8})([A-Z]\w{0,60})(?:: ?(.*))?")
_WHILE_HANDLING, _ = CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_REACH = 400  # lines of one traceback


def root_frame(log: Log, number: int) -> Place:
    """The last frame of the traceback that the one ending at `number` is chained to; else its own last frame."""
    link = _link(log, number)
    return log.frame_before(number if link is None else link - 1)


def wrapped_lines(log: Log, number: int) -> Iterator[int]:
    """The lines of the exceptions that the one on line `number` wraps, from the outside in.

    It wraps one that it was raised from, or that the function which raised it had caught.
    """
    while (link := _link(log, number)) is not None:
        if (start := _start(log, link)) is None:
            yield link - 2  # one that was made and never raised has no traceback
            return
        end = next((line for line in range(start + 1, link) if _is_exception(log, line)), None)
        is_caught = log.frame_before(start + 1) == log.frame_before(number)
        if end is None or (log[link].startswith(_WHILE_HANDLING) and not is_caught):
            return
        yield (number := end)


def last_exception(log: Log) -> int | None:
    """The line that ends the last traceback."""
    start = max(log.holding("Traceback (most"), default=len(log))
    return next((line for line in range(start + 1, len(log)) if _is_exception(log, line)), None)


def _is_exception(log: Log, number: int) -> bool:
    return ANY_EXCEPTION.fullmatch(log[number]) is not None


def _start(log: Log, number: int) -> int | None:
    earlier = range(number - 1, max(number - _REACH, -1), -1)
    return next((line for line in earlier if log[line].startswith("Traceback (most")), None)


def _link(log: Log, number: int) -> int | None:
    """The line that chains the traceback around `number` to an earlier one."""
    start = _start(log, number)
    return None if start is None else next((at for at in (start - 1, start - 2) if log[at].startswith(CHAINED)), None)
