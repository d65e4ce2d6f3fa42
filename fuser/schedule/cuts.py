"""Chooses the values that are computed once each, instead of wherever they are used."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import takewhile
from math import prod
from typing import NamedTuple

from fuser import tuning
from fuser.ir import Kind
from fuser.lower.graph import (
    Bands,
    Combining,
    Effect,
    Gather,
    Held,
    HostScalar,
    Map,
    Overlay,
    Prim,
    Ragged,
    Reduce,
    Reindexed,
    Scan,
    Source,
    Statistic,
    View,
)
from fuser.lower.index import axis_variables, product
from fuser.lower.opcodes import cost_of
from fuser.options import DeviceProfile
from fuser.schedule.durations import own_durations
from fuser.schedule.grain import Grains
from fuser.schedule.patterns import broadcasts, only_enlarges, repeating_axes, reshapes, shown


def choose_cuts(
    ordered: Sequence[Prim], outputs: Sequence[Prim], grains: Grains, profile: DeviceProfile, inline: bool
) -> set[Prim]:
    """`ordered` has all that `outputs` need, operands first. A reduction that is not cut is written out as a sum."""
    cuts: set[Prim] = {prim for prim in ordered if isinstance(prim, Reduce | Scan | Statistic | Held | Effect)}
    if inline:
        cuts -= _short_reductions(ordered) - _under_few_rows(ordered, profile)
    cuts |= _tangled_reshapes(ordered, {*outputs, *cuts}, grains)
    durations = _cut_repeated_work(ordered, cuts, profile)
    _cut_gathered_tables(ordered, cuts, grains, profile)
    _cut_broadcast_tables(ordered, cuts, grains, profile)
    _cut_large_expressions(ordered, cuts)
    _cut_popular_values(ordered, cuts, outputs, durations, profile)
    return cuts


def _short_reductions(ordered: Sequence[Prim]) -> set[Prim]:
    """Those of few terms, unless their results are spread out again, as a normalization's are."""
    wanted: dict[Prim, int] = {}  # how many elements the largest user works out
    short: dict[Prim, Hashable] = {}
    spread = set()
    for prim in reversed(ordered):
        count = max(wanted.get(prim, 0), prim.count if isinstance(prim, Effect) or prim not in wanted else 0)
        if isinstance(prim, Reduce):
            rows = prim.operands[0].count, prim.terms  # those of the same rows had better share a kernel
            folded = (prim.operands[0].shape[dim] for dim in prim.dims)
            if (
                isinstance(prim, Bands)
                or prim.terms > tuning.SHORT_AXIS
                or not all(each.is_constant for each in folded)
            ):
                count = prim.count
            elif count > prim.count:
                spread.add(rows)
                count = prim.count
            else:
                short[prim] = rows
            count *= prim.terms
        for operand in prim.operands:
            # Windows overlap too, but no row kernel would serve them. They are judged by what they cost.
            restarts = isinstance(prim, Effect | Reindexed | Gather | Overlay)
            wanted[operand] = max(wanted.get(operand, 0), operand.count if restarts else count)
    return {prim for prim, rows in short.items() if rows not in spread}


def _under_few_rows(ordered: Sequence[Prim], profile: DeviceProfile) -> set[Prim]:
    """Large reductions whose results are folded again by a few blocks, as in `x.sum(0).sum()`.

    How many blocks was settled by the count of those results, and not by that of their terms.
    """
    under: set[Prim] = set()
    found: set[Prim] = set()
    for prim in reversed(ordered):
        if prim in under and isinstance(prim, Reduce) and profile.is_large(prim.operands[0].count):
            found.add(prim)
        if isinstance(prim, Scan):
            is_narrow = prim.count // prim.shape[prim.dim].value < profile.multiprocessors
        elif isinstance(prim, Reduce) and prim.terms > tuning.SHORT_AXIS:
            is_narrow = prim.count * profile.max_cluster < profile.multiprocessors
        else:
            is_narrow = prim in under and prim not in found and not isinstance(prim, Effect)
        under.update(prim.operands if is_narrow else ())
    return found


