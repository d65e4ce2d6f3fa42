"""Keeps the backward pass from comparing a recomputed value with a saved one.

The gradient of a max or a median goes to the elements that equal it. Worked out again, a value may differ in its last
bit, as where only one pass fuses a product into an addition; then none would.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.partitioners import must_recompute
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fuser.backend.values import example, is_tensor
from fuser.backend.views import VIEWS

aten: Any = torch.ops.aten
_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def keep_compared_values(graph: Graph, in_backward: Callable[[Node], bool], gradients: set[Node]) -> None:
    """Saves a forward comparison's result, and what a backward one reads. A checkpoint may recompute both sides."""
    sources: dict[Node, set[Node]] = {}  # the floats that the forward pass works out, and that each is made from
    flowing = set(gradients)
    for node in graph.nodes:
        if not flowing.isdisjoint(node.all_input_nodes):
            flowing.add(node)
        if node in flowing or node.op != "call_function" or not is_tensor(node):
            continue
        read = set[Node]().union(*(sources.get(each, ()) for each in node.all_input_nodes))
        if node.target in _COMPARISONS and len(read) > 1 and not all(map(must_recompute, read)):
            for kept in read if in_backward(node) else [node]:
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if example(node).is_floating_point():
            sources[node] = read if in_backward(node) or node.target in VIEWS else {node}
