"""Schedules in which adjacent threads share a row."""

from dataclasses import replace
from math import ceil, gcd

from fuser import tuning
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.index import ONE
from fuser.options import VECTOR_WIDTHS
from fuser.schedule.heuristics.chooser import Chooser, either, element_bytes
from fuser.schedule.kinds import (
    WARP,
    Fitted,
    Inner,
    Schedule,
    parts_needed,
    power_of_two_above,
    steps_in_registers,
)
from fuser.schedule.layout import row_vectors


class InnerChooser(Chooser):
    def schedule(self) -> Schedule:
        options, profile, banded = self._options, self._profile, self._segment.band is not None
        streams = [access for access in self._accesses if access.is_load and access.streams]
        widest = self._widest_along_columns()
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
            small = chunks * chunk_bytes <= cluster * profile.shared_bytes // tuning.SHARED_BLOCKS
            most = tuning.USUAL_BLOCK if small and not (persistent and self._one_wave(cluster)) else tuning.ROOMY_BLOCK
        else:
            most = tuning.ROOMY_BLOCK if banded or self._slots >= profile.multiprocessors else profile.max_block
        threads = min(options.row_threads or min(max(threads // cluster, 1), most), profile.max_block)
        if cluster > 1:
            threads = max(threads, WARP)
        # A band's totals must fit in registers, whatever was asked for.
        while banded and chunks * vector > threads * cluster * profile.band_registers:
            threads, cluster = (threads * 2, cluster) if threads < profile.max_block else (threads, cluster * 2)
        block = threads if cluster > 1 else self._small_block(self._slots * threads, threads)
        schedule = replace(self._plain(vector, unaligned, block, threads), persistent=banded, cluster=cluster)
        if banded:
            return replace(schedule, resident=self._resident(schedule, chunks))
        return self._holding_rows(schedule, chunks, chunk_bytes) if persistent else schedule

    def scan(self) -> Schedule:
        """A scan is one pass in order, so a row gets one block at most."""
        vector, unaligned = self._vector(self._widest(self._along_columns), self._columns)
        threads = self._row_threads(parts_needed(self._columns.value, vector), vector, VECTOR_BYTES)
        threads = min(self._options.row_threads or threads, self._profile.max_block)
        return self._plain(vector, unaligned, self._small_block(self._rows.value * threads, threads), threads)

    def _plain(self, vector: int, unaligned: bool, block: int, threads: int) -> Inner:
        unroll = min(tuning.INNER_UNROLL, self._unrolled // vector)
        return Inner(vector=vector, unaligned=unaligned, block=block, row_threads=threads, unroll=unroll)

    def _too_short_for_edges(self, widest: int) -> int:
        """Up to this length, a row does better with the narrower vectors that divide it."""
        if not self._columns.is_constant:
            return tuning.TINY_ROW
        stores = any(not access.is_load for access in self._along_columns)
        # Narrow elements one by one are slower still, once there are enough to give every thread a vector.
        worse = widest == VECTOR_WIDTHS[-1] and self._columns.value % 2 and self._count >= widest * self._busy
        return tuning.SHORT_ROW if stores and not worse else tuning.SHORT_FOR_EDGES

    @property
    def _slots(self) -> int:
        return self._segment.bands.value if self._segment.bands else self._row_count

    def _one_wave(self, cluster: int) -> bool:
        """Whether each block can have a multiprocessor to itself."""
        return self._slots * cluster <= self._profile.multiprocessors

    def _share(self, vector: int, chunk_bytes: int) -> int:
        """The chunks of a row that one thread should take."""
        if self._segment.band:
            return max(tuning.BAND_ELEMENTS // vector, 1)
        return min(max(tuning.THREAD_BYTES // chunk_bytes, 2), tuning.THREAD_ELEMENTS // vector)

    def _row_threads(self, chunks: int, vector: int, chunk_bytes: int) -> int:
        """How many threads a row would like, in however many blocks."""
        share = self._share(vector, chunk_bytes)
        threads = max(
            power_of_two_above(ceil(chunks / (tuning.OVERFILL * share))), tuning.FEWEST_ROW_THREADS, WARP // vector
        )
        while self._slots * threads < self._busy and threads < chunks and not self._segment.band:
            threads *= 2
        return min(threads, power_of_two_above(chunks))

    def _cluster(self, threads: int, row_bytes: int, held_bytes: int) -> int:
        """Blocks for a row: enough to fill the device and to hold it, if it has work for that many."""
        profile = self._profile
        if self._segment.band:  # a cluster's barrier costs more than fuller threads do
            wanted = parts_needed(threads, 2 * tuning.ROOMY_BLOCK)
        else:
            to_hold = max(1, parts_needed(tuning.SHARED_BLOCKS * held_bytes, profile.shared_bytes))
            to_fill = parts_needed(tuning.CLUSTER_WAVES * profile.multiprocessors, self._slots)
            at_once = profile.max_block * tuning.THREAD_BYTES  # what one block can have on its way
            wanted = max(to_hold, min(to_fill, parts_needed(2 * row_bytes, at_once) if row_bytes > at_once else 1))
        return min(self._options.cluster or power_of_two_above(wanted), profile.max_cluster)

    def _fitted(self, vector: int, unaligned: bool, chunks: int, chunk_bytes: int) -> Schedule | None:
        """For rows that a power of two of threads suits badly."""
        options, profile, banded = self._options, self._profile, self._segment.band is not None
        varies, steps = not (banded or self._columns.is_constant), self._share(vector, chunk_bytes)
        short = varies and self._column_count <= tuning.SHORT_ROW
        steps = options.steps or (min(steps, tuning.FITTED_ELEMENTS // vector) if short else steps)
        threads = parts_needed(chunks, steps)
        if threads >= WARP or not varies:
            threads = WARP * parts_needed(threads, WARP)
        else:  # an odd row's edges take a thread each
            threads = max(power_of_two_above(threads), 2 * vector if self._columns.content % vector else 2)
        if banded:  # all blocks run at once, so idle threads would keep some out
            wanted = self._columns.is_constant and threads < power_of_two_above(int(threads / tuning.OVERFILL))
        else:  # unlike shared memory, registers keep a costly value from one pass to the next
            wanted = varies and self._column_count > tuning.TINY_ROW and not self._one_wave(1)
        free = not (options.shared or options.cluster or options.row_threads or options.block)
        if not either(options.fitted, wanted and free):
            return None
        most = min(Fitted.most_threads, profile.max_block)
        if (
            threads > most
            or steps * vector > (profile.band_registers if banded else self._held)
            or any(member.columns not in (ONE, self._columns) for member in self._segment.members.values())
        ):
            return None
        block = threads * max(1, min(options.block or tuning.SMALL_BLOCK, most) // threads)
        # Weights that are all loaded ahead take a third more registers. Without any, branches only cost.
        branches = varies and any(not access.row_step for access in self._along_columns)
        return Fitted(
            vector=vector, unaligned=unaligned, block=block, row_threads=threads, steps=steps, branches=branches
        )

    def _resident(self, schedule: Inner, chunks: int) -> int:
        """Bands are counted for two large blocks to a multiprocessor, which one register too many would halve."""
        totals = sum(stage.prim.dtype.itemsize for stage, each in self._segment.members.items() if each.down_columns)
        loads = element_bytes([access for access in self._along_columns if access.is_load])
        held = parts_needed(chunks, schedule.threads) * schedule.vector * (totals + loads)
        return 2 if schedule.block == tuning.ROOMY_BLOCK and schedule.vector > 1 and held <= tuning.ROOMY_BYTES else 1

    def _holding_rows(self, schedule: Inner, chunks: int, chunk_bytes: int) -> Schedule:
        """Rows go in registers if they fit with ease, else in shared memory; failing that they are read again."""
        steps = parts_needed(chunks, schedule.threads)
        in_registers = steps_in_registers(self._columns, schedule.threads, chunks) * schedule.vector <= self._held
        spills = steps > 1 and steps * schedule.block * chunk_bytes > tuning.REGISTER_BYTES
        in_registers = in_registers and not spills
        in_shared = steps * schedule.block * chunk_bytes <= self._profile.shared_bytes
        # Operands that all rows share, such as weights, take registers too.
        all_bytes = schedule.vector * element_bytes([access for access in self._along_columns if access.is_load])
        if self._one_wave(schedule.cluster):
            cramped = steps * all_bytes * schedule.block > tuning.REGISTER_BYTES
        else:
            large = schedule.block >= tuning.ROOMY_BLOCK or schedule.cluster > 1
            cramped = large and steps * all_bytes > tuning.CRAMPED_BYTES
        # In registers, each length would need a kernel of its own.
        varies = not self._columns.is_constant
        shared = in_shared and either(self._options.shared, varies or cramped or not in_registers)
        return replace(schedule, persistent=shared or in_registers, shared=shared)
