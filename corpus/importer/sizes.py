"""Picks the sizes that a program leaves open, for a report that gives no inputs.

Axes that must be equal are merged, and take any literal that one of them meets. The verifier has the last word.
"""

from collections.abc import Hashable, Mapping
from math import isqrt, prod
from typing import Any, assert_never

from corpus.groups import Groups
from fuser.ir import Kind, Program, ScalarInput, Type, Value
from fuser.ir.axes import AxisOf, Cut, Fit, Given, Measured, Needed, Padded, Pair, Picked, Product, Relation, Sum
from fuser.ir.nodes import axes_of, relations

_DEFAULT = 4

Size = Hashable  # an int, a scalar's Value, or an AxisOf


def open_sizes(program: Program, types: Mapping[Value, Type], known_shapes: Mapping[Value, Any]) -> dict[Size, int]:
    """A size for each (input, axis), and a value for each integer scalar input."""
    solver = _Solver(types)
    for value, shape in known_shapes.items():
        if isinstance(shape, list | tuple) and all(type(size) is int for size in shape):
            for axis, size in zip(axes_of(value, types)[::-1], shape[::-1], strict=False):
                solver.merge(solver.size(axis), max(size, -1))
    for node in program.nodes:
        for relation in relations(node, types):
            solver.constrain(relation, node.results[0])
    solver.settle_products()
    wanted = [solver.size(axis) for spec in program.inputs for axis in axes_of(spec.value, types)]
    wanted += [spec.value for spec in program.inputs if isinstance(spec, ScalarInput) and spec.dtype.kind is Kind.INT]
    return {size: solver.value(size) for size in wanted}


class _Solver:
    def __init__(self, types: Mapping[Value, Type]) -> None:
        self._types = types
        self._equal = Groups()
        self._least: list[tuple[Size, int]] = []
        self._products: list[tuple[list[Size], list[Size]]] = []
        self._defaults: dict[Size, int] = {}

    def size(self, axis: AxisOf) -> Size:
        size = self._types[axis.value].shape[axis.dim]
        return axis if size == -1 else size

    def value(self, size: Size) -> int:
        root = self._equal.find(size)
        return root if isinstance(root, int) else self._defaults.get(root, _DEFAULT)

    def merge(self, this: Size, that: Size) -> None:
        first, second = sorted(map(self._equal.find, (this, that)), key=lambda size: isinstance(size, int))
        if -1 not in (this, that) and not isinstance(first, int):  # a literal stands for its group, and two never merge
            self._equal.join(second, first)

    def constrain(self, relation: Relation, result: Value) -> None:
        size = self.size
        match relation:
            case Pair(source, fit, target):
                if fit is not Fit.ANY and not (fit is Fit.STRETCHES and size(source) == 1):
                    self.merge(size(source), size(target))
            case Given(axis, given):
                self.merge(size(axis), given.extent)
            case Measured(axis):
                self.merge(result, size(axis))
            case Product(sources, targets):
                self._products.append(([*map(size, sources)], [*map(size, targets)]))
            case Padded(source, target, before, after):
                if before.extent == after.extent == 0:
                    self.merge(size(target), size(source))
            case Cut(source, target, start, end, _):
                self._least.append((size(source), end.number))
                if start.extent == 0:
                    self.merge(size(target), end.extent)
            case Picked(axis, index):
                self._least.append((size(axis), index.number + 1))
            case Sum() | Needed():
                pass
            case _:
                assert_never(relation)

    def settle_products(self) -> None:
        """A reshape keeps the count of elements: where one side is known, the other's open axes share the rest."""
        for sides in self._products * 2:
            for known, other in (sides, sides[::-1]):
                roots = [self._equal.find(size) for size in other]
                free = [root for root in roots if not isinstance(root, int)]
                fixed = prod(root for root in roots if isinstance(root, int))
                if free and fixed and all(isinstance(self._equal.find(size), int) for size in known):
                    rest = prod(map(self.value, known)) // fixed
                    for count, root in zip(range(len(free), 0, -1), free, strict=True):
                        factors = range(min(isqrt(rest), 64), 0, -1)
                        share = rest if count == 1 else next((size for size in factors if rest % size == 0), 1)
                        self.merge(root, share)
                        rest //= max(share, 1)
        for size, least in self._least:
            self._defaults[self._equal.find(size)] = max(self.value(size), min(least, 2**16))
