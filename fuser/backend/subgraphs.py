"""The graphs inside `nested_compile_region`, `cond` and `while_loop`. Each is compiled once, wherever it is called."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fuser.backend.values import Boxed

CONTROL_FLOW = ("cond", "while_loop", "while_loop_stack_output")
_NESTED = "invoke_subgraph"


class _Compiled(torch.nn.Module):
    def __init__(self, run: Boxed) -> None:
        super().__init__()
        self._run = run

    def forward(self, *arguments: Any) -> Any:
        return self._run(list(arguments))


def higher_order_name(node: Node) -> str | None:
    return node.target.__name__ if isinstance(node.target, torch._ops.HigherOrderOperator) else None


def compile_subgraphs(module: GraphModule, compile_: Callable[[GraphModule], Boxed]) -> None:
    """Puts what `compile_` makes in their place. Any other operator may do more with its graph than call it."""
    compiled: dict[str, str] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if node.users and all(higher_order_name(user) in (_NESTED, *CONTROL_FLOW) for user in node.users):
            inner = getattr(module, node.target, None)
            if isinstance(inner, GraphModule):
                if node.target not in compiled:
                    compiled[node.target] = f"{node.target}_fused"
                    # Both passes may hold the same one, and compiling changes it.
                    run = compile_(GraphModule(inner, deepcopy(inner.graph)))
                    module.add_module(compiled[node.target], _Compiled(run))
                node.target = compiled[node.target]
