"""Replays a compiled graph as a CUDA graph, through torch's CUDA graph trees.

Those keep the memory of all graphs in one pool, and record again where parameters have moved or graphs come in
another order.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor.cudagraph_utils import get_placeholder_info
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fuser.backend.aliases import forward_metadata, result_positions
from fuser.backend.constants import is_constant
from fuser.backend.in_place import writes_elements
from fuser.backend.passes import is_gradient
from fuser.backend.prepare import is_write
from fuser.backend.subgraphs import CONTROL_FLOW, higher_order_name
from fuser.backend.translate import can_fuse
from fuser.backend.values import Boxed, Memory, addressed_memory, example, is_tensor, memory_of, storage_of
from fuser.backend.view_writes import written_input
from fuser.lower.access import VECTOR_BYTES
from fuser.runtime.executor import raise_faults

_LOG = logging.getLogger("fuser.backend")
_TREES = "torch._inductor.cudagraph_trees"
_WAITED = "called a synchronizing CUDA operation"  # torch's warning


class Recording(NamedTuple):
    """How a pass is to be recorded."""

    obstacle: str | None  # why it cannot be
    gpus: set[torch.device]
    settings: dict[str, Any]
    results: tuple[int, ...] = ()  # the positions of the outputs that the user's code gets as they are
    input_views: tuple[int, ...] = ()  # and of those that torch makes anew from the inputs


def recording_of(module: GraphModule, kind: str) -> Recording:
    input_views, results = ((), ()) if kind == "backward" else result_positions()
    settings = _settings(module, kind)
    return Recording(next(_obstacles(module, settings), None), _gpus(module), settings, results, input_views)


class Replays:
    """For the passes of one graph."""

    def __init__(self) -> None:
        self._device: torch.device | None = None  # on which the forward pass is replayed, if it is
        self._has_strayed = False  # whether a call could not be, so that what it saved may lie outside the pool

    def wrap(self, compiled: Boxed, recording: Recording, kind: str) -> Boxed:
        """The first call of `compiled`, which compiles and checks, is never recorded."""
        obstacle, gpus, settings, *_ = recording
        if kind == "backward" and self._device is None:
            return compiled
        if obstacle:
            self._give_up(kind, obstacle)
            if kind != "backward":
                return compiled
        self._device = self._device or next(iter(gpus))
        from torch._inductor import cudagraph_trees as trees  # which must first be imported outside a backward pass

        device, written = self._device.index, settings["mutated_input_idxs"]
        replay: Boxed | None = None
        viewed: list[int] = []  # the positions of the inputs that results are views of

        def can_replay(arguments: list[Any]) -> bool:
            """The trees copy inputs to the start of other memory, and any that has moved off a boundary.

            A write to the copy would be lost, and a view would be made anew at its offset in the copy.
            """
            if any(arguments[at].data_ptr() % VECTOR_BYTES for at in written):
                self._stray(f"it writes an input that lies off a boundary of {VECTOR_BYTES} bytes")
            elif any(arguments[at].storage_offset() for at in viewed):
                self._stray("it returns a view of an input that starts past the beginning of its storage")
            else:  # a backward pass would be recorded again for each new address
                return not (kind == "backward" and self._has_strayed)
            return False

        def run(arguments: list[Any]) -> Any:
            nonlocal replay, obstacle
            if self._device is None:
                return compiled(arguments)
            if replay is not None and can_replay(arguments):
                raise_faults()
                return replay(arguments)
            if kind == "backward" and (manager := trees.get_manager(device, create_if_none_exists=False)):
                manager.set_to_running_backward()  # or it would take the next step for part of this one
            if obstacle or replay:
                return compiled(arguments)
            sizes = [each if isinstance(each, int) else None for each in arguments]  # each set has its own recording
            given = [_memories([each]) for each in arguments]
            results, has_waited = _watched(compiled, arguments)
            if has_waited:
                self._give_up(kind, obstacle := "one of torch's ops in it waits for the GPU")
            # A replay works on copies of the inputs. No graph shows that `channel_shuffle` may return a view, say.
            elif _sharing(given, (results[at] for at in recording.results)):
                self._give_up(kind, obstacle := "it returns a view of an input that torch would not make anew")
            else:
                viewed.extend(_sharing(given, (results[at] for at in recording.input_views)))
                replay = trees.cudagraphify_impl(compiled, sizes, device_index=device, **settings)  # type: ignore[arg-type]
            return results

        return run

    def _stray(self, reason: str) -> None:
        if not self._has_strayed:
            _LOG.warning("a call runs without CUDA graphs, as %s; so will the graph's backward passes", reason)
        self._has_strayed = True

    def _give_up(self, kind: str, obstacle: str) -> None:
        _LOG.warning("a %s graph runs without CUDA graphs, as %s", kind, obstacle)
        if kind != "backward":
            self._device = None


def _sharing(given: Sequence[Memory], results: Iterable[object]) -> list[int]:
    """The positions of the arguments in whose memory any of the results lies."""
    theirs = _memories(results)
    return [at for at, memory in enumerate(given) if memory & theirs]


def _memories(values: Iterable[object]) -> Memory:
    return {storage_of(each) for each in values if isinstance(each, torch.Tensor) and each.layout is torch.strided}


def _watched(compiled: Boxed, arguments: list[Any]) -> tuple[Any, bool]:
    """The results, and whether the call waited for the GPU. No graph shows that `index_fill` reads a value, say."""
    before, results = torch.cuda.get_sync_debug_mode(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _WAITED)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            _Heard.apply(lambda: results.append(compiled(arguments)))  # type: ignore[no-untyped-call]
        finally:
            torch.cuda.set_sync_debug_mode(before)
    others = [each for each in caught if _WAITED not in str(each.message)]
    for each in others:
        warnings.showwarning(each.message, each.category, each.filename, each.lineno)
    return results.pop(), len(others) < len(caught)


class _Heard(torch.autograd.Function):
    """The warnings of `torch.ops` reach Python only when an enclosing call, such as this `apply`, returns."""

    @staticmethod
    def forward(_: Any, call: Callable[[], None]) -> None:
        call()


def forget_recordings() -> None:
    if trees := sys.modules.get(_TREES):
        trees.reset_cudagraph_trees()


def _obstacles(module: GraphModule, settings: dict[str, Any]) -> Iterator[str]:
    """Reasons why its calls cannot be recorded."""
    if len(gpus := _gpus(module)) != 1:
        yield f"it uses {len(gpus)} GPUs"
    arguments = module.graph.find_nodes(op="placeholder")
    # Only what is saved or written is sure to stay in place. A parameter is copied if it is misaligned.
    kept = settings["static_input_idxs" if settings["is_backward"] else "mutated_input_idxs"]
    if addressed_memory(module.graph) & memory_of(each for at, each in enumerate(arguments) if at not in kept):
        yield "it counts from the start of an input's storage, which a copy of the input does not have"
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            yield from _work_on_the_host(inner)


def _work_on_the_host(module: GraphModule) -> Iterator[str]:
    for node in module.graph.nodes:
        if (name := higher_order_name(node)) in CONTROL_FLOW:
            yield f"{name} waits for the GPU"
        elif is_write(node) and not writes_elements(node):
            yield f"{node.target} may give an input other memory"
        elif is_tensor(node) and example(node).is_cpu and node.users and not _is_built_in(node):
            yield f"{node.name} is on the CPU"
        elif node.op == "placeholder" and node.users and isinstance(example(node), torch.SymFloat):
            yield f"{node.name} is a float that changes"
    if node := get_first_incompatible_cudagraph_node(module):
        yield f"{node.target} waits for the GPU, or cannot be recorded"


def _is_built_in(node: Node) -> bool:
    """A region takes a number from the host as an argument, which a recording keeps."""
    return is_constant(node) and all(can_fuse(user, "cuda") for user in node.users)


def _gpus(module: GraphModule) -> set[torch.device]:
    values = tree_leaves([example(node) for node in module.graph.nodes])
    return {each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda}


def _settings(module: GraphModule, kind: str) -> dict[str, Any]:
    arguments: Sequence[Node] = module.graph.find_nodes(op="placeholder")
    if kind == "backward":  # what the forward pass saved lies in the pool
        fixed = [at for at, node in enumerate(arguments) if is_tensor(node) and not is_gradient(node)]
    else:  # parameters, buffers, and what the user has marked
        fixed = list(forward_metadata().static_input_indices)
    written = {written_input(node) for node in module.graph.nodes if is_write(node) and node.all_input_nodes}
    outputs = module.graph.output_node().args[0]
    assert isinstance(outputs, Sequence)
    return {
        "static_input_idxs": fixed,
        "is_backward": kind == "backward",
        "is_inference": kind == "inference",
        "stack_traces": [each.stack_trace if isinstance(each, Node) else None for each in outputs],
        "constants": tuple(each for each in (*module.buffers(), *module.parameters()) if each.is_cuda),
        "placeholders": get_placeholder_info(module.graph),
        "mutated_input_idxs": tuple(at for at, node in enumerate(arguments) if node in written),
    }
