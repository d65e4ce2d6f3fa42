"""Results and inputs that share memory. AOTAutograd makes such results anew outside the graph, not always right."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch._functorch._aot_autograd.descriptors import SyntheticBaseAOTInput, ViewBaseAOTInput
from torch._functorch._aot_autograd.functional_utils import MetadataKey
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from fuser.backend.fallback import MistracedError
from fuser.backend.values import is_dense, storage_of

Remake = Callable[[list[Any]], Tensor]  # one result, from all of them


def forward_metadata() -> Any:
    """AOTAutograd's, while it compiles a forward or inference graph."""
    return torch._guards.TracingContext.get().fw_metadata


class Positions(NamedTuple):
    """Of the user's results, among a forward or inference graph's outputs."""

    input_views: tuple[int, ...]  # which AOTAutograd makes anew from the real inputs
    others: tuple[int, ...]


def result_positions() -> Positions:
    known = forward_metadata()
    results = dict(enumerate(known.output_info, len(known.tokens) + known.num_mutated_inp_runtime_indices))
    views = tuple(at for at, each in results.items() if each.output_type.name in ("alias_of_input", "is_input"))
    return Positions(views, tuple(sorted(results.keys() - views)))


def refuse_merged_inputs(traced: Graph) -> None:
    """AOTAutograd passes overlapping inputs as one base if it sees a write, and then mixes up views and gradients."""
    descriptions = (node.meta.get("desc") for node in traced.find_nodes(op="placeholder"))
    if any(isinstance(each, SyntheticBaseAOTInput | ViewBaseAOTInput) for each in descriptions):
        raise MistracedError("an input that is written overlaps another")


def refuse_own_histories(module: GraphModule) -> None:
    """Such as `x.detach().add_(y)`. AOTAutograd would return a view of `x`, and lose the gradient of `y`."""
    inputs, results = _tensors(module)
    memory = {storage_of(each) for each in inputs}
    roots = {id(_root(each)) for each in inputs}
    for result in results.values():
        if result.requires_grad and storage_of(result) in memory and id(_root(result)) not in roots:
            raise MistracedError("a result lies in an input's memory, but has a gradient of its own")
        if _follows_no_grad_view(result):
            raise MistracedError("a result is a view with gradients of one made without")


def returns_dense(module: GraphModule) -> bool:
    return all(is_dense(each) for each in _tensors(module)[1].values() if each.requires_grad)


def take_over_results(module: GraphModule) -> dict[int, Remake]:
    """How to make, by position, the results that pass on no gradient although their memory does.

    `module` is Dynamo's graph. It returns None from now on for those that are made from another result.
    """
    inputs, results = _tensors(module)
    if not any(each.requires_grad for each in inputs):
        return {}
    remakes: dict[int, Remake] = {}
    # AOTAutograd would make `y.detach().t()` by transposing its twin `y.t()`.
    twins = {_place(each): position for position, each in results.items() if each.requires_grad}
    outputs = tree_leaves(module.graph.output_node().args)
    # It would make a view with gradients on. They do flow back to an input that was itself made without.
    given = {id(each._base) for each in inputs if _is_no_grad_view(each)}
    roots = {id(_root(each)) for each in inputs}
    tracked = {
        storage_of(each) for each in (*inputs, *(each for each in results.values() if not _is_no_grad_view(each)))
    }
    for position, result in results.items():
        if _follows_no_grad_view(result):
            continue
        if not result.requires_grad and _place(result) in twins:
            outputs[position] = None
            remakes[position] = partial(_detached, twins[_place(result)], result.dtype)
        elif torch.is_grad_enabled() and _is_no_grad_view(result) and id(result._base) not in given:
            if storage_of(result) not in tracked:  # torch 2.11 would ask for its gradient, and fail
                with module.graph.inserting_before(module.graph.output_node()):
                    outputs[position] = module.graph.call_method("detach", (outputs[position],))
            # torch describes a few ops' results, such as a padding's, as leaves that require a gradient.
            is_tracked = _root(result).grad_fn is not None or id(_root(result)) in roots
            remakes[position] = partial(_viewed_without_grad, position, result.requires_grad and is_tracked)
    if remakes:
        module.graph.output_node().args = (tuple(outputs),)
        module.recompile()
    return remakes


def remaking(remakes: dict[int, Remake], compiled: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> list[Any]:
        results = list(compiled(*arguments))
        for position, remake in remakes.items():
            results[position] = remake(results)
        return results

    return run if remakes else compiled


def _detached(position: int, dtype: torch.dtype, results: list[Tensor]) -> Tensor:
    return results[position].detach().view(dtype)


def _viewed_without_grad(position: int, requires_grad: bool, results: list[Tensor]) -> Tensor:
    base = results[position]
    with torch.no_grad():
        return (base if base.requires_grad == requires_grad else base.detach().requires_grad_(requires_grad))[...]


def _tensors(module: GraphModule) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The fake tensors, as Dynamo left them, of the graph's inputs and, by position, of its results."""

    inputs = _by_position(module.graph.find_nodes(op="placeholder"))
    outputs = module.graph.output_node().args[0]
    return list(inputs.values()), _by_position(outputs if isinstance(outputs, tuple | list) else ())


def _by_position(nodes: Iterable[object]) -> dict[int, Tensor]:
    values = (node.meta.get("example_value") if isinstance(node, Node) else None for node in nodes)
    tensors = {position: value for position, value in enumerate(values) if isinstance(value, Tensor)}
    return {position: each for position, each in tensors.items() if each.layout is torch.strided and not each.is_nested}


def _place(tensor: Tensor) -> tuple[StorageWeakRef, MetadataKey]:
    return storage_of(tensor), MetadataKey.make(tensor)


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _follows_no_grad_view(tensor: Tensor) -> bool:
    with suppress(RuntimeError):  # autograd has no history for such a view once its base is written
        return _is_no_grad_view(tensor) and tensor.grad_fn is not None
    return False


def _is_no_grad_view(tensor: Tensor) -> bool:
    """Whether any of the views that led to `tensor` was made without gradients."""
    modes = (CreationMeta.NO_GRAD_MODE, CreationMeta.INFERENCE_MODE)
    return tensor._base is not None and _get_creation_meta(tensor) in modes
