"""The ways in which a stage's elements can be laid over a segment's rows and columns."""

from collections.abc import Callable, Iterator

from fuser import tuning
from fuser.lower.graph import Bands, Held, Map, Reduce, Scan
from fuser.lower.index import ONE, ZERO, Expr, Index, flatten, product, unflatten
from fuser.lower.opcodes import cost_of
from fuser.options import DeviceProfile
from fuser.schedule.grain import Walk
from fuser.schedule.members import Member, Segment
from fuser.schedule.stages import Stage


def on_its_own(stage: Stage) -> Segment:
    """The segment that starts with `stage`."""
    prim = stage.prim
    if not isinstance(prim, Reduce | Scan):
        order = _own_order(stage)
        return Segment(ONE, {stage: Member(stage, product(order.shape), lambda _, column: order.index(column))})
    dims = prim.dims if isinstance(prim, Reduce) else (prim.dim,)
    # Where operands lie in different orders, rows follow one that runs across them, and columns one that runs along.
    walks = [stage.walk, *(trail.walk(stage.walk.shape) for trail in stage.trails[1:])]
    kept = min(walks, key=lambda walk: walk.digits[-1].dim in dims).across(dims)
    folded = min(walks, key=lambda walk: walk.digits[-1].dim not in dims).along(dims)
    if isinstance(prim, Scan):
        folded = Walk.row_major(prim.shape).along(dims)
    member = Member(stage, folded.extent, lambda row, column: folded.index(column, kept.index(row)))
    return Segment(kept.extent, {stage: member})


def _own_order(stage: Stage) -> Walk:
    """That of its buffer, so that it stores whole vectors."""
    return stage.own_trail.walk(stage.walk.shape)


def placements(host: Segment, stage: Stage, related: bool, profile: DeviceProfile) -> Iterator[tuple[Segment, Member]]:
    """Ways worth trying to lay `stage` over `host`, each with the host as it would then be."""
    if host.reductions or host.scans:
        found = _over_rows(host, stage, profile) if related else ()
        yield from ((host, member) for member in found if _suits_rows(host, member, profile))
    elif stage.count != host.first.count:
        return
    elif not stage.reduction:
        # The values of an update wait for their like, which would find no room among strangers.
        waits = stage.count > 1 and any(isinstance(each.prim, Held) for each in (stage, host.first))
        # One thread would work out one long expression after another, where a launch runs them side by side.
        long = stage.count == 1 and any(
            isinstance(each, Map) and cost_of(each.op).transcendental for each in stage.inlined
        )
        if related or not (waits or long):
            yield from ((host, member) for member in _beside(host, stage))
            yield host, on_its_own(stage).members[stage]
    elif related:
        rows = on_its_own(stage)
        for turned in _turned_to_rows(host, rows.members[stage], rows.rows):
            if all(_suits_rows(rows, member, profile) for member in turned.members.values()):
                yield turned, rows.members[stage]


def _share_memory(first: Stage, second: Stage) -> bool:
    return bool(first.trails and second.trails) and first.trails[0].origin is second.trails[0].origin


def _beside(host: Segment, stage: Stage) -> Iterator[Member]:
    """With each element where a member works out the one that it reads, or reads the same memory."""
    alike = [
        member for member in host.members.values() if member.stage.count == stage.count and not member.down_columns
    ]
    read = next((each for each in alike if each.stage in stage.reads and not each.stage.reduction), None)
    if read:
        yield _following(stage, read, Walk.row_major(read.stage.walk.shape), Walk.row_major(stage.walk.shape))
    if sharing := next((each for each in alike if _share_memory(each.stage, stage)), None):
        yield _following(stage, sharing, sharing.stage.walk, stage.walk)


def _following(stage: Stage, leader: Member, its_order: Walk, own_order: Walk) -> Member:
    """The nth element in the one order goes with the leader's nth in the other."""
    return Member(
        stage, leader.columns, lambda row, column: own_order.index(its_order.position(leader.locate(row, column)))
    )


def _turned_to_rows(host: Segment, reduction: Member, rows: Expr) -> Iterator[Segment]:
    """A pointwise segment, walking its elements as `reduction` walks its operand's."""
    first, theirs = host.first, reduction.stage.walk
    order, shape = _own_order(first), first.walk.shape
    ways: list[Callable[[Index], Expr]] = [
        lambda index: order.position(first.walk.index(theirs.position(index))),
        lambda index: order.position(unflatten(flatten(index, theirs.shape), shape)),
    ]
    for position in ways if _share_memory(first, reduction.stage) else reversed(ways):
        members = {stage: _at(member, reduction, position) for stage, member in host.members.items()}
        for stage, member in members.items():
            member.reads = [members[read.stage] for read in host.members[stage].reads]
        yield Segment(rows, members)


