"""Copes with ops whose real results are not as traced: torch's rules for fake tensors are sometimes wrong.

A graph's first call is watched. Later calls run the same graph, with only the repairs that the first one needed.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from fuser.backend.fallback import MistracedError
from fuser.backend.prepare import is_write
from fuser.backend.straight import Observed, straightened
from fuser.backend.values import Boxed, example, is_dense, is_tensor, outermost_first, static
from fuser.backend.views import VIEWS

Regions = Mapping[Node, Sequence[Node]]  # the nodes that call the fuser, each with the inputs that it writes
# Keys of Node.meta. A region's node has the positions of the inputs that it writes.
WRITES, IS_RESULT, _TRACED = "fuser_writes", "fuser_is_result", "fuser_traced"
aten: Any = torch.ops.aten
_OF_ANY_STRIDES = {*VIEWS, aten.diagonal.default, aten.unfold.default} - {aten.view.default, aten._unsafe_view.default}
_MOST_KEPT = 1 << 28  # bytes of updated inputs that a first call copies; a cache may well fill the device


class Traced(NamedTuple):
    """What tracing has said of a tensor."""

    kind: str
    sizes: tuple[int | None, ...]  # None for one that changes
    order: (
        list[int] | None
    )  # of its axes, outermost first. One with gaps is a view, and lies as traced if its base does
    dtype: torch.dtype
    device: torch.device


def expect(node: Node, traced: Node) -> None:
    """Has the first call hold `node`'s value to that of `traced`."""
    if is_tensor(traced):
        value = example(traced)
        sizes = () if value.is_nested else tuple(map(static, value.shape))
        has_order = value.layout is torch.strided and not value.is_nested and is_dense(value)
        order = outermost_first(value) if has_order else None
        node.meta[_TRACED] = Traced(_kind(value), sizes, order, value.dtype, value.device)


@dataclass
class Assembled:
    """Runs `module`. Its nodes say which of them are regions, and which are results for the user's code."""

    module: GraphModule
    can_start_again: bool  # eagerly, as a backward pass or a subgraph cannot
    gpus_drawn_on: frozenset[int]
    _repaired: Boxed | None = None

    def __call__(self, arguments: list[Any]) -> Any:
        # It may be on around `backward`, but the graph has its casts already.
        with torch._C._DisableAutocast():
            if self._repaired is not None:
                return self._repaired(arguments)
            call = _FirstCall(self)
            outputs = call.run(arguments, enable_io_processing=False)
            self._repaired = straightened(*call.repaired())
            return outputs


