"""Chooses the loads that a kernel starts ahead of a pass, and where it keeps them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fuser.lower.index import ZERO, Division, Expr, ceil_div
from fuser.lower.opcodes import Own
from fuser.lower.scalars import Load, Scalar, Turn, Vector, post_order
from fuser.schedule.kinds import SHARED_WORD, ByRows, Fitted, Inner, power_of_two_below
from fuser.schedule.layout import Columns, Layout, RowLayout
from fuser.tuning import BYTES_IN_FLIGHT, CACHED_ROWS, MANY_CLUSTERS


class InRegisters(NamedTuple):
    load: Load
    prefetch: Expr | None  # the offset of the same elements in the band's next row


class InShared(NamedTuple):
    """In slots that are the thread's own, so that no barrier is needed."""

    load: Load
    start: Expr  # in bytes, among the kernel's rows
    waits: bool  # for the copies before it: it is a gather, whose positions are on their way too


def loads_in(values: Iterable[Scalar]) -> list[Load]:
    return [item for item in post_order(values) if isinstance(item, Load)]


class Holder:
    """Is asked about each loop of one segment in turn. `passes` has the values of each, without its edges."""

    def __init__(self, layout: Layout, passes: Iterable[Sequence[Scalar]], row_bytes: int) -> None:
        self._layout, self._schedule, self._row_limit = layout, layout.schedule, row_bytes
        self._uses = Counter(load for values in passes for load in loads_in(values))
        self._held: set[Load] = set()
        self.row_bytes = ZERO

    @property
    def unroll(self) -> int:
        """Unrolling a long loop keeps several loads in flight."""
        most = self._schedule.unroll if isinstance(self._schedule, ByRows) else 1
        widths = sum(load.width * load.dtype.itemsize for load in self._uses)
        return power_of_two_below(max(min(most, BYTES_IN_FLIGHT // max(widths, 1)), 1))

    def hold(self, columns: Columns, values: Sequence[Scalar], edges: bool) -> list[InRegisters | InShared]:
        schedule = self._schedule
        held: list[InRegisters | InShared] = []
        if isinstance(schedule, Inner) and schedule.shared and not edges:
            held += self._in_shared(columns, values, schedule)
        elif columns.steps and (edges or schedule.persistent or columns.steps > 1 or columns.across):
            held += self._in_registers(columns, values)
        self._held.update(each.load for each in held)
        return held

    def _unheld(self, columns: Columns, values: Sequence[Scalar]) -> list[Load]:
        loads = (load for load in loads_in(values) if columns.chunk in load.variables and load not in self._held)
        return [load for load in loads if not any(isinstance(each, Turn) for each in load.variables)]

    def _same_for_all_rows(self, load: Load) -> bool:
        """Then a cache will have it. Peeling moves its offset a little from row to row, but never onward."""
        layout, offset = self._layout, load.offset
        return isinstance(layout, RowLayout) and offset.at({layout.slot: CACHED_ROWS}) - offset.at({}) < CACHED_ROWS

    def _in_registers(self, columns: Columns, values: Sequence[Scalar]) -> Iterator[InRegisters]:
        # What a cache has anyway is left out where registers are short. A shifted vector's pieces take twice as many.
        shifted = (item for item in post_order(values) if isinstance(item, Vector) and item.op is Own.SHIFTED)
        halves = {half for item in shifted for half in item.uses}
        short = isinstance(self._schedule, Fitted) and self._schedule.branches
        for load in self._unheld(columns, values):
            if not ((short or load in halves) and self._same_for_all_rows(load)):
                yield InRegisters(load, self._in_next_row(load.offset))

    def _in_next_row(self, offset: Expr) -> Expr | None:
        """A band's rows come one after another, with no other work to cover the wait for memory."""
        turn = self._layout.turn if isinstance(self._layout, RowLayout) else None
        if turn is None or any(isinstance(atom, Division) and turn in atom.variables for atom in offset.atoms):
            return None
        ahead = offset.replacing(lambda atom: turn.expr + 1 if atom is turn else None)
        return None if ahead == offset else ahead

    def _common_to_blocks(self, load: Load, columns: Columns, schedule: Inner) -> bool:
        """Copies bypass the first cache, so blocks that all copy the same few lines would queue for them."""
        clusters = self._layout.grid // schedule.cluster
        row = columns.chunks.value * (columns.lane.high + 1 if columns.lane else 1)
        fits_in_a_row = load.buffer.nbytes <= row * load.dtype.itemsize
        return (clusters > 1 and self._same_for_all_rows(load)) or (clusters >= MANY_CLUSTERS and fits_in_a_row)

    def _in_shared(self, columns: Columns, values: Sequence[Scalar], schedule: Inner) -> Iterator[InShared]:
        """What later passes need again, as far as there is room."""
        pending: set[Load] = set()
        for load in self._unheld(columns, values):
            if self._uses[load] < 2 or self._common_to_blocks(load, columns, schedule):
                continue
            lanes = columns.lane.high + 1 if columns.lane and columns.lane in load.variables else 1
            slot_bytes = max(load.width * load.dtype.itemsize, SHARED_WORD)
            size = ceil_div(columns.chunks, schedule.threads) * (lanes * schedule.block * slot_bytes)
            if self.row_bytes.value + size.value <= self._row_limit:
                waits = not pending.isdisjoint(post_order([load]))
                pending = {load} if waits else {*pending, load}
                yield InShared(load, self.row_bytes, waits)
                self.row_bytes += size
