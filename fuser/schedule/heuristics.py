"""Picks a schedule for a segment from its sizes, its memory accesses and the device."""

from collections.abc import Mapping
from dataclasses import replace
from math import gcd
from typing import TypeVar

from fuser.lower.access import VECTOR_BYTES
from fuser.lower.graph import Prim, Scan, TorchResult
from fuser.lower.index import ONE, Expr
from fuser.options import VECTOR_WIDTHS, DeviceProfile, Options
from fuser.schedule.accesses import Access, find_accesses
from fuser.schedule.kinds import (
    MOST_FITTED_THREADS,
    WARP,
    Schedule,
    parts_needed,
    power_of_two_above,
    steps_in_registers,
)
from fuser.schedule.segments import Segment
from fuser.schedule.stages import Stage

_Choice = TypeVar("_Choice")

# Threads that keep one multiprocessor's memory pipeline busy.
_BUSY_THREADS = 1024
# Two blocks of this size fit a multiprocessor with 64 registers a thread, so one loads while the other computes.
_ROOMY_BLOCK = 512
_ROOMY_BYTES = 160  # of those registers, for what a thread holds
# What a thread loads ahead: enough to hide the latency of memory, and to spread the cost of combining threads.
_THREAD_BYTES = 64
# A row up to this long wastes too many lanes on its ends to be worth vectors that do not divide it.
_SHORT_ROW = 256
_REGISTER_FILE = 256 * 1024  # bytes in one multiprocessor
_SECTOR = 32  # the least that memory moves at once, in bytes


def choose_schedule(
    segment: Segment, staged: Mapping[Prim, Stage], profile: DeviceProfile, options: Options
) -> Schedule:
    if isinstance(segment.first.prim, TorchResult):
        return Schedule("pointwise", 1, WARP)  # unused
    return _Chooser(segment, find_accesses(segment, staged), profile, options).schedule()


def _either(forced: _Choice | None, chosen: _Choice) -> _Choice:
    return chosen if forced is None else forced


def _nominal(extent: Expr) -> int:
    """The size to choose for. One that changes between calls stands for a whole range, which then shares a kernel."""
    if extent.is_constant:
        return extent.value
    # The ranges end at powers of 16, and each is planned for as if half full.
    return 1 << 4 * parts_needed(max(extent.value - 1, 1).bit_length(), 4) - 1


