"""Picks the sizes that a program leaves open, for a report that gives no inputs.

Axes that must be equal are merged, and take any literal that one of them meets. The verifier has the last word.
"""

from collections.abc import Hashable, Mapping, Sequence
from math import isqrt, prod
from typing import Any

from corpus.groups import Groups
from fuser.ir import OPS, Family, Kind, Node, Program, ScalarInput, TensorType, Type, Value
from fuser.ir.shape_rules import reduced_dims

_DEFAULT = 4
_LIKE = ("rand_like", "randn_like", "argsort")

Size = Hashable  # an int, a scalar's Value, or (Value, axis)


def open_sizes(program: Program, types: Mapping[Value, Type], known_shapes: Mapping[Value, Any]) -> dict[Size, int]:
    """A size for each (input, axis), and a value for each integer scalar input."""
    solver = _Solver(types)
    for value, shape in known_shapes.items():
        if isinstance(shape, list | tuple) and all(type(size) is int for size in shape):
            solver.match(solver.axes(value), [size if size >= 0 else None for size in shape])
    for node in program.nodes:
        solver.constrain(node)
    solver.settle_products()
    wanted = [
        size
        for spec in program.inputs
        for size in (
            [spec.value] * (spec.dtype.kind is Kind.INT) if isinstance(spec, ScalarInput) else solver.axes(spec.value)
        )
    ]
    return {size: solver.value(size) for size in wanted}


class _Solver:
    def __init__(self, types: Mapping[Value, Type]) -> None:
        self._types = types
        self._equal = Groups()
        self._least: list[tuple[Size, int]] = []
        self._products: list[tuple[list[Size], list[Size]]] = []
        self._defaults: dict[Size, int] = {}

    def axes(self, value: Value) -> list[Size]:
        found = self._types[value]
        shape = found.shape if isinstance(found, TensorType) else ()
        return [(value, dim) if size == -1 else size for dim, size in enumerate(shape)]

    def value(self, size: Size) -> int:
        root = self._equal.find(size)
        return root if isinstance(root, int) else self._defaults.get(root, _DEFAULT)

    def match(self, these: Sequence[Size], those: Sequence[Size], stretching: bool = False) -> None:
        """Merges axes pairwise from the right. With `stretching`, a literal 1 on the left side fits anything."""
        for this, that in zip(reversed(these), reversed(those), strict=False):
            if that is not None and that != -1 and not (stretching and this == 1):
                first, second = sorted(
                    (self._equal.find(this), self._equal.find(that)), key=lambda size: isinstance(size, int)
                )
                if not isinstance(first, int):  # a literal stands for its group, and two never merge
                    self._equal.join(second, first)

    def constrain(self, node: Node) -> None:
        args: Any = node.args
        family, result = OPS[node.op].family, self.axes(node.results[0])
        operand = self.axes(args[0]) if isinstance(args[0], Value) else []
        if family in (Family.POINTWISE, Family.CAST, Family.IDENTITY, Family.MASK, Family.SCAN) or node.op in _LIKE:
            for value in node.operands:
                self.match(self.axes(value), result, stretching=True)
        elif node.op in ("broadcast_in_dim", "expand"):
            self.match(result, args[1])
            self.match(operand, [result[dim] for dim in args[2]] if len(args) > 2 else result, stretching=True)
        elif node.op == "broadcast":
            self.match(operand, [size for size, is_new in zip(result, args[1], strict=True) if not is_new])
        elif node.op == "permute":
            self.match([operand[dim] for dim in args[1]], result)
        elif node.op == "reshape":
            self.match(result, args[1])
            self._products.append((operand, result))
        elif node.op == "squeeze" or family is Family.REDUCTION:
            self._drop(node, operand, result)
        elif node.op == "slice":
            self._least += [(size, end) for size, end in zip(operand, args[2], strict=True) if isinstance(end, int)]
            ends = [end if start == 0 else None for start, end in zip(args[1], args[2], strict=True)]
            self.match(result, ends)
        elif node.op == "pad":
            widths = [*args[1], *[0] * (2 * len(operand) - len(args[1]))]
            kept = [size if widths[2 * at : 2 * at + 2] == [0, 0] else None for at, size in enumerate(operand[::-1])]
            self.match(result, kept[::-1])
        elif family in (Family.CAT, Family.GATHER):
            self._join(node, result)
        elif family is Family.EMBEDDING:
            self.match([*operand, self.axes(args[1])[1]], result)
        elif family is Family.RANDOM:
            self.match(result, args[2])
        elif family is Family.SCATTER:
            self.match(operand, result)
            rows = [*self.axes(args[1]), *operand[1:]] if node.op != "scatter" else self.axes(args[1])
            if isinstance(args[2], Value) and len(self.axes(args[2])) == len(rows):
                self.match(self.axes(args[2]), rows)
        elif family is Family.MATMUL:
            self._multiply(node, operand, self.axes(args[1]), result)
        elif node.op == "topk" and operand:
            self._least += [(operand[args[2]], args[1])] if isinstance(args[1], int) else []
            self.match(result, [args[1] if dim == args[2] % len(result) else size for dim, size in enumerate(operand)])
        elif node.op == "size":
            self.match([node.results[0]], [operand[args[1]]])
        elif family is Family.FACTORY:
            self.match(result, args[0] if node.op == "full" else args[:1])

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
                        self.match([root], [share])
                        rest //= max(share, 1)
        for size, least in self._least:
            self._defaults[self._equal.find(size)] = max(self.value(size), min(least, 2**16))

    def _multiply(self, node: Node, lhs: list[Size], rhs: list[Size], result: list[Size]) -> None:
        if node.op == "sdpfa_fwd":
            values = self.axes(node.operands[2])
            self.match(rhs, [*lhs[:-2], values[-2], lhs[-1]])
            self.match(values[:-1], rhs[:-1])
            self.match(result, [*lhs[:-1], values[-1]])
            return
        if node.op == "linear":
            rhs = rhs[::-1]
            self.match([size for bias in node.operands[2:] for size in self.axes(bias)], rhs[1:])
        self.match(lhs[-1:], rhs[-2:][:1])
        self.match(result, [*lhs[:-1], *rhs[1:][-1:]])

    def _drop(self, node: Node, operand: list[Size], result: list[Size]) -> None:
        dims: Any = node.args[1]
        gone = reduced_dims(dims, len(operand)) if dims != () else ()
        if node.op == "squeeze":
            self.match([operand[dim] for dim in gone], [1] * len(gone))
        kept = [None if dim in gone else size for dim, size in enumerate(operand)]
        for value in node.results:
            self.match(
                self.axes(value), kept if len(result) == len(kept) else [size for size in kept if size is not None]
            )

    def _join(self, node: Node, result: list[Size]) -> None:
        joined: Any = node.args[1 if node.op == "cat" else 2]
        for position, value in enumerate(node.operands):
            axes: list[Size] = self.axes(value)
            if node.op == "index_select" and position:
                self.match(axes, [result[joined]])
                continue
            others = [
                None if dim == joined % len(result) and (node.op == "cat" or not position) else size
                for dim, size in enumerate(result)
            ]
            self.match(axes, others, stretching=node.op != "cat")
