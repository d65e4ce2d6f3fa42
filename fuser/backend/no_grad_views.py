"""Stops gradients at results that are views made under `no_grad`. AOTAutograd makes them anew, with gradients on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves


def stop_gradients(module: GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """`module` is Dynamo's graph, and `compiled` runs it."""
    inputs = [_example(node) for node in module.graph.find_nodes(op="placeholder")]
    if not torch.is_grad_enabled() or not any(isinstance(each, Tensor) and each.requires_grad for each in inputs):
        return compiled
    given = {id(_base_cut_off(each)) for each in inputs}  # gradients do flow back to an input that is such a view
    bases = (_base_cut_off(_example(node)) for node in tree_leaves(module.graph.output_node().args))
    positions = [position for position, base in enumerate(bases) if base is not None and id(base) not in given]
    if not positions:
        return compiled

    def run(*arguments: Any) -> list[Any]:
        results = list(compiled(*arguments))
        with torch.no_grad():
            for position in positions:
                results[position] = torch.ops.aten.alias.default(results[position])
        return results

    return run


def _example(node: object) -> object:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _base_cut_off(view: object) -> Tensor | None:
    """The base of `view`, if any of the views that led to it was made without gradients."""
    if not isinstance(view, Tensor) or view._base is None:
        return None
    return view._base if _get_creation_meta(view) in (CreationMeta.NO_GRAD_MODE, CreationMeta.INFERENCE_MODE) else None