class _FirstCall(Interpreter):
    def __init__(self, assembled: Assembled) -> None:
        super().__init__(module := assembled.module)
        nodes = module.graph.nodes
        regions = {node: [node.args[0][at] for at in node.meta[WRITES]] for node in nodes if WRITES in node.meta}
        results = [node for node in nodes if IS_RESULT in node.meta]
        self.extra_traceback = False  # an op's error reads as it does in later calls
        self._regions = regions
        self._take_any_strides = {*regions, module.graph.output_node()}
        for node in reversed(module.graph.nodes):
            if node.target in _OF_ANY_STRIDES and node.users.keys() <= self._take_any_strides:
                self._take_any_strides.add(node)
        self._seen = _seen_by_the_user(module.graph, regions, results) if assembled.can_start_again else set()
        self._observed = Observed(results)
        self._unchecked = {node for node in self._seen if _TRACED in node.meta}
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # each with what it held
        self._room = _MOST_KEPT
        self._rewind = _remember_generators(assembled.gpus_drawn_on)
        self._to_restride: set[Node] = set()  # for torch's ops
        self._to_convert: set[Node] = set()  # for regions. torch's ops get what they would in eager.

    def run_node(self, n: Node) -> Any:
        value = self._checked(n)
        self._observed.note(n, value)
        return value

    def _checked(self, n: Node) -> Any:
        self._unchecked.discard(n)
        if n in self._regions:
            for tensor in map(self.env.__getitem__, self._regions[n] if self._unchecked else ()):
                self._room -= tensor.numel() * tensor.itemsize
                if self._room >= 0:
                    self._overwritten.append((tensor, tensor.clone()))
            runner: Any = n.target
            inputs = list(map(self._for_region, n.args[0]))  # type: ignore[arg-type]
            results = runner(inputs)
            self._observed.launches[n] = runner.for_the_like_of(inputs)
            return results
        value = super().run_node(n)
        if (traced := n.meta.get(_TRACED)) is None or not n.users:
            return value
        if not _is_of_kind(value, traced):
            if n in self._seen:
                expected = f"{traced.kind} of shape {list(traced.sizes)}".replace("None", "any")
                self._give_up(f"{_maker(n)} returned {_describe(value)}, traced as {expected}")
            self._to_convert.add(n)
        elif not _is_laid_out(value, traced) and n.users.keys() - self._take_any_strides:
            self._to_restride.add(n)
            return _restride(value, traced.order)
        return value

    def _give_up(self, reason: str) -> NoReturn:
        if self._room < 0:
            raise RuntimeError(f"{reason}. The graph cannot start again eagerly, as it has updated large inputs")
        self._rewind()
        for tensor, held in self._overwritten:
            tensor.detach().copy_(held)
        raise MistracedError(reason)

    def _for_region(self, node: Node) -> Any:
        value = self.env[node]
        return (
            _convert(value, node.meta[_TRACED].dtype, node.meta[_TRACED].device) if node in self._to_convert else value
        )

    def repaired(self) -> tuple[GraphModule, Observed]:
        if not self._to_restride and not self._to_convert:
            return self.module, self._observed  # type: ignore[return-value]
        graph = Graph()
        values: dict[Node, Node] = {}

        def for_region(node: Node) -> Node:
            if node not in self._to_convert:
                return values[node]
            return graph.call_function(_convert, (values[node], node.meta[_TRACED].dtype, node.meta[_TRACED].device))

        for node in self.graph.nodes:
            values[node] = graph.node_copy(node, for_region if node in self._regions else values.__getitem__)
            if node in self._to_restride:
                values[node] = graph.call_function(_restride, (values[node], node.meta[_TRACED].order))
        return GraphModule(self.module, graph), self._observed.of_copies(values)


def _seen_by_the_user(graph: Graph, regions: Regions, results: Sequence[Node]) -> set[Node]:
    """What leads to a result or a write. Not what is only saved, such as the workspace of attention."""
    seen = set(results)
    for node in reversed(graph.nodes):
        if node in seen or is_write(node) or regions.get(node):
            seen.update(node.all_input_nodes)
    return seen


def _remember_generators(gpus: frozenset[int]) -> Callable[[], None]:
    """Returns a function that takes back the draws made since."""
    generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]
    states = [generator.get_state() for generator in generators]

    def rewind() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return rewind


def _kind(tensor: Tensor) -> str:
    marks = {"conjugated": tensor.is_conj(), "negated": tensor.is_neg(), "all-zero": tensor._is_zerotensor()}
    words = [*(word for word, holds in marks.items() if holds), f"{tensor.ndim}-d", tensor.layout, tensor.dtype]
    return f"{' '.join(map(str, words))} on {tensor.device}"


def _is_of_kind(real: object, traced: Traced) -> bool:
    if not isinstance(real, Tensor) or _kind(real) != traced.kind:
        return False
    return all(size in (None, real.size(dim)) for dim, size in enumerate(traced.sizes))


def _describe(value: object) -> str:
    return f"{_kind(value)} of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _maker(node: Node) -> object:
    return node.all_input_nodes[0].target if node.target is operator.getitem else node.target


def _is_laid_out(real: Tensor, traced: Traced) -> bool:
    return traced.order is None or real.permute(traced.order).is_contiguous()


def _restride(tensor: Tensor, order: list[int]) -> Tensor:
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _convert(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor)


def in_memory(gradient: Any) -> Any:
    """Autograd may hand over a negated view, or zeros without memory, in any call."""
    is_lazy = isinstance(gradient, Tensor) and (gradient.is_neg() or gradient._is_zerotensor())
    return torch.empty_like(gradient).copy_(gradient) if is_lazy else gradient
