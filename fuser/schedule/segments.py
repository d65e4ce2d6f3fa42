"""Groups stages into segments, each of which becomes one set of loops."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from fuser import tuning
from fuser.lower.access import Lanes, offset_in
from fuser.lower.evaluate import Evaluator
from fuser.lower.graph import Bands, LibraryCall, LibraryResult, Prim, Scatter
from fuser.lower.index import ZERO, Expr, Index, flatten, variable
from fuser.lower.predicate import ALWAYS, Predicate
from fuser.lower.scalars import Load, Scalar, ScalarPool
from fuser.options import DeviceProfile
from fuser.schedule.members import Member, Segment
from fuser.schedule.placements import on_its_own, placements
from fuser.schedule.stages import Stage

Pays = Callable[[Segment, Stage, Segment], bool]  # whether to go from a segment and a stage to the two joined


def segment(
    stages: Sequence[Stage], staged: Mapping[Prim, Stage], profile: DeviceProfile, pays: Pays = lambda *_: True
) -> list[Segment]:
    """Segments in launch order."""
    segments: list[Segment] = []
    place: dict[Stage, int] = {}
    calls: dict[LibraryCall, int] = {}
    last_read: dict[Prim, int] = {}  # in which segment
    twins = _twins(stages)
    for stage in _in_placing_order(stages):
        if isinstance(stage.prim, LibraryResult):  # the results of one call are one segment
            place[stage] = calls.setdefault(stage.prim.call, len(segments))
            if place[stage] < len(segments):
                segments[place[stage]].members.update(on_its_own(stage).members)
                continue
        first = max([0, *(place[each] for each in stage.follows), *(place[each] + 1 for each in stage.after)])
        large = [leaf for leaf in stage.leaves if leaf.count >= stage.count]
        sharing = sorted(last_read[leaf] for leaf in large if leaf in last_read)[-tuning.NEIGHBOURS :]
        latest = range(len(segments) - tuning.NEIGHBOURS, len(segments))
        candidates = (at for at in dict.fromkeys([*sharing, first, *latest]) if first <= at < len(segments))
        for position in () if stage.starts_segment else candidates:
            if joined := _join(segments[position], stage, twins[stage], staged, profile, pays):
                segments[position], place[stage] = joined, position
                break
        else:
            place[stage] = len(segments)
            segments.append(on_its_own(stage))
        last_read.update(dict.fromkeys(large, place[stage]))
    return segments


def _in_placing_order(stages: Sequence[Stage]) -> list[Stage]:
    """A scatter's base goes early, so that the scatter can join whatever makes its values.

    Folds down bands wait for the row reductions that they may join, and updates for all else.
    """
    turn: dict[Stage, int] = {}
    for stage in stages:
        own = 3 if stage.updates else 2 if isinstance(stage.prim, Bands) else 1
        turn[stage] = max([own, *(turn[each] for each in stage.follows)])
        if isinstance(stage.prim, Scatter) and not stage.updates and not stage.after[0].follows:
            turn[stage.after[0]] = 0
    return sorted(stages, key=turn.__getitem__)


def _twins(stages: Sequence[Stage]) -> Mapping[Stage, set[Stage]]:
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


def _join(
    host: Segment, stage: Stage, twins: set[Stage], staged: Mapping[Prim, Stage], profile: DeviceProfile, pays: Pays
) -> Segment | None:
    """`host` with `stage` added, if it can take it."""
    inside = [read for read in stage.reads if read in host.members]
    if (
        isinstance(host.first.prim, LibraryResult)
        or any(read.ends_launch or host.members[read].down_columns for read in inside)
        or len(stage.inlined) // 2 + host.size > tuning.MAX_SIZE
        or len(stage.leaves - host.leaves) + host.buffers >= tuning.MAX_BUFFERS
        or (stage.reduction and len(host.reductions) >= tuning.MAX_REDUCTIONS)
    ):
        return None
    related = bool(inside) or not host.leaves.isdisjoint(stage.leaves) or not twins.isdisjoint(host.members)
    for candidate, member in placements(host, stage, related, profile):
        if inside and not _reads_own_elements(candidate, member, staged):
            continue
        joined = Segment(candidate.rows, {**candidate.members, stage: member})
        is_sound = _old_values_stay_with_writers(joined) and _overwrites_own_elements(candidate, member, staged)
        if is_sound and pays(host, stage, joined):
            return joined
    return None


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
    _evaluate(member, Evaluator(pool, Lanes(), staged, read), row, column)
    return sound


def _old_values_stay_with_writers(joined: Segment) -> bool:
    """What is worked out from an input is worked out again by each thread that needs it.

    So if the input is updated here, all of that must have the update's columns, and with them its threads.
    """
    for update in (each for each in joined.members.values() if each.stage.overwrites):
        dependent = {joined.members[each] for each in update.stage.overwrites if each in joined.members}
        for other in joined.members.values() if dependent else ():
            if any(read in dependent and not read.stage.reduction for read in other.reads):
                dependent.add(other)
        if any(each.columns.value != update.columns.value for each in dependent):
            return False
    return True


def _overwrites_own_elements(host: Segment, member: Member, staged: Mapping[Prim, Stage]) -> bool:
    """Whether each element of the input that `member` updates is read here only at the column that writes it."""
    stage = member.stage
    readers = [host.members[each] for each in stage.overwrites if each in host.members]
    if not readers:
        return True
    if isinstance(stage.prim, Scatter):
        return False
    row, column = variable("row", host.rows.value), variable("column", member.columns.value)
    pool = ScalarPool()
    evaluator = Evaluator(pool, Lanes(), staged, lambda prim, index, _: Scalar(prim.dtype, *index))
    for reader in readers:
        _evaluate(reader, evaluator, row, column)
    own = offset_in(stage.buffer, stage.in_buffer(member.locate(row, column)))
    return all(each.offset == own for each in pool if isinstance(each, Load) and each.buffer is stage.buffer)


def _evaluate(member: Member, evaluator: Evaluator, row: Expr, column: Expr) -> None:
    """All that it reads for that element."""
    member.element(evaluator, row, column, ALWAYS)
    if isinstance(member.stage.prim, Scatter):
        evaluator.destination(member.stage.prim, member.locate(row, column), ALWAYS)
