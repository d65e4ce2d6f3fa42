"""nvFuser's asserts and checks, of every era. torch's own C++ ones look the same."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from oracles.failures.failure import CAUSE_CUT_OFF, Failure, cut_off
from oracles.failures.log import Evidence, Log, Place, Sighting, base_name
from oracles.failures.masking import is_generic, mask_condition, stem
from oracles.failures.native import compile_error, cuda_error, diagnostics, mismatch

BANNER = "INTERNAL ASSERT FAILED"
TRAILER = "Exception raised from "
_WRAPPER = "Detected exception while compiling fusion segments in parallel"
_NVRTC = "CUDA NVRTC compile error"
_PLEAS = (
    "please report a bug to PyTorch",
    "please report a bug with repro script to NVFuser at https://github.com/NVIDIA/Fuser/issues",
)

_PLEA = r"(?P<plea>, please report a bug(?: to PyTorch| with repro script to NVFuser at \S*[^\s.])\.?)"
_BANNER = re.compile(rf'{BANNER} at ?\\?"?(?P<path>[^" ][^"]{{0,500}}?)(?:\\?"?:\d+\\?"?|"(?=,|$)){_PLEA}?')
# Titles, pytest's summaries and full disks cut a line anywhere: in these words, in the path, or before the line number.
_CUT_BANNER = re.compile(r"INTERNAL ASSERT(?: [FAILED]{1,6}(?: at?(?: .*)?)?)? ?(?:\.\.\.|\u2026)?`*$")
# The first line of a log that has lost its start.
_HEADLESS_BANNER = re.compile(rf"(?P<path>).*?{_PLEA}")
_TRAILER = re.compile(rf"{TRAILER}(.{{1,200}}?) at (.{{1,500}}?)(?::\d+|$| \()")
_GROUP = re.compile(r"Error from segmentation group (\d{1,9}):")
# What stands before a message on its line: the exception's type, or the wrapper's label.
_LEAD = re.compile(r"(?:Error|Exception|what\(\)|segmentation group \d+):(?: |$)|C\+\+ exception with description \"")
_EXPECTED = re.compile(r"Expected (.{1,1000}?) (?:\.(?: |$)|to be true, but got false(?:\..*|$))")
_BLOCK_END = re.compile(rf"{BANNER} at|{TRAILER}|Error from segmentation group|^Traceback \(|^```")
_UTILITIES = ("as", "valueOrError")  # called from everywhere, so their asserts do not say which caller is wrong
_CHECK_REACH = 30
_REACH = 400
_DISTINCT_CONDITION = 40  # characters; shorter ones, such as `it != map.end()`, recur all over a code base


def read(log: Log) -> Iterator[Sighting]:
    sightings: list[Sighting] = []
    cut_short: list[Sighting] = []
    claimed: set[int] = set()
    headless = None if BANNER in log[0] else _HEADLESS_BANNER.match(log[0])
    for number in chain([0] if headless else [], log.holding("INTERNAL ASSERT")):
        if found := _BANNER.search(log[number]) or (headless if number == 0 else None):
            end = _block_end(log, number)
            claimed.update((number, end))
            failure = _assert(log, number, found, end)
            whole = found["plea"] is not None or found.end() < len(log[number]) or _EXPECTED.match(log[number + 1])
            sighting = Sighting(Evidence.FIRM if whole else Evidence.LIKELY, number, failure)
            if failure.symptom.endswith(CAUSE_CUT_OFF):
                cut_short.append(sighting._replace(evidence=Evidence.LIKELY))
            else:
                sightings.append(sighting)
        elif _CUT_BANNER.search(log[number]):
            claimed.add(number)
            evidence = Evidence.LIKELY if _LEAD.search(log[number]) else Evidence.FRAGMENT  # else it may be a title
            cut_short.append(Sighting(evidence, number, cut_off("internal-assert", log.excerpt(number - 4, number))))
    for number in log.holding(TRAILER, "to be true, but got false", "Error from segmentation group"):
        if (start := _check_start(log, number, claimed)) is not None:
            end = start if TRAILER in log[start] else _block_end(log, start)
            claimed.update((start, end))
            sightings.append(Sighting(Evidence.FIRM, start, _check(log, start, end)))
    yield from _in_group_order(log, sorted(sightings, key=lambda sighting: sighting.line))
    yield from () if sightings else cut_short


def _block_end(log: Log, start: int) -> int:
    """The line of the trailer, or of whatever comes in its place. Kernel source may lie between."""
    if TRAILER in log[start]:
        return start
    later = islice(log.following(start + 1, BANNER, TRAILER, "Error from segm", "Traceback (", "```"), _REACH)
    end = next((number for number in later if _BLOCK_END.search(log[number])), None)
    return end if end is not None and TRAILER in log[end] else (end or len(log)) - 1


def _assert(log: Log, start: int, banner: re.Match[str], end: int) -> Failure:
    line = log[start]
    condition = _LEAD.split(line[: banner.start()])[-1].strip(" `")
    place = _place(log[end])
    place = place._replace(file=base_name(banner["path"]) or place.file)
    rest = line[banner.start("plea") if banner["plea"] else banner.end() :].strip(",.\u2026 ")
    says_nothing = not (condition or rest or TRAILER in log[end] or _EXPECTED.match(log[start + 1]))
    if says_nothing or (rest and any(plea.startswith(rest) and plea != rest for plea in _PLEAS)):
        symptom = f"internal-assert: in {place.file}, {CAUSE_CUT_OFF}"
        return Failure("internal-assert", symptom, condition or line, line, *place, names_cause=False)
    return _failure("internal-assert", log, start, end, condition, line[banner.end() :].lstrip(",. "), place)


def _check_start(log: Log, number: int, claimed: set[int]) -> int | None:
    """Where the message of a check without a banner begins, if line `number` belongs to one."""
    if number in claimed or BANNER in log[number]:
        return None
    if not log[number].startswith(TRAILER):
        message = _LEAD.split(log[number], maxsplit=1)[-1].strip()
        return None if BANNER.startswith(message) or message.startswith("Error from segmentation group") else number
    for start in range(number - 1, max(number - _CHECK_REACH, -1), -1):
        if start in claimed or _BLOCK_END.search(log[start]):
            break
        if _LEAD.search(log[start]):
            return start
    # With nothing to mark its start, it is a message pasted alone; or else the trailer of an earlier wrapper.
    return None if claimed else next((start for start in (number - 1, number - 2) if log[start]), number)


def _check(log: Log, start: int, end: int) -> Failure:
    message = _LEAD.split(log[start], maxsplit=1)[-1]
    place = _place(log[end])
    failure = _failure("rejected", log, start, end, "", message, place)
    if failure.kind == "rejected" and place.file is None and is_generic(bare := stem(message)):
        return replace(failure, kind="exception", symptom=f"exception: {bare}", names_cause=False)
    return failure


def _place(line: str) -> Place:
    found = _TRAILER.search(line)
    return Place(base_name(found[2]), found[1]) if found else Place()


def _failure(kind: str, log: Log, start: int, end: int, condition: str, message: str, place: Place) -> Failure:
    closed = TRAILER in log[end]
    following = [line for line in log.between(start + 1, min(end - closed, start + 5)) if line]
    message = message.partition(TRAILER)[0].strip(" `")
    nvrtc = next((number for number in islice(log.following(start, _NVRTC), 1) if number <= end), None)
    text = log.excerpt(start, end if closed else (nvrtc + 8 if nvrtc else start + 1))

    if not message and following and (closed or _EXPECTED.match(following[0]) or mismatch(following[0], text)):
        message = following.pop(0)
    if expected := _EXPECTED.match(message):
        condition, message = expected[1], message[expected.end() :].strip()
        if not message and following and (closed or mismatch(following[0], text)):
            message = following.pop(0)

    wrapped = cuda_error(message, text) or mismatch(message, text)
    if nvrtc is not None:
        wrapped = compile_error(diagnostics(log, nvrtc), text)
    if wrapped is not None:
        return replace(wrapped, file=place.file, function=place.function)
    if message.startswith(_WRAPPER) or (message.startswith("Detected exception") and _WRAPPER.startswith(message)):
        return Failure(
            kind, f"{kind}: parallel compile failed, {CAUSE_CUT_OFF}", message, text, *place, names_cause=False
        )
    symptom, shared = f"{kind}: {_summary(condition, message, place)}", place.function in _UTILITIES
    return Failure(kind, symptom, message or condition, text, *place, names_cause=not shared)


def _summary(condition: str, message: str, place: Place) -> str:
    """The stem alone where it will do: files move, functions are renamed, and many reports omit them."""
    summary = stem(message)
    if not is_generic(summary):
        return summary
    condition = mask_condition(condition)
    parts = [part for part in (summary, "" if is_generic(condition) else condition) if part.strip("_ ")]
    where = place.file if place.function in (None, "operator()") else place.function
    if len(condition) < _DISTINCT_CONDITION and where:
        return f"{': '.join(parts) or 'no message'} in {where}"
    return ": ".join(parts) or "no message"


def _in_group_order(log: Log, sightings: list[Sighting]) -> Iterator[Sighting]:
    """Threads report in any order, so the causes under one wrapper take their places by group number."""
    run: list[tuple[int, Sighting]] = []
    wrappers = iter(list(log.holding(_WRAPPER)))
    wrapper = next(wrappers, None)
    for sighting in (*sightings, None):
        group = sighting and _GROUP.search(log[sighting.line])
        fresh = False
        while sighting and wrapper is not None and wrapper <= sighting.line:
            wrapper, fresh = next(wrappers, None), True
        if fresh or not group:
            ordered = sorted(run, key=lambda pair: pair[0])
            yield from (cause._replace(line=slot.line) for (_, cause), (_, slot) in zip(ordered, run, strict=True))
            run = []
        if sighting and group:
            run.append((int(group[1]), sighting))
        elif sighting:
            yield sighting
