"""Splits a traced training step into its forward and backward passes.

torch's min-cut partitioner picks what the backward pass is handed and what it recomputes. It takes every op to be pure
and every tensor to keep its value, so writes and random draws are seen to here.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import functionalize_rng_ops, min_cut_rematerialization_partition, must_recompute
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from fuser.backend.constants import fetch_literals, fold_constants
from fuser.backend.convolutions import lay_out_images
from fuser.backend.dropouts import restore_results, show_products
from fuser.backend.prepare import is_bookkeeping, is_draw, is_write
from fuser.backend.translate import RULES
from fuser.backend.values import Memory, addressed_memory, example, is_dense, is_plain, is_tensor, memory_of, storage_of

aten: Any = torch.ops.aten
_TAG = "partitioner_tag"
_NUM_RESULTS = "fuser_num_results"


def split_passes(
    joint: GraphModule,
    inputs: object,
    *,
    unfinished: bool,
    num_fwd_outputs: int,
    static_lifetime_input_indices: Sequence[int] | None = None,
    **keywords: Any,
) -> tuple[GraphModule, GraphModule]:
    """`unfinished` says that the graph ends at a graph break, so that the forward pass goes on out of sight."""
    graph = joint.graph
    fetch_literals(joint)
    fold_constants(joint)
    _complete_tags(graph)
    arguments = graph.find_nodes(op="placeholder")
    joint.meta[_NUM_RESULTS] = num_fwd_outputs
    results = user_results(joint)
    exposed = memory_of([*arguments, *results])
    changing = _written(graph)
    if unfinished:
        changing |= exposed - _saved_by_eager(graph)
    # A parameter or a buffer is free to save, unless it has to be copied.
    static = set(static_lifetime_input_indices or ())
    free = [index for index, node in enumerate(arguments) if index in static and not memory_of([node]) & changing]

    _respell_detaches(graph, results)
    _keep_clones(graph, exposed)
    if aot_config.activation_memory_budget == 1:  # a smaller one asks for memory to be saved, whatever the time
        _keep_ops_without_rules(graph)
    _pin_draws(graph)
    lay_out_images(graph)
    show_products(graph, exposed)
    may_merge = aot_config.cse and _count_distinct(fx_graph_cse(graph), exposed) == _count_distinct(graph, exposed)
    with aot_config.patch(cse=may_merge):
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, static_lifetime_input_indices=free, **keywords
        )
    restore_results(forward.graph)
    _repeat_draws(joint, forward, backward, num_fwd_outputs)
    _save_copies(forward.graph, backward.graph, num_fwd_outputs, changing)
    _separate_gradients(backward.graph)
    forward.meta[_NUM_RESULTS] = num_fwd_outputs
    forward.recompile()
    backward.recompile()
    return forward, backward


def user_results(module: GraphModule) -> list[Node]:
    """The outputs of a forward or inference graph, but for those that are only saved for the backward pass."""
    return [node for node in _outputs(module.graph)[: module.meta.get(_NUM_RESULTS)] if isinstance(node, Node)]


def is_gradient(argument: Node) -> bool:
    return is_tensor(argument) and str(argument.target).startswith("tangents")


def _outputs(graph: Graph) -> list[Any]:
    return tree_leaves(graph.output_node().args)


def _in_backward(node: Node) -> bool:
    return node.meta.get(_TAG) in ("is_backward", "must_be_in_backward")


def _complete_tags(graph: Graph) -> None:
    """torch tags each node with its pass, but for those of a custom function's backward."""
    if any(node.meta.get(_TAG) == "is_forward" for node in graph.nodes):
        for node in graph.nodes:
            if node.op == "call_function" and not is_write(node):
                node.meta.setdefault(_TAG, "is_backward")


def _written(graph: Graph) -> Memory:
    """What the forward pass overwrites: itself, or by handing AOTAutograd the new value, if autograd has to see it."""

    def whole(description: Any) -> Any:  # a tensor subclass is traced as its parts
        return whole(description.base) if hasattr(description, "attr") else description

    outputs = map(whole, graph.output_node().meta.get("desc", ()))
    handed_back = [output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)]
    outside = [node for node in graph.find_nodes(op="placeholder") if whole(node.meta.get("desc")) in handed_back]
    inside = [node.args[0] for node in graph.nodes if is_write(node) and not _in_backward(node)]
    return memory_of([*outside, *(node for node in inside if isinstance(node, Node))])


def _saved_by_eager(graph: Graph) -> Memory:
    """A later write to this is an error in eager too."""
    readers = (
        node for node in graph.nodes if (_in_backward(node) or must_recompute(node)) and not is_bookkeeping(node)
    )
    return memory_of(operand for node in readers for operand in node.all_input_nodes)


