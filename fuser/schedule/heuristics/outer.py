"""Schedules in which adjacent threads sit on adjacent rows."""

from dataclasses import replace
from math import gcd

from fuser import tuning
from fuser.schedule.accesses import Access
from fuser.schedule.heuristics.chooser import Chooser
from fuser.schedule.kinds import (
    WARP,
    Outer,
    Schedule,
    parts_needed,
    power_of_two_above,
    steps_in_registers,
)


class OuterChooser(Chooser):
    def schedule(self, along_rows: list[Access]) -> Schedule:
        options, profile, columns = self._options, self._profile, self._column_count
        widest, runs = self._widest(along_rows), [run for access in along_rows for run in access.row_runs]
        width = self._odd_run(runs, self._rows, widest)
        if width is None and options.vector is None:
            widest = gcd(widest, *(run.content for run in runs))
        # Shifting vectors into place is slower than more threads are, while the device has threads to spare.
        free = not options.vector and not options.unaligned
        while free and self._rows.content % widest and self._count < tuning.OUTER_WAVES * widest * self._busy:
            widest //= 2
        vector, unaligned = self._vector(widest, width or self._rows)
        slots = parts_needed(self._row_count, vector)
        vector_bytes = vector * min((access.itemsize for access in along_rows), default=4)
        # A block reads two cache lines of each column; or as little as a sector, if there would be too few blocks.
        neighbours = min(WARP, tuning.COLUMN_BYTES // vector_bytes, power_of_two_above(slots))
        least = tuning.SECTOR if self._count > self._busy else tuning.SMALL_READ
        while (
            neighbours > max(1, least // vector_bytes, slots // profile.multiprocessors)
            and columns > tuning.SHORT_COLUMN
        ):
            neighbours //= 2
        plenty = slots >= tuning.OUTER_WAVES * neighbours * profile.multiprocessors
        roomy = tuning.USUAL_BLOCK if plenty else tuning.ROOMY_BLOCK
        threads = min(power_of_two_above(parts_needed(columns, tuning.THREAD_COLUMNS)), max(1, roomy // neighbours))
        # A nominal count of rows may be twice the real one, and too many threads cost less than too few.
        while threads > 1 and slots * threads > (1 if self._rows.is_constant else 2) * tuning.OUTER_WAVES * self._busy:
            threads //= 2
        threads = min(options.row_threads or threads, profile.max_block)
        smallest = (
            tuning.USUAL_BLOCK
            if slots * threads >= self._busy
            else min(tuning.SMALL_BLOCK, power_of_two_above(slots * threads))
        )
        block = self._block(max(threads * neighbours, smallest), threads)
        persistent = (
            self._passes_again()
            and steps_in_registers(self._columns, threads, self._columns.value) * vector <= self._held
        )
        return replace(self._plain(vector, block, threads), persistent=persistent, unaligned=unaligned, run=width)

    def scan(self) -> Schedule | None:
        """A scan is one pass in order, so a row gets one thread; that takes rows enough."""
        if self._options.reduction or tuning.SCAN_ROWS * self._rows.value >= min(self._busy, self._columns.value):
            return self._plain(1, self._small_block(self._rows.value), 1)
        return None

    def _plain(self, vector: int, block: int, threads: int) -> Outer:
        unroll = min(tuning.OUTER_UNROLL, self._unrolled // vector)
        return Outer(vector=vector, block=block, row_threads=threads, unroll=unroll)
