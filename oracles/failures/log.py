"""A log as its readers see it: clean lines, each of which knows the Python frame printed last before it."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from oracles.failures.failure import Failure
from oracles.failures.saved_text import clean_lines

_FRAME = re.compile(r'File "([^"]{1,500})", line \d+(?:, in (\S+))?')
_FRAME_REACH = 8
_EXCERPT_LINES = 40
_LINE_WIDTH = 8000
_MAX_HITS = 500


class Evidence(IntEnum):
    """How sure it is that a line reports the failure, and is no title, side effect or talk about one."""

    FIRM = 0
    LIKELY = 1
    HEARSAY = 2


class Sighting(NamedTuple):
    evidence: Evidence
    line: int
    failure: Failure


class Place(NamedTuple):
    file: str | None = None
    function: str | None = None


def base_name(path: str) -> str:
    return re.split(r"[/\\]", path.strip("\"'` "))[-1]


class Log:
    def __init__(self, text: str) -> None:
        numbered = clean_lines(text)
        self.numbers = [number for number, _ in numbered]  # as an editor counts them
        self._shown = [line[:_LINE_WIDTH] for _, line in numbered]
        self.lines = [line.strip() for line in self._shown]
        self._frame_lines: list[int] = []
        self._frames: list[Place] = []
        for number, line in enumerate(self.lines):
            if line.startswith('File "') and (frame := _FRAME.match(line)):
                self._frame_lines.append(number)
                self._frames.append(Place(base_name(frame[1]), frame[2]))
                self._hide_source(number)

    def __getitem__(self, number: int) -> str:
        return self.lines[number] if 0 <= number < len(self.lines) else ""

    def holding(self, *phrases: str) -> Iterator[int]:
        """The numbers of the first few hundred lines that hold one of `phrases`; a log that long only repeats."""
        pattern = re.compile("|".join(map(re.escape, phrases)))
        hits = (number for number, line in enumerate(self.lines) if pattern.search(line))
        return (number for _, number in zip(range(_MAX_HITS), hits, strict=False))

    def after(self, number: int, count: int) -> list[str]:
        return self.lines[number + 1 : number + 1 + count]

    def frame_before(self, number: int) -> Place:
        position = bisect_right(self._frame_lines, number) - 1
        near = position >= 0 and number - self._frame_lines[position] <= _FRAME_REACH
        return self._frames[position] if near else Place()

    def raised_under(self, number: int, folder: str) -> bool:
        """Whether the frame before line `number` has `folder` in its path."""
        position = bisect_right(self._frame_lines, number) - 1
        return self.frame_before(number).file is not None and folder in self.lines[self._frame_lines[position]]

    def excerpt(self, first: int, last: int) -> str:
        """Lines `first` to `last` as they were shown, without the middle if they are many."""
        if last - first < _EXCERPT_LINES:
            return "\n".join(self._shown[first : last + 1]).strip()
        half = _EXCERPT_LINES // 2
        return "\n".join([*self._shown[first : first + half], "...", *self._shown[last - half : last + 1]]).strip()

    def _hide_source(self, frame: int) -> None:
        """The source under a traceback's frame may well be the statement that spells the message."""
        depth = _indentation(self._shown[frame])
        for number in range(frame + 1, min(frame + _FRAME_REACH, len(self.lines))):
            if _indentation(self._shown[number]) <= depth or self.lines[number].startswith('File "'):
                break
            self.lines[number] = ""


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip())
