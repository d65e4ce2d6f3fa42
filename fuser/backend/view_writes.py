"""Writes through a view, each of which is traced as a copy of the whole tensor with that part replaced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuser.backend.conform import leave
from fuser.backend.values import Memory, example, hint, is_plain, memory_of
from fuser.backend.views import VIEWS
from fuser.ir.layout import may_overlap

aten: Any = torch.ops.aten
# Each op that makes such a copy, and the view that it replaces. It takes the whole, the part, and the view's arguments.
VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}


def written_input(write: Node) -> Node:
    """Its target, or what that is a view of."""
    target = write.all_input_nodes[0]
    while target.target in VIEW_OF.values():
        target = target.all_input_nodes[0]
    return target


def can_update(target: torch.Tensor) -> bool:
    return is_plain(target) and not may_overlap(list(map(hint, target.shape)), list(map(hint, target.stride())))


def skip_round_trips(graph: Graph, fusable: Callable[[Node], bool], written: Memory) -> None:
    """Makes one of several writes in a row through the same view, as `x[::2] += 1` is traced."""

    def takes_values(user: Node) -> bool:
        """Then it is all one where its operand lies."""
        if user.target in VIEWS and not all(map(takes_values, user.users)):
            return False
        return user.target is not aten.copy_.default and fusable(user)

    for node in graph.nodes:
        scatter = node.args[0] if node.args else None
        if not isinstance(scatter, Node) or scatter.target not in VIEW_OF:
            continue
        whole, part = _whole_and_part(scatter)
        if (node.target, node.args[2:], node.kwargs) == (scatter.target, scatter.args[2:], scatter.kwargs):
            node.update_arg(0, whole)
        elif _is_view_by(node, scatter) and _stands_for(part, example(node), written):
            node.replace_all_uses_with(part, takes_values)


def narrow(write: Node, written: Memory) -> None:
    """Where the part of an input that changes is no block, as with a step or a diagonal, writes to a view of that part.

    A region takes the view from torch as one more input, and updates all of it.
    """
    whole, source = write.all_input_nodes
    place = example(whole)
    scatters: list[Node] = []  # each replaces a part of the last one's part
    while source.target in VIEW_OF and _is_part(_whole_and_part(source)[0], whole, scatters):
        place = _traced(VIEW_OF[source.target], place, *source.args[2:], **source.kwargs)
        scatters.append(source)
        source = _whole_and_part(source)[1]
    if all(map(_replaces_a_block, scatters)) or any(map(_may_come_to_overlap, scatters)):
        return
    if not (can_update(place) and _stands_for(source, place, written)):
        return
    view = whole
    for scatter in scatters:
        # Reads of the old part go through the same node, so that the region can update it in place.
        twins = sorted(user for user in view.users if _is_view_by(user, scatter))
        view = (
            twins[0]
            if twins
            else view_after(scatter, VIEW_OF[scatter.target], view, *scatter.args[2:], **scatter.kwargs)
        )
        for twin in twins[1:]:
            twin.replace_all_uses_with(view)
    leave(view)
    write.args, write.meta["val"] = (view, source), place


def view_after(node: Node, op: Any, /, *args: Any, **keywords: Any) -> Node:
    """A view that torch makes right after `node`."""
    with node.graph.inserting_after(node):
        view = node.graph.call_function(op, args, keywords)
    view.meta["val"] = _traced(op, *args, **keywords)
    leave(view)
    return view


def _traced(op: Any, /, *args: Any, **keywords: Any) -> Any:
    return op(*map_arg(args, example), **map_arg(keywords, example))


def _whole_and_part(scatter: Node) -> tuple[Any, Any]:
    return scatter.args[0], scatter.args[1]


def _stands_for(part: Node, place: torch.Tensor, written: Memory) -> bool:
    """Whether `part` is just what `place` holds once it is put there, and stays so whatever is written."""
    value = example(part)
    is_alike = (value.dtype, value.device, str(value.shape)) == (place.dtype, place.device, str(place.shape))
    return is_alike and is_plain(value) and not memory_of([part]) & written


def _is_part(node: Any, whole: Node, scatters: Sequence[Node]) -> bool:
    """Whether `node` is the part of `whole` that the last of the scatters replaces."""
    for scatter in reversed(scatters):
        if not _is_view_by(node, scatter):
            return False
        node = node.args[0]
    return node is whole


def _is_view_by(node: Node, scatter: Node) -> bool:
    return (node.target, node.args[1:], node.kwargs) == (VIEW_OF[scatter.target], scatter.args[2:], scatter.kwargs)


def _replaces_a_block(scatter: Node) -> bool:
    """A region finds such a part by itself, and can write it beside reads of the rest."""
    if scatter.target is not aten.slice_scatter.default:
        return scatter.target is aten.select_scatter.default
    step = scatter.args[5] if len(scatter.args) > 5 else scatter.kwargs.get("step", 1)
    return bool(step == 1)


def _may_come_to_overlap(scatter: Node) -> bool:
    """As in a later call, whose sizes or strides are other numbers."""
    has_symbols = not set(scatter.all_input_nodes) <= set(_whole_and_part(scatter))
    return scatter.target is aten.as_strided_scatter.default and has_symbols
