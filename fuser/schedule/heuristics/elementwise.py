"""Schedules for segments without reductions."""

from math import gcd, inf

from fuser import tuning
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.index import Expr
from fuser.schedule.accesses import Access
from fuser.schedule.heuristics.chooser import Chooser, divides, either, element_bytes, nominal
from fuser.schedule.kinds import (
    WARP,
    Pointwise,
    Schedule,
    Tiled,
    parts_needed,
    power_of_two_above,
    power_of_two_below,
)


class ElementwiseChooser(Chooser):
    def schedule(self) -> Schedule:
        return self._tiled() or self._pointwise()

    def _pointwise(self) -> Schedule:
        widest = self._widest_along_columns()
        if self._options.vector is None and len(self._accesses) > tuning.MANY_LOADS and self._count < self._busy:
            widest = 1  # while threads are idle, none should wait for so many loads
        jumping = [each for each in self._accesses if any(run.content % widest for run in each.runs)]
        if self._options.vector is None and len(jumping) > tuning.MANY_SHIFTS and self._stored(self._accesses) >= 4:
            widest = 1  # shifting so many vectors into place would take most of the registers
        width = self._odd_run([run for access in self._accesses for run in access.runs], self._columns, widest)
        short = tuning.SHORT_ROW
        runs = [run for each in self._heavy(self._accesses) for run in each.runs]
        if width is None and self._options.vector is None:  # a large operand's runs are too short for that
            if 2 * (dividing := gcd(widest, *(run.content for run in runs))) >= widest and dividing > 1:
                widest = dividing
            elif width := self._odd_run(runs, self._columns, widest, tuning.SHORT_RUN):
                short = tuning.SHORT_RUN
        if update := self._misaligned_update(widest):
            width = min(update.runs, key=lambda run: run.value, default=width)
        vector, unaligned = self._vector(widest, width or self._columns, short)
        chunks = parts_needed(self._column_count, vector)
        block = self._block(min(tuning.USUAL_BLOCK, power_of_two_above(chunks)))
        spare = chunks >= tuning.SPARE_THREADS * self._busy and 2 * vector * self._reach <= tuning.STRIDED_BYTES
        # Operands that each lane looks up by itself are loads enough, and registers enough.
        odd = [[run for run in each.runs if run.content % vector] for each in self._accesses]
        spare = spare and sum(any(width is None or run.value % width.value for run in runs) for runs in odd) < 2
        steps = self._options.steps or (max(2, tuning.STEP_ELEMENTS // vector) if spare else 1)
        steps = min(steps, power_of_two_above(parts_needed(chunks, block)), self._unrolled // vector)
        peeled_for = update.buffer if update and unaligned else None
        return Pointwise(
            vector=vector,
            block=block,
            steps=steps,
            unaligned=unaligned,
            run=width,
            peeled_for=peeled_for,
            stretches=self._stretches(self._columns, 1),
        )

    def _misaligned_update(self, widest: int) -> Access | None:
        """An update whose long runs start inside vectors, as in `x[:, 1:] = y`. Loads can shift, and stores cannot."""
        stores = [each for each in self._heavy(self._accesses) if not each.is_load]
        if not stores or not self._unaligned or any(each.buffer.position is None for each in stores):
            return None
        update = max(stores, key=lambda access: access.buffer.nbytes)
        shortest = widest if self._options.unaligned else tuning.SHORT_ROW
        is_long = all(run.value > shortest and divides(run, self._columns) for run in update.runs)
        return update if update.column_step == 1 and is_long and update.alignment % widest else None

    def _tiled(self) -> Schedule | None:
        """For a transposed operand that is too large to be served from a cache."""
        options = self._options
        turned = [each for each in self._accesses if each.transposed_at and divides(each.transposed_at, self._columns)]
        if not turned:
            return None
        largest = max(turned, key=self._need_for_tiles)
        width = largest.transposed_at
        assert width is not None
        large = largest.buffer.nbytes >= tuning.TILED_BYTES * self._busy
        height = largest.transposed_run or self._columns // width
        loads = [each for each in turned if each.is_load]
        in_order = element_bytes(self._along_columns)
        mostly_loads = in_order > 0 and element_bytes(loads) >= tuning.TURNED_SHARE * in_order
        tall = options.steps or max(self._widest([largest]), 1 if mostly_loads else tuning.TILE_ROWS)
        # Down narrow rows, a thread's tile is one run, too long to store well. A cache serves so few streams of loads.
        narrow = width.value < tuning.SHORT_AXIS and loads == turned
        long_run = tall * width.value * self._stored(self._along_columns) > tuning.STORED_RUN
        if not either(options.tiled, large and not (narrow and long_run)):
            return None
        # A vector that does not divide the width would be stored lane by lane. A short side is taken whole.
        vector = gcd(self._widest(self._along_columns), width.content)
        if self._is_short(width):
            vector = width.value
        elif self._is_short(height):
            tall = height.value
        if tall * vector > self._unrolled:
            tall = power_of_two_below(self._unrolled // vector)
        # A matrix of few rows gets a tile that is wide rather than mostly empty.
        threads_tall = power_of_two_above(parts_needed(nominal(height), tall))
        stored = self._stored(self._along_columns)
        full = vector >= 4 or vector * stored >= VECTOR_BYTES
        least, preferred = tuning.TILE_THREADS if full or mostly_loads else WARP, tuning.SMALL_BLOCK
        if full and nominal(width) > least * vector and _starts_inside_sectors(width, stored):
            # Two tiles then each write a part of one sector, which is slow. Wider tiles have fewer such seams.
            least, preferred = max(least, min(tuning.SEAM_BYTES // (vector * stored), WARP)), tuning.USUAL_BLOCK
        wide = max(least, preferred // threads_tall)
        wide = options.row_threads or min(wide, power_of_two_above(parts_needed(nominal(width), vector)))
        block = self._block(preferred, wide)
        return Tiled(
            vector=vector,
            block=block,
            unaligned=self._unaligned,
            width=width,
            thread_rows=tall,
            threads_wide=min(wide, block),
            stretches=self._stretches(width, block // min(wide, block) * tall),
        )

    def _stretches(self, width: Expr, tall: int) -> int:
        """How many a block's neighbours should be spread over, as it goes along `tall` rows of that width at once.

        One, unless large memory would be read again only after it has left the cache.
        """
        forced, heavy, rows = self._options.interleaved, self._heavy(self._accesses), self._columns.value // width.value
        tall, counts = min(tall, rows), [1]
        gaps = ((1 if each.transposed_at == width else each.column_step) * each.itemsize for each in heavy)
        fetched = sum(min(gap, tuning.SECTOR) for gap in gaps)  # bytes for each element
        for run in (run for each in self._accesses for run in each.returns if forced or self._costs_again(each, run)):
            together = tall if run.value < width.value else 1
            is_late = tuning.CACHE_SHARE * together * nominal(run) * fetched > self._profile.cache_bytes
            is_in_block = width.value <= run.value < tall * width.value
            if either(forced, is_late) and divides(run, self._columns) and not is_in_block:
                counts.append(parts_needed(rows, together) * width.value // run.value)
        return max(counts)

    def _costs_again(self, access: Access, run: Expr) -> bool:
        """Whether fetching its buffer anew for each such run would add much to what the segment moves."""
        fetched = access.buffer.nbytes * parts_needed(self._columns.value, run.value)
        return tuning.GRAIN_SHARE * fetched >= max(each.buffer.nbytes for each in self._accesses)

    def _need_for_tiles(self, access: Access) -> tuple[int, float]:
        """By size, and then by how long a cache would have to keep its neighbours in memory. None gathers stores."""
        assert access.transposed_at is not None
        return access.buffer.nbytes, access.transposed_at.value if access.is_load else inf

    def _is_short(self, side: Expr) -> bool:
        return side.is_constant and side.value < min(tuning.TILED_SIDE, self._unrolled)


def _starts_inside_sectors(width: Expr, itemsize: int) -> bool:
    """Whether some rows do. A changing width shows no factor beyond `VISIBLE_FACTOR`, and with that one is trusted."""
    may_be_rounder = not width.is_constant and width.content % tuning.VISIBLE_FACTOR == 0
    return not may_be_rounder and width.content * itemsize % tuning.SECTOR > 0
