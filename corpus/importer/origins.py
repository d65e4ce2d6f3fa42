"""What a report says around its scripts: which failure goes with each, and on which versions."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from corpus.importer.lines import Line
from oracles.failures import Failure, classify_text
from oracles.failures.classify import sightings
from oracles.failures.log import Evidence

_VERSION = re.compile(r"# *(torch|cuda|nvfuser) version: *(\S{1,100})|# +0: (\S.{0,100})")


def failures_of(text: str, starts: Sequence[int]) -> list[Failure | None]:
    """For each script, by the line where it starts: the new failure just before it, else the first after it.

    A script with neither, such as a smaller one posted later, gets the report's first.
    """
    first = classify_text(text)
    if len(starts) == 1:
        return [first]
    gaps: list[list[Failure]] = [[] for _ in range(len(starts) + 1)]
    levels: dict[int, Evidence] = {}
    for evidence, line, failure in sightings(text):
        gap = bisect_left(starts, line)
        if levels.setdefault(gap, evidence) is evidence and evidence < Evidence.HEARSAY:
            gaps[gap].append(failure)
    found: list[Failure | None] = []
    for before, after in pairwise(gaps):
        previous = found[-1].symptom if found and found[-1] else None
        fresh = [failure for failure in before if failure.symptom != previous]
        found.append(next(iter([*(fresh[-1:] if found else fresh[:1]), *after[:1], *before[-1:]]), first))
    return found


def environments(lines: Sequence[Line], starts: Sequence[int]) -> list[dict[str, str]]:
    """From the comments that nvFuser prints above a script."""
    found: list[dict[str, str]] = [{} for _ in range(len(starts) + 1)]
    for line in lines:
        if match := _VERSION.fullmatch(line.text):
            found[bisect_left(starts, line.number)][match[1] or "gpu"] = match[2] or match[3]
    return found[:-1]
