"""Which products a compiler may fuse into an addition, and so leave unrounded."""

from collections.abc import Sequence

from fuser.ir import DataType, Node, Value
from oracles.movement import VIEWS

# These hand an operand on unchanged or negated, at least once a compiler has folded a constant such as 1.
_TRANSPARENT = frozenset(
    {"mul", "div", "truediv", "neg", "abs", "relu", "maximum", "minimum", "clamp", "threshold", "where", "max", "min"}
    | {"cast", "pad", *VIEWS}
)
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


def may_reach_an_addition(nodes: Sequence[Node]) -> set[Value]:
    """Any op not known to be free of additions counts as one, as math functions do once they are inlined."""
    reaching: set[Value] = set()
    for node in reversed(nodes):
        if node.op in _COMPARISONS or node.op == "size" or _narrows(node):
            continue
        if not _is_transparent(node) or not reaching.isdisjoint(node.results):
            reaching.update(node.operands)
    return reaching


def _narrows(node: Node) -> bool:
    return node.op == "cast" and isinstance(dtype := node.args[1], DataType) and dtype.is_narrow


def _is_transparent(node: Node) -> bool:
    if node.op == "cat":
        return not node.args[2]  # manual padding adds
    return node.op in _TRANSPARENT
