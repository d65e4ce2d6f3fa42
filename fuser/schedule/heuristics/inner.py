"""Schedules in which adjacent threads share a row."""

from dataclasses import replace
from math import gcd

from fuser.lower.access import VECTOR_BYTES
from fuser.lower.index import ONE
from fuser.options import VECTOR_WIDTHS
from fuser.schedule.heuristics.chooser import ROOMY_BLOCK, SHORT_ROW, Chooser, either, element_bytes
from fuser.schedule.kinds import (
    MOST_FITTED_THREADS,
    WARP,
    Schedule,
    parts_needed,
    power_of_two_above,
    steps_in_registers,
)
from fuser.schedule.layout import row_vectors

# What a thread loads ahead: enough to hide the latency of memory, and to spread the cost of combining threads.
_THREAD_BYTES = 64
_ROOMY_BYTES = 160  # what a thread of a roomy block can hold, beside the registers that it works in
_TINY_ROW = 16  # where the first range of a changing length ends
_REGISTER_FILE = 256 * 1024  # bytes in one multiprocessor


class InnerChooser(Chooser):
    def schedule(self) -> Schedule:
        options, profile, banded = self._options, self._profile, self._segment.band is not None
        streams = [access for access in self._accesses if access.is_load and access.streams]
        widest = self._widest(self._along_columns)
        if options.vector is None:
            widest = gcd(widest, *(run.content for access in streams for run in access.runs))
        vector, unaligned = self._vector(widest, self._columns, self._too_short_for_edges(widest))
        if banded and self._columns.content % vector:
            vector, unaligned = gcd(vector, self._columns.content), False
        chunks = row_vectors(self._columns, vector)
        chunk_bytes = vector * max(element_bytes(streams), 2)
        persistent = banded or self._passes_again()

        if persistent and (fitted := self._fitted(vector, unaligned, chunks, chunk_bytes)):
            return fitted
        planned = chunks if self._columns.is_constant or banded else parts_needed(self._column_count, vector)
        threads = self._row_threads(planned, vector, chunk_bytes)
        cluster = self._cluster(threads, planned * chunk_bytes, chunks * chunk_bytes * persistent)
        # A cluster's blocks must all start at once, which small ones do sooner.
        if cluster > 1 and not banded:
            small = chunks * chunk_bytes <= cluster * profile.shared_bytes // 3
            most = 256 if small and not (persistent and self._one_wave(cluster)) else ROOMY_BLOCK
        else:
            most = ROOMY_BLOCK if banded or self._slots >= profile.multiprocessors else profile.max_block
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

    def scan(self) -> Schedule:
        """A scan is one pass in order, so a row gets one block at most."""
        vector, unaligned = self._vector(self._widest(self._along_columns), self._columns)
        threads = self._row_threads(parts_needed(self._columns.value, vector), vector, VECTOR_BYTES)
        threads = min(self._options.row_threads or threads, self._profile.max_block)
        block = self._block(min(128, power_of_two_above(self._rows.value * threads)), threads)
        return Schedule("inner", vector, block, threads, unaligned=unaligned)

    def _too_short_for_edges(self, widest: int) -> int:
        """Up to this length, a row does better with the narrower vectors that divide it."""
        if not self._columns.is_constant:
            return _TINY_ROW
        stores = any(not access.is_load for access in self._along_columns)
        # Narrow elements one by one are slower still, once there are enough to give every thread a vector.
        worse = widest == VECTOR_WIDTHS[-1] and self._columns.value % 2 and self._count >= widest * self._busy
        return SHORT_ROW if stores and not worse else SHORT_ROW // 4

    @property
    def _slots(self) -> int:
        return self._segment.bands.value if self._segment.bands else self._row_count

    def _one_wave(self, cluster: int) -> bool:
        """Whether each block can have a multiprocessor to itself."""
        return self._slots * cluster <= self._profile.multiprocessors

    def _share(self, vector: int, chunk_bytes: int) -> int:
        """The chunks of a row that one thread should take."""
        return max(8 // vector, 1) if self._segment.band else min(max(_THREAD_BYTES // chunk_bytes, 2), 32 // vector)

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
            wanted = parts_needed(threads, 2 * ROOMY_BLOCK)  # a cluster's barrier costs more than fuller threads do
        else:
            to_hold = max(1, parts_needed(3 * held_bytes, profile.shared_bytes))
            to_fill = parts_needed(4 * profile.multiprocessors, self._slots)
            at_once = profile.max_block * _THREAD_BYTES  # what one block can have on its way
            wanted = max(to_hold, min(to_fill, parts_needed(2 * row_bytes, at_once) if row_bytes > at_once else 1))
        return min(self._options.cluster or power_of_two_above(wanted), profile.max_cluster)

    def _fitted(self, vector: int, unaligned: bool, chunks: int, chunk_bytes: int) -> Schedule | None:
        """For rows that a power of two of threads suits badly."""
        options, profile, banded = self._options, self._profile, self._segment.band is not None
        varies, steps = not (banded or self._columns.is_constant), self._share(vector, chunk_bytes)
        steps = options.steps or (min(steps, 16 // vector) if varies and self._column_count <= SHORT_ROW else steps)
        threads = parts_needed(chunks, steps)
        if threads >= WARP or not varies:
            threads = WARP * parts_needed(threads, WARP)
        else:  # an odd row's edges take a thread each
            threads = max(power_of_two_above(threads), 2 * vector if self._columns.content % vector else 2)
        if banded:  # all blocks run at once, so idle threads would keep some out
            wanted = self._columns.is_constant and threads < power_of_two_above(4 * threads // 5)
        else:  # unlike shared memory, registers keep a costly value from one pass to the next
            wanted = varies and self._column_count > _TINY_ROW and not self._one_wave(1)
        free = not (options.shared or options.cluster or options.row_threads or options.block)
        if not either(options.fitted, wanted and free):
            return None
        most = min(MOST_FITTED_THREADS, profile.max_block)
        if (
            threads > most
            or steps * vector > (profile.band_registers if banded else self._held)
            or any(member.columns not in (ONE, self._columns) for member in self._segment.members.values())
        ):
            return None
        block = threads * max(1, min(options.block or 128, most) // threads)
        schedule = Schedule("inner", vector, block, threads, steps, persistent=True, fitted=True, unaligned=unaligned)
        # Weights that are all loaded ahead take a third more registers. Without any, branches only cost.
        return replace(schedule, branches=varies and any(not access.row_step for access in self._along_columns))

    def _resident(self, schedule: Schedule, chunks: int) -> int:
        """Bands are counted for two large blocks to a multiprocessor, which one register too many would halve."""
        totals = sum(stage.prim.dtype.itemsize for stage, each in self._segment.members.items() if each.down_columns)
        loads = element_bytes([access for access in self._along_columns if access.is_load])
        held = parts_needed(chunks, schedule.threads) * schedule.vector * (totals + loads)
        return 2 if schedule.block == ROOMY_BLOCK and schedule.vector > 1 and held <= _ROOMY_BYTES else 1

    def _holding_rows(self, schedule: Schedule, chunks: int, chunk_bytes: int) -> Schedule:
        """Rows go in registers if they fit with ease, else in shared memory; failing that they are read again."""
        steps = parts_needed(chunks, schedule.threads)
        in_registers = steps_in_registers(self._columns, schedule.threads, chunks) * schedule.vector <= self._held
        in_shared = steps * schedule.block * chunk_bytes <= self._profile.shared_bytes
        # Operands that all rows share, such as weights, take registers too.
        all_bytes = schedule.vector * element_bytes([access for access in self._along_columns if access.is_load])
        if self._one_wave(schedule.cluster):
            cramped = steps * all_bytes * schedule.block > 3 * _REGISTER_FILE // 4
        else:
            large = schedule.block >= ROOMY_BLOCK or schedule.cluster > 1
            cramped = large and steps * all_bytes > 3 * _THREAD_BYTES // 2
        # In registers, each length would need a kernel of its own.
        varies = not self._columns.is_constant
        shared = in_shared and either(self._options.shared, varies or cramped or not in_registers)
        return replace(schedule, persistent=shared or in_registers, shared=shared)
