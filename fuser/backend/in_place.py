"""Gives an op that torch runs its in-place form back, where tracing has made a whole new value and a copy of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuser.backend.values import Memory, example, is_tensor, memory_of
from fuser.backend.view_writes import can_update

aten: Any = torch.ops.aten
_IN_PLACE = "fuser_in_place"  # a key of Node.meta
# Draws have to keep their order, and the others change a tensor's description.
_UNSUITED = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}


def writes_elements(write: Node) -> bool:
    """Whether all that it does is to overwrite elements of its first operand."""
    return write.target is aten.copy_.default or _IN_PLACE in write.meta


def copies_in(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=aten.copy_.default))


def restore_in_place(graph: Graph, fusable: Callable[[Node], bool], written: Memory) -> None:
    """Such an op then runs where the copy stood: at the end, after every read of the old value."""
    for write in copies_in(graph):
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        if not (is_tensor(value) and len(value.users) == 1 and value.args[:1] == (target,) and not fusable(value)):
            continue
        others: list[Node] = []
        map_arg((value.args[1:], value.kwargs), others.append)
        old, new = example(target), example(value)
        fits = can_update(old) and (old.dtype, str(old.shape)) == (new.dtype, str(new.shape))
        if fits and not memory_of(others) & written and (op := _in_place_form(value.target)):
            with graph.inserting_before(write):
                in_place = graph.call_function(op, value.args, value.kwargs)
            in_place.meta = write.meta | {_IN_PLACE: True}
            write.replace_all_uses_with(in_place)
            graph.erase_node(write)
            graph.erase_node(value)


def _in_place_form(op: object) -> OpOverload | None:
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    form = getattr(getattr(aten, f"{op.overloadpacket.__name__}_", None), op._overloadname, None)
    if form is None or _UNSUITED.intersection([*op.tags, *form.tags]):
        return None
    return form if _parameters(form) == _parameters(op) else None


def _parameters(op: OpOverload) -> list[tuple[str, str, object]]:
    return [(each.name, str(each.type), each.default_value) for each in op._schema.arguments]
