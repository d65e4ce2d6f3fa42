"""Chooses the stages: the values that are computed once each, instead of wherever they are used."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fuser.ir import Kind
from fuser.lower.graph import (
    Barrier,
    Buffer,
    Gather,
    HostScalar,
    Map,
    Overlay,
    Prim,
    Reduce,
    Scan,
    Scatter,
    Source,
    TorchResult,
    View,
    in_order,
)
from fuser.lower.index import dense_strides, variable
from fuser.lower.opcodes import cost_of
from fuser.options import DeviceProfile

# Bounds on what one stage inlines. They keep planning linear, Python's stack shallow and kernels' arguments few.
_MAX_DEPTH = 48
_MAX_LEAVES = 32
# A value that is wanted at more indices than this is cheaper stored. This stops diamonds from doubling the work.
_MAX_USES = 6
# About what a transcendental function takes.
_COSTLY_INSTRUCTIONS = 20


@dataclass(eq=False)
class Stage:
    """A value and its place in memory. It goes there only if it is an output or another kernel reads it."""

    prim: Prim
    buffer: Buffer
    is_output: bool = False
    reads: tuple["Stage", ...] = ()
    leaves: frozenset[Prim] = field(default_factory=frozenset)  # the inputs and stages that it reads
    size: int = 1  # primitives inlined into it

    @property
    def reduction(self) -> Reduce | None:
        return self.prim if isinstance(self.prim, Reduce) else None

    @property
    def alone(self) -> bool:
        """Whether it needs a segment to itself."""
        return self.buffer.position is not None or isinstance(self.prim, Scan | Scatter | TorchResult)

    @property
    def ends_launch(self) -> bool:
        """Whether only a later launch may read it."""
        return isinstance(self.prim, Barrier | Scatter | TorchResult)


def choose_stages(
    outputs: Sequence[tuple[Prim, Buffer]], profile: DeviceProfile
) -> tuple[list[Stage], dict[Prim, Stage]]:
    """All stages, each after those that it reads; and by primitive, the ones that others read."""
    ordered = in_order(prim for prim, _ in outputs)
    cuts: set[Prim] = {prim for prim in ordered if isinstance(prim, Reduce | Barrier | Scan | Scatter | TorchResult)}
    _cut_costly_broadcasts(ordered, cuts, profile)
    _cut_large_expressions(ordered, cuts)
    _cut_popular_values(ordered, cuts, [prim for prim, _ in outputs])

    destinations = defaultdict(list)
    for prim, buffer in outputs:
        destinations[prim].append(buffer)
    stages: list[Stage] = []
    staged: dict[Prim, Stage] = {}
    for prim in ordered:
        buffers = destinations.get(prim, [])
        if prim in cuts:
            # An input that is updated in place is no home for a value: others may still read its old contents.
            own = buffers.pop(0) if buffers and buffers[0].position is None else None
            buffer = own or Buffer(f"tmp{len(staged)}", prim.dtype, prim.shape, dense_strides(prim.shape))
            staged[prim] = _stage(prim, buffer, own is not None, staged)
            if isinstance(prim, Scatter):  # it writes over a copy of its base
                stages.append(_stage(_copy(prim.operands[0]), buffer, True, staged))
                staged[prim].reads += (stages[-1],)
            stages.append(staged[prim])
        stages += (_stage(_copy(prim), buffer, True, staged) for buffer in buffers)
    return stages, staged


def _copy(prim: Prim) -> Prim:
    return View(prim.dtype, prim.shape, (prim,), lambda index: index)


def _stage(prim: Prim, buffer: Buffer, is_output: bool, staged: dict[Prim, Stage]) -> Stage:
    seen = dict.fromkeys(prim.operands)
    pending = list(seen)
    while pending:
        inlined = pending.pop()
        if inlined not in staged:
            fresh = [operand for operand in dict.fromkeys(inlined.operands) if operand not in seen]
            seen.update(dict.fromkeys(fresh))
            pending += fresh
    leaves = frozenset(each for each in seen if each in staged or isinstance(each, Source | HostScalar))
    return Stage(prim, buffer, is_output, tuple(staged[each] for each in seen if each in staged), leaves, len(seen))


def _cut_costly_broadcasts(ordered: list[Prim], cuts: set[Prim], profile: DeviceProfile) -> None:
    """Stores a table, such as a rotary embedding's, where working it out for every use costs more than a launch."""
    launch_instructions = 4 * profile.multiprocessors * profile.block_elements
    cost: dict[Prim, int] = {}  # of one element, along its costliest path
    origin: dict[Prim, Prim] = {}  # the value that a chain of views shows
    for prim in ordered:
        table = origin[prim] = origin[prim.operands[0]] if isinstance(prim, View) and prim not in cuts else prim
        if isinstance(prim, View) and cost[table] * (prim.count - table.count) > launch_instructions:
            # What is the same along the innermost axis is worked out once for a whole vector or row anyway.
            *outer, inner = (variable("axis", extent.value) for extent in prim.shape)
            if any(position.variables & inner.variables for position in prim.source_index((*outer, inner))):
                cuts.add(table)
                cost[table] = 0
        costly = isinstance(prim, Map) and prim.dtype.kind is Kind.FLOAT and cost_of(prim.op).transcendental
        inherited = max((cost[origin[operand]] for operand in prim.operands), default=0)
        cost[prim] = 0 if prim in cuts else inherited + costly * _COSTLY_INSTRUCTIONS


def _cut_large_expressions(ordered: list[Prim], cuts: set[Prim]) -> None:
    depth: dict[Prim, int] = {}
    leaves: dict[Prim, frozenset[Prim]] = {}

    def cut(prim: Prim) -> None:
        cuts.add(prim)
        depth[prim], leaves[prim] = 0, frozenset([prim])

    for prim in ordered:
        while len(reached := frozenset[Prim]().union(*(leaves[each] for each in prim.operands))) > _MAX_LEAVES:
            cut(max(prim.operands, key=lambda each: len(leaves[each])))
        depth[prim] = 1 + max((depth[each] for each in prim.operands), default=0)
        leaves[prim] = frozenset([prim]) if isinstance(prim, Source | HostScalar) else reached
        # A view may be far larger than what it shows, so it is cut only as a last resort.
        if prim in cuts or depth[prim] >= _MAX_DEPTH * (2 if isinstance(prim, View) else 1):
            cut(prim)


def _cut_popular_values(ordered: list[Prim], cuts: set[Prim], outputs: list[Prim]) -> None:
    """Counts the distinct paths from a stage to each value. Pointwise ops keep the index, so they add no path."""
    free: set[Prim] = set()  # as cheap to recompute as to load
    for prim in ordered:
        if prim in cuts or not prim.operands or (isinstance(prim, View) and prim.operands[0] in free):
            free.add(prim)
    paths: defaultdict[Prim, set[Hashable]] = defaultdict(set)
    names: dict[Hashable, int] = {}
    for prim in outputs:
        paths[prim].add(prim)
    for prim in reversed(ordered):
        mine = paths.pop(prim, set())
        trivial = isinstance(prim, Map) and len(prim.operands) == 1 and prim.operands[0] in free
        if len(mine) > _MAX_USES and isinstance(prim, Map | Overlay | Gather) and not trivial:
            cuts.add(prim)
        if prim in cuts:
            mine = {prim}
        for slot, operand in enumerate(prim.operands):
            if isinstance(prim, Map):
                paths[operand] |= mine
            else:
                paths[operand].update(names.setdefault((path, prim, slot), len(names)) for path in mine)
