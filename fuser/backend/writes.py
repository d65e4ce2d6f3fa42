"""Writes to a graph's inputs, which AOTAutograd traces as a `copy_` of each one's whole new value, at the very end."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from fuser.backend.in_place import copies_in, restore_in_place
from fuser.backend.scatters import SCATTERS
from fuser.backend.values import addressed_memory, example, is_tensor, memory_of, storage_of
from fuser.backend.view_writes import VIEW_OF, can_update, narrow, skip_round_trips, view_after
from fuser.backend.views import VIEWS

aten: Any = torch.ops.aten
_READERS = "fuser_readers"  # a key of Node.meta
_PARTIAL = {*SCATTERS, *VIEW_OF}


def is_update(node: Node) -> bool:
    """Whether `node` is a write that a region is to make."""
    return _READERS in node.meta


def readers_before(node: Node) -> list[Node]:
    """The nodes that read what an update overwrites, views aside. No other node has any."""
    readers: list[Node] = node.meta.get(_READERS, [])
    return readers


def place_updates(graph: Graph, fusable: Callable[[Node], bool], input_views: Container[int]) -> None:
    """Moves each write that a region can make up to the last use of the old value.

    Where only a part changes, as of a cache, later nodes then read the input, and no whole new value is ever made.
    Nor is one made for the outputs at the positions `input_views`, which may lie in the input's memory.
    """
    if not (written := memory_of(copies_in(graph))):
        return
    restore_in_place(graph, fusable, written)
    writes, outputs = copies_in(graph), list(enumerate(tree_leaves(graph.output_node().args)))
    returned = {_memory(each) for at, each in outputs if at not in input_views}
    viewed = {_memory(each) for at, each in outputs if at in input_views}
    skip_round_trips(graph, fusable, written)
    movable = {
        node: node.all_input_nodes
        for node in writes
        if _is_movable(node) and _memory(node.args[1]) not in written and fusable(node)
    }
    for write, (whole, _) in movable.items():
        write.replace_all_uses_with(whole)
        narrow(write, written)
    graph.eliminate_dead_code(Node.is_impure)
    sharing: defaultdict[StorageWeakRef | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        sharing[_memory(node)].append(node)

    def users(write: Node) -> Iterator[Node]:
        aliases = sharing[_memory(write)]
        return (user for each in aliases for user in each.users if user not in movable and user.op != "output")

    # A new value is traced at the start of a storage, where an input need not lie.
    addresses = bool(addressed_memory(graph))
    last_input, copies = graph.find_nodes(op="placeholder")[-1:], set(writes)
    for write, (whole, value) in movable.items():
        max([*write.all_input_nodes, *users(write), *last_input]).append(write)
        is_spared = _changes_a_part(value) or _memory(value) in viewed
        later = [user for user in value.users if user > write and user not in copies]
        if later and is_spared and _memory(value) not in returned and _laid_out_alike(value, whole, addresses):
            updated = write if write.args[0] is whole else view_after(write, aten.alias.default, whole)
            sharing[_memory(write)].append(updated)
            for user in later:
                user.replace_input_with(value, updated)
    graph.eliminate_dead_code(Node.is_impure)
    for write in movable:
        earlier = dict.fromkeys(user for user in users(write) if user < write)
        write.meta[_READERS] = [user for user in earlier if not (user.target in VIEWS and fusable(user))]


def _memory(node: Any) -> StorageWeakRef | None:
    strided = isinstance(node, Node) and is_tensor(node) and example(node).layout is torch.strided
    return storage_of(example(node)) if strided and not example(node).is_nested else None


def _is_movable(write: Node) -> bool:
    if len(write.all_input_nodes) != 2 or write.all_input_nodes[0].op != "placeholder" or _memory(write) is None:
        return False
    return {user.op for user in write.users} <= {"output"} and can_update(example(write.all_input_nodes[0]))


def _changes_a_part(value: Node) -> bool:
    while value.target in VIEWS or value.target is aten.clone.default:
        value = value.all_input_nodes[0]
    return value.target in _PARTIAL


def _laid_out_alike(first: Node, second: Node, with_offset: bool) -> bool:
    def layout(tensor: torch.Tensor) -> object:
        numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset() if with_offset else 0)
        return tensor.dtype, tensor.device, list(map(str, numbers))

    return layout(example(first)) == layout(example(second))
