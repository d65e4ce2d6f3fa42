"""Applies a schedule to a segment: its loops, and the scalars that they store and fold."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from math import prod

from fuser.lower.access import ATOMIC_LANES, Granules, aligned_start, granules_of, has_vector_atomic, load, offset_in
from fuser.lower.evaluate import Evaluator
from fuser.lower.graph import Buffer, Prim, Reduce, Scan, Scatter
from fuser.lower.index import ONE, ZERO, Expr, Index
from fuser.lower.opcodes import Own
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Compute, Reduced, Scalar, ScalarPool
from fuser.schedule.holding import Holder, InRegisters, InShared, loads_in
from fuser.schedule.kinds import ByRows, Schedule
from fuser.schedule.layout import Columns, RowLayout, layout_of
from fuser.schedule.members import Member, Segment
from fuser.schedule.stages import Stage


class Writing(IntEnum):
    """How a kernel writes a buffer. The emulator holds it to that, and has the twin of this list."""

    WHOLE = 0  # each element once
    UPDATE = 1  # an input, which it may read too; no element twice
    SCATTER = 2  # any elements, any number of times
    ATOMIC = 3  # likewise, but by atomics alone


@dataclass(frozen=True)
class Write:
    buffer: Buffer
    offset: Expr
    predicate: Predicate
    value: Scalar
    vector_at: Expr | None  # the first lane's offset, if the lanes go as one vector
    granules: Granules | None  # or the vectors that they are dealt out to
    how: Writing
    wanted: Scalar | None = None  # whether a scatter's value goes anywhere
    combiner: str | None = None
    merges: bool = False  # whether a warp's values for one element are combined before they go


@dataclass(frozen=True, eq=False)
class Fold:
    reduction: Reduce | Scan
    summand: Scalar
    predicate: Predicate
    result: Reduced


@dataclass
class Pass:
    """One loop over the columns. Its folds along the row are finished across threads when it ends."""

    columns: Columns
    folds: list[Fold] = field(default_factory=list)
    column_folds: list[Fold] = field(default_factory=list)  # down the band, with a total for each column
    scan: Fold | None = None  # along the row, with a total so far at each column
    writes: list[Write] = field(default_factory=list)
    held: list[InRegisters | InShared] = field(default_factory=list)  # loads that start before the loop
    edges: Pass | None = None  # the same work on the columns' edges; its folds add to this one's totals

    @property
    def with_edges(self) -> list[Pass]:
        return [self, self.edges] if self.edges else [self]

    @property
    def values(self) -> list[Scalar]:
        folds = (*self.folds, *self.column_folds, *([self.scan] if self.scan else []))
        return [
            *(fold.summand for fold in folds),
            *(each for one in self.writes for each in (one.value, one.wanted) if each),
        ]

    def write(
        self,
        stage: Stage,
        index: Index,
        predicate: Predicate,
        value: Scalar,
        wanted: Scalar | None = None,
        in_step: bool = False,
    ) -> None:
        """`in_step` says that all threads of a warp get here together."""
        buffer, lane, lanes = stage.buffer, self.columns.lane, self.columns.lanes
        offset, combiner = offset_in(buffer, stage.in_buffer(index)), None
        how = Writing.UPDATE if stage.updates else Writing.WHOLE
        if isinstance(stage.prim, Scatter):
            combiner = stage.prim.combiner
            how = Writing.ATOMIC if combiner else Writing.SCATTER
        one_atomic = has_vector_atomic(combiner, buffer.dtype) and lane and lane.high < ATOMIC_LANES
        as_vectors = (wanted is None or lane not in wanted.variables) and (combiner is None or one_atomic)
        vector_at = aligned_start(buffer, offset, lane) if lane and as_vectors else None
        granules = None
        linear = all(predicate.is_linear_in(each) and each in offset.variables for each in lanes)
        if wanted is None and linear and (vector_at is None or len(lanes) > 1):
            granules = granules_of(buffer, offset, lanes, partly=False)
        if granules and vector_at is not None and lane and granules.width <= lane.high + 1:
            granules = None
        merges = in_step and combiner is not None and vector_at is None
        self.writes.append(Write(buffer, offset, predicate, value, vector_at, granules, how, wanted, combiner, merges))


class Loops:
    def __init__(
        self,
        segment: Segment,
        schedule: Schedule,
        staged: Mapping[Prim, Stage],
        wanted: Container[Buffer],
        row_bytes: int,
    ) -> None:
        """`wanted` holds the buffers that later segments read. Rows may take `row_bytes` of shared memory."""
        self.schedule = schedule
        self.layout = layout_of(segment, schedule)
        self.after_band: list[Pass] = []  # these store the totals of the column folds
        self._segment, self._staged = segment, staged
        self._updated = {stage.buffer for stage in segment.members if stage.updates}
        self._pool = ScalarPool()
        self._values: dict[tuple[Stage, Columns], Scalar] = {}
        self._passes: dict[tuple[int, Columns], Pass] = {}

        stored = [stage for stage in segment.members if stage.is_output or stage.buffer in wanted]
        live = set(stored)
        for stage, member in reversed(segment.members.items()):
            if stage in live:
                live.update(read.stage for read in member.reads)
        levels: dict[Stage, int] = {}
        for stage, member in segment.members.items():
            if stage in live:
                levels[stage] = self._add(member, levels, stage in stored)
        for (level, columns), each in list(self._passes.items()):
            if columns.edges:
                each.edges = self._passes.pop((level, columns.edges))
        self.passes = [self._passes[key] for key in sorted(self._passes, key=lambda key: key[0])]

        holder = Holder(self.layout, (each.values for each in self.passes), row_bytes)
        for whole in self.passes:
            for each in reversed(whole.with_edges):
                each.held = holder.hold(each.columns, each.values, each is whole.edges)
        self.unroll, self.row_bytes = holder.unroll, holder.row_bytes.value

    @property
    def size(self) -> int:
        """About how many scalars would take as long to make. A store looks at the place of each lane."""
        lanes = (len(each.writes) * prod(lane.high + 1 for lane in each.columns.lanes) for each in self.passes)
        return sum(1 for _ in self._pool) + sum(lanes) // 4

    @property
    def writes(self) -> dict[Buffer, Writing]:
        return {store.buffer: store.how for each in (*self.passes, *self.after_band) for store in each.writes}

    @property
    def reads(self) -> set[Buffer]:
        values = (value for whole in self.passes for each in whole.with_edges for value in each.values)
        return {each.buffer for each in loads_in(values)}

    def _pass(self, level: int, columns: Columns) -> Pass:
        return self._passes.setdefault((level, columns), Pass(columns))

    def _add(self, member: Member, levels: Mapping[Stage, int], stored: bool) -> int:
        """Adds a member to the earliest pass that can hold it. Returns the first that can use its value."""
        layout, stage = self.layout, member.stage
        level = max((levels[read.stage] for read in member.reads), default=0)
        if stage.overwrites:  # in the last pass, as any may read the input again; only updates are added after it
            level = max(levels.values(), default=0)
        columns = layout.columns(member.columns)
        if member.down_columns:
            self._fold_down(member, self._pass(level, columns))
            return level
        shares = [columns, columns.edges] if columns.edges else [columns]
        if not stage.reduction:
            for share in shares:
                self._compute(member, level, share, stored)
            return level
        result, whole_row = Reduced(stage.prim.dtype, layout.row), layout.columns(ONE)
        for share in shares:
            self._pass(level, share).folds.append(
                Fold(stage.reduction, self._element(member, share), share.valid, result)
            )
        self._values[stage, whole_row] = result
        if stored:
            index = member.result_index(layout.row, ZERO)
            self._pass(level + 1, whole_row).write(stage, index, layout.valid(whole_row), result)
        return level + 1

    def _evaluator(self, member: Member, columns: Columns) -> Evaluator:
        lanes, at_hand = self.layout.lanes(columns), {read.stage for read in member.reads}

        def read(prim: Prim, index: Index, predicate: Predicate) -> Scalar:
            source = self._staged[prim]
            if source not in self._segment.members:
                return load(self._pool, source.buffer, index, predicate, lanes)
            if source not in at_hand:  # segmentation saw every read that can happen
                return self._pool.make(Compute, prim.dtype, Own.UNWANTED, predicate)
            return self._values.get((source, columns)) or self._values[source, self.layout.columns(ONE)]

        def trusted(position: Scalar) -> Predicate:
            """Threads that do not update an element may load it too, and find the new value there."""
            changes = self._updated and any(each.buffer in self._updated for each in loads_in([position]))
            return self.layout.valid(columns) if changes else ALWAYS

        return Evaluator(self._pool, lanes, self._staged, read, trusted)

    def _wanted(self, columns: Columns) -> Predicate:
        """Every thread of a row computes the row's own values, though only the first stores them."""
        return self.layout.valid(columns) if columns.chunk else self.layout.row_valid

    def _element(self, member: Member, columns: Columns) -> Scalar:
        return member.element(self._evaluator(member, columns), self.layout.row, columns.index, self._wanted(columns))

    def _compute(self, member: Member, level: int, columns: Columns, stored: bool) -> None:
        stage, row = member.stage, self.layout.row
        value = self._values[stage, columns] = self._element(member, columns)
        if isinstance(stage.prim, Scan):
            summand, value = value, Reduced(stage.prim.dtype, row, columns.index)
            self._values[stage, columns] = value
            self._pass(level, columns).scan = Fold(stage.prim, summand, columns.valid, value)
        if not stored:
            return
        index, wanted = member.result_index(row, columns.index), None
        if isinstance(stage.prim, Scatter):
            index, wanted = self._evaluator(member, columns).destination(stage.prim, index, self._wanted(columns))
        in_step = not isinstance(self.schedule, ByRows)
        self._pass(level, columns).write(stage, index, self.layout.valid(columns), value, wanted, in_step)

    def _fold_down(self, member: Member, during: Pass) -> None:
        layout, stage, columns = self.layout, member.stage, during.columns
        assert stage.reduction and isinstance(layout, RowLayout)
        total = Reduced(stage.prim.dtype, columns.index)
        during.column_folds.append(Fold(stage.reduction, self._element(member, columns), layout.row_valid, total))
        index = (layout.slot.expr, *member.locate(ZERO, columns.index)[2:])
        self.after_band.append(Pass(columns))
        self.after_band[-1].write(stage, index, layout.slot_valid & columns.valid, total)
