"""Writes a segment with reductions or a scan: each thread's place in its row, and the passes over the columns."""

from collections.abc import Iterator
from contextlib import contextmanager

from fuser.codegen.body import UNROLL, Body, guarded
from fuser.codegen.folds import Folds
from fuser.codegen.part import PartWriter
from fuser.codegen.shared import ROWS, SharedMemory
from fuser.codegen.text import vector_type
from fuser.lower.index import ONE, Var
from fuser.options import BLOCK_SIZES
from fuser.schedule.holding import InShared
from fuser.schedule.kinds import Fitted, Outer, parts_needed
from fuser.schedule.layout import Columns, RowLayout
from fuser.schedule.loops import Loops, Pass


class RowWriter(PartWriter):
    def __init__(self, loops: Loops, layout: RowLayout, body: Body, shared: SharedMemory) -> None:
        super().__init__(loops, body)
        self._layout, self._schedule = layout, layout.schedule
        self._folds = Folds(body, layout, shared)
        self._scanning: Columns | None = None  # all of a row's threads take every turn of a scan

    def write(self) -> None:
        self._place_thread()
        for each in self._loops.passes:
            for fold in each.column_folds:
                self._folds.start_down(fold, each.columns)
        with self._over_band():
            for each in self._loops.passes:
                self._write_pass(each)
        for each in self._loops.after_band:
            self._write_pass(each)

    def _place_thread(self) -> None:
        body, schedule, layout = self._body, self._schedule, self._layout
        threads, slots = body.text(layout.threads), body.text(layout.block_slots)
        if schedule.cluster > 1:
            body.line("start_cluster();")
            row, part = f"block / {schedule.cluster}", f"block % {schedule.cluster} * {schedule.block} + threadIdx.x"
        elif layout.block_slots == ONE:  # so that the C++ compiler sees that the whole block has one row
            row, part = "block", f"threadIdx.x % {threads}"
        elif not layout.threads.is_constant:
            thread = Var("thread", BLOCK_SIZES[-1])  # more than any team has, so that the division always stays
            body.bind(thread, "Index(threadIdx.x)")
            team = body.text(thread.expr // layout.threads)
            row, part = f"Index(block) * {slots} + {team}", f"threadIdx.x - {team} * {threads}"
        elif isinstance(schedule, Outer):
            row, part = f"Index(block) * {slots} + threadIdx.x % {slots}", f"threadIdx.x / {slots}"
        else:
            row, part = f"Index(block) * {slots} + threadIdx.x / {threads}", f"threadIdx.x % {threads}"
        body.line(f"const Index row = {row};")
        body.line(f"const Index part = {part};")
        body.bind(layout.slot, "row")
        body.bind(layout.part, "part")
        body.largest_index = layout.slot.high

    @contextmanager
    def _over_band(self) -> Iterator[None]:
        turn, band = self._layout.turn, self._layout.band
        if turn is None or band is None:
            yield
            return
        with self._body.loop(turn, f"{UNROLL} 1", f"for (Index turn = 0; turn < {self._body.text(band)}; ++turn)"):
            # A block with one band can stop at its last row, which lets the C++ compiler drop every other test of it.
            if self._layout.block_slots == ONE and self._layout.row_valid.bounds:
                self._body.line(f"if (!({self._body.text(self._layout.row_valid)})) break;")
            yield
        self._body.features.add("reduce:down-bands")
        self.work *= band.value

    def _turns(self, columns: Columns) -> int:
        return columns.steps or parts_needed(columns.chunks.value, self._schedule.threads)

    def _chunk_at_step(self, steps: int) -> str:
        return f"step * {self._body.text(self._layout.threads)} + part"

    @contextmanager
    def _over_chunks(self, columns: Columns) -> Iterator[None]:
        body, schedule, chunk, in_step = self._body, self._schedule, columns.chunk, columns is self._scanning
        if chunk is None:
            yield
        elif columns.steps and not in_step:
            with super()._over_chunks(columns):
                yield
        elif columns.chunks.is_constant and self._turns(columns) == 1 and not in_step:
            # NVRTC 13 can crash on a loop of at most one turn, if its addresses hold quotients of small numbers.
            assert not isinstance(schedule, Fitted), "its `continue` would need a loop"
            with body.loop(chunk, f"if (const Index chunk = part; chunk < {body.text(columns.chunks)})"):
                yield
        else:
            body.largest_index = max(body.largest_index, chunk.high + schedule.block * schedule.cluster)
            depth = min(self._loops.unroll, self._turns(columns)) if columns.chunks.is_constant else self._loops.unroll
            name, start = ("first", "0") if in_step else ("chunk", "part")
            header = f"for (Index {name} = {start}; {name} < {body.text(columns.chunks)}; {name} += {schedule.threads})"
            with body.loop(chunk, f"{UNROLL} {depth}", header):
                if in_step:
                    body.line("const Index chunk = first + part;")
                yield

    def _write_pass(self, current: Pass) -> None:
        if current.edges:
            self._body.features.add("reduce:edges")
            self._hold(current.edges)
        self._hold(current)
        self._copy_to_shared(current)
        for fold in current.folds:
            self._folds.start(fold)
        if current.scan:
            self._folds.start_scan(current.scan)
            self._scanning = current.columns
        for each in current.with_edges:
            self._write_loop(each)
        self._folds.finish(current.folds)

    def _before_lanes(self, current: Pass) -> None:
        columns = current.columns
        if isinstance(self._schedule, Fitted) and self._schedule.branches and columns.chunk:
            valid = self._layout.valid(columns)
            self._body.skip_unless(valid.for_any(columns.lane) if columns.lane else valid)
        if current.scan:
            self._folds.scan(current.scan, columns.lane)

    def _in_each_lane(self, current: Pass) -> None:
        for fold in (*current.folds, *current.column_folds):
            self._folds.add(fold)

    def _copy_to_shared(self, current: Pass) -> None:
        body, columns = self._body, current.columns
        copies = [each for each in current.held if isinstance(each, InShared)]
        for load, start, waits in copies:
            if waits:
                body.line("wait_for_copies();")
            lane = columns.lane if columns.lane in load.variables else None
            base, step = f"{ROWS} + {body.text(start)}", f"index_div<Index>(chunk, {self._schedule.threads})"
            slot = f"({step} * {lane.high + 1} + lane)" if lane else step
            place = f"{slot} * {self._schedule.block} + threadIdx.x"
            with self._over_chunks(columns), body.over_lanes(lane):
                copy = f"copy_to_shared<{load.width}>({place}, {base}, {body.load_arguments(load)});"
                body.line(guarded(body.text(load.predicate), copy))
            body.reload(load, f"load_shared<{vector_type(load.dtype, load.width)}>({place}, {base})")
        if copies:
            body.line("wait_for_copies();")
            body.features.add("load:to-shared")
