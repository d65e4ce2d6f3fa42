"""What every heuristic knows of a segment, and the choices that they share."""

from math import gcd
from typing import TypeVar

from fuser import tuning
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.index import Expr
from fuser.options import VECTOR_WIDTHS, DeviceProfile, Options
from fuser.schedule.accesses import Access
from fuser.schedule.kinds import WARP, parts_needed, power_of_two_above, power_of_two_below
from fuser.schedule.members import Segment

_Choice = TypeVar("_Choice")


def either(forced: _Choice | None, chosen: _Choice) -> _Choice:
    return chosen if forced is None else forced


def nominal(extent: Expr) -> int:
    """The size to choose for. One that changes between calls stands for a whole range, which then shares a kernel."""
    if extent.is_constant:
        return extent.value
    ranges = parts_needed(max(extent.value - 1, 1).bit_length(), tuning.RANGE_BITS)
    return 1 << tuning.RANGE_BITS * ranges - 1  # as if half full


def divides(part: Expr, whole: Expr) -> bool:
    return 1 < part.value < whole.value and whole.value % part.value == 0


def element_bytes(accesses: list[Access]) -> int:
    return sum(access.itemsize for access in accesses)


class Chooser:
    def __init__(
        self, segment: Segment, accesses: list[Access], unrolled: int, profile: DeviceProfile, options: Options
    ) -> None:
        self._unrolled = unrolled  # the most elements in straight code, whatever is forced; a row's edges come on top
        words = max((each.itemsize // 4 for each in accesses if each.is_load and each.streams), default=1)
        self._held = min(max(profile.row_registers // max(words, 1), 1), unrolled)
        self._segment, self._accesses, self._profile, self._options = segment, accesses, profile, options
        self._rows = segment.rows
        self._columns = max((member.columns for member in segment.members.values()), key=lambda extent: extent.value)
        self._busy = profile.multiprocessors * tuning.BUSY_THREADS
        self._row_count, self._column_count = nominal(self._rows), nominal(self._columns)
        count = self._count = self._row_count * self._column_count
        self._unaligned = either(options.unaligned, count >= self._busy)
        self._tiny = count <= min(tuning.TINY_SEGMENT, profile.max_block) and not options.unaligned
        self._along_columns = [access for access in accesses if access.column_step == 1]
        self._most_lanes = min([VECTOR_WIDTHS[-1], *(access.most_lanes for access in accesses)])
        self._strided = [each for each in accesses if each.is_load and 1 < each.column_step <= tuning.LONGEST_STRIDE]
        self._reach = max((each.column_step * each.itemsize for each in self._strided), default=1)  # bytes a column

    def _widest(self, accesses: list[Access]) -> int:
        narrowest = min((access.itemsize for access in accesses), default=VECTOR_BYTES)
        # A store goes straight to the last cache, so those of adjacent threads should fill whole sectors.
        widest = min(self._most_lanes, VECTOR_BYTES // max(narrowest, self._stored(accesses)))
        return min(self._options.vector or (1 if self._tiny else widest), self._unrolled)

    def _stored(self, accesses: list[Access]) -> int:
        """The bytes of the widest element among their large stores, or 0."""
        return max((each.itemsize for each in self._heavy(accesses) if not each.is_load), default=0)

    def _heavy(self, accesses: list[Access]) -> list[Access]:
        """Those whose buffers are too large, beside the segment's largest, to be served by a cache.

        No cache gathers stores, so there it is the elements that count, however narrow.
        """
        largest = max(self._accesses, key=lambda access: access.buffer.nbytes, default=None)
        most, size = (largest.buffer.nbytes, largest.itemsize) if largest else (0, 1)
        weights = (each.buffer.nbytes * (1 if each.is_load else max(size // each.itemsize, 1)) for each in accesses)
        return [each for each, weight in zip(accesses, weights, strict=True) if tuning.GRAIN_SHARE * weight >= most]

    def _widest_along_columns(self) -> int:
        """Loads that step by a few elements take whole vectors too, but so many more bytes."""
        widest = self._widest(self._along_columns or self._strided)
        return (
            widest
            if self._options.vector
            else min(widest, power_of_two_below(max(tuning.STRIDED_BYTES // self._reach, 2)))
        )

    def _vector(self, widest: int, extent: Expr, short: int = tuning.SHORT_ROW) -> tuple[int, bool]:
        """The width to use along an extent, and whether it may be unaligned."""
        if extent.content % widest == 0:
            return widest, self._unaligned
        if self._unaligned and extent.value > (widest - 1 if self._options.unaligned else short):
            return widest, True
        return gcd(widest, extent.content), False

    def _block(self, chosen: int, least: int = WARP) -> int:
        return min(max(self._options.block or chosen, least, WARP), self._profile.max_block)

    def _small_block(self, threads: int, row_threads: int = WARP) -> int:
        """For that many threads in all."""
        return self._block(min(tuning.SMALL_BLOCK, power_of_two_above(threads)), row_threads)

    def _odd_run(self, runs: list[Expr], whole: Expr, widest: int, short: int = tuning.SHORT_ROW) -> Expr | None:
        """Where an operand jumps at odd intervals, the interval at which to start vectors afresh, if that pays."""
        odd = [run for run in runs if run.content % widest and divides(run, whole)]
        shortest = min(odd, key=lambda run: run.value, default=None)
        return shortest if shortest is not None and self._vector(widest, shortest, short)[1] else None

    def _passes_again(self) -> bool:
        members = self._segment.members.values()
        again = any(read.stage.reduction and each.columns.value > 1 for each in members for read in each.reads)
        return either(self._options.persistent, again)