def _tangled_reshapes(ordered: Sequence[Prim], stored: set[Prim], grains: Grains) -> set[Prim]:
    """Those of which much is read out of order. A tile can transpose one only while it is read in row-major order."""
    read: Counter[Prim] = Counter()  # about how many elements of each its users take
    reordered: Counter[Prim] = Counter()  # of those, how many reach a user that does not keep their order
    for prim in reversed(ordered):
        keeps_order = isinstance(prim, Map) or (isinstance(prim, View) and reshapes(prim))
        computed = prim.count if prim in stored else min(read[prim], prim.count)
        for operand in set(prim.operands):
            taken = operand.count if isinstance(prim, Combining | Effect) else min(computed, operand.count)
            read[operand] += taken
            reordered[operand] += min(reordered[prim], taken) if keeps_order else taken
    return {prim for prim in ordered if tuning.GRAIN_SHARE * reordered[prim] > prim.count and grains.is_tangled(prim)}


def _launch_instructions(profile: DeviceProfile) -> int:
    return tuning.LAUNCH_INSTRUCTIONS * profile.multiprocessors * profile.block_elements


def _cut_repeated_work(ordered: Sequence[Prim], cuts: set[Prim], profile: DeviceProfile) -> dict[Prim, int]:
    """Stores a table, such as a rotary embedding's, where working it out for every use costs more than a launch.

    Returns how long an element of each value then takes, in instructions. Later cuts can only shorten that.
    """
    launch_instructions = _launch_instructions(profile)
    cost: dict[Prim, int] = {}  # of one element, along its costliest path
    origin: dict[Prim, Prim] = {}  # the value that a chain of views, pads and widening casts shows
    padded: dict[Prim, int] = {}  # its elements, with the padding
    own = own_durations(ordered, profile)
    for prim in ordered:
        shows = (isinstance(prim, View) or only_enlarges(prim)) and prim not in cuts
        table = origin[prim] = origin[prim.operands[0]] if shows else prim
        padded[prim] = padded[prim.operands[0]] if isinstance(prim, View) and shows else prim.count
        if isinstance(prim, View) and shows and cost[table] * (prim.count - padded[prim]) > launch_instructions:
            # What is the same along the innermost axis is worked out once for a whole vector or row anyway.
            *outer, inner = axis_variables(prim.shape)
            if any(position.variables & inner.variables for position in prim.source_index((*outer, inner))):
                cuts.add(table)
                cost[table] = 0
        for piece in _chosen_from(prim):
            value = origin[piece]
            round_trip = tuning.ROUND_TRIP * value.count
            if piece.shape and cost[value] * (prim.count - value.count) > launch_instructions + round_trip:
                cuts.add(value)
                cost[value] = 0
        # Each thread would work out a lone number, such as an optimizer's step size, for itself.
        for number in (each for each in prim.operands if each.count == 1 and isinstance(each, Map)):
            if cost[origin[number]] * prim.count > tuning.LONE_NUMBER_SHARE * launch_instructions:
                cuts.add(origin[number])
        inherited = max((cost[origin[operand]] for operand in prim.operands), default=0)
        cost[prim] = 0 if prim in cuts else inherited + own[prim]
    return cost


def _chosen_from(prim: Prim) -> Sequence[Prim]:
    """What each of its elements works out one of: all the pieces of a pad or a cat, or a gather's table."""
    if isinstance(prim, Gather):
        return prim.operands[:1]
    return prim.operands if isinstance(prim, Overlay) else ()


