"""A log as its readers see it: clean lines, each of which knows the Python frame printed last before it.

A log may have millions of lines, of which few matter. So it is searched in blocks, and a line is cleaned when read.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate, islice
from typing import NamedTuple

from oracles.failures.failure import Failure
from oracles.failures.saved_text import CONTINUED, clean_blocks, clean_line

_FRAME = re.compile(r'File "([^"]{1,500})", line \d+(?:, in (\S+))?')
_FRAME_REACH = 8
_EXCERPT_LINES = 40
_LINE_WIDTH = 8000
# A log that says one thing more often only repeats itself. Its end is read too, as that is where a run fails.
_FIRST_HITS, _LAST_HITS = 500, 20
_EFFORT = 2_000_000  # characters that a reader may look at for the first hits of a search; a line costs 20 more
_SEARCH_BLOCKS = 200  # how far `following` looks: over 3 MB


class Evidence(IntEnum):
    """How sure it is that a line reports the failure, and is no title, side effect or talk about one."""

    FIRM = 0
    LIKELY = 1
    HEARSAY = 2
    FRAGMENT = 3  # how some failure starts, and no more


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
        self._blocks = list(clean_blocks(text))
        self._starts = [0, *accumulate(block.count("\n") + 1 for block in self._blocks)]
        self._continued = [0, *accumulate(block.count(CONTINUED) for block in self._blocks)]
        self._effort = 0
        self._split = lru_cache(maxsize=8)(lambda index: self._blocks[index].split("\n"))
        self._shown = lru_cache(maxsize=2048)(self._clean)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int) -> str:
        """Empty for the source under a traceback's frame, which may well be the statement that spells the message."""
        shown = self._shown(number)
        self._effort += 20 + len(shown)
        line, depth = shown.lstrip(), _indentation(shown)
        for earlier in () if line.startswith('File "') else range(number - 1, number - _FRAME_REACH, -1):
            if depth == 0:
                break
            above = self._shown(earlier)
            if above.lstrip().startswith('File "'):
                return "" if _indentation(above) < depth and _FRAME.match(above.lstrip()) else line
            depth = min(depth, _indentation(above))
        return line

    def editor_line(self, number: int) -> int:
        index = self._block_of(number)
        continued = self._continued[index]
        if self._continued[index + 1] > continued:
            continued += "".join(self._split(index)[: number - self._starts[index] + 1]).count(CONTINUED)
        return number + 1 - continued

    def holding(self, *phrases: str) -> Iterator[int]:
        """The numbers of the lines that hold one of `phrases`, in order: of each phrase, the first and the last."""
        first: set[int] = set()
        last: set[int] = set()
        for phrase in phrases:
            hits = list(islice(self._hits(phrase, range(len(self._blocks))), _FIRST_HITS))
            first.update(hits)
            if len(hits) == _FIRST_HITS:
                hits = sorted(islice(self._hits(phrase, range(len(self._blocks))[::-1], backwards=True), _LAST_HITS))
            last.update(hits[-_LAST_HITS:])
        start = self._effort
        for number in sorted(first | last):
            if (number in last or self._effort - start < _EFFORT) and any(phrase in self[number] for phrase in phrases):
                yield number

    def following(self, start: int, *phrases: str) -> Iterator[int]:
        """The lines from `start` on that may hold one of `phrases`, as far as a kernel's source could reach."""
        for index in range(self._block_of(start), len(self._blocks))[:_SEARCH_BLOCKS]:
            self._effort += len(self._blocks[index]) // 100
            hits = {number for phrase in phrases for number in self._hits(phrase, [index])}
            self._effort += len(hits)
            yield from sorted(number for number in hits if number >= start)

    def between(self, first: int, last: int) -> list[str]:
        return [self[number] for number in range(max(first, 0), min(last + 1, len(self)))]

    def after(self, number: int, count: int) -> list[str]:
        return self.between(number + 1, number + count)

    def frame_before(self, number: int) -> Place:
        frame = self._frame(number)
        return Place(base_name(frame[1]), frame[2]) if frame else Place()

    def raised_under(self, number: int, folder: str) -> bool:
        """Whether the frame before line `number` has `folder` in its path."""
        return (frame := self._frame(number)) is not None and folder in frame[1]

    def excerpt(self, first: int, last: int) -> str:
        """Lines `first` to `last` as they were shown, without the middle if they are many."""
        if last - first < _EXCERPT_LINES:
            return "\n".join(map(self._shown, range(first, last + 1))).strip()
        half = _EXCERPT_LINES // 2
        head, tail = map(self._shown, range(first, first + half)), map(self._shown, range(last - half, last + 1))
        return "\n".join([*head, "...", *tail]).strip()

    def _frame(self, number: int) -> re.Match[str] | None:
        lines = (self._shown(earlier).lstrip() for earlier in range(number, number - _FRAME_REACH - 1, -1))
        return next(filter(None, map(_FRAME.match, lines)), None)

    def _block_of(self, number: int) -> int:
        return bisect_right(self._starts, number) - 1

    def _clean(self, number: int) -> str:
        if not 0 <= number < len(self):
            return ""
        index = self._block_of(number)
        line = self._split(index)[number - self._starts[index]][: 2 * _LINE_WIDTH]
        self._effort += len(line)
        return clean_line(line)[:_LINE_WIDTH]

    def _hits(self, phrase: str, indices: Iterable[int], backwards: bool = False) -> Iterator[int]:
        for index in indices:
            block, found = self._blocks[index], []
            number, start = self._starts[index], 0
            while (at := block.find(phrase, start)) >= 0:
                number += block.count("\n", start, at)
                found.append(number)
                if (start := block.find("\n", at)) < 0:
                    break
            yield from reversed(found) if backwards else found


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip())
