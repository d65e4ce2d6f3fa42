"""Groups stages into segments, each of which becomes one set of loops.

A segment has rows, and each of its stages has some number of columns in every row. A stage may read another of
the same segment only at the very element that the other computes there: for a reduction, that is the row's own.
A segment may also fold down its columns, a band of rows at a time; those totals are for later kernels only.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from fuser import tuning
from fuser.lower.access import Lanes
from fuser.lower.evaluate import Evaluator
from fuser.lower.graph import Bands, LibraryCall, LibraryResult, Prim, Reduce, Scan, Scatter
from fuser.lower.index import ONE, ZERO, Expr, Index, flatten, product, unflatten, variable
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Scalar, ScalarPool
from fuser.options import DeviceProfile
from fuser.schedule.stages import Stage

Locate = Callable[[Expr, Expr], Index]


@dataclass(eq=False)
class Member:
    """A stage placed in a segment."""

    stage: Stage
    columns: Expr
    locate: Locate  # (row, column) -> the index that it computes; for a reduction, the operand's index
    reads: list[Member] = field(default_factory=list)  # members whose values it takes without going through memory
    down_columns: bool = False  # whether it folds bands of rows, rather than each row

    def element(self, evaluator: Evaluator, row: Expr, column: Expr, predicate: Predicate) -> Scalar:
        """The value that it stores there; for a reduction, the one that it folds in."""
        prim, index = self.stage.prim, self.locate(row, column)
        if isinstance(prim, Reduce):
            return evaluator.element(prim.operands[0], index, predicate)
        return evaluator.compute(prim, index, predicate)

    def result_index(self, row: Expr, column: Expr) -> Index:
        return unflatten(row, self.stage.prim.shape) if self.stage.reduction else self.locate(row, column)


@dataclass(eq=False)
class Segment:
    """A pointwise segment has one row."""

    rows: Expr
    members: dict[Stage, Member]

    @property
    def reductions(self) -> list[Member]:
        return [member for member in self.members.values() if member.stage.reduction and not member.down_columns]

    @property
    def first(self) -> Stage:
        return next(iter(self.members))

    @property
    def _banded(self) -> Prim | None:
        return next((member.stage.prim for member in self.members.values() if member.down_columns), None)

    @property
    def band(self) -> Expr | None:
        """The rows that one group of threads takes in turn, if the segment folds down its columns."""
        return self._banded.operands[0].shape[1] if self._banded else None

    @property
    def bands(self) -> Expr | None:
        return self._banded.shape[0] if self._banded else None

    @property
    def size(self) -> int:
        return sum(stage.size for stage in self.members)

    @property
    def buffers(self) -> int:
        """At most how many it reads and writes."""
        return len(self.leaves) + len(self.members)

    @property
    def leaves(self) -> frozenset[Prim]:
        return frozenset[Prim]().union(*(stage.leaves for stage in self.members))


def segment(stages: list[Stage], staged: Mapping[Prim, Stage], profile: DeviceProfile) -> list[Segment]:
    """Segments in launch order."""
    segments: list[Segment] = []
    place: dict[Stage, int] = {}
    calls: dict[LibraryCall, int] = {}
    # Folds down bands wait for the row reductions that they may join.
    late: set[Stage] = set()
    for stage in stages:
        if isinstance(stage.prim, Bands) or not late.isdisjoint(stage.follows):
            late.add(stage)
    twins = _twins(stages)
    for stage in sorted(stages, key=late.__contains__):
        if isinstance(stage.prim, LibraryResult):  # the results of one call are one segment
            place[stage] = calls.setdefault(stage.prim.call, len(segments))
            if place[stage] < len(segments):
                segments[place[stage]].members[stage] = _alone(stage)
                continue
        first = max((place[read] for read in stage.follows), default=0)
        candidates = dict.fromkeys([first, *range(max(first, len(segments) - tuning.NEIGHBOURS), len(segments))])
        for position in candidates if segments and not stage.alone else ():
            if joined := _join(segments[position], stage, twins[stage], staged, profile):
                segments[position], place[stage] = joined, position
                break
        else:
            place[stage] = len(segments)
            segments.append(Segment(product(_kept(stage.prim)), {stage: _alone(stage)}))
    return segments


def _twins(stages: list[Stage]) -> Mapping[Stage, set[Stage]]:
    """For each reduction, the like ones that a stage reads beside it. Only in one segment can that stage join them."""
    twins: defaultdict[Stage, set[Stage]] = defaultdict(set)
    for stage in stages:
        alike = defaultdict(list)
        for read in stage.reads:
            if read.reduction:
                alike[read.reduction.operands[0].shape, read.reduction.dims].append(read)
        for group in alike.values():
            for read in group:
                twins[read].update(group)
    return twins


def _kept(prim: Prim) -> Index:
    """The axes that make up the rows of a segment that starts with `prim`."""
    if isinstance(prim, Scan):
        return (*prim.shape[: prim.dim], *prim.shape[prim.dim + 1 :])
    return prim.shape if isinstance(prim, Reduce) else ()


def _alone(stage: Stage) -> Member:
    """The placement of a stage that has its own way."""
    prim = stage.prim
    if isinstance(prim, Scatter):
        shape = prim.operands[1].shape
        return Member(stage, product(shape), lambda _, column: unflatten(column, shape))
    if not isinstance(prim, Reduce | Scan):
        return Member(stage, product(prim.shape), lambda _, column: _in_memory_order(stage, column))
    dims = prim.dims if isinstance(prim, Reduce) else (prim.dim,)
    folded = [prim.operands[0].shape[dim] for dim in dims]

    def locate(row: Expr, column: Expr) -> Index:
        kept, gone = iter(unflatten(row, _kept(prim))), iter(unflatten(column, folded))
        return tuple(next(gone if dim in dims else kept) for dim in range(len(prim.operands[0].shape)))

    return Member(stage, product(folded), locate)


def _in_memory_order(stage: Stage, flat: Expr) -> Index:
    strides = stage.buffer.strides
    return unflatten(flat, stage.prim.shape, sorted(range(len(strides)), key=lambda dim: strides[dim].value))


def _operand_position(reduction: Member, row: Expr, column: Expr) -> Expr:
    return flatten(reduction.locate(row, column), reduction.stage.prim.operands[0].shape)


def _following(member: Member, reduction: Member) -> Member:
    """A member of a pointwise segment, walking its elements as `reduction` walks its operand's."""
    return Member(
        member.stage,
        reduction.columns,
        lambda row, column: member.locate(ZERO, _operand_position(reduction, row, column)),
    )


