"""Writes one segment's share of a kernel: its loops, loads and stores. `rows.py` adds what reductions need."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fuser.codegen.body import UNROLL, Body, guarded
from fuser.codegen.text import C_TYPES, vector_type
from fuser.ir import DataType
from fuser.lower.index import Var
from fuser.lower.opcodes import Own
from fuser.lower.scalars import Compute, Scalar
from fuser.schedule.holding import InRegisters
from fuser.schedule.layout import Columns
from fuser.schedule.loops import Loops, Pass, Write

_FOLD_WORK = 16  # of combining the threads of a row


class PartWriter:
    """Its statements expect `block`, the number of this block among the part's own."""

    def __init__(self, loops: Loops, body: Body) -> None:
        self.work = 0
        self._loops, self._body = loops, body

    def write(self) -> None:
        for each in self._loops.passes:
            self._hold(each)
            self._write_loop(each)

    def _turns(self, columns: Columns) -> int:
        return columns.steps or 1

    def _chunk_at_step(self, steps: int) -> str:
        return f"(Index(block) * {steps} + step) * {self._loops.schedule.block} + threadIdx.x"

    @contextmanager
    def _over_chunks(self, columns: Columns) -> Iterator[None]:
        body, schedule, chunk = self._body, self._loops.schedule, columns.chunk
        assert chunk and columns.steps
        body.largest_index = max(body.largest_index, chunk.high + schedule.block * schedule.cluster)
        with body.loop(chunk, UNROLL, f"for (int step = 0; step < {columns.steps}; ++step)"):
            body.line(f"const Index chunk = {self._chunk_at_step(columns.steps)};")
            yield

    def _before_lanes(self, current: Pass) -> None:
        pass

    def _in_each_lane(self, current: Pass) -> None:
        pass

    def _write_loop(self, current: Pass) -> None:
        body, columns, layout = self._body, current.columns, self._loops.layout
        before = body.statements
        with self._over_chunks(columns), body.over_lanes(columns.across):
            self._before_lanes(current)
            with body.over_lanes(columns.lane):
                self._in_each_lane(current)
                vector_stores = [line for each in current.writes for line in self._store(each, columns.lane)]
            for line in vector_stores:
                body.line(line)

        each_thread = self._turns(columns) * (body.statements - before + 1) + _FOLD_WORK * len(current.folds)
        for lane in layout.lanes(columns).variables:
            each_thread *= lane.high + 1
        self.work += layout.grid * layout.schedule.block * each_thread

    def _hold(self, current: Pass) -> None:
        """Starts all of a pass's loads before any is used, into registers that later passes use again."""
        body, columns = self._body, current.columns
        for load, prefetch in (each for each in current.held if isinstance(each, InRegisters)):
            lanes = [lane for lane in (columns.across, columns.lane) if lane and lane in load.variables]
            name = body.fresh_name("held")
            sizes = "".join(f"[{size}]" for size in (columns.steps, *(lane.high + 1 for lane in lanes)))
            body.line(f"{vector_type(load.dtype, load.width)} {name}{sizes};")
            element = f"{name}[step]" + "".join(f"[{lane.name}]" for lane in lanes)
            with self._over_chunks(columns), ExitStack() as loops:
                for lane in lanes:
                    loops.enter_context(body.over_lanes(lane))
                body.line(f"{element} = {body.load_text(load)};")
                if prefetch is not None:
                    body.line(f"prefetch({load.buffer.name}, {body.text(prefetch)}, {body.text(load.buffer.span)});")
            body.bind(load, element)

    def _store(self, store: Write, lane: Var | None) -> list[str]:
        """Writes a store's part inside the lane loop, and returns its part after that loop."""
        body, buffer = self._body, store.buffer
        guard = body.text(store.predicate)
        if store.vector_at is None or lane is None:
            body.features.add("store:scalar")
            body.line(guarded(guard, f"store({buffer.name}, {body.text(store.offset)}, {body.text(store.value)});"))
            return []
        body.features.add("store:vector")
        name, offset = body.fresh_name("y"), body.text(store.vector_at)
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
            lines += ["else {", f"  {UNROLL}", f"  for (Index lane = 0; lane < {lane.high + 1}; ++lane) {one}", "}"]
        return lines


def _before_narrowing(value: Scalar) -> Scalar:
    """The Float that `value` rounds to 16 bits, if it does; a whole vector of those is rounded faster."""
    if isinstance(value, Compute) and value.op is Own.CAST and value.dtype in (DataType.Half, DataType.BFloat16):
        (source,) = value.uses
        if isinstance(source, Scalar) and source.dtype is DataType.Float:
            return source
    return value
