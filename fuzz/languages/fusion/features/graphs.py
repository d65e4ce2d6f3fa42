"""The graph families: patterns that recur in public bug reports against fusion compilers."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, permutations
from math import prod
from operator import mul
from typing import Any

from fuser.ir import OPS, Axis, DataType, Family, Node, Program, ScalarInput, TensorType, Value
from fuser.ir.shape_rules import reduced_dims
from fuser.ir.verify import Types

_RESIZES = (Family.SLICE, Family.PAD, Family.CAT)


class _Graph:
    """A program's tensors and the ops between them, with the sizes of one call."""

    def __init__(self, program: Program, types: Types) -> None:
        self.program = program
        self.tensors = {value: found for value, found in types.items() if isinstance(found, TensorType)}
        self.nodes = [node for node in program.nodes if node.results[0] in self.tensors]
        self.producers = {value: node for node in self.nodes for value in node.results}
        self.consumers: dict[Value, list[Node]] = defaultdict(list)
        self.ancestry = {value: {value} for value in self.tensors}  # each tensor, and all that it is computed from
        for node in self.nodes:
            for value in dict.fromkeys(self.operands(node)):
                self.consumers[value].append(node)
                for result in node.results:
                    self.ancestry[result] |= self.ancestry[value]

    def operands(self, node: Node) -> list[Value]:
        return [value for value in node.operands if value in self.tensors]

    def of(self, *kinds: Family | str) -> list[Node]:
        """The nodes of these families or ops."""
        return [node for node in self.nodes if node.op in kinds or OPS[node.op].family in kinds]

    def made_by(self, value: Value, *kinds: Family | str) -> bool:
        node = self.producers.get(value)
        return node is not None and (node.op in kinds or OPS[node.op].family in kinds)

    def source(self, node: Node) -> TensorType:
        return self.tensors[self.operands(node)[0]]

    def result(self, node: Node) -> TensorType:
        return self.tensors[node.results[0]]

    def leads(self, earlier: list[Node], later: list[Node]) -> bool:
        made = {value for node in earlier for value in node.results}
        return any(not made.isdisjoint(self.ancestry[value]) for node in later for value in self.operands(node))

    def meets_reshape(self, *kinds: Family) -> bool:
        reshapes, others = self.of("reshape"), self.of(*kinds)
        return self.leads(reshapes, others) or self.leads(others, reshapes)

    def reduced(self, node: Node) -> tuple[int, ...]:
        dims: Any = node.args[1]
        return reduced_dims(dims, self.source(node).rank)

    def pad_widths(self) -> Iterator[tuple[Axis, object]]:
        for node in self.of("pad"):
            widths: Any = node.args[1]
            yield from ((self.source(node).axes[-1 - at // 2], width) for at, width in enumerate(widths))


def _is_unit(axis: Axis) -> bool:
    return axis.size == 1 or axis.broadcast


def _scalar_io(graph: _Graph) -> bool:
    program = graph.program
    return any(isinstance(spec, ScalarInput) or not spec.shape for spec in program.inputs) or any(
        not graph.tensors[output.value].rank for output in program.outputs
    )


def _norm_diamond(graph: _Graph) -> bool:
    joins = [(node, pair) for node in graph.of(Family.POINTWISE) for pair in permutations(graph.operands(node), 2)]
    return any(
        other in graph.ancestry[reduction.operands[0]]
        and not graph.ancestry[statistic].isdisjoint(reduction.results)
        and prod(graph.result(reduction).shape) < prod(graph.result(node).shape)
        for reduction in graph.of(Family.REDUCTION)
        for node, (statistic, other) in joins
    )


def _cast_chain(graph: _Graph) -> bool:
    for node in graph.of("cast"):
        dtypes = {graph.source(node).dtype, graph.result(node).dtype}
        if len(dtypes) == 2 and any(dtype.is_narrow or dtype is DataType.Bool for dtype in dtypes):
            return True
    return any(
        graph.tensors[value].dtype.is_narrow and graph.made_by(value, Family.POINTWISE)
        for node in graph.of(Family.POINTWISE)
        for value in graph.operands(node)
    )


def _unit_axis_chain(graph: _Graph) -> bool:
    changes = [
        node
        for node in graph.of(Family.BROADCAST, Family.RESHAPE)
        if graph.source(node).rank != graph.result(node).rank
        and graph.source(node).shape.count(1) != graph.result(node).shape.count(1)
    ]
    return graph.leads(changes, graph.of("squeeze", "expand", "slice", Family.REDUCTION))


def _expand_reshape(graph: _Graph) -> bool:
    def spans(tensor: TensorType) -> list[tuple[int, int]]:
        return list(zip(accumulate(tensor.shape, mul), tensor.shape, strict=True))

    return any(
        axis.expanded and span not in spans(graph.result(node))
        for node in graph.of("reshape")
        for axis, span in zip(graph.source(node).axes, spans(graph.source(node)), strict=True)
    )


def _bcast_fork(graph: _Graph) -> bool:
    for value, consumers in graph.consumers.items():
        aligned = [node for node in consumers if node.op == "expand" or OPS[node.op].family is Family.POINTWISE]
        for back, axis in enumerate(reversed(graph.tensors[value].axes), 1):
            if axis.stretches and len({graph.result(node).shape[-back] for node in aligned} - {1}) > 1:
                return True
    return False


_DETECTORS: dict[str, Callable[[_Graph], object]] = {
    "scalar-io": _scalar_io,
    "norm-diamond": _norm_diamond,
    "empty-extent": lambda graph: any(0 in tensor.shape for tensor in graph.tensors.values()),
    "reshape-permute": lambda graph: graph.meets_reshape(Family.PERMUTE),
    "reshape-reduce": lambda graph: graph.meets_reshape(Family.REDUCTION),
    "cast-chain": _cast_chain,
    "reshape-resize": lambda graph: graph.meets_reshape(*_RESIZES),
    "live-output": lambda graph: any(output.value in graph.consumers for output in graph.program.outputs),
    "slice-fork": lambda graph: any(len(graph.consumers[node.operands[0]]) > 1 for node in graph.of("slice")),
    "factory-source": lambda graph: graph.of(Family.FACTORY),
    "unit-axis-chain": _unit_axis_chain,
    "inplace-update": lambda graph: any(output.alias for output in graph.program.outputs),
    "reduce-unit-axis": lambda graph: any(
        _is_unit(graph.source(node).axes[dim]) for node in graph.of(Family.REDUCTION) for dim in graph.reduced(node)
    ),
    "slice-rejoin": lambda graph: any(
        sum(graph.made_by(value, "slice", "pad") for value in set(node.operands)) > 1 for node in graph.nodes
    ),
    "multi-reduce": lambda graph: (
        len({(graph.source(node).shape, graph.reduced(node)) for node in graph.of(Family.REDUCTION)}) > 1
    ),
    "gather-computed": lambda graph: any(
        value in graph.producers for node in graph.of(Family.GATHER) for value in node.operands
    ),
    "expand-reshape": _expand_reshape,
    "bcast-fork": _bcast_fork,
    "slice-computed": lambda graph: any(
        graph.made_by(node.operands[0], Family.POINTWISE, Family.CAST) for node in graph.of("slice")
    ),
    "pad-unit-axis": lambda graph: any(_is_unit(axis) and width != 0 for axis, width in graph.pad_widths()),
    "gather-unit-axis": lambda graph: any(
        any(map(_is_unit, graph.tensors[value].axes)) for node in graph.of(Family.GATHER) for value in node.operands
    ),
    "pad-negative": lambda graph: any(isinstance(width, int) and width < 0 for _, width in graph.pad_widths()),
}
FAMILIES = tuple(f"family:{name}" for name in _DETECTORS)


def family_features(program: Program, types: Types) -> list[str]:
    """`types` are those of a call, so that every size is known."""
    graph = _Graph(program, types)
    return [feature for feature, detect in zip(FAMILIES, _DETECTORS.values(), strict=True) if detect(graph)]
