"""Chooses how each scatter is carried out: as selects, as stores or atomics, or by sorting its positions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from fuser import tuning
from fuser.ir import DataType, Kind
from fuser.ir.dtypes import working_dtype
from fuser.lower import build, library, runs
from fuser.lower.build import apply
from fuser.lower.graph import Coordinate, LibraryResult, Map, Prim, Scatter, Source, Store, View, in_order
from fuser.lower.index import ONE, ZERO, Expr, Index, Var, as_expr, axis_variables
from fuser.lower.opcodes import dtype_within, identity_of
from fuser.options import DeviceProfile, Options

_SWAPPED_BYTES = 8  # the widest element that one compare-and-swap takes


def lower_scatters(stores: Sequence[Prim], profile: DeviceProfile, options: Options) -> tuple[list[Prim], set[str]]:
    """What to compute in the place of `stores`, and the names of the rewrites made."""
    new: dict[Prim, Prim] = {}
    rewrites = set()
    in_memory = cache(library.in_memory)
    for prim in in_order(stores):
        same = new[prim] = prim.over(new)
        if isinstance(same, LibraryResult) and same is not prim:  # a scatter that it took may be an expression now
            new[prim] = replace(same, operands=tuple(map(in_memory, same.operands)))
        if not isinstance(same, Scatter):
            continue
        if options.inlines and _is_short(same):
            new[prim] = _as_selects(same)
            rewrites.add("scatter:selects")
        elif _needs_sorting(same, profile, options.atomic_sums):
            new[prim] = _by_sorting(same, profile)
            rewrites.add("scatter:sorted")
            rewrites.update(["scatter:runs-in-pieces"] * runs.is_cut(same.operands[0], same.dim, profile))
        elif same.combiner and (not same.updates or _widens(same, profile)):
            new[prim], copies = _by_atomics(_out_of_place(same), profile)
            if same.updates:
                new[prim] = Store(same.dtype, same.shape, (new[prim],), same.target, same.place)
            rewrites.update(["scatter:copies"] * (copies > 1))
    return [new[store] for store in stores], rewrites


def _rounds(scatter: Scatter) -> bool:
    """Whether the order of its values matters."""
    return scatter.combiner in ("add", "mul") and scatter.dtype.kind >= Kind.FLOAT


def _needs_sorting(scatter: Scatter, profile: DeviceProfile, atomic_sums: bool) -> bool:
    if not _rounds(scatter):
        return False
    if not atomic_sums or (scatter.combiner == "mul" and scatter.dtype.itemsize > _SWAPPED_BYTES):
        return True
    return scatter.dtype.is_narrow and _is_sparse(scatter, profile)


def _is_sparse(scatter: Scatter, profile: DeviceProfile) -> bool:
    """Whether it has too few values to pay for a wider copy of the whole tensor."""
    work = tuning.SPARSE_SCATTER * scatter.operands[0].count + tuning.SORTED_KEY * _keys(scatter).count
    return scatter.count - work > tuning.SORT_WAVES * profile.multiprocessors * profile.block_elements


def _widens(scatter: Scatter, profile: DeviceProfile) -> bool:
    """Narrow floats would round at each step. Narrow integers add by compare and swap, which crawls in a crowd."""
    if scatter.dtype.kind is Kind.INT and scatter.dtype.itemsize < 4:
        return scatter.combiner == "add" and not _is_sparse(scatter, profile)
    return _rounds(scatter) and scatter.dtype.is_narrow


def _is_short(scatter: Scatter) -> bool:
    """Whether each element of the result can afford to look at all the positions that might name it."""
    shape, dim = scatter.operands[1].shape, scatter.dim
    covered = [each.value for each in build.with_item(shape, dim, scatter.shape[dim])] == [
        each.value for each in scatter.shape
    ]
    # Along the innermost axis, a whole vector or row looks at the same ones.
    most = tuning.SHORT_SCATTER if dim == len(shape) - 1 else 1
    return not scatter.updates and covered and shape[dim].is_constant and shape[dim].value <= most


def _checked(scatter: Scatter) -> tuple[Prim, Prim]:
    """Its positions, with each bad one reported and made 0; and which are good."""
    positions = scatter.operands[1]
    checked = build.gather(build.coordinate(scatter.shape, scatter.dim), positions, scatter.dim, scatter.label)
    return checked, apply("eq", checked, positions)


def _by_atomics(scatter: Scatter, profile: DeviceProfile) -> tuple[Prim, int]:
    """Atomics on one address wait for each other, so a small target has several copies, which are folded afterwards."""
    (values, positions), shape, dim, combiner = scatter.operands, scatter.shape, scatter.dim, scatter.combiner
    assert combiner is not None
    room = tuning.ATOMIC_TARGETS * profile.multiprocessors // scatter.count
    crowd = values.count // scatter.count
    copies = min(room, crowd // tuning.ATOMICS_EACH)
    pays = profile.is_large(values.count) or crowd >= tuning.ATOMIC_CROWD
    copies = 1 << copies.bit_length() - 1 if copies > 1 and pays else 1
    dtype = dtype_within(combiner, scatter.dtype) if copies > 1 or _widens(scatter, profile) else scatter.dtype
    base, values = build.cast(scatter.base, dtype), build.cast(values, dtype)
    if copies == 1:
        return build.cast(build.scatter(base, positions, values, dim, scatter.label, combiner), scatter.dtype), 1
    identity = build.fill(identity_of(combiner, dtype), dtype)
    base = build.pad(base, build.with_item(shape, dim, shape[dim] * copies), (ZERO,) * len(shape), identity)
    starts = Coordinate(
        DataType.Int, values.shape, (), lambda index: index[dim] // tuning.ATOMIC_RUN % copies * shape[dim]
    )
    checked, good = _checked(scatter)
    operands = (values, apply("add", checked, starts), good)
    spread = replace(scatter, dtype=dtype, shape=base.shape, operands=operands, after=(build.stored(base),))
    apart = build.reshape(spread, (*shape[:dim], as_expr(copies), *shape[dim:]))
    return build.cast(build.reduce(apart, [dim], combiner), scatter.dtype), copies


def _as_selects(scatter: Scatter) -> Prim:
    (values, positions), shape, dim, combiner = scatter.operands, scatter.shape, scatter.dim, scatter.combiner
    dtype = working_dtype(scatter.dtype) if combiner else scatter.dtype
    places = build.coordinate(shape, dim)
    checked, good = _checked(scatter)
    checked = build.select(positions.shape, good, checked, build.fill(-1, DataType.Int))
    result = build.cast(scatter.base, dtype)
    for turn in range(positions.shape[dim].value):
        position, value = (_spread(each, shape, dim, as_expr(turn)) for each in (checked, build.cast(values, dtype)))
        value = apply(combiner, result, value) if combiner else value
        result = build.select(shape, apply("eq", places, position), value, result)
    return build.cast(result, scatter.dtype)


def _spread(source: Prim, shape: Index, dim: int, at: Expr) -> Prim:
    return build.view(source, shape, lambda index: build.with_item(index, dim, at))


def _by_sorting(scatter: Scatter, profile: DeviceProfile) -> Prim:
    """The first of each run of equal positions folds that run's values, and stores the total."""
    values, dim, combiner, label = scatter.operands[0], scatter.dim, scatter.combiner, scatter.label
    assert combiner is not None
    shape, wide = values.shape, working_dtype(scatter.dtype)
    keys, origins, ends = (build.broadcast(each, shape) for each in library.sorted_runs(_keys(scatter), dim))

    before = build.pad(ends, shape, build.with_item((ZERO,) * len(shape), dim, ONE), build.fill(0, DataType.Int))
    first = apply("eq", before, build.coordinate(shape, dim))
    ordered = build.gather(build.cast(values, wide), origins, dim, label)
    totals = runs.totals(ordered, first, ends, dim, combiner, profile)

    old = build.cast(build.gather(_before(scatter), keys, dim, label), wide)
    return replace(
        scatter, operands=(build.cast(apply(combiner, old, totals), scatter.dtype), keys, first), combiner=None
    )