def _at(member: Member, reduction: Member, position: Callable[[Index], Expr]) -> Member:
    return Member(
        member.stage,
        reduction.columns,
        lambda row, column: member.locate(ZERO, position(reduction.locate(row, column))),
    )


def _over_rows(host: Segment, stage: Stage, profile: DeviceProfile) -> Iterator[Member]:
    if host.scans:
        if not stage.reduction:
            yield from _beside(host, stage)
        return
    if isinstance(stage.prim, Bands) and _takes_bands(host, stage.prim, profile):
        down = _down_columns(stage)
        banded = Segment(host.rows, {**host.members, stage: down})
        if all(_suits_rows(banded, member, profile) for member in host.members.values()):  # bands rule tiles out
            yield down
        return
    rows = host.rows.value
    if stage.prim.count != rows if stage.reduction else stage.count % rows:
        return
    columns, widest = stage.count // rows, _widest(host)
    if host.band and columns not in (1, widest):
        return  # its columns would not fit in the registers that the band's were sized for
    if columns > max(widest, profile.block_elements) and rows < profile.multiprocessors:
        return  # a few blocks would do what a kernel of its own spreads over the device
    if stage.reduction:
        yield on_its_own(stage).members[stage]
        return
    shape = stage.walk.shape
    yield from _beside(host, stage)
    orders = dict.fromkeys([_own_order(stage), Walk.row_major(shape), stage.walk])
    for reduction in {each.stage.walk: each for each in host.reductions if each.columns.value == columns}.values():
        its_order = Walk.row_major(reduction.stage.walk.shape)
        yield from (_following(stage, reduction, its_order, order) for order in orders)
    if columns == 1:  # as the results lie
        results = host.reductions[0]
        yield Member(
            stage,
            ONE,
            lambda row, _: unflatten(flatten(results.result_index(row, ZERO), results.stage.prim.shape), shape),
        )
    width = ONE if columns == 1 else product(shape) // host.rows
    for order in orders:
        yield Member(stage, width, lambda row, column, order=order: order.index(row * width + column))  # type: ignore[misc]


def _widest(host: Segment) -> int:
    return max(member.columns.value for member in host.members.values())


def _suits_rows(host: Segment, member: Member, profile: DeviceProfile) -> bool:
    """Whether all the large memory that `member` streams through runs along the rows, or across enough of them."""
    stage, leader = member.stage, host.members[host.first] if host.scans else host.reductions[0]
    if not profile.is_large(stage.count) or member.columns.value == 1:
        return True
    # Across the rows, each thread takes several; and a member with more columns would be left with too few threads.
    across = member.columns.value <= _widest(host) and not host.band
    leads_across = bool(leader.stage.trails) and _steps(leader, leader.stage.trails[0].offset)[1] > tuning.SHORT_STRIDE
    if leads_across and member.columns.value > tuning.GRAIN_SHARE * _widest(host):
        return False
    if host.scans or host.rows.value < tuning.TILED_ROWS * profile.multiprocessors:
        across = across and leads_across
    # Whatever the leader's loads cost, they are made anyway.
    shared = {(trail.origin, _steps(leader, trail.offset)) for trail in leader.stage.trails if leader is not member}
    for trail in (*stage.trails, *[stage.own_trail] * (stage.is_output and not stage.reduction)):
        row_step, column_step = _steps(member, trail.offset)
        if (trail.origin, (row_step, column_step)) in shared:
            continue
        best = min(filter(None, trail.steps(stage.walk.shape).values()), default=0)
        if column_step > max(best, tuning.SHORT_STRIDE) and not (across and row_step <= best):
            return False
    return True


def _steps(member: Member, offset: Callable[[Index], Expr]) -> tuple[int, int]:
    """To the next row, and to the next column."""
    first, *others = (offset(member.locate(*place)).at({}) for place in ((ZERO, ZERO), (ONE, ZERO), (ZERO, ONE)))
    return abs(others[0] - first), abs(others[1] - first)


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
    kept, band = stage.walk.across((0, 1)), stage.walk.shape[1]
    return Member(
        stage, kept.extent, lambda row, column: (*divmod(row, band), *kept.index(column)[2:]), down_columns=True
    )
