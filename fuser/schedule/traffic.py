"""Estimates what a segment's loops cost, from the addresses that a few sample warps load and store.

Costs are in bytes: as many as memory would move in the same time.
"""

from collections import Counter
from collections.abc import Iterator
from math import hypot, prod
from typing import Any, NamedTuple

import numpy as np

from fuser import tuning
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.graph import Buffer
from fuser.lower.index import Atom, Clamped, Expr, Var
from fuser.lower.predicate import Predicate
from fuser.lower.scalars import Load, Scalar, post_order
from fuser.options import DeviceProfile
from fuser.schedule.code_size import instructions_of
from fuser.schedule.kinds import WARP, Outer, parts_needed
from fuser.schedule.layout import Columns, Layout, RowLayout
from fuser.schedule.loops import Loops, Write

_SAMPLES = 8
_APART = np.arange(_SAMPLES)[:, None] << 56  # keeps the samples' addresses from meeting


class Traffic(NamedTuple):
    memory: float  # what it moves to and from memory, each byte once
    lines: float  # the cache lines that its instructions touch, each as often as they do
    total: float  # with its arithmetic, its threads and its launch

    @property
    def is_wasteful(self) -> bool:
        return self.lines > tuning.WASTEFUL * self.memory


class _Move(NamedTuple):
    """A load or a store of adjacent elements."""

    buffer: Buffer
    offset: Expr
    width: int
    predicate: Predicate
    is_load: bool


def traffic_of(loops: Loops, profile: DeviceProfile) -> Traffic:
    schedule, threads = loops.schedule, loops.layout.grid * loops.schedule.block
    moved = Counter[tuple[Buffer, bool]]()
    lines = instructions = 0
    held: set[Load] = set()
    for current in loops.passes:
        sample = _Sample(loops.layout, current.columns)
        scalars = [each for each in post_order(current.values) if isinstance(each, Scalar)]
        instructions += sum(sample.repeats(each.variables) * instructions_of(each) for each in scalars)
        loads = [each for each in scalars if isinstance(each, Load) and each not in held]
        held.update(loads if schedule.persistent else ())
        moves = [_Move(each.buffer, each.offset, each.width, each.predicate, True) for each in loads]
        moves += (move for write in current.writes for move in _stores(write, current.columns))
        for move in moves:
            sectors = np.unique(sample.addresses(move) // tuning.SECTOR)
            vectors = parts_needed(move.width * move.buffer.dtype.itemsize, VECTOR_BYTES)
            times = vectors * sample.repeats(move.offset.variables)
            moved[move.buffer, move.is_load] += times * len(sectors) * tuning.SECTOR
            touched = len(np.unique(sectors // (tuning.LINE // tuning.SECTOR)))
            lines += times * touched * (tuning.LINE_READ if move.is_load else tuning.LINE_WRITTEN)
    warps = threads / WARP
    memory = sum(min(buffer.nbytes, count * warps / _SAMPLES) for (buffer, _), count in moved.items())
    touching = lines * warps / _SAMPLES
    wasted = max(touching - tuning.WHOLE_LINES * memory, 0)
    issued = touching + wasted + instructions * warps * tuning.INSTRUCTION + threads * tuning.THREAD
    idling = min(1 + tuning.HALF_BUSY_THREADS * profile.multiprocessors / threads, profile.multiprocessors)
    idling = max(idling, profile.multiprocessors / loops.layout.grid)
    launch = profile.multiprocessors * profile.block_elements
    return Traffic(memory, touching, hypot(memory, issued) * idling + launch)


def _stores(write: Write, columns: Columns) -> Iterator[_Move]:
    if write.granules:
        for start in write.granules.starts:
            yield _Move(write.buffer, start, write.granules.width, write.predicate, False)
    elif write.vector_at is not None and columns.lane:
        yield _Move(write.buffer, write.vector_at, columns.lane.high + 1, write.predicate, False)
    else:
        yield _Move(write.buffer, write.offset, 1, write.predicate, False)


class _Sample:
    """A few warps from all over the grid, each at one turn of a pass. A value is an array, by warp and thread.

    Threads are placed as `codegen/part.py` and `rows.py` place them, but for the order of blocks.
    A position that is data counts as 0.
    """

    def __init__(self, layout: Layout, columns: Columns) -> None:
        schedule, self._columns = layout.schedule, columns
        self._turns, self._band = columns.steps or 1, 1
        block, thread = _spread(layout.grid, 5), _spread(schedule.block // WARP, 2) * WARP + np.arange(WARP)
        self._point: dict[Var, Any] = {
            lane: _spread(lane.high + 1, prime) for lane, prime in zip(columns.lanes, (3, 7), strict=False)
        }
        self._known: dict[Atom, Any] = {}
        if isinstance(layout, RowLayout):
            team, threads = layout.schedule.row_threads, layout.schedule.threads
            slots = schedule.block // team
            slot, part = (thread % slots, thread // slots) if isinstance(schedule, Outer) else divmod(thread, team)
            self._point[layout.slot] = block // schedule.cluster * slots + slot
            self._point[layout.part] = part = block % schedule.cluster * team + part
            self._turns = parts_needed(columns.chunks.value, threads)
            self._band = layout.band.value if layout.band else 1
            chunk = _spread(self._turns, 11) * threads + part
        else:
            chunk = (block * self._turns + _spread(self._turns, 11)) * schedule.block + thread
        if columns.chunk:
            self._point[columns.chunk] = chunk
        self._busy = chunk < columns.chunks.value if columns.chunk else np.ones(chunk.shape, bool)

    def repeats(self, variables: frozenset[Var]) -> int:
        """How often a warp works out something that depends on those."""
        lanes = prod(lane.high + 1 for lane in self._columns.lanes if lane in variables)
        return lanes * (self._turns if self._columns.chunk in variables else 1) * self._band

    def addresses(self, move: _Move) -> Any:
        """In bytes, of the threads that make it."""
        wanted = self._busy
        for bound in move.predicate.bounds:
            wanted = wanted & (self._value(bound) >= 0)
        offsets = self._value(move.offset) + move.buffer.lead.value
        return np.broadcast_to(offsets * move.buffer.dtype.itemsize + _APART, wanted.shape)[wanted]

    def _value(self, expr: Expr) -> Any:
        for atom in post_order(expr.atoms, self._known):
            if isinstance(atom, Clamped):  # no thread that the clamp would move is wanted
                self._known[atom] = atom.raw.at(self._point, self._known)
        return expr.at(self._point, self._known)


def _spread(count: int, prime: int) -> Any:
    """A number below `count` for each warp. Multiples of a root fall in step with no shape, nor with another root's."""
    return (np.arange(1, _SAMPLES + 1)[:, None] * prime**0.5 % 1 * count).astype(np.int64)
