"""How the sizes in one call of a program depend on each other, by what each op says of its axes.

Each axis of each tensor is a number in a System, and so is each margin: what a slice skips, or a pad adds or crops.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, assert_never

from corpus.groups import Groups
from fuser.ir import Value
from fuser.ir.axes import AxisOf, Cut, Fit, Given, Measured, Needed, Padded, Pair, Picked, Product, Relation, Slot, Sum
from fuser.ir.nodes import axes_of, relations
from fuzz.languages.fusion.shrinking.solver import Name, System, Tie
from fuzz.languages.fusion.shrinking.subject import Subject


class Margin(NamedTuple):
    """Elements before (side 0) or after (side 1) the part of an axis that a relation speaks of."""

    value: Value  # the op's first result
    relation: int  # its position among the op's
    side: int


class Extents:
    """`system` ties the sizes. `lines` groups the axes that correspond, equal in size or not, and so can only be
    removed together; a line with an axis in `needed` cannot be removed at all."""

    def __init__(self, subject: Subject, call: int) -> None:
        self.types = subject.types[call]
        self.system = System()
        self.lines = Groups()
        self.needed: set[AxisOf] = set()
        self.related: dict[Value, list[tuple[Relation, Margin, Margin]]] = defaultdict(list)  # by each op's result
        self._measured: dict[Value, AxisOf] = {}  # the results of `size`
        self._sources: dict[Value, set[Name]] = {}  # the axes and inputs that each computed scalar comes from
        self._inputs = {spec.value for spec in subject.inputs}
        for value, found in self.types.items():
            for dim, size in enumerate(found.shape):
                self.system.add(AxisOf(value, dim), size, floor=1)
        for node in subject.nodes:
            if not subject.is_tensor(result := node.results[0]):
                sources = (self._sources.get(operand, {operand}) for operand in node.operands)
                self._sources[result] = {name for names in sources for name in names}
            for at, relation in enumerate(relations(node, self.types)):
                self.related[result].append((relation, Margin(result, at, 0), Margin(result, at, 1)))
                self._add(result, *self.related[result][-1])
        pairs = [(output.value, output.alias) for output in subject.draft.program.outputs if output.alias is not None]
        pairs += [(name, earlier) for number, name, earlier in subject.draft.twins if number == call]
        for first, second in pairs:
            if first in self.types and second in self.types:
                for source, target in zip(axes_of(first, self.types), axes_of(second, self.types), strict=False):
                    self._pair(source, target)

    def follows(self, scalar: Value, name: Name) -> bool:
        """Whether `scalar` changes with the number `name`, so that an argument made of it needs no rewriting."""
        return self.system.equal.find(self._measured.get(scalar, scalar)) == self.system.equal.find(name)

    def keeps(self, scalar: Value, sizes: Mapping[Name, int]) -> bool:
        """Whether `scalar` comes to the same with these `sizes`."""
        sources = self._sources.get(scalar, {scalar})
        return all(sizes.get(name) == self.system.sizes.get(name) for name in sources)

    def _add(self, result: Value, relation: Relation, before: Margin, after: Margin) -> None:
        system, sizes, ties = self.system, self.system.sizes, self.system.ties
        match relation:
            case Pair(source, fit, target):
                stretches = fit is Fit.STRETCHES and self.types[source.value].axes[source.dim].stretches
                self._pair(source, target, stays_equal=fit is not Fit.ANY and not stretches)
                if fit is Fit.AT_MOST and (spare := sizes[target] - sizes[source]) > 0:
                    self._within(target, source, {after: spare})
            case Given(axis, size):
                self._follow(size, axis)
            case Product(sources, targets):
                # An empty tensor stays empty, whatever its other sizes.
                for left, right in _equal_runs(sources, targets, sizes) if all(map(sizes.get, sources)) else ():
                    if len(left) == len(right) == 1:
                        system.equal.join(left[0], right[0])
                    else:
                        ties.append(Tie(left, right, product=True))
            case Sum(parts, whole):
                ties.append(Tie([whole], parts))
            case Padded(source, target, first, last):
                self._pair(source, target, stays_equal=first.number == last.number == 0)
                self._within(target, source, {before: first.number, after: last.number})
                self._follow(first, before)
                self._follow(last, after)
            case Cut(source, target, first, last, stride):
                self._pair(source, target)
                start, end, step = slice(first.number, last.number, stride.number).indices(sizes[source])
                end = max(start, end)
                span: Name = target
                if step > 1:
                    span = system.add((*target, "span"), end - start, floor=1)
                    ties.append(Tie([target], [span], step=step))
                self._within(source, span, {before: start, after: sizes[source] - end})
            case Picked(axis, position):
                at, picked = position.number, system.add((*before, "picked"), 1, floor=1)
                self._within(axis, picked, {before: at, after: sizes[axis] - at - 1})
            case Measured(axis):
                self._measured[result], self._sources[result] = axis, {axis}
            case Needed(axes):
                self.needed.update(sorted(axes, key=sizes.__getitem__, reverse=True)[:1])
            case _:
                assert_never(relation)

    def _pair(self, source: AxisOf, target: AxisOf, stays_equal: bool = True) -> None:
        self.lines.join(source, target)
        if stays_equal and self.system.sizes[source] == self.system.sizes[target]:
            self.system.equal.join(source, target)

    def _within(self, whole: AxisOf, part: Name, widths: Mapping[Margin, int]) -> None:
        """`whole` is `part` and margins of these widths, of which a negative one crops."""
        names = {self.system.add(margin, abs(width), floor=0): width for margin, width in widths.items()}
        cropped, added = [name for name in names if names[name] < 0], [name for name in names if names[name] > 0]
        self.system.ties.append(Tie([whole, *cropped], [part, *added]))

    def _follow(self, slot: Slot, name: Name) -> None:
        """Keeps numbers equal that are given by one scalar input, or by `size` of an axis."""
        if isinstance(slot.extent, Value) and slot.number == self.system.sizes[name]:
            if slot.extent in self._inputs:
                self.system.equal.join(self.system.add(slot.extent, slot.number, floor=0), name)
            elif slot.extent in self._measured:
                self.system.equal.join(self._measured[slot.extent], name)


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