def _cut_gathered_tables(ordered: Sequence[Prim], cuts: set[Prim], grains: Grains, profile: DeviceProfile) -> None:
    """Stores a table that is worked out from more memory than it takes, if its readers then move fewer bytes."""
    for prim in (each for each in ordered if isinstance(each, Gather)):
        table, positions = (shown(each, cuts) for each in prim.operands)
        sources = [trail.itemsize for trail in grains.trails(table)]
        if table in cuts or not isinstance(table, Map | Gather) or table.count * sum(sources) <= profile.cache_bytes:
            continue
        run, span = _picked(prim, grains)
        run = run if span * sum(sources) > profile.cache_bytes else prim.count // positions.count
        least = tuning.SECTOR / max(run, 1)  # that memory moves for an element
        own = table.dtype.itemsize
        reread = own if table.count * own <= profile.cache_bytes else max(own, least)
        stored = table.count * (sum(sources) + own) + prim.count * reread
        if stored < prim.count * sum(max(each, least) for each in sources):
            cuts.add(table)


def _picked(gather: Gather, grains: Grains) -> tuple[int, int]:
    """How many elements a position picks side by side in memory, and how many lie in the stretch it picks from."""
    table, positions = gather.operands
    digits = grains.walk(table).digits[::-1]
    shared = set(repeating_axes(positions)) - {gather.dim}
    run = takewhile(lambda digit: digit.dim in shared, digits)
    outside = takewhile(lambda digit: digit.dim != gather.dim, reversed(digits))
    return prod(each.extent.value for each in run), table.count // prod(each.extent.value for each in outside)


def _cut_broadcast_tables(ordered: Sequence[Prim], cuts: set[Prim], grains: Grains, profile: DeviceProfile) -> None:
    """Stores a value that is repeated whole, if its sources would leave the cache before each next turn."""
    folds = {(each.operands[0].shape, each.count) for each in ordered if isinstance(each, Reduce)}
    for prim in filter(broadcasts, ordered):
        table = prim.operands[0]
        most_read = table.count * tuning.TRAILS * tuning.SECTOR  # spares small tables the work below
        # A fold over just the repeats takes an element's turns one after another.
        if most_read <= profile.cache_bytes or shown(table, cuts) in cuts or (prim.shape, table.count) in folds:
            continue
        read, own = sum(trail.spacing(table.shape) for trail in grains.trails(table)), table.dtype.itemsize
        loads = table.count if table.count * own <= profile.cache_bytes else prim.count  # that no cache serves
        stored = table.count * (read + own) + loads * own
        if stored < tuning.CLEARLY_CHEAPER * prim.count * read and _period(prim) * read > profile.cache_bytes:
            cuts.add(table)


def _period(view: View) -> int:
    """The elements inside its innermost axis that repeats them; 0 if none does."""
    repeating = repeating_axes(view)
    return product(view.shape[repeating[-1] + 1 :]).value if repeating else 0


def _cut_large_expressions(ordered: Sequence[Prim], cuts: set[Prim]) -> None:
    depth: dict[Prim, int] = {}
    leaves: dict[Prim, frozenset[Prim]] = {}

    def cut(prim: Prim) -> None:
        cuts.add(prim)
        depth[prim], leaves[prim] = 0, frozenset([prim])

    for prim in ordered:
        while len(reached := frozenset[Prim]().union(*(leaves[each] for each in prim.operands))) > tuning.MAX_LEAVES:
            cut(max(prim.operands, key=lambda each: len(leaves[each])))
        depth[prim] = 1 + max((depth[each] for each in prim.operands), default=0)
        leaves[prim] = frozenset([prim]) if isinstance(prim, Source | HostScalar) else reached
        # A view may be far larger than what it shows, so it is cut only as a last resort.
        if prim in cuts or depth[prim] >= tuning.MAX_DEPTH * (2 if isinstance(prim, View) else 1):
            cut(prim)


class _Use(NamedTuple):
    """One path from a stage to a value."""

    copies: int  # of the value's code; more than one under a reduction that is written out
    elements: float  # that those work out in all