class _Chooser:
    def __init__(self, segment: Segment, accesses: list[Access], profile: DeviceProfile, options: Options) -> None:
        self._segment, self._accesses, self._profile, self._options = segment, accesses, profile, options
        self._rows = segment.rows
        self._columns = max((member.columns for member in segment.members.values()), key=lambda extent: extent.value)
        self._busy = profile.multiprocessors * _BUSY_THREADS
        self._row_count, self._column_count = _nominal(self._rows), _nominal(self._columns)
        count = self._count = self._row_count * self._column_count
        self._unaligned = _either(options.unaligned, count >= self._busy)
        # While one block has a thread for each element, that is as fast as any vector, and compiles sooner.
        self._tiny = count <= min(256, profile.max_block) and not options.unaligned
        self._along_columns = [access for access in accesses if access.column_step == 1]

    def schedule(self) -> Schedule:
        scans = isinstance(self._segment.first.prim, Scan)
        if not self._segment.reductions and not scans:
            return self._tiled() or self._pointwise()
        along_rows = [access for access in self._accesses if access.row_step == 1 and access.column_step > 1]
        streamed = [access for access in self._along_columns if access.row_step]
        kind = self._options.reduction or ("outer" if _bytes(along_rows) > _bytes(streamed) else "inner")
        if scans:
            return self._scan(kind == "outer")
        return self._outer(along_rows) if kind == "outer" and self._segment.band is None else self._inner()

    def _widest(self, accesses: list[Access]) -> int:
        narrowest = min((access.itemsize for access in accesses), default=VECTOR_BYTES)
        widest = min(VECTOR_WIDTHS[-1], VECTOR_BYTES // narrowest)
        return self._options.vector or (1 if self._tiny else widest)

    def _vector(self, widest: int, extent: Expr, short: int = _SHORT_ROW) -> tuple[int, bool]:
        """The width to use along an extent, and whether it may be unaligned."""
        if extent.content % widest == 0:
            return widest, self._unaligned
        if self._unaligned and extent.value > (widest - 1 if self._options.unaligned else short):
            return widest, True
        return gcd(widest, extent.content), False

    def _block(self, chosen: int, least: int = WARP) -> int:
        return min(max(self._options.block or chosen, least, WARP), self._profile.max_block)

    def _odd_run(self, runs: list[Expr], whole: Expr, widest: int) -> Expr | None:
        """Where an operand jumps at odd intervals, the interval at which to start vectors afresh, if that pays."""
        odd = [run for run in runs if run.content % widest and _divides(run, whole)]
        shortest = min(odd, key=lambda run: run.value, default=None)
        return shortest if shortest is not None and self._vector(widest, shortest)[1] else None

    def _pointwise(self) -> Schedule:
        widest = self._widest(self._along_columns)
        width = self._odd_run([run for access in self._accesses for run in access.runs], self._columns, widest)
        vector, unaligned = self._vector(widest, width or self._columns)
        chunks = parts_needed(self._column_count, vector)
        block = self._block(min(256, power_of_two_above(chunks)))
        # With threads to spare, each takes several vectors, so that its arithmetic overlaps its own loads.
        steps = self._options.steps or (max(2, 4 // vector) if chunks >= 8 * self._busy else 1)
        steps = min(steps, power_of_two_above(parts_needed(chunks, block)))
        return Schedule("pointwise", vector, block, steps=steps, unaligned=unaligned, width=width)

    def _tiled(self) -> Schedule | None:
        """For a transposed operand that is too large to be served from a cache."""
        options, count = self._options, self._columns.value
        turned = [each for each in self._accesses if each.transposed_at and _divides(each.transposed_at, self._columns)]
        if not turned:
            return None
        largest = max(turned, key=lambda access: access.buffer.nbytes)
        width = largest.transposed_at
        assert width is not None
        worthwhile = largest.buffer.nbytes >= 16 * self._busy and min(width.value, count // width.value) >= 8
        if not _either(options.tiled, worthwhile):
            return None
        # A vector that does not divide the width would be stored lane by lane.
        vector = gcd(self._widest(self._along_columns), width.content)
        tall = options.steps or max(self._widest([largest]), 4)
        # A matrix of few rows gets a tile that is wide rather than mostly empty.
        wide = max(
            8 if vector >= 4 else WARP, 128 // power_of_two_above(parts_needed(_nominal(self._columns // width), tall))
        )
        wide = options.row_threads or min(wide, power_of_two_above(parts_needed(_nominal(width), vector)))
        block = self._block(128, wide)
        return Schedule("tiled", vector, block, min(wide, block), tall, unaligned=self._unaligned, width=width)

    def _scan(self, outer: bool) -> Schedule:
        """A scan is one pass in order, so a row gets one thread of an outer schedule, or one block of an inner one."""
        if outer and (self._options.reduction or 32 * self._rows.value >= min(self._busy, self._columns.value)):
            return Schedule("outer", 1, self._block(min(128, power_of_two_above(self._rows.value))))
        vector, unaligned = self._vector(self._widest(self._along_columns), self._columns)
        threads = self._row_threads(parts_needed(self._columns.value, vector), vector, VECTOR_BYTES)
        threads = min(self._options.row_threads or threads, self._profile.max_block)
        block = self._block(min(128, power_of_two_above(self._rows.value * threads)), threads)
        return Schedule("inner", vector, block, threads, unaligned=unaligned)

    def _passes_again(self) -> bool:
        members = self._segment.members.values()
        again = any(read.stage.reduction and each.columns.value > 1 for each in members for read in each.reads)
        return _either(self._options.persistent, again)

    def _outer(self, along_rows: list[Access]) -> Schedule:
        options, profile, columns = self._options, self._profile, self._column_count
        widest, runs = self._widest(along_rows), [run for access in along_rows for run in access.row_runs]
        width = self._odd_run(runs, self._rows, widest)
        if width is None and options.vector is None:
            widest = gcd(widest, *(run.content for run in runs))
        # Shifting vectors into place is slower than more threads are, while the device has threads to spare.
        free = not options.vector and not options.unaligned
        while free and self._rows.content % widest and self._count < 4 * widest * self._busy:
            widest //= 2
        vector, unaligned = self._vector(widest, width or self._rows)
        slots = parts_needed(self._row_count, vector)
        vector_bytes = vector * min((access.itemsize for access in along_rows), default=4)
        # A block reads two cache lines of each column; or as little as a sector, if there would be too few blocks.
        neighbours = min(WARP, 256 // vector_bytes, power_of_two_above(slots))
        least = _SECTOR if self._count > self._busy else _SECTOR // 8
        while neighbours > 1 and neighbours * vector_bytes > least and columns > 64:
            if slots >= neighbours * profile.multiprocessors:
                break
            neighbours //= 2
        roomy = 256 if slots >= 4 * neighbours * profile.multiprocessors else _ROOMY_BLOCK
        threads = min(power_of_two_above(parts_needed(columns, 4)), max(1, roomy // neighbours))
        # A nominal count of rows may be twice the real one, and too many threads cost less than too few.
        while threads > 1 and slots * threads > (4 if self._rows.is_constant else 8) * self._busy:
            threads //= 2
        threads = min(options.row_threads or threads, profile.max_block)
        # Where there are threads enough to fill the device, fewer blocks are started sooner.
        smallest = 256 if slots * threads >= self._busy else min(128, power_of_two_above(slots * threads))
        block = self._block(max(threads * neighbours, smallest), threads)
        persistent = (
            self._passes_again()
            and steps_in_registers(self._columns, threads, self._columns.value) * vector <= profile.row_registers
        )
        return Schedule("outer", vector, block, threads, persistent=persistent, unaligned=unaligned, width=width)

    def _inner(self) -> Schedule:
        options, profile, banded = self._options, self._profile, self._segment.band is not None
        streams = [access for access in self._accesses if access.is_load and access.streams]
        widest = self._widest(self._along_columns)
        if options.vector is None:
            widest = gcd(widest, *(run.content for access in streams for run in access.runs))
            # Operands that all rows share must be shifted anew for each odd row, which wide vectors pay more for.
            odd = self._columns.is_constant and self._columns.content % widest
            if odd and any(not access.row_step for access in self._along_columns):
                widest = min(widest, 4)
        stores = any(not access.is_load for access in self._along_columns)
        short = _SHORT_ROW if stores or not self._columns.is_constant else _SHORT_ROW // 4
        vector, unaligned = self._vector(widest, self._columns, short)
        if banded and self._columns.content % vector:
            vector, unaligned = gcd(vector, self._columns.content), False
        # A peeled row can start in one vector more.
        chunks = parts_needed(self._columns.value + (vector - 1 if self._columns.content % vector else 0), vector)
        chunk_bytes = vector * max(_bytes(streams), 2)
        persistent = banded or self._passes_again()

        nominal = chunks if self._columns.is_constant or banded else parts_needed(self._column_count, vector)
        threads = self._row_threads(nominal, vector, chunk_bytes)
        if persistent and (fitted := self._fitted(vector, unaligned, chunks, chunk_bytes)):
            return fitted
        cluster = self._cluster(threads, nominal * chunk_bytes, chunks * chunk_bytes * persistent)
        # A cluster's blocks must all start at once, which small ones do sooner.
        if cluster > 1 and not banded:
            small = chunks * chunk_bytes <= cluster * profile.shared_bytes // 3
            most = 256 if small and not (persistent and self._one_wave(cluster)) else _ROOMY_BLOCK
        else:
            most = _ROOMY_BLOCK if banded or self._slots >= profile.multiprocessors else profile.max_block
        threads = min(options.row_threads or min(max(threads // cluster, 1), most), profile.max_block)
        if cluster > 1:
            threads = max(threads, WARP)
        # A band's totals must fit in registers, whatever was asked for.
        while banded and chunks * vector > threads * cluster * profile.band_registers:
            threads, cluster = (threads * 2, cluster) if threads < profile.max_block else (threads, cluster * 2)
        block = min(128, power_of_two_above(self._slots * threads))
        block = threads if cluster > 1 else self._block(block, threads)
        schedule = Schedule("inner", vector, block, threads, persistent=banded, cluster=cluster, unaligned=unaligned)
        if banded:
            return replace(schedule, resident=self._resident(schedule, chunks))
        return self._holding_rows(schedule, chunks, chunk_bytes) if persistent else schedule

    def _resident(self, schedule: Schedule, chunks: int) -> int:
        """Bands are counted for two large blocks to a multiprocessor, which one register too many would halve."""
        totals = sum(stage.prim.dtype.itemsize for stage, each in self._segment.members.items() if each.down_columns)
        loads = _bytes([access for access in self._along_columns if access.is_load])
        held = parts_needed(chunks, schedule.threads) * schedule.vector * (totals + loads)
        return 2 if schedule.block == _ROOMY_BLOCK and schedule.vector > 1 and held <= _ROOMY_BYTES else 1

    def _fitted(self, vector: int, unaligned: bool, chunks: int, chunk_bytes: int) -> Schedule | None:
        """Holds rows whose length varies in registers, where a costly value is worked out once for all passes."""
        options, profile, banded = self._options, self._profile, self._segment.band is not None
        steps = options.steps or self._share(vector, chunk_bytes)
        threads = WARP * parts_needed(chunks, WARP * steps)
        if banded:  # all blocks run at once, so idle threads would keep some out
            wanted = self._columns.is_constant and threads < power_of_two_above(4 * threads // 5)
        else:
            wanted = not self._columns.is_constant and self._column_count > _SHORT_ROW and not self._one_wave(1)
        free = (options.shared, options.cluster, options.row_threads, options.block) == (None,) * 4
        if not _either(options.fitted, wanted and free):
            return None
        most = min(MOST_FITTED_THREADS, profile.max_block)
        if (
            threads > most
            or steps * vector > (profile.band_registers if banded else profile.row_registers)
            or any(member.columns not in (ONE, self._columns) for member in self._segment.members.values())
        ):
            return None
        block = threads * max(1, min(options.block or 128, most) // threads)
        return Schedule("inner", vector, block, threads, steps, persistent=True, fitted=True, unaligned=unaligned)

    def _share(self, vector: int, chunk_bytes: int) -> int:
        """The chunks of a row that one thread should take."""
        return max(8 // vector, 1) if self._segment.band else min(max(_THREAD_BYTES // chunk_bytes, 2), 32 // vector)

    @property
    def _slots(self) -> int:
        return self._segment.bands.value if self._segment.bands else self._row_count

    def _one_wave(self, cluster: int) -> bool:
        """Whether each block can have a multiprocessor to itself."""
        return self._slots * cluster <= self._profile.multiprocessors

    def _row_threads(self, chunks: int, vector: int, chunk_bytes: int) -> int:
        """How many threads a row would like, in however many blocks."""
        share = self._share(vector, chunk_bytes)
        # A few chunks over are not worth twice the threads. A row gets threads enough for two sectors.
        threads = max(power_of_two_above(parts_needed(4 * chunks, 5 * share)), 8, WARP // vector)
        while self._slots * threads < self._busy and threads < chunks and not self._segment.band:
            threads *= 2
        return min(threads, power_of_two_above(chunks))

    def _cluster(self, threads: int, row_bytes: int, held_bytes: int) -> int:
        """Blocks for a row: enough to fill the device and to hold it, if it has work for that many."""
        profile = self._profile
        if self._segment.band:
            wanted = parts_needed(threads, 2 * _ROOMY_BLOCK)  # a cluster's barrier costs more than fuller threads do
        else:
            to_hold = max(1, parts_needed(3 * held_bytes, profile.shared_bytes))
            to_fill = parts_needed(4 * profile.multiprocessors, self._slots)
            at_once = profile.max_block * _THREAD_BYTES  # what one block can have on its way
            wanted = max(to_hold, min(to_fill, parts_needed(2 * row_bytes, at_once) if row_bytes > at_once else 1))
        return min(self._options.cluster or power_of_two_above(wanted), profile.max_cluster)

    def _holding_rows(self, schedule: Schedule, chunks: int, chunk_bytes: int) -> Schedule:
        """Rows go in registers if they fit with ease, else in shared memory; failing that they are read again."""
        steps = parts_needed(chunks, schedule.threads)
        in_registers = (
            steps_in_registers(self._columns, schedule.threads, chunks) * schedule.vector <= self._profile.row_registers
        )
        in_shared = steps * schedule.block * chunk_bytes <= self._profile.shared_bytes
        # Operands that all rows share, such as weights, take registers too.
        all_bytes = schedule.vector * _bytes([access for access in self._along_columns if access.is_load])
        if self._one_wave(schedule.cluster):
            cramped = steps * all_bytes * schedule.block > 3 * _REGISTER_FILE // 4
        else:
            large = schedule.block >= _ROOMY_BLOCK or schedule.cluster > 1
            cramped = large and steps * all_bytes > 3 * _THREAD_BYTES // 2
        # In registers, each length would need a kernel of its own.
        varies = not self._columns.is_constant
        shared = in_shared and _either(self._options.shared, varies or cramped or not in_registers)
        return replace(schedule, persistent=shared or in_registers, shared=shared)


def _divides(part: Expr, whole: Expr) -> bool:
    return 1 < part.value < whole.value and whole.value % part.value == 0


def _bytes(accesses: list[Access]) -> int:
    return sum(access.itemsize for access in accesses)
