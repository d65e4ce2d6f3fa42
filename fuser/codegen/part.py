"""Writes one segment's share of a kernel: its loops, loads and stores."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fuser.codegen.body import Body, guarded
from fuser.codegen.folds import Folds
from fuser.codegen.shared import ROWS, SHARED_WORD, SharedMemory
from fuser.codegen.text import C_TYPES, vector_type
from fuser.ir import DataType
from fuser.lower.access import aligned_start
from fuser.lower.index import ONE, Division, Var, ceil_div
from fuser.lower.opcodes import Own
from fuser.lower.scalars import Compute, Load, Scalar, Shifted, post_order
from fuser.options import BLOCK_SIZES, VECTOR_WIDTHS
from fuser.schedule.kinds import parts_needed, power_of_two_below
from fuser.schedule.layout import Columns
from fuser.schedule.loops import Loops, Pass, Store

_UNROLL = "#pragma unroll"
_BYTES_IN_FLIGHT = 192


class PartWriter:
    """Its statements expect `block`, the number of this block among the part's own."""

    def __init__(self, loops: Loops, body: Body, shared: SharedMemory) -> None:
        self.work = 0
        self._body, self._shared = body, shared
        self._layout, self._schedule = loops.layout, loops.schedule
        self._folds = Folds(body, loops.layout, shared)
        self._uses = Counter(load for each in loops.passes for load in _loads(each))
        # Unrolling a long loop keeps several loads in flight; too many would not fit in registers.
        widths = sum(load.width * load.dtype.itemsize for load in self._uses)
        depth = min(self._schedule.unroll, _BYTES_IN_FLIGHT // max(widths, 1))
        self._depth = power_of_two_below(max(depth, 1))
        if self._layout.slot is not None:
            self._place_thread(self._layout.slot)
        for each in loops.passes:
            for fold in each.column_folds:
                self._folds.start_down(fold, each.columns)
        with self._over_band():
            for each in loops.passes:
                self._write_pass(each)
        for each in loops.after_band:
            self._write_pass(each)

    def _place_thread(self, slot: Var) -> None:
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
        elif schedule.kind == "outer":
            row, part = f"Index(block) * {slots} + threadIdx.x % {slots}", f"threadIdx.x / {slots}"
        else:
            row, part = f"Index(block) * {slots} + threadIdx.x / {threads}", f"threadIdx.x % {threads}"
        body.line(f"const Index row = {row};")
        body.line(f"const Index part = {part};")
        body.bind(slot, "row")
        body.bind(layout.part, "part")
        body.largest_index = slot.high

    @contextmanager
    def _over_band(self) -> Iterator[None]:
        turn, band = self._layout.turn, self._layout.band
        if turn is None or band is None:
            yield
            return
        with self._body.loop(turn, f"{_UNROLL} 1", f"for (Index turn = 0; turn < {self._body.text(band)}; ++turn)"):
            # A block with one band can stop at its last row, which lets the C++ compiler drop every other test of it.
            if self._layout.block_slots == ONE and self._layout.row_valid.bounds:
                self._body.line(f"if (!({self._body.text(self._layout.row_valid)})) break;")
            yield
        self._body.features.add("reduce:down-bands")
        self.work *= band.value

    def _turns(self, columns: Columns) -> int:
        return columns.steps or parts_needed(columns.chunks.value, self._schedule.threads)

    @contextmanager
    def _over_chunks(self, columns: Columns, in_step: bool = False) -> Iterator[None]:
        """With `in_step`, all of a row's threads take every turn."""
        body, schedule, chunk = self._body, self._schedule, columns.chunk
        if chunk is None:
            yield
            return
        body.largest_index = max(body.largest_index, chunk.high + schedule.block * schedule.cluster)
        partly = f"{_UNROLL} {min(self._depth, self._turns(columns)) if columns.chunks.is_constant else self._depth}"
        if in_step:
            header = f"for (Index first = 0; first < {body.text(columns.chunks)}; first += {schedule.threads})"
            with body.loop(chunk, partly, header):
                body.line("const Index chunk = first + part;")
                yield
            return
        if columns.steps is None:
            header = f"for (Index chunk = part; chunk < {body.text(columns.chunks)}; chunk += {schedule.threads})"
            with body.loop(chunk, partly, header):
                yield
            return
        header = f"for (int step = 0; step < {columns.steps}; ++step)"
        with body.loop(chunk, _UNROLL, header):
            if schedule.reduces:
                position = f"step * {body.text(self._layout.threads)} + part"
            else:
                position = f"(Index(block) * {columns.steps} + step) * {schedule.block} + threadIdx.x"
            body.line(f"const Index chunk = {position};")
            yield

    def _write_pass(self, current: Pass) -> None:
        columns, schedule = current.columns, self._schedule
        if current.edges:
            self._body.features.add("reduce:edges")
            self._hold_in_registers(current.edges)
        if schedule.shared:
            self._hold_in_shared(current)
        elif columns.steps and (schedule.persistent or columns.steps > 1 or columns.across):
            self._hold_in_registers(current)
        for fold in current.folds:
            self._folds.start(fold)
        if current.scan:
            self._folds.start_scan(current.scan)
        for each in current.with_edges:
            self._write_loop(each)
        self._folds.finish(current.folds)

    def _write_loop(self, current: Pass) -> None:
        body, columns = self._body, current.columns
        before = body.statements
        with self._over_chunks(columns, current.scan is not None), body.over_lanes(columns.across):
            if self._schedule.branches and columns.chunk:
                valid = self._layout.valid(columns)
                body.skip_unless(valid.for_any(columns.lane) if columns.lane else valid)
            if current.scan:
                self._folds.scan(current.scan, columns.lane)
            vector_stores = []
            with body.over_lanes(columns.lane):
                for fold in (*current.folds, *current.column_folds):
                    self._folds.add(fold)
                for store in current.stores:
                    vector_stores += self._write_store(store, columns.lane)
            for line in vector_stores:
                body.line(line)

        each_thread = self._turns(columns) * (body.statements - before + 1) + 16 * len(current.folds)
        for lane in self._layout.lanes(columns).variables:
            each_thread *= lane.high + 1
        self.work += self._layout.grid * self._schedule.block * each_thread

    def _unheld(self, current: Pass) -> list[Load]:
        return [
            load for load in _loads(current) if current.columns.chunk in load.variables and not self._body.holds(load)
        ]

    def _same_for_all_rows(self, load: Load) -> bool:
        """Then a cache will have it. Peeling moves its offset a little from row to row, but never onward."""
        slot, rows = self._layout.slot, 8 * VECTOR_WIDTHS[-1]
        return slot is not None and load.offset.at({slot: rows}) - load.offset.at({}) < rows

    def _hold_in_registers(self, current: Pass) -> None:
        """Starts all of a pass's loads before any is used, into registers that later passes use again."""
        body, columns = self._body, current.columns
        # What a cache has anyway is left out where registers are short. A shifted vector's pieces take twice as many.
        halves = {half for item in post_order(current.values, ()) if isinstance(item, Shifted) for half in item.uses}
        for load in self._unheld(current):
            if (load in halves or self._schedule.branches) and self._same_for_all_rows(load):
                continue
            lanes = [lane for lane in (columns.across, columns.lane) if lane and lane in load.variables]
            name = body.fresh_name("held")
            sizes = "".join(f"[{size}]" for size in (columns.steps, *(lane.high + 1 for lane in lanes)))
            body.line(f"{vector_type(load.dtype, load.width)} {name}{sizes};")
            element = f"{name}[step]" + "".join(f"[{lane.name}]" for lane in lanes)
            with self._over_chunks(columns), ExitStack() as loops:
                for lane in lanes:
                    loops.enter_context(body.over_lanes(lane))
                body.line(f"{element} = {body.load_text(load)};")
                self._prefetch_next_row(load)
            body.bind(load, element)

    def _prefetch_next_row(self, load: Load) -> None:
        """A band's rows come one after another, with no other work to cover the wait for memory."""
        turn = self._layout.turn
        if turn is None or any(isinstance(atom, Division) and turn in atom.variables for atom in load.offset.atoms):
            return
        ahead = load.offset.replacing(lambda atom: turn.expr + 1 if atom is turn else None)
        if ahead != load.offset:
            offset, span = self._body.text(ahead), self._body.text(load.buffer.span)
            self._body.line(f"prefetch({load.buffer.name}, {offset}, {span});")

    def _hold_in_shared(self, current: Pass) -> None:
        """Copies what later passes need again into slots that are this thread's own, so that no barrier is needed."""
        body, columns, block = self._body, current.columns, self._schedule.block
        pending: set[Load] = set()
        for load in self._unheld(current):
            size = load.width * load.dtype.itemsize
            lane = columns.lane if columns.lane in load.variables else None
            lanes = lane.high + 1 if lane else 1
            if self._uses[load] < 2 or (self._layout.grid > self._schedule.cluster and self._same_for_all_rows(load)):
                continue
            turns = ceil_div(columns.chunks, self._schedule.threads)
            if (after := self._shared.for_rows(turns * (lanes * block * max(size, SHARED_WORD)))) is None:
                continue
            if not pending.isdisjoint(post_order([load], ())):  # a gather, whose positions are on their way too
                body.line("wait_for_copies();")
                pending.clear()
            base = f"{ROWS} + {body.text(after)}"
            step = f"index_div<Index>(chunk, {self._schedule.threads})"
            slot = f"({step} * {lanes} + lane)" if lane else step
            place = f"{slot} * {block} + threadIdx.x"
            with self._over_chunks(columns), body.over_lanes(lane):
                copy = f"copy_to_shared<{load.width}>({place}, {base}, {body.load_arguments(load)});"
                body.line(guarded(body.text(load.predicate), copy))
            body.reload(load, f"load_shared<{vector_type(load.dtype, load.width)}>({place}, {base})")
            pending.add(load)
        if pending:
            body.line("wait_for_copies();")
            body.features.add("load:to-shared")

    def _write_store(self, store: Store, lane: Var | None) -> list[str]:
        """Writes a store's part inside the lane loop, and returns its part after that loop."""
        body, buffer = self._body, store.buffer
        guard = body.text(store.predicate)
        start = None if lane is None else aligned_start(buffer, store.offset, lane)
        if start is None or lane is None:
            body.features.add("store:scalar")
            body.line(guarded(guard, f"store({buffer.name}, {body.text(store.offset)}, {body.text(store.value)});"))
            return []
        body.features.add("store:vector")
        name, offset = body.fresh_name("y"), body.text(start)
        value = _before_narrowing(store.value)
        body.line(f"{vector_type(value.dtype, lane.high + 1)} {name};", depth=-2)
        body.line(f"set_lane({name}, lane, {body.text(value)});")
        if value is not store.value:
            name = f"narrowed<{C_TYPES[buffer.dtype]}>({name})"
        whole = body.text(store.predicate.for_all(lane) if lane in store.predicate.variables else store.predicate)
        lines = [guarded(whole, f"store_vector({buffer.name}, {offset}, {name});")]
        if lane in store.predicate.variables and whole != "true":
            body.features.add("store:part-of-vector")
            one = guarded(guard, f"store({buffer.name}, {offset} + lane, lane_of({name}, lane));")
            lines += ["else {", f"  {_UNROLL}", f"  for (Index lane = 0; lane < {lane.high + 1}; ++lane) {one}", "}"]
        return lines


def _before_narrowing(value: Scalar) -> Scalar:
    """The Float that `value` rounds to 16 bits, if it does; a whole vector of those is rounded faster."""
    if isinstance(value, Compute) and value.op is Own.CAST and value.dtype in (DataType.Half, DataType.BFloat16):
        (source,) = value.uses
        if isinstance(source, Scalar) and source.dtype is DataType.Float:
            return source
    return value


def _loads(current: Pass) -> list[Load]:
    return [item for item in post_order(current.values, ()) if isinstance(item, Load)]
