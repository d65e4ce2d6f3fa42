"""How the sizes in one call of a program depend on each other.

Each axis of each tensor is a number in a System, and so is each margin: what a slice skips, or a pad adds or crops.
Each family of ops has a rule here that ties its operands' numbers to its result's, and one in `refit` that writes
the op's arguments from them. An op with no rule keeps its shapes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from corpus.groups import Groups
from fuser.ir import OPS, Arg, Family, Node, ScalarType, TensorType, Value
from fuser.ir.shape_rules import reduced_dims
from fuzz.languages.fusion.shrinking.solver import Name, System, Tie
from fuzz.languages.fusion.shrinking.subject import Subject, shape_of


class AxisOf(NamedTuple):
    value: Value
    dim: int


class Margin(NamedTuple):
    """Elements before (side 0) or after (side 1) the part of an axis that the op with this result works on."""

    value: Value
    dim: int
    side: int


def named_args(node: Node) -> dict[str, Any]:
    return {param.name: arg for param, arg in zip(OPS[node.op].params, node.args, strict=True)}


class Extents:
    """`system` ties the sizes. `lines` groups the axes that correspond, equal in size or not, and so can only be
    removed together; a line with an axis in `needed` cannot be removed at all."""

    def __init__(self, subject: Subject, call: int) -> None:
        self.types = subject.types[call]
        self.system = System()
        self.lines = Groups()
        self.needed: set[AxisOf] = set()
        self._measured: dict[Value, AxisOf] = {}  # the results of `size`
        self._sources: dict[Value, set[Name]] = {}  # the axes and inputs that each computed scalar comes from
        self._inputs = {spec.value for spec in subject.inputs}
        for value in filter(subject.is_tensor, self.types):
            for axis, size in zip(self.axes(value), self.shape(value), strict=True):
                self.system.add(axis, size, floor=1)
        for node in subject.nodes:
            if not subject.is_tensor(node.results[0]):
                sources = (self._sources.get(operand, {operand}) for operand in node.operands)
                self._sources[node.results[0]] = {name for names in sources for name in names}
            _RULES.get(OPS[node.op].family, _keep_shapes)(self, node, named_args(node))
        pairs = [(output.value, output.alias) for output in subject.draft.program.outputs if output.alias is not None]
        pairs += [(name, earlier) for number, name, earlier in subject.draft.twins if number == call]
        for first, second in pairs:
            if first in self.types and second in self.types:
                self.align(self.axes(first), self.axes(second))

    def shape(self, value: Value) -> tuple[int, ...]:
        return shape_of(self.types, value)

    def axes(self, value: Value) -> list[AxisOf]:
        return [AxisOf(value, dim) for dim in range(len(self.shape(value)))]

    def number(self, extent: Arg) -> int:
        """What a literal or a scalar in a shape comes to in this call."""
        found = self.types[extent] if isinstance(extent, Value) else None
        number = found.value if isinstance(found, ScalarType) else extent
        assert isinstance(number, int)
        return number

    def align(self, sources: Sequence[AxisOf], targets: Sequence[AxisOf], stretch: bool = False) -> None:
        """Pairs axes up from the right. Those of equal size stay equal; with `stretch`, a broadcast one need not."""
        for source, target in zip(reversed(sources), reversed(targets), strict=False):
            self.lines.join(source, target)
            if self.system.sizes[source] == self.system.sizes[target] and not (stretch and self._stretches(source)):
                self.system.equal.join(source, target)

    def follow(self, extents: Sequence[Arg], names: Sequence[Name]) -> None:
        """Keeps numbers equal that are given by one scalar input, or by `size` of an axis."""
        sizes = self.system.sizes
        for extent, name in zip(extents, names, strict=True):
            if isinstance(extent, Value) and self.number(extent) == sizes[name]:
                if extent in self._inputs:
                    self.system.equal.join(self.system.add(extent, sizes[name], floor=0), name)
                elif extent in self._measured:
                    self.system.equal.join(self._measured[extent], name)

    def follows(self, scalar: Value, name: Name) -> bool:
        """Whether `scalar` changes with the number `name`, so that an argument made of it needs no rewriting."""
        return self.system.equal.find(self._measured.get(scalar, scalar)) == self.system.equal.find(name)

    def keeps(self, scalar: Value, sizes: Mapping[Name, int]) -> bool:
        """Whether `scalar` comes to the same with these `sizes`."""
        sources = self._sources.get(scalar, {scalar})
        return all(sizes.get(name) == self.system.sizes.get(name) for name in sources)

    def margins(self, axis: AxisOf, before: int, after: int) -> list[Name]:
        return [self.system.add(Margin(*axis, side), size, floor=0) for side, size in enumerate((before, after))]

    def measure(self, result: Value, axis: AxisOf) -> None:
        self._measured[result], self._sources[result] = axis, {axis}
        self.needed.add(axis)

    def _stretches(self, axis: AxisOf) -> bool:
        found = self.types[axis.value]
        return isinstance(found, TensorType) and found.axes[axis.dim].stretches


Args = dict[str, Any]


def _keep_shapes(extents: Extents, node: Node, _: Args) -> None:
    for value in (*node.operands, *node.results):
        for axis in extents.axes(value):
            extents.system.floors[axis] = extents.system.sizes[axis]
            extents.needed.add(axis)


def _elementwise(extents: Extents, node: Node, _: Args) -> None:
    for operand in node.operands:
        extents.align(extents.axes(operand), extents.axes(node.results[0]), stretch=True)


def _broadcast(extents: Extents, node: Node, args: Args) -> None:
    axes = extents.axes(node.results[0])
    if "shape" in args:
        extents.follow(args["shape"], axes)
    if "broadcast_dims" in args:
        axes = [axes[dim] for dim in args["broadcast_dims"]]
    elif "is_broadcast_dim" in args:
        axes = [axis for axis, new in zip(axes, args["is_broadcast_dim"], strict=True) if not new]
    extents.align(extents.axes(args["arg"]), axes)


def _reshape(extents: Extents, node: Node, args: Args) -> None:
    sources, targets = extents.axes(args["arg"]), extents.axes(node.results[0])
    if "dims" in args:
        squeezed = [sources[dim] for dim in args["dims"]]
        extents.needed.update(squeezed[:1])
        extents.align([axis for axis in sources if axis not in squeezed], targets)
        return
    extents.follow(args["new_shape"], targets)
    if 0 in extents.shape(args["arg"]):
        return  # it stays empty, whatever its other sizes
    for left, right in _equal_runs(sources, targets, extents.system.sizes):
        if len(left) == len(right) == 1:
            extents.system.equal.join(left[0], right[0])
        else:
            extents.system.ties.append(Tie(left, right, product=True))


def _equal_runs(
    sources: Sequence[AxisOf], targets: Sequence[AxisOf], sizes: dict[Name, int]
) -> Iterator[tuple[list[AxisOf], list[AxisOf]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    waiting = [iter([axis for axis in side if sizes[axis] > 1]) for side in (sources, targets)]
    for first in waiting[0]:
        runs: tuple[list[AxisOf], list[AxisOf]] = ([first], [])
        counts = [sizes[first], 1]
        while counts[0] != counts[1]:
            side = counts.index(min(counts))
            runs[side].append(next(waiting[side]))
            counts[side] *= sizes[runs[side][-1]]
        yield runs


def _permute(extents: Extents, node: Node, args: Args) -> None:
    sources = extents.axes(args["arg"])
    extents.align([sources[dim] for dim in args["dims"]], extents.axes(node.results[0]))


def _slice(extents: Extents, node: Node, args: Args) -> None:
    system, result = extents.system, node.results[0]
    sources, targets = extents.axes(args["arg"]), extents.axes(result)
    if "index" in args:
        dim, position = args["dim"] % len(sources), extents.number(args["index"])
        source = sources.pop(dim)
        extents.align(sources, targets)
        extents.needed.add(source)
        margins = extents.margins(AxisOf(result, dim), position, system.sizes[source] - position - 1)
        system.ties.append(Tie([source], [system.add((result, "picked"), 1, floor=1), *margins]))
        return
    extents.align(sources, targets)
    for dim, (source, target) in enumerate(zip(sources, targets, strict=True)):
        size, step = system.sizes[source], extents.number(args["strides"][dim]) if args["strides"] else 1
        bounds = slice(extents.number(args["start_indices"][dim]), extents.number(args["end_indices"][dim]))
        start, end, _ = bounds.indices(size)
        end = max(start, end)
        margins = extents.margins(target, start, size - end)
        span: Name = target
        if step > 1:
            span = system.add((*target, "span"), end - start, floor=1)
            system.ties.append(Tie([target], [span], step=step))
        system.ties.append(Tie([source], [span, *margins]))


def _pad(extents: Extents, node: Node, args: Args) -> None:
    sources, targets = extents.axes(args["arg"]), extents.axes(node.results[0])
    for source, target in zip(sources, targets, strict=True):
        extents.lines.join(source, target)
        pair = len(sources) - 1 - source.dim
        given = args["pad_widths"][2 * pair : 2 * pair + 2] or (0, 0)
        widths = [extents.number(width) for width in given]
        margins = extents.margins(target, *map(abs, widths))
        extents.follow(given, margins)
        added = [margin for margin, width in zip(margins, widths, strict=True) if width > 0]
        cropped = [margin for margin, width in zip(margins, widths, strict=True) if width < 0]
        if added or cropped:
            extents.system.ties.append(Tie([source, *added], [target, *cropped]))
        else:
            extents.system.equal.join(source, target)


def _cat(extents: Extents, node: Node, args: Args) -> None:
    targets = extents.axes(node.results[0])
    dim = args["dim"] % len(targets)
    extents.needed.add(targets[dim])
    for tensor in args["tensors"]:
        extents.align(extents.axes(tensor), targets)
    if not args["manual_padding"]:
        extents.system.ties.append(Tie([targets[dim]], [AxisOf(tensor, dim) for tensor in args["tensors"]]))


def _reduction(extents: Extents, node: Node, args: Args) -> None:
    sources = extents.axes(args["arg"])
    reduced = reduced_dims(args["dims"], len(sources))
    if reduced:
        extents.needed.add(max((sources[dim] for dim in reduced), key=extents.system.sizes.__getitem__))
    kept = [axis for axis in sources if args.get("keepdim") or axis.dim not in reduced]
    for result in node.results:
        extents.align(kept, extents.axes(result))


def _gather(extents: Extents, node: Node, args: Args) -> None:
    system = extents.system
    sources, picks, targets = (extents.axes(value) for value in (*node.operands, node.results[0]))
    dim = args["dim"] % len(sources)
    extents.needed.update((sources[dim], targets[dim]))
    if node.op == "index_select":
        extents.align(picks, [targets[dim]])
    else:
        extents.align(picks, targets)
    for source, target in zip(sources, targets, strict=True):
        if source.dim != dim:
            extents.align([source], [target])
            if node.op == "gather" and (spare := system.sizes[source] - system.sizes[target]):
                system.ties.append(Tie([source], [target, *extents.margins(target, 0, spare)]))


def _mask(extents: Extents, node: Node, args: Args) -> None:
    _elementwise(extents, node, args)
    extents.needed.update(extents.axes(node.results[0])[-2:])


def _embedding(extents: Extents, node: Node, args: Args) -> None:
    table, targets = extents.axes(args["weight"]), extents.axes(node.results[0])
    extents.needed.update(table)
    extents.align([*extents.axes(args["input"]), table[1]], targets)


def _along_axis(extents: Extents, node: Node, args: Args) -> None:
    """A scan or a sort. The axis of a `topk` stays at least as long as its `k`."""
    if not (sources := extents.axes(args["arg"])):
        return
    dim = args["dim"] % len(sources)
    extents.needed.add(sources[dim])
    for result in node.results:
        extents.align(sources, extents.axes(result))
    if "k" in args:
        picked = AxisOf(node.results[0], dim)
        extents.align(extents.axes(node.results[0]), extents.axes(node.results[1]))
        extents.follow([args["k"]], [picked])
        _at_most(extents, picked, sources[dim], Margin(*picked, 1))


def _at_most(extents: Extents, part: AxisOf, whole: AxisOf, name: Name) -> None:
    extents.lines.join(part, whole)
    if spare := extents.system.sizes[whole] - extents.system.sizes[part]:
        extents.system.ties.append(Tie([whole], [part, extents.system.add(name, spare, floor=0)]))
    else:
        extents.system.equal.join(part, whole)


def _scatter(extents: Extents, node: Node, args: Args) -> None:
    targets, places = extents.axes(node.results[0]), extents.axes(args["index"])
    dim = args.get("dim", 0) % len(targets)
    extents.align(extents.axes(node.operands[0]), targets)
    extents.needed.add(targets[dim])
    if "value" in args:
        extents.align([*places, *targets[1:]], extents.axes(args["value"]))
        return
    sources = extents.axes(args["src"]) if isinstance(args["src"], Value) else []
    if len(places) != len(targets):
        extents.needed.update(places)
        places = [*targets[:dim], *(places or sources[dim : dim + 1]), *targets[dim + 1 :]]
    else:
        for place, target in zip(places, targets, strict=True):
            if target.dim != dim:
                _at_most(extents, place, target, (*target, "unwritten"))
        extents.lines.join(places[dim], targets[dim])
    for place, source in zip(places, sources, strict=False):
        _at_most(extents, place, source, (node.results[0], source.dim, "unread"))


def _matmul(extents: Extents, node: Node, args: Args) -> None:
    lhs, rhs, targets = (extents.axes(value) for value in (*node.operands[:2], node.results[0]))
    if node.op == "sdpfa_fwd":
        values, scores = extents.axes(args["value"]), [*lhs[:-1], rhs[-2]]
        extents.needed.update((*lhs[-2:], *values[-2:]))
        extents.align([*lhs[:-2], values[-2], lhs[-1]], rhs)
        extents.align(rhs[:-1], values[:-1])
        extents.align([*lhs[:-1], values[-1]], targets)
        extents.align(lhs[:-1], extents.axes(node.results[1]))
        for extra in filter(None, (args["bias"], args["mask"])):
            extents.align(extents.axes(extra), scores, stretch=True)
        return
    if node.op == "linear":
        rhs.reverse()
        extents.align(extents.axes(args["bias"]) if args["bias"] else [], rhs[1:])
    inner, own = max(len(rhs) - 2, 0), [*lhs[-2:-1], *(rhs[-1:] if len(rhs) > 1 else [])]
    extents.needed.update((lhs[-1], *own))
    extents.align(lhs[-1:], rhs[inner : inner + 1])
    extents.align(own, targets)
    for batch in (lhs[:-2], rhs[:-2]):
        extents.align(batch, targets[: len(targets) - len(own)], stretch=True)


def _random(extents: Extents, node: Node, args: Args) -> None:
    (_factory if "shape" in args else _elementwise)(extents, node, args)


def _factory(extents: Extents, node: Node, args: Args) -> None:
    axes = extents.axes(node.results[0])
    extents.follow(args["shape"] if "shape" in args else [args["length"]], axes)
    if "length" in args:
        extents.needed.update(axes)


def _size(extents: Extents, node: Node, args: Args) -> None:
    extents.measure(node.results[0], extents.axes(args["arg"])[args["dim"]])


_RULES: dict[Family, Callable[[Extents, Node, Args], None]] = {
    Family.POINTWISE: _elementwise,
    Family.CAST: _elementwise,
    Family.IDENTITY: _elementwise,
    Family.BROADCAST: _broadcast,
    Family.RESHAPE: _reshape,
    Family.PERMUTE: _permute,
    Family.SLICE: _slice,
    Family.PAD: _pad,
    Family.CAT: _cat,
    Family.REDUCTION: _reduction,
    Family.MASK: _mask,
    Family.GATHER: _gather,
    Family.EMBEDDING: _embedding,
    Family.FACTORY: _factory,
    Family.SCAN: _along_axis,
    Family.SORT: _along_axis,
    Family.SCATTER: _scatter,
    Family.MATMUL: _matmul,
    Family.RANDOM: _random,
    Family.SIZE: _size,
}
