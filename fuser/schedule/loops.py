"""Applies a schedule to a segment: its loops, and the scalars that they store and fold."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from fuser.lower.access import aligned_start, load, offset_in
from fuser.lower.evaluate import Evaluator
from fuser.lower.graph import Buffer, Prim, Reduce, Scan, Scatter
from fuser.lower.index import ONE, ZERO, Expr, Index, unflatten
from fuser.lower.opcodes import Own
from fuser.lower.predicate import Predicate
from fuser.lower.scalars import Compute, Reduced, Scalar, ScalarPool
from fuser.schedule.holding import Holder, InRegisters, InShared, loads_in
from fuser.schedule.kinds import Schedule
from fuser.schedule.layout import Columns, RowLayout, layout_of
from fuser.schedule.segments import Member, Segment
from fuser.schedule.stages import Stage


@dataclass(frozen=True)
class Write:
    buffer: Buffer
    offset: Expr
    predicate: Predicate
    value: Scalar
    vector_at: Expr | None  # the first lane's offset, if the lanes go as one vector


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
        return [*(fold.summand for fold in folds), *(each.value for each in self.writes)]

    def write(self, buffer: Buffer, index: Index, predicate: Predicate, value: Scalar) -> None:
        offset, lane = offset_in(buffer, index), self.columns.lane
        vector_at = aligned_start(buffer, offset, lane) if lane else None
        self.writes.append(Write(buffer, offset, predicate, value, vector_at))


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
    def writes(self) -> list[Buffer]:
        return [store.buffer for each in (*self.passes, *self.after_band) for store in each.writes]

    @property
    def overwrites(self) -> bool:
        """Whether it writes only some elements, of a buffer that an earlier launch filled."""
        return isinstance(self._segment.first.prim, Scatter)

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
            self._store(stage, member.result_index(layout.row, ZERO), result, self._pass(level + 1, whole_row))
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

        return Evaluator(self._pool, lanes, self._staged, read)

    def _wanted(self, columns: Columns) -> Predicate:
        """Every thread of a row computes the row's own values, though only the first stores them."""
        return self.layout.valid(columns) if columns.chunk else self.layout.row_valid

    def _element(self, member: Member, columns: Columns) -> Scalar:
        return member.element(self._evaluator(member, columns), self.layout.row, columns.index, self._wanted(columns))

    def _compute(self, member: Member, level: int, columns: Columns, stored: bool) -> None:
        stage, row = member.stage, self.layout.row
        value = self._values[stage, columns] = self._element(member, columns)
        if not stored:
            return
        during, index = self._pass(level, columns), member.result_index(row, columns.index)
        if isinstance(stage.prim, Scan):
            summand, value = value, Reduced(stage.prim.dtype, row, columns.index)
            self._values[stage, columns] = value
            during.scan = Fold(stage.prim, summand, columns.valid, value)
        if isinstance(stage.prim, Scatter):
            index, checked = self._evaluator(member, columns).indirect(stage.prim, index, self._wanted(columns))
            # Along an axis of one element the offset has no use for the position, but it is checked all the same.
            value = self._pool.make(Compute, value.dtype, Own.AFTER, value, checked)
        self._store(stage, index, value, during)

    def _store(self, stage: Stage, index: Index, value: Scalar, during: Pass) -> None:
        during.write(stage.buffer, index, self.layout.valid(during.columns), value)

    def _fold_down(self, member: Member, during: Pass) -> None:
        layout, stage, columns = self.layout, member.stage, during.columns
        assert stage.reduction and isinstance(layout, RowLayout)
        total = Reduced(stage.prim.dtype, columns.index)
        during.column_folds.append(Fold(stage.reduction, self._element(member, columns), layout.row_valid, total))
        index = (layout.slot.expr, *unflatten(columns.index, stage.prim.shape[1:]))
        self.after_band.append(Pass(columns))
        self.after_band[-1].write(
            stage.buffer, index, Predicate(layout.slot_valid.bounds + columns.valid.bounds), total
        )
