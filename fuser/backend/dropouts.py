"""Lets the backward pass work a dropout's result out again from its mask, which is saved anyway.

The partitioner never recomputes a draw, so it would save that result too. It is shown a product in its place.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuser.backend.values import Memory, example, is_dense, is_plain, memory_of

aten: Any = torch.ops.aten
_STANDS_IN = "fuser_dropped"  # a key of Node.meta


def show_products(joint: Graph, exposed: Memory) -> None:
    """Not where the caller sees the operand or the result, and so may write to it before the backward pass."""

    def product(like: Node, *factors: Any) -> Node:
        node = joint.call_function(aten.mul.Tensor, factors)
        with example(like).fake_mode:
            node.meta = like.meta | {"val": aten.mul.Tensor(*map_arg(factors, example))}
        return node

    for dropout in joint.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, chance, train = dropout.args
        results = {user.args[1]: user for user in dropout.users}
        is_usual = train and isinstance(chance, float) and 0 < chance < 1 and "recompute" not in dropout.meta
        if is_usual and len(results) == 2 and is_plain(example(x)) and is_dense(example(x)):
            dropped, mask = results[0], results[1]
            if memory_of([x, dropped]) & exposed:
                continue
            dropout.append(mask)
            with joint.inserting_before(mask.next):
                scaled = product(dropped, product(dropped, x, mask), 1 / (1 - chance))
            scaled.meta[_STANDS_IN] = True
            dropped.replace_all_uses_with(scaled)
            joint.erase_node(dropped)


def restore_results(forward: Graph) -> None:
    """torch's kernel has made them already."""
    for scaled in [node for node in forward.nodes if node.meta.pop(_STANDS_IN, False)]:
        masked = scaled.all_input_nodes[0]
        scaled.target, scaled.args = operator.getitem, (masked.all_input_nodes[1].args[0], 0)
        if not masked.users:
            forward.erase_node(masked)