def _join(
    host: Segment, stage: Stage, twins: set[Stage], staged: Mapping[Prim, Stage], profile: DeviceProfile
) -> Segment | None:
    """`host` with `stage` added, if it can take it."""
    inside = [read for read in stage.reads if read in host.members]
    if (
        host.first.alone
        or any(read.ends_launch or host.members[read].down_columns for read in inside)
        or stage.size + host.size > tuning.MAX_SIZE
        or len(stage.leaves - host.leaves) + host.buffers >= tuning.MAX_BUFFERS
        or (stage.reduction and len(host.reductions) >= tuning.MAX_REDUCTIONS)
    ):
        return None
    related = bool(inside) or not host.leaves.isdisjoint(stage.leaves) or not twins.isdisjoint(host.members)
    for candidate, member in _placements(host, stage, related, profile):
        if not inside or _reads_own_elements(candidate, member, staged):
            return Segment(candidate.rows, {**candidate.members, stage: member})
    return None


def _placements(host: Segment, stage: Stage, related: bool, profile: DeviceProfile) -> Iterator[tuple[Segment, Member]]:
    """Ways worth trying to lay `stage` over `host`, each with the host as it would then be."""
    alone, reductions = _alone(stage), host.reductions
    count, rows = stage.prim.count, host.rows.value
    if not reductions:
        elements = host.first.prim.count
        if stage.reduction is None and count == elements:
            yield host, alone
        elif stage.reduction and related and stage.prim.operands[0].count == elements:
            members = {other: _following(member, alone) for other, member in host.members.items()}
            for other, member in members.items():
                member.reads = [members[read.stage] for read in host.members[other].reads]
            yield Segment(product(stage.prim.shape), members), alone
        return
    if related and isinstance(stage.prim, Bands) and _takes_bands(host, stage.prim, profile):
        yield host, _down_columns(stage)
        return
    if not related or count % rows:
        return
    widest = max(member.columns.value for member in host.members.values())
    columns = alone.columns.value if stage.reduction else count // rows
    if host.band and columns not in (1, widest):
        return  # its columns would not fit in the registers that the band's were sized for
    if columns > max(widest, profile.block_elements) and rows < profile.multiprocessors:
        return  # a few blocks would do what a kernel of its own spreads over the device
    if stage.reduction:
        if count == rows:
            yield host, alone
        return
    for reduction in reductions:
        if reduction.columns.value == columns:
            yield host, _following(alone, reduction)
    width = ONE if columns == 1 else product(stage.prim.shape) // host.rows
    yield host, Member(stage, width, lambda row, column: unflatten(row * width + column, stage.prim.shape))


def _takes_bands(host: Segment, prim: Bands, profile: DeviceProfile) -> bool:
    band, columns = prim.operands[0].shape[1], prim.count // prim.shape[0].value
    folding = sum(member.down_columns for member in host.members.values())
    return (
        prim.rows.value == host.rows.value
        and (host.band or band).value == band.value
        and folding < tuning.MAX_COLUMN_FOLDS
        and all(member.columns.value in (1, columns) for member in host.members.values())
        and 1 < columns <= profile.max_block * profile.max_cluster * profile.band_registers
    )


def _down_columns(stage: Stage) -> Member:
    _, band, *kept = stage.prim.operands[0].shape
    return Member(
        stage, product(kept), lambda row, column: (*divmod(row, band), *unflatten(column, kept)), down_columns=True
    )


def _reads_own_elements(host: Segment, member: Member, staged: Mapping[Prim, Stage]) -> bool:
    """Whether `member` provably reads `host`'s members only where they are at hand. Records which it reads."""
    row, column = variable("row", host.rows.value), variable("column", member.columns.value)
    pool = ScalarPool()
    sound = True

    def read(prim: Prim, index: Index, _: Predicate) -> Scalar:
        nonlocal sound
        if other := host.members.get(staged[prim]):
            per_row = other.stage.reduction or other.columns.value == 1
            own = other.result_index(row, ZERO if per_row else column)
            aligned = per_row or other.columns.value == member.columns.value
            sound = sound and bool(aligned) and flatten(index, prim.shape) == flatten(own, prim.shape)
            member.reads.append(other)
        return Scalar(prim.dtype, *index)

    member.reads = []
    member.element(Evaluator(pool, Lanes(), staged, read), row, column, ALWAYS)
    return sound
