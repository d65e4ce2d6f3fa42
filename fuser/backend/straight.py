"""Rewrites a graph that has run once, so that the host spends least on later calls.

Where sizes are static, so is each tensor's layout. A chain of views is then one cheap call, and a region starts its
kernels without looking for their plan. Only strides that neither we nor Dynamo's guards vouch for are checked.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fuser.backend.prepare import is_write
from fuser.backend.values import example, is_dense, is_plain, is_tensor, static
from fuser.backend.views import VIEWS
from fuser.lower.graph import walk
from fuser.runtime.executor import circumstances

Boxed = Callable[[list[Any]], Any]
aten: Any = torch.ops.aten
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
# These take the host half as long as the operators do.
_BINDINGS = {
    getattr(aten, name).default: getattr(torch, name)
    for name in ("mm", "addmm", "bmm", "convolution", "native_dropout")
}
# Keys of Node.meta.
_STATIC, _VOUCHED = "fuser_static", "fuser_vouched"
LAYOUT = "fuser_layout"
RESULT = "fuser_result"  # whether the user's code gets it
DIRECT = "fuser_direct"  # a region's call for inputs that lie as in the first


class _Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_dense: bool


def note_traced(node: Node, traced: Node, vouched: bool) -> None:
    """`node` stands for `traced`. If that is `vouched` for, its strides vary only where the traced ones do."""
    if is_tensor(traced) and is_plain(tensor := example(traced)) and None not in map(static, tensor.shape):
        node.meta[_STATIC] = True
        node.meta[_VOUCHED] = vouched and None not in map(static, tensor.stride())


def note_first_value(node: Node, value: Any) -> None:
    if _STATIC in node.meta and type(value) in (Tensor, torch.nn.Parameter) and is_plain(value):
        place = (tuple(value.shape), value.stride(), value.storage_offset())
        node.meta[LAYOUT] = _Layout(*place, value.dtype, is_dense(value))


def straightened(module: GraphModule) -> Boxed:
    """To be made right after the first call. A call that is not like that one runs `module` as it is."""
    writer, usual = _Writer(module.graph), circumstances()
    quick, general, checks = GraphModule(module, writer.graph).forward, module.forward, list(writer.checks.items())

    def run(arguments: list[Any]) -> Any:
        for position, layout in checks:
            if (tensor := arguments[position]).stride() != layout.strides or tensor.dtype is not layout.dtype:
                return general(arguments)
        is_usual = circumstances() == usual and not torch._C._len_torch_dispatch_stack()  # a mode is to see each op
        return quick(arguments) if is_usual else general(arguments)

    return run


class _Writer:
    def __init__(self, old: Graph) -> None:
        self.graph = Graph()
        self.checks: dict[Any, _Layout] = {}  # of the arguments, by position
        self._values: dict[Node, Node] = {}
        self._reliable: dict[Node, Node] = {}  # values that surely lie as in the first call
        self._bases: dict[Node, Node] = {}  # of each node that can have such a value: what it views, or itself
        given = [node for node in old.nodes if node.meta.get(RESULT) or is_write(node)]
        shown, leaving = _with_what_they_view(given), _with_what_they_view([old.output_node()])
        for node in old.nodes:
            if base := self._base(node):
                self._bases[node] = base
            is_view = base is not None and base is not node and node not in shown
            # Autograd must know what a saved view shows, if anyone else could write to that.
            if base and is_view and (node not in leaving or (_is_fresh(base) and base not in shown)):
                self._values[node] = self._relied_on(node)
            elif base and is_view and (layout := node.meta[LAYOUT]).offset == base.meta[LAYOUT].offset:
                place = (self._relied_on(base), layout.sizes, layout.strides)
                self._values[node] = self._reliable[node] = self.graph.call_function(torch.as_strided, place)
            elif DIRECT in node.meta and all(each in self._bases for each in node.all_input_nodes):
                self._values[node] = self.graph.call_function(node.meta[DIRECT], map_arg(node.args, self._relied_on))
            else:
                self._values[node] = self.graph.node_copy(node, self._values.__getitem__)
                self._values[node].target = _BINDINGS.get(node.target, node.target)
        for view in reversed(self.graph.nodes):
            if view.target in (_reinterpret, torch.as_strided) and not view.users:  # it was in the middle of a chain
                self.graph.erase_node(view)

    def _base(self, node: Node) -> Node | None:
        if LAYOUT not in node.meta:
            return None
        if node.target in VIEWS:
            operands = node.all_input_nodes
            return self._bases.get(operands[0]) if len(operands) == 1 else None
        return node if _is_argument(node) or node.meta[LAYOUT].is_dense else None

    def _relied_on(self, node: Node) -> Node:
        if node not in self._reliable:
            self._reliable[node] = self._make_reliable(node, node.meta[LAYOUT], self._bases[node])
        return self._reliable[node]

    def _make_reliable(self, node: Node, layout: _Layout, base: Node) -> Node:
        if base is not node:
            place = (layout.sizes, layout.strides, layout.offset - base.meta[LAYOUT].offset)
            return self.graph.call_function(_reinterpret, (self._relied_on(base), *place))
        if node.meta[_VOUCHED]:
            return self._values[node]
        if _is_argument(node):
            self.checks[node.args[1]] = layout
            return self._values[node]
        return self.graph.call_function(_with_strides, (self._values[node], layout.strides))


def _is_argument(node: Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].op == "placeholder"


def _is_fresh(node: Node) -> bool:
    """Whether it surely has memory of its own."""
    return node.target in _BINDINGS or (node.target is operator.getitem and DIRECT in node.all_input_nodes[0].meta)


def _with_what_they_view(nodes: list[Node]) -> set[Node]:
    def operands(node: Node) -> list[Node]:
        shows = node.target in VIEWS or node.target is operator.getitem or getattr(node.target, "is_view", False)
        return node.all_input_nodes if shows or node.op == "output" or is_write(node) else []

    return set(walk(nodes, (), operands))


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A setting of torch's, such as whether cuDNN is on, can change how an op lays out its result."""
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
