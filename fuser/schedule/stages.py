"""Makes a stage of each store, and of each value that is computed once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fuser import tuning
from fuser.lower.graph import (
    Buffer,
    Effect,
    HostScalar,
    LibraryResult,
    Map,
    Prim,
    Reduce,
    Scan,
    Scatter,
    Source,
    Store,
    View,
    in_order,
)
from fuser.lower.index import Index, dense_strides
from fuser.options import DeviceProfile
from fuser.schedule.cuts import choose_cuts
from fuser.schedule.grain import Grains, Trail, Walk


@dataclass(eq=False)
class Stage:
    """A value and its place in memory. It goes there only if it is an output or another kernel reads it."""

    prim: Prim
    buffer: Buffer
    is_output: bool
    reads: tuple["Stage", ...]
    leaves: frozenset[Prim]  # the inputs and stages that it reads
    inlined: frozenset[Prim]  # all primitives that it works out or reads
    trails: tuple[Trail, ...]  # to the memory that it streams through
    walk: Walk  # over the elements that it works out, in the order of that memory
    is_tangled: bool  # a reshape that needs a tile of its own, and so shares no loops with other stages
    after: tuple["Stage", ...] = ()  # what must be done before it starts, though it reads none of them
    # The stages that read the input which it updates. It may share a segment with them, if it takes care.
    overwrites: list["Stage"] = field(default_factory=list)

    @property
    def reduction(self) -> Reduce | None:
        return self.prim if isinstance(self.prim, Reduce) else None

    @property
    def count(self) -> int:
        """Of the elements that it works out: for a reduction its terms, and for a scatter its values."""
        return _domain(self.prim).count

    @property
    def updates(self) -> bool:
        return self.buffer.position is not None

    @property
    def follows(self) -> tuple["Stage", ...]:
        return (*self.reads, *self.after, *self.overwrites)

    @property
    def starts_segment(self) -> bool:
        return isinstance(self.prim, Scan | LibraryResult) or self.is_tangled

    @property
    def ends_launch(self) -> bool:
        """Whether only a later launch may read it."""
        return isinstance(self.prim, Effect) or self.is_tangled

    @property
    def own_trail(self) -> Trail:
        """To its buffer."""
        place = self.prim.place if isinstance(self.prim, Store) else None
        return Trail(self, self.buffer.strides, self.buffer.dtype.itemsize, self.count, (place,) if place else ())

    def in_buffer(self, index: Index) -> Index:
        return self.prim.place(index) if isinstance(self.prim, Store) and self.prim.place else index


def _domain(prim: Prim) -> Prim:
    """What has an element for each that a stage of `prim` works out."""
    return prim.operands[0] if isinstance(prim, Reduce | Store) else prim


def choose_stages(
    stores: Sequence[Prim], grains: Grains, profile: DeviceProfile, inline: bool, overlapping: bool
) -> tuple[list[Stage], dict[Prim, Stage]]:
    """All stages, each after those that it follows; and by primitive, the ones that others read.

    With `overlapping`, an input that is updated may share memory with any other.
    """
    targets = {store: store.target for store in stores if isinstance(store, Store) and store.target}
    updates = [store for store in targets if store.updates]
    ordered = [prim for prim in in_order(stores) if prim not in targets]
    stored = [operand for store in stores for operand in store.operands]
    cuts = choose_cuts(ordered, stored, grains, profile, inline)

    outputs = defaultdict(list)
    for store in (store for store in targets if not store.updates):
        outputs[store.operands[0]].append(store)
    stages: dict[Prim, Stage] = {}
    staged: dict[Prim, Stage] = {}
    done: dict[Prim, Stage] = {}  # the stage that carries out each effect

    def add(prim: Prim, buffer: Buffer, is_output: bool) -> None:
        stages[prim] = done[prim] = _stage(prim, buffer, is_output, staged, grains)
        stages[prim].after = tuple(done[each] for each in prim.after) if isinstance(prim, Effect) else ()

    # Of the elementwise users of each, the largest.
    by_size = sorted((each for each in ordered if isinstance(each, Map | View)), key=lambda each: each.count)
    user = {operand: each for each in by_size for operand in each.operands if operand.shape}

    def readers_of(prim: Prim) -> Iterator[Prim]:
        while prim in user:
            yield (prim := user[prim])
            if prim in cuts:
                return

    bases = {prim.after[0] for prim in ordered if isinstance(prim, Scatter)}
    for prim in ordered:
        copies = outputs.get(prim, [])
        if prim in cuts and prim not in bases:
            own = next((each for each in copies if _can_fill(prim, targets[each], grains, profile)), None)
            copies = [each for each in copies if each is not own]
            strides = dense_strides(prim.shape, grains.layout(prim, readers_of(prim)))
            buffer = targets[own] if own else Buffer(f"tmp{len(staged)}", prim.dtype, prim.shape, strides)
            if isinstance(prim, Scatter):
                add(prim.after[0], buffer, True)
            add(prim, buffer, own is not None)
            staged[prim] = done[own or prim] = stages[prim]
        for store in copies:
            add(store, targets[store], True)

    readers: defaultdict[Buffer | None, list[Stage]] = defaultdict(list)
    for stage in stages.values():
        for memory in {None if overlapping else leaf.buffer for leaf in stage.leaves if isinstance(leaf, Source)}:
            readers[memory].append(stage)
    writers: defaultdict[Buffer, list[Stage]] = defaultdict(list)
    for store in updates:
        add(store, targets[store], True)
        # A launch that scatters into a buffer writes it in no other way, even in another part.
        earlier = writers[targets[store]]
        apart = (each for each in earlier if isinstance(store, Scatter) or isinstance(each.prim, Scatter))
        stages[store].after += (*readers[None], *apart)
        earlier.append(stages[store])
        stages[store].overwrites = readers[targets[store]]
    return list(stages.values()), staged


def _can_fill(prim: Prim, output: Buffer, grains: Grains, profile: DeviceProfile) -> bool:
    """Whether to work it out right into that output. A scan has no tiles, so a later stage does any transposing."""
    if not isinstance(prim, Scan) or not profile.is_large(prim.count):
        return True
    return output.strides[grains.walk(prim).digits[-1].dim].value <= tuning.SHORT_STRIDE


def _stage(prim: Prim, buffer: Buffer, is_output: bool, staged: dict[Prim, Stage], grains: Grains) -> Stage:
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
    return Stage(
        prim,
        buffer,
        is_output,
        reads,
        leaves,
        frozenset(seen),
        grains.trails(_domain(prim)),
        grains.walk(_domain(prim)),
        grains.is_tangled(prim),
    )
