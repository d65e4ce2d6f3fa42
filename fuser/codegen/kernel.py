"""Writes one kernel: its signature, its loops, and its stores and reductions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import cache
from importlib.resources import files

from fuser.codegen.body import Body, post_order
from fuser.codegen.text import C_TYPES, literal, vector_type
from fuser.lower.build import element_code
from fuser.lower.evaluate import vector_start
from fuser.lower.graph import Buffer
from fuser.lower.index import Var
from fuser.lower.scalars import Argument, Load
from fuser.schedule.heuristics import WARP, Schedule
from fuser.schedule.loops import Columns, Fold, Loops, Pass, Store

_INCLUDE = files("fuser.codegen") / "include"
HEADERS = tuple(sorted(each.name for each in _INCLUDE.iterdir() if each.name.endswith(".cuh")))
_UNROLL = "#pragma unroll"
_MAX_NARROW_INDEX = 2**31 - 1
_WIDEST_ELEMENT = 16


class Shared(Enum):
    """Arguments that the runtime owns."""

    FAULT = "the record in which kernels report a bad index"


@dataclass(frozen=True)
class Parameter:
    """Each is 8 bytes wide. It carries a buffer's address, one of the call's scalars, or a size."""

    c_type: str
    name: str
    carries: Buffer | Argument | int | Shared


@dataclass(frozen=True)
class Kernel:
    """One launch."""

    name: str
    definition: str
    parameters: tuple[Parameter, ...]
    schedule: Schedule
    grid: int
    shared_bytes: int
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    features: frozenset[str]
    work: int

    @property
    def source(self) -> str:
        """CUDA C++ that compiles with the headers in `fuser/codegen/include` on the path."""
        return module_source([self])


def module_source(kernels: Sequence[Kernel]) -> str:
    definitions = "\n".join(kernel.definition for kernel in kernels)
    return f'#include "fuser.cuh"\n\nnamespace fuser {{\n\n{definitions}\n}}  // namespace fuser\n'


@cache
def header_text(name: str) -> str:
    return (_INCLUDE / name).read_text(encoding="utf-8")


def write_kernel(number: int, loops: Loops, wide_index: bool) -> Kernel:
    schedule, writer = loops.schedule, _Writer(loops)
    body = writer.body
    writes = tuple(dict.fromkeys(store.buffer for each in loops.passes for store in each.stores))
    parameters = [
        *(Parameter(f"const {C_TYPES[each.dtype]}* __restrict__", each.name, each) for each in body.reads),
        *(Parameter(f"{C_TYPES[each.dtype]}* __restrict__", each.name, each) for each in writes),
        *(Parameter(C_TYPES[each.dtype], f"S{each.position}", each) for each in body.arguments),
        *(Parameter("int64", f"size{position}", symbol.low) for position, symbol in enumerate(body.symbols)),
    ]
    if "index:checked" in body.features:
        parameters.append(Parameter("Fault*", "fault", Shared.FAULT))

    wide = wide_index or body.largest_index > _MAX_NARROW_INDEX
    name = f"{schedule.kind}{'' if schedule.kind == 'pointwise' else '_reduction'}_{number}"
    signature = ",\n".join(f"    {parameter.c_type} {parameter.name}" for parameter in parameters)
    lines = [
        f"using Index = {'int64' if wide else 'int'};",
        *(f"const Index n{position} = size{position};" for position in range(len(body.symbols))),
        *body.lines,
    ]
    definition = (
        f"// {schedule}\n"
        f'extern "C" __global__ void __launch_bounds__({schedule.block}) {name}(\n{signature}) {{\n'
        + "".join(f"  {line}\n" for line in lines)
        + "}\n"
    )
    features = body.features | {
        f"schedule:{schedule.kind}{'-persistent' * schedule.persistent}",
        f"index:{64 if wide else 32}-bit",
        f"passes:{min(len(loops.passes), 4)}",
    }
    shared_bytes = schedule.block * _WIDEST_ELEMENT if "reduce:across-warps" in features else 0
    reads = tuple(body.reads)
    return Kernel(
        name, definition, tuple(parameters), schedule, loops.grid, shared_bytes, reads, writes,
        frozenset(features), writer.work,
    )  # fmt: skip


class _Writer:
    def __init__(self, loops: Loops) -> None:
        self.body = Body()
        self.work = 0
        self._loops, self._schedule = loops, loops.schedule
        self._rows_per_block = self._schedule.block // self._schedule.row_threads
        if loops.row is not None:
            self._place_thread(loops.row)
        for each in loops.passes:
            self._write_pass(each)

    def _place_thread(self, row: Var) -> None:
        threads, rows, outer = self._schedule.row_threads, self._rows_per_block, self._schedule.kind == "outer"
        in_block, part = (f"% {rows}", f"/ {rows}") if outer else (f"/ {threads}", f"% {threads}")
        self.body.line(f"const Index row = Index(blockIdx.x) * {rows} + threadIdx.x {in_block};")
        self.body.line(f"const Index part = threadIdx.x {part};")
        self.body.bind(row, "row")
        self.body.bind(self._loops.part, "part")
        self.body.largest_index = row.high

    def _turns(self, columns: Columns) -> int:
        return columns.steps or -(-columns.chunks.value // self._schedule.row_threads)

    @contextmanager
    def _over_chunks(self, columns: Columns) -> Iterator[None]:
        body, schedule, chunk = self.body, self._schedule, columns.chunk
        if chunk is None:
            yield
            return
        body.largest_index = max(body.largest_index, chunk.high + schedule.block)
        if columns.steps is None:
            header = f"for (Index chunk = part; chunk < {body.text(columns.chunks)}; chunk += {schedule.row_threads})"
            # Unrolling keeps several loads in flight; in a short loop it only costs compile time.
            with body.loop(chunk, f"{_UNROLL} {4 if self._turns(columns) >= 4 else 1}", header):
                yield
            return
        with body.loop(chunk, _UNROLL, f"for (int step = 0; step < {columns.steps}; ++step)"):
            if schedule.kind == "pointwise":
                position = f"(Index(blockIdx.x) * {columns.steps} + step) * {schedule.block} + threadIdx.x"
            else:
                position = f"step * {schedule.row_threads} + part"
            body.line(f"const Index chunk = {position};")
            yield

    @contextmanager
    def _over_lanes(self, lane: Var | None) -> Iterator[None]:
        header = f"for (Index lane = 0; lane < {lane.high + 1}; ++lane)" if lane else ""
        with self.body.loop(lane, _UNROLL, header) if lane else nullcontext():
            yield

    def _write_pass(self, current: Pass) -> None:
        body, columns = self.body, current.columns
        before = body.statements
        if columns.steps and (self._schedule.persistent or columns.steps > 1):
            self._load_ahead(current)
        totals = [self._start_fold(fold) for fold in current.folds]
        with self._over_chunks(columns):
            vector_stores = []
            with self._over_lanes(columns.lane):
                for fold, total in zip(current.folds, totals, strict=True):
                    combined = _combined(fold, total, body.text(fold.summand))
                    body.line(_guarded(body.text(columns.valid), f"{total} = {combined};"))
                for store in current.stores:
                    vector_stores += self._write_store(store, columns.lane)
            for line in vector_stores:
                body.line(line)
        for fold, total in zip(current.folds, totals, strict=True):
            self._finish_fold(fold, total)

        threads = self._loops.grid * self._schedule.block
        lanes = columns.lane.high + 1 if columns.lane else 1
        self.work += threads * lanes * (self._turns(columns) * (body.statements - before + 1) + 16 * len(current.folds))

    def _load_ahead(self, current: Pass) -> None:
        """Starts all of a pass's loads before any is used, into registers that later passes use again."""
        body, columns = self.body, current.columns
        values = [*(fold.summand for fold in current.folds), *(store.value for store in current.stores)]
        for load in list(post_order(values, body)):
            if isinstance(load, Load) and columns.chunk in load.variables:
                lane = columns.lane if columns.lane in load.variables else None
                name = body.fresh_name("held")
                sizes = f"[{columns.steps}]" + (f"[{lane.high + 1}]" if lane else "")
                body.line(f"{vector_type(load.dtype, load.width)} {name}{sizes};")
                element = f"{name}[step]{'[lane]' if lane else ''}"
                with self._over_chunks(columns), self._over_lanes(lane):
                    body.line(f"{element} = {body.load_text(load)};")
                body.bind(load, element)

    def _write_store(self, store: Store, lane: Var | None) -> list[str]:
        """Writes a store's part inside the lane loop, and returns its part after that loop."""
        body, buffer = self.body, store.buffer
        value, guard = body.text(store.value), body.text(store.predicate)
        start = vector_start(buffer, store.offset, store.predicate, lane)
        if start is None or lane is None:
            body.features.add("store:scalar")
            body.line(_guarded(guard, f"store({buffer.name}, {body.text(store.offset)}, {value});"))
            return []
        body.features.add("store:vector")
        name = body.fresh_name("y")
        body.line(f"{vector_type(buffer.dtype, lane.high + 1)} {name};", depth=-2)
        body.line(f"{name}.lanes[lane] = {value};")
        return [_guarded(guard, f"store_vector({buffer.name}, {body.text(start)}, {name});")]

    def _start_fold(self, fold: Fold) -> str:
        """Declares a running total, one for each of the thread's rows, and returns how to refer to it."""
        dtype, lane = fold.result.dtype, self._loops.row_lane
        name, identity = self.body.fresh_name("total"), literal(fold.reduction.identity, dtype)
        if lane is None:
            self.body.line(f"{C_TYPES[dtype]} {name} = {identity};")
            return name
        self.body.line(f"{C_TYPES[dtype]} {name}[] = {{{', '.join([identity] * (lane.high + 1))}}};")
        return f"{name}[lane]"

    def _finish_fold(self, fold: Fold, total: str) -> None:
        body, threads, c_type = self.body, self._schedule.row_threads, C_TYPES[fold.result.dtype]
        stride = self._rows_per_block if self._schedule.kind == "outer" else 1
        if threads > 1:
            combine = f"[]({c_type} a, {c_type} b) {{ return {_combined(fold, 'a', 'b')}; }}"
            with self._over_lanes(self._loops.row_lane):
                body.line(f"{total} = reduce_row<{threads}, {stride}>({total}, {combine});")
        span = "in-thread" if threads == 1 else "across-warps" if threads * stride > WARP else "in-warp"
        body.features.add(f"reduce:{span}")
        body.bind(fold.result, total)


def _combined(fold: Fold, first: str, second: str) -> str:
    return element_code(fold.reduction.combiner, fold.result.dtype)[0].format(first, second)


def _guarded(condition: str, statement: str) -> str:
    return statement if condition == "true" else f"if ({condition}) {statement}"
