"""Applies a schedule to a segment: its loops, and the scalars that they store and fold."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from fuser.lower.access import load, offset_in
from fuser.lower.evaluate import Evaluator
from fuser.lower.graph import Buffer, Prim, Reduce, Scan, Scatter
from fuser.lower.index import ONE, Expr, Index, unflatten
from fuser.lower.predicate import Predicate
from fuser.lower.scalars import Compute, Load, Reduced, Scalar, ScalarPool, post_order
from fuser.schedule.kinds import Schedule
from fuser.schedule.layout import Columns, Layout
from fuser.schedule.segments import Member, Segment
from fuser.schedule.stages import Stage


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Expr
    predicate: Predicate
    value: Scalar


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
    stores: list[Store] = field(default_factory=list)

    @property
    def values(self) -> list[Scalar]:
        folds = (*self.folds, *self.column_folds, *([self.scan] if self.scan else []))
        return [*(fold.summand for fold in folds), *(each.value for each in self.stores)]


class Loops:
    def __init__(
        self, segment: Segment, schedule: Schedule, staged: Mapping[Prim, Stage], wanted: Container[Buffer]
    ) -> None:
        """`wanted` holds the buffers that later segments read."""
        self.schedule = schedule
        self.layout = Layout(segment, schedule)
        self.after_band: list[Pass] = []  # these store the totals of the column folds
        self._segment, self._staged = segment, staged
        self._pool = ScalarPool()
        self._values: dict[Stage, Scalar] = {}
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
        self.passes = [self._passes[key] for key in sorted(self._passes, key=lambda key: key[0])]

    @property
    def writes(self) -> list[Buffer]:
        return [store.buffer for each in (*self.passes, *self.after_band) for store in each.stores]

    @property
    def overwrites(self) -> bool:
        """Whether it writes only some elements, of a buffer that an earlier launch filled."""
        return isinstance(self._segment.first.prim, Scatter)

    @cached_property
    def reads(self) -> set[Buffer]:
        values = [value for each in self.passes for value in each.values]
        return {item.buffer for item in post_order(values, ()) if isinstance(item, Load)}

    def _pass(self, level: int, columns: Columns) -> Pass:
        return self._passes.setdefault((level, columns), Pass(columns))

    def _add(self, member: Member, levels: Mapping[Stage, int], stored: bool) -> int:
        """Adds a member to the earliest pass that can hold it. Returns the first that can use its value."""
        layout, stage = self.layout, member.stage
        columns = layout.columns(member.columns)
        lanes = layout.lanes(columns)
        at_hand = {read.stage for read in member.reads}
        level = max((levels[read] for read in at_hand), default=0)

        def read(prim: Prim, index: Index, predicate: Predicate) -> Scalar:
            source = self._staged[prim]
            if source not in self._segment.members:
                return load(self._pool, source.buffer, index, predicate, lanes)
            # Segmentation saw every read that can happen; any other is under a predicate that never holds.
            return self._values[source] if source in at_hand else self._pool.unwanted(prim.dtype, predicate)

        # Every thread of a row computes the row's own values, though only the first stores them.
        predicate = layout.valid(columns) if columns.chunk else layout.row_valid
        evaluator = Evaluator(self._pool, lanes, self._staged, read)
        value = member.element(evaluator, layout.row, columns.index, predicate)
        if member.down_columns:
            self._fold_down(member, value, self._pass(level, columns))
            return level
        if stage.reduction:
            summand, value = value, Reduced(stage.prim.dtype, layout.row)
            self._pass(level, columns).folds.append(Fold(stage.reduction, summand, columns.valid, value))
            level, columns = level + 1, layout.columns(ONE)
        if isinstance(stage.prim, Scan) and stored:
            summand, value = value, Reduced(stage.prim.dtype, layout.row, columns.index)
            self._pass(level, columns).scan = Fold(stage.prim, summand, columns.valid, value)
        self._values[stage] = value
        if stored:
            index = member.result_index(layout.row, columns.index)
            if isinstance(stage.prim, Scatter):
                index, checked = evaluator.indirect(stage.prim, index, predicate)
                # Along an axis of one element the offset has no use for the position, but it is checked all the same.
                value = self._pool.make(Compute, value.dtype, "((void){1}, {0})", value, checked)
            offset = offset_in(stage.buffer, index)
            self._pass(level, columns).stores.append(Store(stage.buffer, offset, layout.valid(columns), value))
        return level

    def _fold_down(self, member: Member, summand: Scalar, during: Pass) -> None:
        layout, stage, columns = self.layout, member.stage, during.columns
        assert stage.reduction and layout.slot
        total = Reduced(stage.prim.dtype, columns.index)
        during.column_folds.append(Fold(stage.reduction, summand, layout.row_valid, total))
        offset = offset_in(stage.buffer, (layout.slot.expr, *unflatten(columns.index, stage.prim.shape[1:])))
        predicate = Predicate(layout.slot_valid.bounds + columns.valid.bounds)
        self.after_band.append(Pass(columns, stores=[Store(stage.buffer, offset, predicate, total)]))
