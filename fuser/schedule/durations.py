"""How long one element of a value takes to work out, in instructions. Only what is costly counts."""

from collections.abc import Sequence

from fuser import tuning
from fuser.ir import Kind
from fuser.lower.graph import Combining, Effect, Gather, Map, Prim, Source
from fuser.lower.opcodes import Own, cost_of
from fuser.options import DeviceProfile
from fuser.schedule.patterns import broadcasts, shown


def own_durations(ordered: Sequence[Prim], profile: DeviceProfile) -> dict[Prim, int]:
    """Of each, once its operands are at hand."""
    data: set[Prim] = set()  # what comes from the inputs' elements, and is more than one number
    for prim in ordered:
        if prim.count > 1 and (isinstance(prim, Source) or not data.isdisjoint(prim.operands)):
            data.add(prim)
    return {prim: _arithmetic(prim, data) if isinstance(prim, Map) else _far_reads(prim, profile) for prim in ordered}


def inlined_durations(ordered: Sequence[Prim], profile: DeviceProfile) -> dict[Prim, int]:
    """Of each, along its costliest path from memory or a fold. What is broadcast is taken to be at hand."""
    durations = own_durations(ordered, profile)
    for prim in ordered:
        if isinstance(prim, Gather):
            durations[prim] = max(durations[prim], tuning.NEAR_READ // _run(prim))
        if not isinstance(prim, Combining | Effect) and not broadcasts(prim):
            durations[prim] += max((durations[each] for each in prim.operands if each.shape), default=0)
    return durations


def _arithmetic(prim: Map, data: set[Prim]) -> int:
    """0 for a division by a count: storing a mean would part it from the variance that the same pass folds."""
    cost, kind = cost_of(prim.op), prim.dtype.kind
    if kind is Kind.COMPLEX and cost.transcendental:
        return tuning.COMPLEX_INSTRUCTIONS
    if isinstance(prim.op, Own):  # a random draw, or next to nothing
        return cost.ints
    divides = prim.operands[-1] in data and (cost.floats if kind >= Kind.FLOAT else cost.ints) > 0
    costly = divides or (kind >= Kind.FLOAT and cost.transcendental)
    return costly * tuning.COSTLY_INSTRUCTIONS * (tuning.DOUBLE_FACTOR if prim.dtype.real.itemsize == 8 else 1)


def _far_reads(prim: Prim, profile: DeviceProfile) -> int:
    """For each element of a gather from a table that no cache holds."""
    if not isinstance(prim, Gather):
        return 0
    run = _run(prim)
    is_far = prim.operands[0].shape[prim.dim].value * run * prim.dtype.itemsize > profile.cache_bytes
    return tuning.FAR_READ // run if is_far else 0


def _run(gather: Gather) -> int:
    """The elements that one position picks, which share a read."""
    return max(gather.count // shown(gather.operands[1]).count, 1)
