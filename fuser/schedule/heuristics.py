"""Picks a schedule for a segment from its sizes, its memory accesses and the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Literal

from fuser.lower.evaluate import VECTOR_BYTES, Evaluator, load
from fuser.lower.graph import Buffer, Prim
from fuser.lower.index import Expr, Index, Var, dot
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Scalar, ScalarPool
from fuser.options import VECTOR_WIDTHS, DeviceProfile, Options
from fuser.schedule.segments import Segment
from fuser.schedule.stages import Stage

WARP = 32
# Threads that keep one multiprocessor's memory pipeline busy.
_BUSY_THREADS = 1024


@dataclass(frozen=True)
class Schedule:
    """How a segment's rows and columns are dealt out to threads.

    pointwise: the columns of the one row are spread over the grid.
    inner: adjacent threads share a row, and vectors run along it.
    outer: adjacent threads sit on adjacent rows, and vectors run across rows. Needs `vector` to divide the rows.

    Any segment with reductions can take inner or outer with any `row_threads` up to `block`.
    """

    kind: Literal["pointwise", "inner", "outer"]
    vector: int  # the most elements at once; a stage whose columns it does not divide takes fewer
    block: int
    row_threads: int = 1
    steps: int = 1  # vectors for each thread of a pointwise kernel
    persistent: bool = False  # loaded columns stay in registers for later passes

    def __str__(self) -> str:
        parts = [self.kind, f"vector {self.vector}", f"block {self.block}"]
        if self.kind == "pointwise":
            return ", ".join([*parts, f"steps {self.steps}"])
        return ", ".join([*parts, f"{self.row_threads} threads a row", *(["persistent"] * self.persistent)])

    def lanes(self, extent: Expr) -> int:
        """The vector width for an extent."""
        return gcd(self.vector, extent.content)


@dataclass(frozen=True)
class _Access:
    """How far one load or store moves in its buffer for a step to the next row, and to the next column."""

    itemsize: int
    row_step: int
    column_step: int


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def choose_schedule(
    segment: Segment, staged: Mapping[Prim, Stage], profile: DeviceProfile, options: Options
) -> Schedule:
    accesses = _accesses(segment, staged)
    along_columns = [access.itemsize for access in accesses if access.column_step == 1]
    along_rows = [access.itemsize for access in accesses if access.row_step == 1 and access.column_step > 1]
    columns = max((member.columns for member in segment.members.values()), key=lambda extent: extent.value)
    if not segment.reductions:
        return _pointwise(columns, _vector(along_columns, columns, options), profile, options)

    streamed = [access.itemsize for access in accesses if access.column_step == 1 and access.row_step]
    kind = options.reduction or ("outer" if sum(along_rows) > sum(streamed) else "inner")
    if kind == "inner":
        vector = _vector(along_columns, columns, options)
        chunks, groups = columns.value // vector, segment.rows.value
        # Four full vectors a thread, or many narrow ones, hide the latency of memory and spread the cost of
        # combining threads. Eight threads read a whole cache line of a row.
        share = 4 if vector >= 4 else 32 // vector
        threads, most, neighbours = max(power_of_two_above(-(-chunks // share)), 8), profile.max_block, 1
    else:
        vector = _vector(along_rows, segment.rows, options)
        chunks, groups = columns.value, segment.rows.value // vector
        neighbours = min(16, power_of_two_above(groups))
        threads, most = 1, max(1, profile.max_block // neighbours)
    while groups * threads < profile.multiprocessors * _BUSY_THREADS and threads < most:
        threads *= 2
    threads = min(options.row_threads or min(threads, most, power_of_two_above(chunks)), profile.max_block)
    block = options.block or max(threads * neighbours, min(128, power_of_two_above(groups * threads)), WARP)
    block = min(max(block, threads), profile.max_block)

    passes_again = any(
        read.stage.reduction and member.columns.value > 1
        for member in segment.members.values()
        for read in member.reads
    )
    held = -(-chunks // threads) * vector
    persistent = passes_again if options.persistent is None else options.persistent
    return Schedule(kind, vector, block, threads, persistent=persistent and held <= profile.row_registers)


def _pointwise(columns: Expr, vector: int, profile: DeviceProfile, options: Options) -> Schedule:
    chunks = columns.value // vector
    block = min(options.block or max(WARP, min(256, power_of_two_above(chunks))), profile.max_block)
    # With threads to spare, each takes several vectors, so that its arithmetic overlaps its own loads.
    plenty = chunks >= 8 * profile.multiprocessors * _BUSY_THREADS
    steps = options.steps or (max(2, 4 // vector) if plenty else 1)
    return Schedule("pointwise", vector, block, steps=min(steps, power_of_two_above(-(-chunks // block))))


def _vector(itemsizes: list[int], extent: Expr, options: Options) -> int:
    widest = min(VECTOR_WIDTHS[-1], VECTOR_BYTES // min(itemsizes, default=VECTOR_BYTES))
    return gcd(options.vector or widest, extent.content)


def _accesses(segment: Segment, staged: Mapping[Prim, Stage]) -> list[_Access]:
    pool = ScalarPool()
    row = Var("row", segment.rows.value)
    columns = {member.columns.value: Var("column", member.columns.value) for member in segment.members.values()}
    places: list[tuple[Buffer, Expr]] = []

    def read(prim: Prim, index: Index, predicate: Predicate) -> Scalar:
        if staged[prim] in segment.members:
            return Scalar(prim.dtype)
        return load(pool, staged[prim].buffer, index, predicate, None)

    evaluator = Evaluator(pool, None, staged, read)
    for stage, member in segment.members.items():
        column = columns[member.columns.value].expr
        member.element(evaluator, row.expr, column, ALWAYS)
        if stage.is_output and not stage.reduction and member.columns.value * segment.rows.value > 1:
            places.append((stage.buffer, dot(member.locate(row.expr, column), stage.buffer.strides)))
    places += ((each.buffer, each.offset) for each in pool.loads)
    next_column = dict.fromkeys(columns.values(), 1)
    return [
        _Access(buffer.dtype.itemsize, offset.at({row: 1}) - offset.at({}), offset.at(next_column) - offset.at({}))
        for buffer, offset in places
    ]