def _respell_detaches(graph: Graph, results: Iterable[Node]) -> None:
    """The partitioner recomputes through an alias, but not through a detach. Only the caller can tell them apart."""
    seen: set[Node] = set()
    for node in results:
        while node.all_input_nodes and memory_of([node]) & memory_of(node.all_input_nodes[:1]):
            seen.add(node)
            node = node.all_input_nodes[0]
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        if node not in seen:
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_function(aten.alias.default, node.args), propagate_meta=True)
            graph.erase_node(node)


def _keep_clones(graph: Graph, exposed: Memory) -> None:
    """Whoever clones a tensor that the caller holds may mean to write to it before the backward pass."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        only_for_layout = node.kwargs.get("memory_format") not in (None, torch.preserve_format)
        if not only_for_layout and not _in_backward(node) and memory_of(node.all_input_nodes) & exposed:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _keep_ops_without_rules(graph: Graph) -> None:
    """The partitioner takes every pointwise op to be free to repeat. Each of these is a kernel of torch's."""
    for node in graph.nodes:
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target not in RULES:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _draws(graph: Graph) -> list[Node]:
    return list(filter(is_draw, graph.nodes))


def _count_distinct(graph: Graph, exposed: Memory) -> int:
    """The nodes that torch merges if they are equal, but must not: some draws, and ops such as `sort` with a result."""
    tuples = (node for node in graph.nodes if isinstance(example(node), tuple | list))
    return len(_draws(graph)) + sum(bool(memory_of(node.users) & exposed) for node in tuples)


def _pin_draws(graph: Graph) -> None:
    """Keeps the draws of the backward pass there, and in their order."""
    draws = list(filter(_in_backward, _draws(graph)))
    for node in draws:
        node.meta[_TAG] = "must_be_in_backward"
    # The partitioner reorders or drops all that precedes the first use of a gradient, so one goes before any draw.
    gradients = list(filter(is_gradient, graph.find_nodes(op="placeholder")))
    if gradients and draws:
        with graph.inserting_before(draws[0]):
            use = graph.call_function(aten._assert_tensor_metadata.default, (gradients[0],))
        use.meta |= {"val": None, _TAG: "must_be_in_backward"}


def _repeat_draws(joint: GraphModule, forward: GraphModule, backward: GraphModule, num_results: int) -> None:
    """Leaves no draw of the forward pass to be made afresh in the backward pass."""
    # That was given every draw whose operands it has, needed or not.
    backward.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=_in_backward(node)))
    # Under a memory budget it needs some. They start from the generator's saved state, as under a checkpoint.
    if repeated := {node.name for node in _draws(backward.graph) if not _in_backward(node)}:
        for node in _draws(joint.graph):
            if node.name in repeated:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        num_sizes = sum(not is_tensor(node) for node in _outputs(forward.graph)[num_results:])
        functionalize_rng_ops(joint, forward, backward, num_sizes)


def _save_copies(forward: Graph, backward: Graph, num_results: int, changing: Memory) -> None:
    """Hands the backward pass a copy of each saved tensor that lies in `changing`, made before any write."""
    outputs = _outputs(forward)
    saved = [position for position in range(num_results, len(outputs)) if is_tensor(outputs[position])]
    received = filter(is_tensor, backward.find_nodes(op="placeholder"))
    first_write = next(filter(is_write, forward.nodes), forward.output_node())  # writes follow all else
    addressed = addressed_memory(backward)
    for position, argument in reversed(list(zip(saved, received, strict=False))):
        original = outputs[position]
        if not memory_of([original]) & changing:
            continue
        if memory_of([original]) & addressed:
            clone, value = _clone_storage, example(original)
        else:
            clone, value = aten.clone.default, example(original).clone()
        with forward.inserting_before(first_write):
            outputs[position] = copy = forward.call_function(clone, (original,))
        copy.meta = original.meta | {"val": value}
        if writes := [user for user in argument.users if is_write(user) and user.args[0] is argument]:
            outputs.insert(position + 1, original)  # the backward pass writes to it too
            with backward.inserting_after(argument):
                target = backward.placeholder(f"{argument.name}_itself")
            target.meta["val"] = example(argument)
            for write in writes:
                write.update_arg(0, target)
    forward.output_node().args = (tuple(outputs),)


def _separate_gradients(backward: Graph) -> None:
    """Autograd copies a gradient that is given twice, but would make two views of one into two leaves' `grad`."""
    first: dict[StorageWeakRef, Node] = {}
    for node in backward.output_node().all_input_nodes:
        is_whole = is_tensor(node) and is_plain(example(node)) and is_dense(example(node))
        if is_whole and first.setdefault(storage_of(example(node)), node) is not node:
            with backward.inserting_before(backward.output_node()):
                copy = backward.call_function(aten.clone.default, (node,))
            copy.meta = node.meta | {"val": example(node).clone()}
            backward.output_node().replace_input_with(node, copy)


def _clone_storage(tensor: torch.Tensor) -> torch.Tensor:
    """For `as_strided`, which counts from the start of the storage and may reach beyond the tensor."""
    storage = tensor.untyped_storage().clone()  # type: ignore[no-untyped-call]
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
