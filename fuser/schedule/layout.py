"""Which elements of a segment each thread works on, under a schedule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import gcd

from fuser.lower.access import Lanes
from fuser.lower.index import ONE, ZERO, Expr, Symbol, Var, as_expr, ceil_div, clamped, unclamped
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.schedule.kinds import (
    ByRows,
    Elementwise,
    Fitted,
    Inner,
    Outer,
    Pointwise,
    Schedule,
    Tiled,
    parts_needed,
    steps_in_registers,
)
from fuser.schedule.members import Member, Segment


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
    across: Var | None = None  # in a tile, which of its rows; or in an outer schedule, of its columns
    edges: Columns | None = None  # what lies before and after the row's whole vectors

    @property
    def lanes(self) -> tuple[Var, ...]:
        """Outermost first."""
        return tuple(lane for lane in (self.across, self.lane) if lane)


@dataclass(frozen=True)
class _Axis:
    """An extent, cut into vectors."""

    extent: Expr
    lane: Var | None
    peeled: bool = False  # rows start anywhere in a vector, so that vectors start on the boundaries of memory
    start: Callable[[Expr], Expr] | None = None  # gives a peeled row's offset in that memory, unless it is dense

    @property
    def lanes(self) -> int:
        return self.lane.high + 1 if self.lane else 1

    @property
    def even(self) -> bool:
        return self.extent.content % self.lanes == 0 and self.start is None

    @property
    def vectors(self) -> Expr:
        if self.even:
            return self.extent // self.lanes
        return ceil_div(self.extent + (self.lanes - 1 if self.peeled else 0), self.lanes)

    def at(self, vector: Expr, row: Expr = ZERO) -> tuple[Expr, Predicate]:
        """The position of each lane of that vector, and whether the axis has it."""
        lane = self.lane.expr if self.lane else ZERO
        if self.even:
            return clamped(vector, self.vectors) * self.lanes + lane, ALWAYS.within(vector, self.vectors)
        start = self.start(row) if self.start else row * self.extent
        position = vector * self.lanes + lane - (start % self.lanes if self.peeled else ZERO)
        return clamped(position, self.extent), ALWAYS.within(position, self.extent)

    def vectors_in(self, whole: Expr) -> Expr:
        """In `whole` elements, which are this axis over and over."""
        return self.vectors if whole == self.extent else whole // self.extent * self.vectors

    def repeated_at(self, vector: Expr, whole: Expr) -> tuple[Expr, Predicate]:
        if whole == self.extent:
            return self.at(vector)
        repeat, within = divmod(vector, self.vectors)
        position, valid = self.at(within, repeat)
        return repeat * self.extent + position, valid.within(vector, self.vectors_in(whole))


class _Trimmed(_Axis):
    """A row of odd length, as the whole vectors of dense memory that lie inside it, and the edges left over.

    No vector then needs a test of each lane. Some rows have one vector fewer than `vectors`. The tail has fewer than
    `lanes` elements. The head has 1 to `lanes`, so that every row's first vector is found in the same way.
    """

    @property
    def vectors(self) -> Expr:
        return self.extent // self.lanes

    def _head(self, row: Expr) -> Expr:
        return -(row * self.extent % self.lanes) + self.lanes

    def at(self, vector: Expr, row: Expr = ZERO) -> tuple[Expr, Predicate]:
        assert self.lane
        first = vector * self.lanes + self._head(row)
        return clamped(first + self.lane.expr, self.extent), ALWAYS.requiring(self.extent - first - self.lanes)

    def edge_at(self, edge: Expr, row: Expr) -> tuple[Expr, Predicate]:
        """Edges are counted through the row's last `lanes` elements, and on through its first."""
        lanes, head = self.lanes, self._head(row)
        tail = (row + 1) * self.extent % lanes
        position = edge % lanes + (ONE - edge // lanes % 2) * (self.extent - lanes)
        return clamped(position, self.extent), ALWAYS.within(edge - lanes + tail, tail + head)


def _row_axis(extent: Expr, lane: Var | None) -> _Axis:
    """A row shorter than two vectors may have no whole one to trim to."""
    axis = _Axis(extent, lane, peeled=True)
    return axis if axis.even or extent.value < 2 * axis.lanes else _Trimmed(extent, lane, peeled=True)


def row_vectors(extent: Expr, lanes: int) -> int:
    """The vectors that the threads of a reduction's row share out."""
    return _row_axis(extent, _lane(lanes)).vectors.value


def _margin(extent: Expr) -> int:
    """Added to a variable's range. It keeps the test against a varying extent at sizes that happen not to need it."""
    return 0 if extent.is_constant else 1


def _lane(lanes: int, name: str = "lane") -> Var | None:
    return Var(name, lanes) if lanes > 1 else None


class Layout:
    grid: int

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.row, self.row_valid = ZERO, ALWAYS
        self._columns: dict[int, Columns] = {}

    def columns(self, extent: Expr) -> Columns:
        return self._columns[extent.value]

    def lanes(self, columns: Columns) -> Lanes:
        return Lanes(
            columns.lanes[::-1], self.schedule.unaligned, self.valid(columns), columns.chunk, bool(columns.steps)
        )

    def valid(self, columns: Columns) -> Predicate:
        return self.row_valid & columns.valid


class ElementwiseLayout(Layout):
    """Without reductions, a segment is one row."""

    schedule: Elementwise
    stretches: int  # the grid is a multiple of them

    def _spread(self, chunks: Expr, steps: int) -> Var:
        """Sizes the grid for that many chunks."""
        tile = self.schedule.block * steps
        blocks = parts_needed(chunks.value, tile)
        self.stretches = min(self.schedule.stretches, blocks)
        self.grid = parts_needed(blocks, self.stretches) * self.stretches
        return Var("chunk", self.grid * tile + _margin(chunks) * tile)


class _PointwiseLayout(ElementwiseLayout):
    def __init__(self, segment: Segment, schedule: Pointwise) -> None:
        super().__init__(schedule)
        elements = segment.members[segment.first].columns
        run = schedule.run or elements
        update = next((each for each in segment.members.values() if each.stage.buffer is schedule.peeled_for), None)
        start = partial(_start_of_run, update, run) if update else None
        axis = _Axis(run, _lane(schedule.lanes(run)), bool(schedule.run or start), start)
        chunks = axis.vectors_in(elements)
        chunk = self._spread(chunks, schedule.steps)
        place = axis.repeated_at(chunk.expr, elements)
        self._columns[elements.value] = Columns(chunk, chunks, schedule.steps, axis.lane, *place)


def _start_of_run(member: Member, run: Expr, number: Expr) -> Expr:
    """In elements of its buffer, from a boundary of 16 bytes."""
    return member.stage.own_trail.offset(member.locate(ZERO, number * run)) + member.stage.buffer.lead


class _TiledLayout(ElementwiseLayout):
    def __init__(self, segment: Segment, schedule: Tiled) -> None:
        super().__init__(schedule)
        elements, width = segment.members[segment.first].columns, schedule.width
        rows = _Axis(elements // width, _lane(schedule.thread_rows, "across"))
        columns = _Axis(width, _lane(schedule.vector))
        wide, tall = schedule.threads_wide, schedule.block // schedule.threads_wide
        tiles_wide = ceil_div(columns.vectors, wide)
        chunks = ceil_div(rows.vectors, tall) * tiles_wide * schedule.block
        chunk = self._spread(chunks, 1)
        tile, thread = divmod(chunk.expr, schedule.block)
        row, row_valid = rows.at(tile // tiles_wide * tall + thread // wide)
        column, column_valid = columns.at(tile % tiles_wide * wide + thread % wide)
        valid = row_valid & column_valid
        self._columns[elements.value] = Columns(chunk, chunks, 1, columns.lane, row * width + column, valid, rows.lane)


class RowLayout(Layout):
    """A *slot* is the group of threads that works on one row, on a vector of rows, or on a band of rows in turn."""

    schedule: ByRows

    def __init__(self, segment: Segment, schedule: ByRows) -> None:
        super().__init__(schedule)
        self.part = Var("part", schedule.threads)  # which of its slot's threads this is
        self.band, self._scans = segment.band, segment.scans
        per_block = schedule.block // schedule.row_threads
        varies = isinstance(schedule, Fitted) and not all(each.columns.is_constant for each in segment.members.values())
        # The threads of a slot, and the slots of a block.
        self.threads, self.block_slots = (
            Symbol(count).expr if varies else as_expr(count) for count in (schedule.threads, per_block)
        )
        rows = _Axis(segment.rows, None)
        if isinstance(schedule, Outer):
            rows = _Axis(run := schedule.run or segment.rows, _lane(schedule.lanes(run)))
        slots = segment.bands or rows.vectors_in(segment.rows)
        blocks = parts_needed(slots.value, per_block)
        self.grid = blocks * schedule.cluster
        margin = 0 if self.block_slots == ONE else _margin(slots * self.block_slots)  # else the grid may overshoot
        self.slot, self.row_lane = Var("row", blocks * per_block + margin), rows.lane
        self.slot_valid = ALWAYS.within(self.slot.expr, slots)
        self.turn: Var | None = None  # which row of the slot's band
        if self.band is None:
            self.row, self.row_valid = rows.repeated_at(self.slot.expr, segment.rows)
        else:
            self.turn = Var("turn", self.band.value)
            self.row = self.slot.expr * self.band + self.turn.expr
            self.row_valid = ALWAYS.within(self.row, segment.rows)

    def columns(self, extent: Expr) -> Columns:
        if extent.value not in self._columns:
            self._columns[extent.value] = self._deal_columns(extent)
        return self._columns[extent.value]

    def _deal_columns(self, extent: Expr) -> Columns:
        schedule = self.schedule
        if extent.value == 1:
            return Columns(None, ONE, None, self.row_lane, ZERO, ALWAYS.within(self.part.expr, ONE))
        if isinstance(schedule, Outer):
            across = lane = _lane(gcd(schedule.depth, extent.content), "across")
        else:
            across, lane = None, _lane(schedule.lanes(extent))
        # Down a band, a thread must keep to its columns; and a scan must take them in order.
        axis = _Axis(extent, lane, peeled=self._scans) if self.band or self._scans else _row_axis(extent, lane)
        steps, covered = None, axis.vectors.value
        if isinstance(schedule, Fitted):
            steps = schedule.steps
        elif schedule.persistent and not (isinstance(schedule, Inner) and schedule.shared):
            steps = steps_in_registers(extent, schedule.threads, covered)
        if steps or self._scans:
            covered = (steps or parts_needed(covered, schedule.threads)) * schedule.threads
        chunk = Var("chunk", covered + _margin(extent) * (steps is not None or not axis.even))
        # Offsets have the row without its clamp, and must be peeled by the same for their alignment to be provable.
        row = unclamped(self.row)
        edges = self._deal_edges(axis, row) if isinstance(axis, _Trimmed) else None
        vector_lane = self.row_lane if isinstance(schedule, Outer) else lane
        return Columns(chunk, axis.vectors, steps, vector_lane, *axis.at(chunk.expr, row), across, edges)

    def _deal_edges(self, axis: _Trimmed, row: Expr) -> Columns:
        count, threads = 2 * axis.lanes, self.schedule.threads
        steps = parts_needed(count, threads)
        edge = Var("chunk", steps * threads + _margin(self.threads) * count)
        return Columns(edge, as_expr(count), steps, None, *axis.edge_at(edge.expr, row))


def layout_of(segment: Segment, schedule: Schedule) -> Layout:
    match schedule:
        case Pointwise():
            return _PointwiseLayout(segment, schedule)
        case Tiled():
            return _TiledLayout(segment, schedule)
        case ByRows():
            return RowLayout(segment, schedule)
    raise AssertionError(f"a {schedule.kind} schedule has no layout")
