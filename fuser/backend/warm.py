"""Keeps compiled passes in AOTAutograd's disk cache, so that a second process neither traces nor partitions."""

import io
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor import config as inductor_config
from torch._inductor.output_code import OutputCode
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.symbol import SymT, symbol_is_type

from fuser.backend.coverage import Coverage
from fuser.backend.cuda_graphs import Recording
from fuser.backend.mistraced import Assembled
from fuser.backend.pitfalls import fill_diagonal_
from fuser.backend.regions import definition_of
from fuser.backend.values import Boxed, storage_of
from fuser.frontend.definition import FusionDefinition
from fuser.runtime.disk_cache import own_source


@dataclass(frozen=True)
class Pass:
    """A forward, backward or inference graph, compiled."""

    kind: str
    device_type: str
    assembled: Assembled
    coverage: Coverage
    recording: Recording | None  # with CUDA graphs


Start = Callable[[Pass], Boxed]
_start: ContextVar[Start] = ContextVar("start")  # torch hands a pass that it has loaded nothing of ours
_SOURCE = own_source()  # now, as the files may be edited while this process runs


def can_keep(module: GraphModule) -> bool:
    """No key has the source of a custom op, though its formulas are traced."""
    targets = (node.target for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes)
    ops = (each for each in targets if isinstance(each, torch._ops.OpOverload | torch._ops.OpOverloadPacket))
    return all(str(op).startswith(("aten.", "prims.")) for op in ops)


@contextmanager
def keeping_passes(settings: Hashable, inputs: Sequence[object], start: Start) -> Iterator[None]:
    """Around AOTAutograd. The `repr` of `settings` is what a pass depends on, besides the graph and its `inputs`."""
    ranges = [each.node.shape_env.bound_sympy(each.node.expr) for each in inputs if isinstance(each, torch.SymInt)]
    unkeyed = _SOURCE, settings, _placements(inputs), ranges, _kernel_choices()  # what torch's own key leaves out
    tag = repr((torch.compiler.config.cache_key_tag, *unkeyed))
    # A backward pass that compiled at its first call would do so outside these settings, and nothing would be kept.
    switches = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    # The tag covers our source, and so what a respelled op does.
    ours = {f"{fill_diagonal_.__module__}.{fill_diagonal_.__name__}": ""}
    cacheable = inductor_config.patch(
        unsafe_marked_cacheable_functions=inductor_config.unsafe_marked_cacheable_functions | ours
    )
    token = _start.set(start)
    try:
        with aot_config.patch(switches), cacheable, torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
            yield
    finally:
        _start.reset(token)


def _placements(inputs: Sequence[object]) -> list[object]:
    """Which inputs share memory, where, and which stay there."""
    first: dict[object, int] = {}
    return [
        (
            first.setdefault(storage_of(each), position),
            each.storage_offset(),
            each.is_leaf,
            each._is_view(),
            type(each).__name__,
            getattr(each, "_dynamo_static_input_type", None),
        )
        for position, each in enumerate(inputs)
        if isinstance(each, torch.Tensor) and torch._C._has_storage(each)
    ]


def _kernel_choices() -> list[object]:
    """The switches that tracing reads, to pick a kernel for attention, a norm or a convolution."""
    backends: Any = torch.backends
    attention = [
        getattr(backends.cuda, f"{name}_sdp_enabled")() for name in ("flash", "mem_efficient", "math", "cudnn")
    ]
    others = [backends.cudnn.enabled, backends.mkldnn.enabled, backends.cudnn.conv.fp32_precision]
    return [*attention, torch._C._get_sdp_priority_order(), *others]


def _guards_a_float() -> bool:
    """Tracing fixes the value of a float that changes, for some of its uses. torch's cache keeps no such guard."""
    mode = torch._guards.detect_fake_mode()
    guards = mode.shape_env.guards if mode and mode.shape_env else []
    return any(symbol_is_type(symbol, SymT.FLOAT) for guard in guards for symbol in guard.expr.free_symbols)


class Kept(OutputCode):
    """A pass, as AOTAutograd calls it, stores it and loads it."""

    def __init__(self, compiled: Pass, start: Start) -> None:
        self._boxed_call, self._relies_on_a_float = True, _guards_a_float()
        self._pass, self._run = compiled, start(compiled)

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        if self._relies_on_a_float:
            raise BypassAOTAutogradCache("this graph holds for only some values of a float")
        file = io.BytesIO()
        try:
            with _disable_current_modes():  # constants on a GPU go by way of real tensors on the host
                _Pickler(file).dump(self._pass)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise BypassAOTAutogradCache(f"the fuser cannot store this graph: {error}") from error
        self._stored = zlib.compress(file.getvalue(), 1)  # which adds the checksum that torch has not
        del self._pass, self._run

    def post_compile(self, example_inputs: object, constants: object, graph_kwargs: object) -> None:
        with _disable_current_modes():
            compiled = pickle.loads(zlib.decompress(self._stored))
        self._run = _start.get()(compiled)


@dataclass(frozen=True)
class _Name:
    """Stands for a node among the arguments of another."""

    text: str


class _Pickler(pickle.Pickler):
    """A graph's own way would trace its code again, and lose what its nodes hold."""

    def reducer_override(self, each: Any) -> Any:
        match each:
            case GraphModule():
                held = {node.target: attrgetter(node.target)(each) for node in each.graph.find_nodes(op="get_attr")}
                return GraphModule, (held, each.graph)
            case Graph():
                return _graph_of, ([_row(node) for node in each.nodes],)
            case torch._ops.OpOverload():
                return _operator, (str(each),)
            case torch._ops.HigherOrderOperator():
                return _operator, (f"higher_order.{each.__name__}",)
            case FusionDefinition():
                return definition_of, (each.program, True)
            case torch._subclasses.FakeTensor() | torch.SymInt() | torch.SymFloat() | torch.SymBool():
                raise pickle.PicklingError("it holds a value that exists only while torch traces")
        return NotImplemented


def _row(node: Node) -> tuple[Any, ...]:
    def named(each: Node) -> Any:
        return _Name(each.name)

    return node.name, node.op, node.target, map_arg((node.args, node.kwargs), named), node.meta


def _graph_of(rows: list[tuple[Any, ...]]) -> Graph:
    graph, nodes = Graph(), dict[str, Node]()
    for name, op, target, given, meta in rows:
        args, keywords = map_aggregate(given, lambda each: nodes[each.text] if isinstance(each, _Name) else each)
        nodes[name] = graph.create_node(op, target, args, keywords)
        nodes[name].meta = meta
    return graph


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)
