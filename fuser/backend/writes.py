"""Writes to a graph's inputs, which AOTAutograd traces as a `copy_` of each one's whole new value, at the very end."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from fuser.backend.conform import leave
from fuser.backend.scatters import SCATTERS
from fuser.backend.values import example, hint, is_plain, is_tensor, storage_of
from fuser.backend.views import VIEWS
from fuser.ir.layout import may_overlap

aten: Any = torch.ops.aten
_READERS = "fuser_readers"  # a key of Node.meta
# A write through a view is traced as a copy of the whole tensor with that part replaced, by one of these.
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
_PARTIAL = {*SCATTERS, *_VIEW_OF}


def is_update(node: Node) -> bool:
    """Whether `node` is a write that a region is to make."""
    return _READERS in node.meta


def readers_before(node: Node) -> list[Node]:
    """The nodes that read what an update overwrites, views aside. No other node has any."""
    readers: list[Node] = node.meta.get(_READERS, [])
    return readers


def written_input(write: Node) -> Node:
    """Its target, or what that is a view of."""
    target = write.all_input_nodes[0]
    while target.target in _VIEW_OF.values():
        target = target.all_input_nodes[0]
    return target


def place_updates(graph: Graph, fusable: Callable[[Node], bool], in_inputs: Container[int]) -> None:
    """Moves each write that a region can make up to the last use of the old value.

    Where only a part changes, as of a cache, later nodes then read the input, and no whole new value is ever made.
    Nor is it for the outputs at the positions `in_inputs`, which may lie in the input's memory.
    """
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    if not writes:
        return
    written, outputs = set(map(_memory, writes)), list(enumerate(tree_leaves(graph.output_node().args)))
    returned = {_memory(each) for at, each in outputs if at not in in_inputs}
    viewed = {_memory(each) for at, each in outputs if at in in_inputs}
    movable = {
        node: node.all_input_nodes
        for node in writes
        if _is_movable(node) and _memory(node.args[1]) not in written and fusable(node)
    }
    for write, (target, _) in movable.items():
        write.replace_all_uses_with(target)
        _narrow(write, written)
    position = {node: at for at, node in enumerate(graph.nodes)}
    sharing: defaultdict[StorageWeakRef | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        sharing[_memory(node)].append(node)
    skipped, copies = {*movable, graph.output_node()}, set(writes)
    last_input = graph.find_nodes(op="placeholder")[-1:]
    for write, (target, value) in movable.items():
        users = {user: None for alias in sharing[_memory(target)] for user in alias.users if user not in skipped}
        write.meta[_READERS] = [user for user in users if not (user.target in VIEWS and fusable(user))]
        last = max([*write.all_input_nodes, *users, *last_input], key=position.__getitem__)
        last.append(write)
        is_spared = _changes_a_part(value) or _memory(value) in viewed
        if is_spared and _memory(value) not in returned and _laid_out_alike(value, target):
            updated = write if write.args[0] is target else _view_after(write, aten.alias.default, target)
            for user in [user for user in value.users if position[user] > position[last] and user not in copies]:
                user.replace_input_with(value, updated)
    graph.eliminate_dead_code(Node.is_impure)
    alive = set(graph.nodes)
    for write in movable:
        write.meta[_READERS] = [reader for reader in readers_before(write) if reader in alive]


def _narrow(write: Node, written: Container[StorageWeakRef | None]) -> None:
    """Where the part that changes is no block, as with a step or a diagonal, makes a view of it the write's target.

    A region takes that view from torch as one more input, and updates all of it.
    """
    (target, value), part = write.all_input_nodes, example(write.all_input_nodes[0])
    scatters: list[Node] = []
    while value.target in _VIEW_OF and _is_same_view(value.args[0], target, scatters):
        part = _VIEW_OF[value.target](part, *map_arg(value.args[2:], example), **map_arg(value.kwargs, example))
        scatters.append(value)
        value = value.args[1]  # type: ignore[assignment]
    if all(map(_replaces_a_block, scatters)) or _memory(value) in written or not _can_update(part):
        return
    if (example(value).dtype, example(value).device) != (part.dtype, part.device) or not is_plain(example(value)):
        return
    if any(each.target is aten.as_strided_scatter.default and len(each.all_input_nodes) > 2 for each in scatters):
        return  # at other sizes, its elements may overlap
    for scatter in scatters:
        # Reads of the old part go through the same node, so that the region can update it in place.
        twins = sorted(user for user in target.users if _is_view_by(user, scatter))
        target = twins[0] if twins else _view_after(scatter, _VIEW_OF[scatter.target], target, scatter)
        for twin in twins[1:]:
            twin.replace_all_uses_with(target)
    leave(target)
    write.args, write.meta["val"] = (target, value), part


def _is_same_view(node: Any, base: Node, scatters: Sequence[Node]) -> bool:
    """Whether `node` is the part of `base` that those scatters, each within the last, replace."""
    for scatter in reversed(scatters):
        if not _is_view_by(node, scatter):
            return False
        node = node.args[0]
    return node is base


def _is_view_by(node: Node, scatter: Node) -> bool:
    return (node.target, node.args[1:], node.kwargs) == (_VIEW_OF[scatter.target], scatter.args[2:], scatter.kwargs)


def _replaces_a_block(scatter: Node) -> bool:
    """A region finds such a part by itself, and can write it beside reads of the rest."""
    if scatter.target is aten.slice_scatter.default:
        return bool((*scatter.args[5:], scatter.kwargs.get("step", 1))[0] == 1)
    return scatter.target is aten.select_scatter.default


def _view_after(node: Node, op: Any, base: Node, scatter: Node | None = None) -> Node:
    """A view of `base` that torch makes right after `node`, with the arguments of `scatter`."""
    args, keywords = ((base, *scatter.args[2:]), scatter.kwargs) if scatter else ((base,), {})
    with node.graph.inserting_after(node):
        view = node.graph.call_function(op, args, keywords)
    view.meta["val"] = op(*map_arg(args, example), **map_arg(keywords, example))
    leave(view)
    return view


def _memory(node: Any) -> StorageWeakRef | None:
    strided = isinstance(node, Node) and is_tensor(node) and example(node).layout is torch.strided
    return storage_of(example(node)) if strided and not example(node).is_nested else None


def _is_movable(write: Node) -> bool:
    if len(write.all_input_nodes) != 2 or write.all_input_nodes[0].op != "placeholder" or _memory(write) is None:
        return False
    return {user.op for user in write.users} <= {"output"} and _can_update(example(write.all_input_nodes[0]))


def _can_update(target: torch.Tensor) -> bool:
    return is_plain(target) and not may_overlap(list(map(hint, target.shape)), list(map(hint, target.stride())))


def _changes_a_part(value: Node) -> bool:
    while value.target in VIEWS or value.target is aten.clone.default:
        value = value.all_input_nodes[0]
    return value.target in _PARTIAL


def _laid_out_alike(first: Node, second: Node) -> bool:
    def layout(tensor: torch.Tensor) -> object:
        return (
            tensor.dtype,
            tensor.device,
            [str(each) for each in (*tensor.shape, *tensor.stride(), tensor.storage_offset())],
        )

    return layout(example(first)) == layout(example(second))
