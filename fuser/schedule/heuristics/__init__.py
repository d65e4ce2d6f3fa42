"""Ranks schedules for a segment from its sizes, its memory accesses and the device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fuser import tuning
from fuser.lower.graph import LibraryResult, Prim
from fuser.options import BLOCK_SIZES, ROW_THREADS, STEP_COUNTS, VECTOR_WIDTHS, DeviceProfile, Options
from fuser.schedule.accesses import Access, find_accesses
from fuser.schedule.code_size import most_unrolled
from fuser.schedule.heuristics.elementwise import ElementwiseChooser
from fuser.schedule.heuristics.inner import InnerChooser
from fuser.schedule.heuristics.outer import OuterChooser
from fuser.schedule.kinds import ByRows, Pointwise, Schedule
from fuser.schedule.members import Segment
from fuser.schedule.stages import Stage


def candidates(
    segment: Segment, staged: Mapping[Prim, Stage], profile: DeviceProfile, options: Options
) -> Iterator[Schedule]:
    """Distinct schedules, the best guess first. Each of the rest is what that becomes with one more choice forced.

    A library call has none.
    """
    if isinstance(segment.first.prim, LibraryResult):
        return
    accesses, scalars = find_accesses(segment, staged)
    unrolled = most_unrolled(scalars)
    seen = [_choose(segment, accesses, unrolled, profile, options)]
    yield seen[0]
    for name, value in _other_choices(seen[0]):
        if getattr(options, name) is None:
            other = _choose(segment, accesses, unrolled, profile, replace(options, **{name: value}))
            if other not in seen:
                seen.append(other)
                yield other


def worth_timing(
    segments: Sequence[Segment], ranked: Callable[[Segment], Iterator[Schedule]], profile: DeviceProfile
) -> dict[int, tuple[str, ...]]:
    """The candidates of the largest segments, by each one's number."""
    sizes = {number: each.largest for number, each in enumerate(segments)}
    largest = sorted((number for number in sizes if profile.is_large(sizes[number])), key=lambda number: -sizes[number])
    return {number: tuple(map(str, ranked(segments[number]))) for number in largest[: tuning.TUNED_SEGMENTS]}


def _other_choices(best: Schedule) -> Iterator[tuple[str, Any]]:
    """Of `Options`. Those that tend to matter most come first, and of each the nearest values."""

    def near(name: str, values: tuple[int, ...], chosen: int) -> list[tuple[str, int]]:
        return [(name, value) for value in values if chosen <= 2 * value <= 4 * chosen]

    if isinstance(best, ByRows):
        yield from near("row_threads", ROW_THREADS, best.row_threads)
        yield from ((name, value) for name in ("shared", "fitted", "persistent") for value in (True, False))
        yield from (("reduction", kind) for kind in ("inner", "outer"))
    else:
        yield from (("steps", value) for value in STEP_COUNTS)
        yield "interleaved", False
    yield from (("tiled", value) for value in (True, False))
    yield from near("block", BLOCK_SIZES, best.block)
    yield from near("vector", VECTOR_WIDTHS, best.vector)
    if isinstance(best, Pointwise):
        yield "vector", 1  # for stores with gaps, which no vector fills


def _row_bytes(accesses: list[Access]) -> int:
    return sum(each.columns * each.itemsize for each in accesses)


def _choose(
    segment: Segment, accesses: list[Access], unrolled: int, profile: DeviceProfile, options: Options
) -> Schedule:
    known = (segment, accesses, unrolled, profile, options)
    if not segment.reductions and not segment.scans:
        return ElementwiseChooser(*known).schedule()
    # Of the two kinds, take the one that reads more of memory in order.
    along_rows = [each for each in accesses if 0 < each.row_step < min(each.column_step, tuning.LONGEST_STRIDE + 1)]
    along_columns = [each for each in accesses if 0 < each.column_step <= min(each.row_step, tuning.LONGEST_STRIDE)]
    kind = options.reduction or ("outer" if _row_bytes(along_rows) > _row_bytes(along_columns) else "inner")
    inner, outer = InnerChooser(*known), OuterChooser(*known)
    if segment.scans:
        return (outer.scan() if kind == "outer" else None) or inner.scan()
    if segment.band is not None:
        return inner.schedule()
    across = outer.in_tiles(along_rows, along_columns) if options.reduction != "inner" else None
    if across is None and kind == "outer":
        across = outer.schedule(along_rows)
    if across is None or (outer.idles(across) and not (options.reduction or options.tiled)):
        return inner.schedule()
    return across
