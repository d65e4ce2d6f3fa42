"""Schedules in which adjacent threads sit on adjacent rows."""

from dataclasses import replace
from math import gcd

from fuser import tuning
from fuser.lower.access import VECTOR_BYTES
from fuser.options import VECTOR_WIDTHS
from fuser.schedule.accesses import Access
from fuser.schedule.heuristics.chooser import Chooser, either
from fuser.schedule.kinds import (
    WARP,
    Outer,
    Schedule,
    parts_needed,
    power_of_two_above,
    power_of_two_below,
    steps_in_registers,
)


def _rows_in_a_run(row_bytes: int) -> int:
    """The adjacent short rows that one thread may store."""
    return power_of_two_below(max(tuning.STORED_RUN // row_bytes, 1))


class OuterChooser(Chooser):
    def schedule(self, along_rows: list[Access]) -> Outer:
        options, profile, columns = self._options, self._profile, self._column_count
        widest, runs = self._widest(along_rows), [run for access in along_rows for run in access.row_runs]
        if (spacing := self._stored_spacing()) and not options.vector:
            widest = min(widest, power_of_two_below(max(VECTOR_BYTES // spacing, 1)))
        if self._stored(along_rows) and not (options.vector or options.unaligned):
            widest = gcd(widest, self._rows.content, *(run.content for run in runs))  # no store is shifted into place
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
        blocks = profile.multiprocessors * (tuning.OUTER_WAVES if self._unrolled <= tuning.COSTLY_UNROLLED else 1)
        fewest = min(least // vector_bytes, tuning.SECTOR_THREADS)
        while neighbours > max(1, fewest, slots // blocks) and columns > tuning.SHORT_COLUMN:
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

    def _stored_spacing(self) -> int:
        """The most bytes from one row's element to the next one's, in a large store that runs across the rows; or 0."""
        stores = (each for each in self._heavy(self._accesses) if not each.is_load)
        across = (each for each in stores if each.row_step <= (1 if each.column_step else tuning.SHORT_STRIDE))
        return max((each.row_step * each.itemsize for each in across), default=0)

    def idles(self, schedule: Outer) -> bool:
        """Whether a few blocks would work through long rows that were not cut, which clusters can still spread."""
        blocks = parts_needed(parts_needed(self._row_count, schedule.vector) * schedule.row_threads, schedule.block)
        few = tuning.IDLE_SHARE * blocks < self._profile.multiprocessors
        return few and self._count > tuning.IDLE_BLOCKS * blocks * self._profile.block_elements

    def in_tiles(self, along_rows: list[Access], along_columns: list[Access]) -> Outer | None:
        """Each thread takes several columns of several rows, where vectors along the rows alone would not do."""
        options, profile = self._options, self._profile
        if not either(options.tiled, profile.is_large(self._count) and options.reduction is None):
            return None
        width = self._columns.value
        if self._columns.is_constant and width <= min(tuning.SHORT_AXIS, self._held) and not along_rows:
            return self._of_whole_rows(along_columns)
        loads = [access for access in self._accesses if access.is_load]
        # All pairs of two small operands: a tile uses each element that it loads several times.
        pairs = (
            not any(access.streams for access in self._accesses)
            and any(access.column_step for access in loads)
            and self._rows.value >= tuning.TILED_ROWS * profile.multiprocessors
        )
        torn = bool(self._heavy(along_rows) and self._heavy(along_columns))
        # A tile's narrower vector lets it hold columns that would otherwise be read again.
        again = self._passes_again()
        rereads = again and bool(along_rows) and not along_columns and not self.schedule(along_rows).persistent
        if not (torn or pairs or rereads or options.tiled):
            return None
        column_runs = (run.content for access in along_columns for run in access.runs)
        depth = min(self._widest(along_columns or loads), max(self._unrolled // tuning.TILE_ROWS, 1))
        depth = gcd(depth, self._columns.content, *column_runs)
        row_runs = (run.content for access in along_rows for run in access.row_runs)
        vector = options.vector or min(self._widest(along_rows or loads), tuning.TILE_ELEMENTS // depth)
        if width <= tuning.SHORT_AXIS and (stored := self._stored(along_columns)) and not options.vector:
            vector = min(vector, _rows_in_a_run(width * stored))
        vector = gcd(min(vector, self._unrolled // depth), self._rows.content, *row_runs)
        chunks, slots = parts_needed(self._column_count, depth), parts_needed(self._row_count, vector)
        neighbours = min(max(tuning.TILE_THREADS, WARP // vector // 2), power_of_two_above(slots))
        threads = min(power_of_two_above(parts_needed(chunks, 2)), tuning.ROOMY_BLOCK // neighbours)
        while not again and threads > WARP // neighbours and slots * threads > tuning.OUTER_WAVES * self._busy:
            threads //= 2
        threads = min(options.row_threads or threads, profile.max_block)
        block = self._block(max(threads * neighbours, tuning.SMALL_BLOCK), threads)
        held = steps_in_registers(self._columns, threads, width // depth) * vector * depth
        persistent = again and held * max(sum(access.streams for access in loads), 1) <= self._held
        if not (torn or pairs or options.tiled or (persistent and vector * depth == tuning.TILE_ELEMENTS)):
            return None
        unroll = min(2, self._unrolled // (vector * depth))
        return Outer(vector=vector, block=block, row_threads=threads, depth=depth, persistent=persistent, unroll=unroll)

    def _of_whole_rows(self, along_columns: list[Access]) -> Outer | None:
        """A thread takes as many short rows as make whole vectors, unless it would then store too long a run."""
        width = self._columns.value
        row_bytes = width * min((access.itemsize for access in along_columns), default=4)
        vector = max(
            VECTOR_BYTES // gcd(row_bytes, VECTOR_BYTES), power_of_two_above(parts_needed(tuning.ROW_BYTES, row_bytes))
        )
        if (stored := width * self._stored(along_columns)) and not self._options.tiled:
            if stored > tuning.STORED_RUN:
                return None
            vector = min(vector, _rows_in_a_run(stored))
        vector = min(self._options.vector or vector, VECTOR_WIDTHS[-1], power_of_two_below(self._held // width))
        return Outer(
            vector=vector,
            block=self._block(tuning.SMALL_BLOCK),
            row_threads=1,
            depth=width,
            persistent=True,
            unaligned=self._unaligned,
        )

    def scan(self) -> Schedule | None:
        """A scan is one pass in order, so a row gets one thread; that takes rows enough."""
        if self._options.reduction or tuning.SCAN_ROWS * self._rows.value >= min(self._busy, self._columns.value):
            return self._plain(1, self._small_block(self._rows.value), 1)
        return None

    def _plain(self, vector: int, block: int, threads: int) -> Outer:
        unroll = min(tuning.OUTER_UNROLL, self._unrolled // vector)
        return Outer(vector=vector, block=block, row_threads=threads, unroll=unroll)
