"""Works out once what a graph computes on the host from literals alone, where a GPU is to use it.

torch traces `torch.tensor(0.0).to("cuda")` as a constant on the CPU and a copy. That copy would wait for the GPU in
every call, and no CUDA graph could hold it.
"""

from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from fuser.backend.conform import is_left
from fuser.backend.prepare import is_draw, is_write
from fuser.backend.values import example, is_tensor

aten: Any = torch.ops.aten
_MOST_ELEMENTS = 1 << 16  # as they are kept for good
_PREFIX = "_host_constant"


def fetch_literals(module: GraphModule) -> None:
    """Spells a literal on the GPU as one on the host and a copy.

    torch's cache pickles a backward graph in a mode that cannot read a GPU.
    """
    for node in module.graph.find_nodes(op="get_attr"):
        if is_tensor(node) and example(node).is_cuda and _is_literal(node):
            with _disable_current_modes():
                value = getattr(module, node.target).cpu()
            for user in list(node.users):
                user.target, user.args = aten._to_copy.default, (_held(module, value, user),)
                user.kwargs = {"device": example(node).device}
            module.graph.erase_node(node)


def fold_constants(module: GraphModule) -> None:
    """The results stay on the host, until `send_constants`."""
    known: dict[Node, Tensor] = {}
    for node in list(module.graph.nodes):
        if node.op == "get_attr" and is_tensor(node) and example(node).is_cpu and _is_literal(node):
            known[node] = getattr(module, node.target)
        elif node.op != "call_function" or not is_tensor(node):
            continue
        elif example(node).is_cpu:
            if _is_foldable(node) and known.keys() >= set(node.all_input_nodes):
                with suppress(RuntimeError, IndexError):  # it is then raised by each call, as in eager
                    known[node] = _evaluated(node, known)
        else:
            for operand in filter(known.__contains__, node.all_input_nodes):
                if not known[operand].ndim or _sends(node, known[operand]):
                    node.replace_input_with(operand, _held(module, known[operand], node))
    for node in reversed(known):
        if not node.users:
            module.graph.erase_node(node)


def send_constants(module: GraphModule) -> None:
    """Makes once the copies to the GPU that each call would make, of what `fold_constants` has left."""
    for node in list(filter(is_constant, module.graph.nodes)):
        value = getattr(module, str(node.target))
        for user in list(node.users):
            if user.target is aten._to_copy.default:
                sent = _held(module, _evaluated(user, {node: value}), user)
                user.target, user.args, user.kwargs = aten.clone.default, (sent,), {}
            elif value.ndim and _sends(user, value):
                with _disable_current_modes():
                    moved = value.to(example(user).device)
                user.replace_input_with(node, _held(module, moved, user))
        if not node.users:
            module.graph.erase_node(node)


def is_constant(node: Node) -> bool:
    return node.op == "get_attr" and str(node.target).startswith(_PREFIX)


def _sends(user: Node, operand: Tensor) -> bool:
    """Other ops may need their operands on the host, as a packed sequence's lengths."""
    if user.target in (aten.index.Tensor, aten.index_put.default, aten.copy.default):
        return operand.dtype is not torch.bool
    return user.target is aten._to_copy.default


def _is_literal(node: Node) -> bool:
    return all(user.target is aten.lift_fresh_copy.default for user in node.users)


def _is_foldable(node: Node) -> bool:
    result = example(node)
    return (
        getattr(node.target, "namespace", None) in ("aten", "prims")
        and not (is_draw(node) or is_write(node) or is_left(node) or "empty" in str(node.target))
        and type(result.numel()) is int
        and result.numel() <= _MOST_ELEMENTS
    )


def _evaluated(node: Node, known: dict[Node, Tensor]) -> Any:
    op: Any = node.target
    with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
        return op(*map_arg(node.args, known.__getitem__), **map_arg(node.kwargs, known.__getitem__))


def _held(module: GraphModule, value: Tensor, user: Node) -> Node:
    """Each use has a node of its own, so that no constant is saved for the backward pass."""
    names = (f"{_PREFIX}_{user.name}_{number}" for number in count())
    name = next(each for each in names if not hasattr(module, each))
    module.register_buffer(name, value)
    with module.graph.inserting_before(user):
        node = module.graph.get_attr(name)
    with example(user).fake_mode:
        node.meta["val"] = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return node
