"""Chooses the stages: the values that are computed once each, instead of wherever they are used."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fuser import tuning
from fuser.ir import Kind
from fuser.lower.graph import (
    Buffer,
    Effect,
    Gather,
    HostScalar,
    LibraryResult,
    Map,
    Overlay,
    Prim,
    Reduce,
    Scan,
    Scatter,
    Source,
    Statistic,
    Store,
    View,
    in_order,
)
from fuser.lower.index import dense_strides, variable
from fuser.lower.opcodes import cost_of
from fuser.options import DeviceProfile


@dataclass(eq=False)
class Stage:
    """A value and its place in memory. It goes there only if it is an output or another kernel reads it."""

    prim: Prim
    buffer: Buffer
    is_output: bool = False
    reads: tuple["Stage", ...] = ()
    after: tuple["Stage", ...] = ()  # the effects that it must follow, though it reads none of them
    leaves: frozenset[Prim] = field(default_factory=frozenset)  # the inputs and stages that it reads
    size: int = 1  # primitives inlined into it

    @property
    def reduction(self) -> Reduce | None:
        return self.prim if isinstance(self.prim, Reduce) else None

    @property
    def follows(self) -> tuple["Stage", ...]:
        return (*self.reads, *self.after)

    @property
    def alone(self) -> bool:
        """Whether it needs a segment to itself."""
        return bool(self.after) or isinstance(self.prim, Scan | LibraryResult)

    @property
    def ends_launch(self) -> bool:
        """Whether only a later launch may read it."""
        return isinstance(self.prim, Effect)


def choose_stages(stores: Sequence[Prim], profile: DeviceProfile) -> tuple[list[Stage], dict[Prim, Stage]]:
    """All stages, each after those that it follows; and by primitive, the ones that others read."""
    targets = {store: store.target for store in stores if isinstance(store, Store) and store.target}
    ordered = [prim for prim in in_order(stores) if prim not in targets]
    cuts: set[Prim] = {prim for prim in ordered if isinstance(prim, Reduce | Scan | Statistic | Effect)}
    _cut_costly_broadcasts(ordered, cuts, profile)
    _cut_large_expressions(ordered, cuts)
    _cut_popular_values(ordered, cuts, [store.operands[0] for store in stores])

    outputs = defaultdict(list)
    for store in (store for store in targets if not store.after):
        outputs[store.operands[0]].append(store)
    stages: dict[Prim, Stage] = {}
    staged: dict[Prim, Stage] = {}
    done: dict[Prim, Stage] = {}  # the stage that carries out each effect

    def add(prim: Prim, buffer: Buffer, is_output: bool) -> None:
        stages[prim] = done[prim] = _stage(prim, buffer, is_output, staged)
        stages[prim].after = tuple(done[each] for each in prim.after) if isinstance(prim, Effect) else ()

    bases = {prim.after[0] for prim in ordered if isinstance(prim, Scatter)}
    for prim in ordered:
        copies = outputs.get(prim, [])
        if prim in cuts and prim not in bases:
            own = copies.pop(0) if copies else None  # it is worked out right into that output
            buffer = (
                targets[own] if own else Buffer(f"tmp{len(staged)}", prim.dtype, prim.shape, dense_strides(prim.shape))
            )
            if isinstance(prim, Scatter):
                add(prim.after[0], buffer, True)
            add(prim, buffer, own is not None)
            staged[prim] = done[own or prim] = stages[prim]
        for store in copies:
            add(store, targets[store], True)
    for store in (store for store in targets if store.after):
        add(store, targets[store], True)
    return list(stages.values()), staged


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
    reads = tuple(staged[each] for each in seen if each in staged)
    return Stage(prim, buffer, is_output, reads, leaves=leaves, size=len(seen))


def _cut_costly_broadcasts(ordered: list[Prim], cuts: set[Prim], profile: DeviceProfile) -> None:
    """Stores a table, such as a rotary embedding's, where working it out for every use costs more than a launch."""
    launch_instructions = tuning.LAUNCH_INSTRUCTIONS * profile.multiprocessors * profile.block_elements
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
        cost[prim] = 0 if prim in cuts else inherited + costly * tuning.TRANSCENDENTAL_INSTRUCTIONS


def _cut_large_expressions(ordered: list[Prim], cuts: set[Prim]) -> None:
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
        if len(mine) > tuning.MAX_USES and isinstance(prim, Map | Overlay | Gather) and not trivial:
            cuts.add(prim)
        if prim in cuts:
            mine = {prim}
        for slot, operand in enumerate(prim.operands):
            if isinstance(prim, Map):
                paths[operand] |= mine
            else:
                paths[operand].update(names.setdefault((path, prim, slot), len(names)) for path in mine)
