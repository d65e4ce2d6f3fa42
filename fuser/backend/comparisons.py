"""Finds the values of a graph that are held against one another, perhaps by torch or in another region.

A median's gradient goes to the elements that equal it, and the backward pass may work those out again. It then rounds
their products (`lower/rounding.py`), so the region that stored them for the median has to as well.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.backend.partition import Group
from fuser.backend.values import example, is_tensor
from fuser.backend.views import VIEWS

aten: Any = torch.ops.aten
_EXTREMES = ("amax", "amin", "aminmax", "max", "min", "cummax", "cummin", "scatter_reduce", "index_reduce")
_SELECTING = {getattr(aten, name) for name in (*_EXTREMES, "sort", "topk", "kthvalue", "median", "nanmedian", "mode")}
_NEVER_COMPARING = re.compile(r"aten\.(\w*(mm|mv|dot|_like)\.|\w*(convolution|attention)|sym_)")
_COMPARISONS = {getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def compared_values(graph: Graph, steps: Sequence[Node | Group]) -> set[Node]:
    """The floats that are compared, and those from which a region may work them out."""
    fused = {node for step in steps if isinstance(step, Group) for node in step.nodes}
    compared: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in fused or node.target in VIEWS:
            selects = getattr(node.target, "overloadpacket", None) in _SELECTING
            compares = node in compared or selects or node.target in _COMPARISONS
        else:  # there is no telling what torch does, or a custom op
            compares = node.op == "call_function" and not _NEVER_COMPARING.match(str(node.target))
        if compares:
            compared.update(filter(_is_float, node.all_input_nodes))
    return compared


def _is_float(node: Node) -> bool:
    return is_tensor(node) and example(node).is_floating_point()