def _cut_popular_values(
    ordered: Sequence[Prim],
    cuts: set[Prim],
    outputs: Sequence[Prim],
    durations: Mapping[Prim, int],
    profile: DeviceProfile,
) -> None:
    """Counts the distinct paths from a stage to each value. Pointwise ops keep the index, so they add no path."""
    sizes = _instructions(ordered, cuts)
    paths: defaultdict[Prim, dict[Hashable, _Use]] = defaultdict(dict)
    names: dict[Hashable, int] = {}
    for prim in outputs:
        paths[prim][prim] = _Use(1, prim.count)
    for prim in reversed(ordered):
        mine = paths.pop(prim, {})
        uses = list(mine.values())
        if isinstance(prim, Map | Overlay | Gather | Reduce | Ragged) and (
            _is_popular(prim, uses, sizes[prim]) or _is_too_costly_to_repeat(prim, uses, durations[prim], profile)
        ):
            cuts.add(prim)
        if prim in cuts:
            mine = {
                prim: _Use(
                    1,
                    max((each.count for each in prim.operands), default=0) if isinstance(prim, Effect) else prim.count,
                )
            }
        for slot, operand in enumerate(prim.operands):
            if isinstance(prim, Map):
                paths[operand] |= mine
                continue
            terms = prim.terms if isinstance(prim, Reduce) else 1
            share = min(operand.count / prim.count, 1) if isinstance(prim, Overlay) else terms
            for path, use in mine.items():
                copies = use.copies * (1 if prim in cuts else terms)
                paths[operand][names.setdefault((path, prim, slot), len(names))] = _Use(copies, use.elements * share)


def _is_popular(prim: Prim, uses: Sequence[_Use], instructions: int) -> bool:
    copies, times = sum(use.copies for use in uses), sum(use.elements for use in uses) / max(prim.count, 1)
    if not isinstance(prim, Reduce) and (copies <= tuning.MAX_USES or instructions <= tuning.LOAD + 1):
        return False
    if only_enlarges(prim) and copies * instructions <= tuning.CODE_BUDGET:
        return False  # its operand is cut instead
    return copies * instructions > tuning.INLINED_CODE or (times - 1) * (instructions - tuning.LOAD) > tuning.ROUND_TRIP


def _is_too_costly_to_repeat(prim: Prim, uses: Sequence[_Use], duration: int, profile: DeviceProfile) -> bool:
    repeated = sum(min(use.elements, prim.count) for use in uses) - prim.count  # broadcasts were judged already
    storing = tuning.SHARED_WORK * tuning.ROUND_TRIP * prim.count + _launch_instructions(profile)
    return repeated * duration > storing and not only_enlarges(prim)


def _instructions(ordered: Sequence[Prim], cuts: set[Prim]) -> dict[Prim, int]:
    """About how many an element of each takes, with all that is inlined into it."""
    # Pointwise ops share their operands, which a plain sum would count again and again.
    parts: dict[Prim, dict[Prim, int]] = {}
    totals: dict[Prim, int] = {}
    for prim in ordered:
        mine: dict[Prim, int] = {}
        if isinstance(prim, Map):
            for operand in prim.operands:
                mine |= {operand: tuning.LOAD} if operand in cuts else parts[operand]
            cost = cost_of(prim.op)
            mine[prim] = 1 + (cost.floats if prim.operands[0].dtype.kind >= Kind.FLOAT else cost.ints)
        elif isinstance(prim, Source):
            mine[prim] = tuning.LOAD
        elif prim.operands:
            below = sum(tuning.LOAD if operand in cuts else totals[operand] for operand in prim.operands)
            mine[prim] = (below + 1) * prim.terms if isinstance(prim, Reduce) else below + (not isinstance(prim, View))
        totals[prim] = min(sum(mine.values()), tuning.INLINED_CODE + 1)
        parts[prim] = mine if totals[prim] <= tuning.INLINED_CODE else {prim: totals[prim]}
    return totals
