"""Copes with ops whose real results are not as traced: torch's rules for fake tensors are sometimes wrong.

A graph's first call is watched. Later calls run the same graph, with only the repairs that the first one needed.
"""

import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import dropwhile
from traceback import walk_tb
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from fuser.backend.prepare import is_draw, is_write
from fuser.backend.straight import Observed, straightened
from fuser.backend.values import Boxed, example, is_dense, is_tensor, outermost_first, static
from fuser.backend.views import VIEWS

Regions = Mapping[Node, Sequence[Node]]  # the nodes that call the fuser, each with the inputs that it writes
_LOG = logging.getLogger("fuser.backend")
_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)  # the views that some strides forbid
_MOST_KEPT = 1 << 28  # bytes of updated inputs that a first call copies; a cache may well fill the device


class MistracedError(Exception):
    """What torch traced is not what the user's code does, and cannot be repaired."""


def or_eagerly(compile_: Callable[[], Callable[..., Any]], eager: Callable[..., Any]) -> Callable[..., Any]:
    """Runs what `compile_` returns, unless that proves mistraced: at once, or in a first call that is undone."""

    def give_up(reason: MistracedError) -> Callable[..., Any]:
        _LOG.warning("a graph runs eagerly, as %s", reason)
        return eager

    try:
        current = compile_()
    except MistracedError as reason:
        return give_up(reason)

    def run(*arguments: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments)
        except MistracedError as reason:
            current = give_up(reason)
        return eager(*arguments)

    return run


@contextmanager
def refusing_untraceable() -> Iterator[None]:
    """Dynamo has traced the graph, so an error of AOTAutograd's own is its fault. One from under our code is ours."""
    try:
        yield
    except (ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
        below = dropwhile(lambda name: not name.startswith("torch."), modules)
        if isinstance(error, TorchDynamoException) or any(name.startswith("fuser.") for name in below):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise MistracedError(f"torch fails to trace it ({type(error).__name__}: {reason:.200})") from error


def watched(module: GraphModule, regions: Regions, results: Sequence[Node], can_start_again: bool) -> Boxed:
    """Runs `module`, whose `regions` call the fuser. `results` are the outputs that go to the user's code.

    A backward pass or a subgraph cannot start again eagerly.
    """
    repaired: Boxed | None = None

    def run(arguments: list[Any]) -> Any:
        nonlocal repaired
        if repaired is not None:
            return repaired(arguments)
        call = _FirstCall(module, regions, results, can_start_again)
        outputs = call.run(arguments, enable_io_processing=False)
        repaired = straightened(*call.repaired())
        return outputs

    def without_autocast(arguments: list[Any]) -> Any:
        """It may be on around `backward`, but the graph has its casts already."""
        with torch._C._DisableAutocast():
            return run(arguments)

    without_autocast._boxed_call = True  # type: ignore[attr-defined]
    return without_autocast


class _FirstCall(Interpreter):
    def __init__(self, module: GraphModule, regions: Regions, results: Sequence[Node], can_start_again: bool) -> None:
        super().__init__(module)
        self.extra_traceback = False  # an op's error reads as it does in later calls
        self._regions = regions
        self._take_any_strides = {*regions, module.graph.output_node()}
        for node in reversed(module.graph.nodes):
            if node.target in VIEWS and node.target not in _RESHAPES and node.users.keys() <= self._take_any_strides:
                self._take_any_strides.add(node)
        self._seen = _seen_by_the_user(module.graph, regions, results) if can_start_again else set()
        self._observed = Observed(results)
        self._unchecked = {node for node in self._seen if is_tensor(node)}
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # each with what it held
        self._room = _MOST_KEPT
        self._rewind = _remember_generators(module.graph)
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
        if not is_tensor(n) or not n.users:
            return value
        if not _is_of_kind(value, example(n)):
            if n in self._seen:
                self._give_up(f"{_maker(n)} returned {_describe(value)}, traced as {_describe(example(n))}")
            self._to_convert.add(n)
        elif not _is_laid_out(value, example(n)) and n.users.keys() - self._take_any_strides:
            self._to_restride.add(n)
            return _restride(value, outermost_first(example(n)))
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
        return _convert(value, example(node).dtype, example(node).device) if node in self._to_convert else value

    def repaired(self) -> tuple[GraphModule, Observed]:
        if not self._to_restride and not self._to_convert:
            return self.module, self._observed  # type: ignore[return-value]
        graph = Graph()
        values: dict[Node, Node] = {}

        def for_region(node: Node) -> Node:
            if node not in self._to_convert:
                return values[node]
            return graph.call_function(_convert, (values[node], example(node).dtype, example(node).device))

        for node in self.graph.nodes:
            values[node] = graph.node_copy(node, for_region if node in self._regions else values.__getitem__)
            if node in self._to_restride:
                values[node] = graph.call_function(_restride, (values[node], outermost_first(example(node))))
        return GraphModule(self.module, graph), self._observed.of_copies(values)


def _seen_by_the_user(graph: Graph, regions: Regions, results: Sequence[Node]) -> set[Node]:
    """What leads to a result or a write. Not what is only saved, such as the workspace of attention."""
    seen = set(results)
    for node in reversed(graph.nodes):
        if node in seen or is_write(node) or regions.get(node):
            seen.update(node.all_input_nodes)
    return seen


def _remember_generators(graph: Graph) -> Callable[[], None]:
    """Returns a function that takes back the draws that `graph` has made since."""
    draws = tree_leaves([example(node) for node in graph.nodes if is_draw(node)])
    gpus = {each.device.index for each in draws if isinstance(each, Tensor) and each.is_cuda}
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


def _is_of_kind(real: object, traced: Tensor) -> bool:
    if not isinstance(real, Tensor) or _kind(real) != _kind(traced):
        return False
    sizes = () if traced.is_nested else zip(real.shape, traced.shape, strict=True)
    return all(static(size) in (None, real_size) for real_size, size in sizes)


def _describe(value: object) -> str:
    return f"{_kind(value)} of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _maker(node: Node) -> object:
    return node.all_input_nodes[0].target if node.target is operator.getitem else node.target


def _is_laid_out(real: Tensor, traced: Tensor) -> bool:
    """A traced tensor with gaps is a view, and lies as traced if its base does."""
    if traced.layout is not torch.strided or traced.is_nested or not is_dense(traced):
        return True
    return real.permute(outermost_first(traced)).is_contiguous()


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
