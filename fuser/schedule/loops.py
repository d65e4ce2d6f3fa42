"""Applies a schedule to a segment: the loops of one kernel, and the scalars that they store and fold."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from fuser.lower.evaluate import Evaluator, load
from fuser.lower.graph import Buffer, Prim, Reduce
from fuser.lower.index import ONE, ZERO, Expr, Index, Var, ceil_div, dot
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Reduced, Scalar, ScalarPool
from fuser.schedule.heuristics import Schedule, power_of_two_above
from fuser.schedule.segments import Member, Segment
from fuser.schedule.stages import Stage


@dataclass(frozen=True, eq=False)
class Columns:
    """One thread's share of a row's columns: chunks of `lane`'s width.

    With `steps`, the loop is unrolled and its last step may overshoot. Without a `chunk`, there is one column.
    """

    chunk: Var | None
    chunks: Expr
    steps: int | None
    lane: Var | None  # of the columns, or in an outer schedule of the rows
    index: Expr
    valid: Predicate


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Expr
    predicate: Predicate
    value: Scalar


@dataclass(frozen=True)
class Fold:
    reduction: Reduce
    summand: Scalar
    result: Reduced


@dataclass
class Pass:
    """One loop over the columns. Its folds are finished across threads when it ends."""

    columns: Columns
    folds: list[Fold] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)


class Loops:
    def __init__(
        self, segment: Segment, schedule: Schedule, staged: Mapping[Prim, Stage], wanted: Container[Buffer]
    ) -> None:
        """`wanted` holds the buffers that later kernels read."""
        self.schedule = schedule
        self._segment, self._staged = segment, staged
        self._pool = ScalarPool()
        self._columns: dict[int, Columns] = {}
        self._values: dict[Stage, Scalar] = {}
        self._passes: dict[tuple[int, Columns], Pass] = {}

        self.part = Var("part", schedule.row_threads)  # which of its row's threads this is
        self.row: Var | None = None
        self.row_lane: Var | None = None
        self._row_index, self._row_valid = ZERO, ALWAYS
        if schedule.kind == "pointwise":
            chunks = self._columns_of(next(iter(segment.members.values())).columns).chunks
            self.grid = -(-chunks.value // (schedule.block * schedule.steps))
        else:
            self._deal_rows()

        stored = [stage for stage in segment.members if stage.is_output or stage.buffer in wanted]
        live = set(stored)
        for stage, member in reversed(segment.members.items()):
            if stage in live:
                live.update(read.stage for read in member.reads)
        levels: dict[Stage, int] = {}
        for stage, member in segment.members.items():
            if stage in live:
                levels[stage] = self._add(member, levels, stage in stored)
        self.passes = [self._passes[key] for key in sorted(self._passes, key=lambda key: key[0])]

    def _deal_rows(self) -> None:
        schedule, rows = self.schedule, self._segment.rows
        lanes = schedule.lanes(rows) if schedule.kind == "outer" else 1
        groups, per_block = rows // lanes, schedule.block // schedule.row_threads
        self.grid = -(-groups.value // per_block)
        self.row = Var("row", self.grid * per_block)
        self.row_lane = Var("lane", lanes) if lanes > 1 else None
        self._row_index = self.row.expr * lanes + (self.row_lane.expr if self.row_lane else ZERO)
        self._row_valid = ALWAYS.within(self.row.expr, groups)

    def _columns_of(self, extent: Expr) -> Columns:
        if extent.value not in self._columns:
            self._columns[extent.value] = self._deal_columns(extent)
        return self._columns[extent.value]

    def _deal_columns(self, extent: Expr) -> Columns:
        schedule = self.schedule
        if extent.value == 1 and schedule.kind != "pointwise":
            return Columns(None, ONE, None, self.row_lane, ZERO, ALWAYS.within(self.part.expr, ONE))
        lanes = 1 if schedule.kind == "outer" else schedule.lanes(extent)
        chunks = extent // lanes
        steps, covered = None, chunks.value
        if schedule.kind == "pointwise":
            steps, tile = schedule.steps, schedule.block * schedule.steps
            covered = -(-chunks.value // tile) * tile
        elif schedule.persistent:
            steps = ceil_div(chunks, schedule.row_threads).value
            steps = steps if chunks.is_constant else power_of_two_above(steps)  # few variants over many sizes
            covered = steps * schedule.row_threads
        chunk, lane = Var("chunk", covered), Var("lane", lanes) if lanes > 1 else None
        index = chunk.expr * lanes + (lane.expr if lane else ZERO)
        return Columns(chunk, chunks, steps, lane or self.row_lane, index, ALWAYS.within(chunk.expr, chunks))

    def _predicate(self, columns: Columns) -> Predicate:
        return Predicate(self._row_valid.bounds + columns.valid.bounds)

    def _pass(self, level: int, columns: Columns) -> Pass:
        return self._passes.setdefault((level, columns), Pass(columns))

    def _add(self, member: Member, levels: Mapping[Stage, int], stored: bool) -> int:
        """Adds a member to the earliest pass that can hold it. Returns the first that can use its value."""
        stage, columns = member.stage, self._columns_of(member.columns)
        at_hand = {read.stage for read in member.reads}
        level = max((levels[read] for read in at_hand), default=0)

        def read(prim: Prim, index: Index, predicate: Predicate) -> Scalar:
            source = self._staged[prim]
            if source not in self._segment.members:
                return load(self._pool, source.buffer, index, predicate, columns.lane)
            # Segmentation saw every read that can happen; any other is under a predicate that never holds.
            return self._values[source] if source in at_hand else self._pool.unwanted(prim.dtype, predicate)

        # Every thread of a row computes the row's own values, though only the first stores them.
        predicate = self._predicate(columns) if columns.chunk or self.row is None else self._row_valid
        evaluator = Evaluator(self._pool, columns.lane, self._staged, read)
        value = member.element(evaluator, self._row_index, columns.index, predicate)
        if stage.reduction:
            summand, value = value, Reduced(stage.prim.dtype, self._row_index)
            self._pass(level, columns).folds.append(Fold(stage.reduction, summand, value))
            level, columns = level + 1, self._columns_of(ONE)
        self._values[stage] = value
        if stored:
            offset = dot(member.result_index(self._row_index, columns.index), stage.buffer.strides)
            self._pass(level, columns).stores.append(Store(stage.buffer, offset, self._predicate(columns), value))
        return level
