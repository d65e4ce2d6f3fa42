"""Rewrites a graph that has run once, so that the host spends least on later calls.

Where sizes are static, so is each tensor's layout. A chain of views is then one cheap call, and a region starts its
kernels without looking for their plan. Whatever a region has not made is checked first. So are the graph's arguments:
Dynamo guards only the identity of a tensor with a static address, such as an optimizer's parameter.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fuser.backend.prepare import is_write
from fuser.backend.values import Boxed, example, is_dense, is_plain, is_tensor, static
from fuser.backend.views import VIEWS
from fuser.lower.graph import walk
from fuser.runtime.executor import circumstances, is_watched, raise_faults

aten: Any = torch.ops.aten
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
# These take the host half as long as the operators do.
_BINDINGS = {
    getattr(aten, name).default: getattr(torch, name)
    for name in ("mm", "addmm", "bmm", "convolution", "native_dropout")
}
_STATIC = "fuser_static"  # a key of Node.meta


class _Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: int
    offset: int
    is_dense: bool


@dataclass
class Observed:
    """What a graph's first call has shown."""

    results: Sequence[Node]  # which code outside the graph may write to
    layouts: dict[Node, _Layout] = field(default_factory=dict)
    launches: dict[Node, Boxed] = field(default_factory=dict)  # each region's call for inputs that lie as they did

    def note(self, node: Node, value: Any) -> None:
        if _STATIC in node.meta and type(value) in (Tensor, torch.nn.Parameter) and is_plain(value):
            self.layouts[node] = _Layout(*_description(value), value.storage_offset(), is_dense(value))

    def of_copies(self, copies: Mapping[Node, Node]) -> "Observed":
        return Observed(
            [copies[node] for node in self.results],
            {copies[node]: layout for node, layout in self.layouts.items()},
            {copies[node]: launch for node, launch in self.launches.items()},
        )


def mark_if_static(node: Node, traced: Node) -> None:
    if is_tensor(traced) and is_plain(example(traced)) and None not in map(static, example(traced).shape):
        node.meta[_STATIC] = True


def straightened(module: GraphModule, observed: Observed) -> Boxed:
    """To be made right after the first call. A call that is not like that one runs `module` as it is."""
    writer, usual = _Writer(module.graph, observed), circumstances()
    quick, general, checks = GraphModule(module, writer.graph).forward, module.forward, list(writer.checks.items())

    def run(arguments: list[Any]) -> Any:
        for position, description in checks:
            if _description(arguments[position]) != description:
                return general(arguments)
        if is_watched() or circumstances() != usual:
            return general(arguments)
        raise_faults()
        return quick(arguments)

    return run


def _description(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()


class _Writer:
    def __init__(self, old: Graph, observed: Observed) -> None:
        self.graph = Graph()
        self.checks: dict[Any, tuple[Any, ...]] = {}  # the descriptions that arguments must have, by position
        self._layouts, self._launches = observed.layouts, observed.launches
        self._values: dict[Node, Node] = {}
        self._reliable: dict[Node, Node] = {}  # values that surely lie as in the first call
        self._bases: dict[Node, Node] = {}  # of each node that can have such a value: what it views, or itself
        self._shown = _with_what_they_view([*observed.results, *filter(is_write, old.nodes)])
        self._leaving = _with_what_they_view([old.output_node()])
        for node in old.nodes:
            if base := self._base(node):
                self._bases[node] = base
            self._values[node] = self._as_view(node) or self._as_launch(node) or self._as_it_is(node)
        for view in reversed(self.graph.nodes):
            if view.target in (_reinterpret, torch.as_strided) and not view.users:  # it was in the middle of a chain
                self.graph.erase_node(view)

    def _base(self, node: Node) -> Node | None:
        if node not in self._layouts:
            return None
        if node.target in VIEWS:
            operands = node.all_input_nodes
            return self._bases.get(operands[0]) if len(operands) == 1 else None
        return node if _is_argument(node) or self._layouts[node].is_dense else None

    def _as_view(self, node: Node) -> Node | None:
        if (base := self._bases.get(node, node)) is node or node in self._shown:
            return None
        is_private = (base.target in _BINDINGS or self._is_from_a_region(base)) and base not in self._shown
        if is_private or node not in self._leaving:
            return self._relied_on(node)
        # It is saved, and others may write to its memory, so autograd has to know what it views.
        if (layout := self._layouts[node]).offset != self._layouts[base].offset:
            return None
        place = (self._relied_on(base), tuple(layout.sizes), layout.strides)
        self._reliable[node] = self.graph.call_function(torch.as_strided, place)
        return self._reliable[node]

    def _as_launch(self, node: Node) -> Node | None:
        if node not in self._launches or not all(each in self._bases for each in node.all_input_nodes):
            return None
        return self.graph.call_function(self._launches[node], map_arg(node.args, self._relied_on))

    def _as_it_is(self, node: Node) -> Node:
        copy = self.graph.node_copy(node, self._values.__getitem__)
        copy.target = _BINDINGS.get(node.target, node.target)
        return copy

    def _relied_on(self, node: Node) -> Node:
        if node not in self._reliable:
            self._reliable[node] = self._make_reliable(node, self._layouts[node], self._bases[node])
        return self._reliable[node]

    def _make_reliable(self, node: Node, layout: _Layout, base: Node) -> Node:
        if base is not node:
            place = (tuple(layout.sizes), layout.strides, layout.offset - self._layouts[base].offset)
            return self.graph.call_function(_reinterpret, (self._relied_on(base), *place))
        if _is_argument(node):
            self.checks[node.args[1]] = (layout.sizes, layout.strides, layout.dtype, layout.device)
        elif not self._is_from_a_region(node):
            return self.graph.call_function(_laid_out, (self._values[node], layout.strides, layout.dtype))
        return self._values[node]

    def _is_from_a_region(self, node: Node) -> bool:
        return node.target is operator.getitem and node.all_input_nodes[0] in self._launches


def _is_argument(node: Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].op == "placeholder"


def _with_what_they_view(nodes: list[Node]) -> set[Node]:
    def operands(node: Node) -> list[Node]:
        shows = node.target in VIEWS or node.target is operator.getitem or getattr(node.target, "is_view", False)
        return node.all_input_nodes if shows or node.op == "output" or is_write(node) else []

    return set(walk(nodes, (), operands))


def _laid_out(tensor: Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A setting of torch's, such as whether cuDNN is on, can change an op's result."""
    if tensor.stride() == strides and tensor.dtype is dtype:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)