def _keys(scatter: Scatter) -> Prim:
    """Its positions, less the axes along which they only repeat."""
    positions = scatter.operands[1]
    same_along = [axis for axis in _ignored_axes(positions) if axis != scatter.dim]
    return build.view(positions, build.with_unit_axes(positions.shape, same_along), lambda index: index)


def _out_of_place(scatter: Scatter) -> Scatter:
    if not scatter.updates:
        return scatter
    return replace(scatter, target=None, place=None, after=(build.stored(_before(scatter)),))


def _before(scatter: Scatter) -> Prim:
    """What the scatter's memory holds before it."""
    if scatter.target is None or scatter.place is None:
        return scatter.base
    memory = Source(scatter.dtype, scatter.target.shape, (), scatter.target)
    return build.view(memory, scatter.shape, scatter.place)


def _ignored_axes(prim: Prim) -> list[int]:
    """Those along which it is broadcast."""
    axes = index = axis_variables(prim.shape)
    while isinstance(prim, View) or (isinstance(prim, Map) and len(prim.operands) == 1):
        index, prim = prim.source_index(index) if isinstance(prim, View) else index, prim.operands[0]
    used = frozenset[Var]().union(*(at.variables for at in index))
    return [dim for dim, axis in enumerate(axes) if axis.variables.isdisjoint(used)]
