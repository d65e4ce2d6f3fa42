"""Tidies a traced graph, so that bookkeeping never stands between two nodes that could fuse."""

import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer, TraceError
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fuser.backend.results import split_results
from fuser.backend.translate import RULES
from fuser.backend.values import SCALARS, example, is_tensor
from fuser.backend.writes import place_updates

aten: Any = torch.ops.aten
_MEASURES = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default)


def prepare(graph: Graph, fusable: Callable[[Node], bool], input_views: Container[int] = ()) -> list[Node]:
    """The nodes to run, in order: torch's, but with bookkeeping as early as its operands allow.

    `input_views` has the positions of the outputs that are views of inputs in eager.
    """
    split_results(graph, RULES.__contains__, fusable)
    _work_out_sizes(graph)
    graph.eliminate_dead_code(Node.is_impure)  # which, unlike the default, keeps unused draws
    place_updates(graph, fusable, input_views)
    after: dict[Node, int] = {}
    for position, node in enumerate(graph.nodes):
        moves = is_bookkeeping(node) or node.op == "placeholder"
        after[node] = max((after[each] for each in node.all_input_nodes), default=-1) if moves else position
    return sorted(graph.nodes, key=after.__getitem__)


def is_bookkeeping(node: Node) -> bool:
    """Whether `node` only names a constant, unpacks a tuple, or does arithmetic on sizes."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if node.target is operator.getitem or node.target in _MEASURES:
        return True
    return all(isinstance(example(each), SCALARS) for each in (node, *node.all_input_nodes))


def is_write(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_draw(node: Node) -> bool:
    """Whether `node` may advance a random generator."""
    return isinstance(node.target, torch._ops.OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags


def _work_out_sizes(graph: Graph) -> None:
    """Computes sizes from the graph's symbols. Reading one off a tensor would need that tensor in memory."""
    measures = [node for node in graph.nodes if node.target in _MEASURES]
    symbols = _symbols(graph)
    for node in measures:
        size = example(node)
        if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols:
            continue
        if size.node.expr.free_symbols <= symbols.keys():
            before = node.prev
            try:
                with graph.inserting_before(node):
                    node.replace_all_uses_with(sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr).node)
            except TraceError:  # torch works some functions out by branching; the size is then read off the tensor
                continue
            while (before := before.next) is not node:
                before.meta["val"] = size  # of the partial results, only the type is ever asked
            graph.erase_node(node)


def _symbols(graph: Graph) -> dict[object, Proxy]:
    """A node for each symbol that is an input of the graph, or else the size of one."""
    inputs = graph.find_nodes(op="placeholder")
    found = {example(node).node.expr: node for node in inputs if isinstance(example(node), torch.SymInt)}
    for node in filter(is_tensor, inputs):
        for dim, size in enumerate(example(node).shape):
            if isinstance(size, torch.SymInt) and size.node.expr not in found:
                with graph.inserting_after(inputs[-1]):
                    found[size.node.expr] = graph.call_function(aten.sym_size.int, (node, dim))
                found[size.node.expr].meta["val"] = size
    tracer = GraphAppendingTracer(graph)
    return {expr: Proxy(node, tracer) for expr, node in found.items() if expr.is_Symbol}
