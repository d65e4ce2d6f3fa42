"""Which returned outputs show an input that `alias_input` writes."""

from collections.abc import Callable
from typing import NamedTuple

from fuser.ir.ops import OPS
from fuser.ir.program import Node, Output, Program, Value
from fuser.ir.spec import Family

_VIEWS = (Family.BROADCAST, Family.RESHAPE, Family.PERMUTE, Family.SLICE)


class WrittenView(NamedTuple):
    """An output that is `nodes` applied to the memory of `target`, unless one of them is a reshape that must copy."""

    target: Value
    root: Value  # what the program applies them to: the input itself, or the value that is written to it
    nodes: tuple[Node, ...]


def written_views(program: Program, dtype_of: Callable[[Value], object]) -> dict[Output, WrittenView]:
    """A cast, in the program or by the write, gives another value unless the dtype stays."""
    inputs = {spec.value for spec in program.inputs}
    homes: dict[Value, Value] = {}
    for write in program.outputs:
        if write.alias is not None:
            homes[write.alias] = write.alias
            if write.value not in inputs and dtype_of(write.value) == dtype_of(write.alias):
                homes.setdefault(write.value, write.alias)
    makers = {node.results[0]: node for node in program.nodes} if homes else {}
    found = {}

    def views(node: Node) -> bool:
        family = OPS[node.op].family
        return family in _VIEWS or (family is Family.CAST and dtype_of(node.operands[0]) == dtype_of(node.results[0]))

    for output in program.outputs:
        value, nodes = output.value, []
        laid_out = output.stride_order or (value in makers and makers[value].op == "stride_order")
        if output.alias is not None or laid_out:
            continue
        while value not in homes and value in makers and views(makers[value]):
            nodes.append(makers[value])
            value = makers[value].operands[0]
        if value in homes:
            found[output] = WrittenView(homes[value], value, tuple(reversed(nodes)))
    return found
