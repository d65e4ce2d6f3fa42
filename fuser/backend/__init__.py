"""The fuser as a backend of torch.compile. Importing this makes `backend="fuser"` work without an installation."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor import config as inductor_config
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fuser.backend.aliases import (
    refuse_merged_inputs,
    refuse_own_histories,
    remaking,
    result_positions,
    returns_dense,
    take_over_results,
)
from fuser.backend.constants import fold_constants, send_constants
from fuser.backend.convolutions import lay_out_images
from fuser.backend.coverage import Coverage, count_graph
from fuser.backend.cuda_graphs import Replays, forget_recordings, recording_of
from fuser.backend.decompositions import decompositions
from fuser.backend.fallback import or_eagerly, refusing_untraceable
from fuser.backend.matmuls import pad_matmuls
from fuser.backend.mistraced import Assembled
from fuser.backend.partition import partition
from fuser.backend.passes import split_passes
from fuser.backend.pitfalls import refuse_pitfalls, respell
from fuser.backend.prepare import is_draw, is_write, prepare
from fuser.backend.regions import OnRegion, Region, assemble
from fuser.backend.running_products import in_linear_time
from fuser.backend.settings import Settings, read_settings
from fuser.backend.subgraphs import compile_subgraphs
from fuser.backend.translate import can_fuse
from fuser.backend.values import Boxed, example, is_tensor, static
from fuser.backend.warm import Kept, Pass, can_keep, keeping_passes
from fuser.backend.windows.resizing import keeping_resizes
from fuser.backend.writes import is_update
from fuser.errors import FusionError
from fuser.options import Options

__all__ = ["Backend", "Coverage", "Region", "default"]


class Backend:
    """For `torch.compile(model, backend=Backend(...))`.

    `on_region` is called with each Region before it first runs. `options` go to every region's `execute`.
    `coverage` adds up the graphs compiled so far; a backward graph counts when it first runs.
    """

    def __init__(self, *, on_region: OnRegion | None = None, options: Options | None = None) -> None:
        if on_region is not None and not callable(on_region):
            raise FusionError(f"on_region: expected a function that takes a Region, got {on_region!r}")
        if options is not None and not isinstance(options, Options):
            raise FusionError(f"options: expected fuser.Options, got {options!r}")
        self.__name__ = "fuser"  # what torch calls it in logs and errors
        self.coverage = Coverage()
        self._on_region = on_region
        self._options = options

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **_: object,
    ) -> Callable[..., Any]:
        settings = read_settings(self._options, mode, options)
        respell(module)
        remakes = take_over_results(module)
        return remaking(remakes, or_eagerly(partial(self._trace, settings, module, example_inputs), module.forward))

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        forget_recordings()

    def _trace(self, settings: Settings, module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        refuse_own_histories(module)
        refuse_pitfalls(module, example_inputs)
        reason = getattr(module, "compile_subgraph_reason", None)
        unfinished = reason is not None and reason.graph_break
        start = partial(self._start, Replays())

        def compile_pass(kind: str, traced: GraphModule, _: object) -> Kept:
            refuse_merged_inputs(traced.graph)
            if kind == "inference":
                lay_out_images(traced.graph)
            # Beside a GPU, work on the host is torch's: the emulator is for testing.
            on_a_gpu = any(is_tensor(node) and example(node).is_cuda for node in traced.graph.nodes)
            device_type, coverage = "cuda" if on_a_gpu else "cpu", Coverage()
            assembled = self._compile(settings, coverage, kind, device_type, traced)
            recording = recording_of(traced, kind) if settings.cuda_graphs else None
            return Kept(Pass(kind, device_type, assembled, coverage, recording), start)

        is_kept = settings.starts_warm and self._on_region is None and can_keep(module)
        forward = partial(compile_pass, "forward")
        compiler = aot_autograd(
            fw_compiler=SerializableAOTDispatchCompiler(Kept, forward) if is_kept else forward,
            bw_compiler=partial(compile_pass, "backward"),
            inference_compiler=partial(compile_pass, "inference"),
            decompositions=decompositions(settings.fused_draws),
            partition_fn=partial(split_passes, unfinished=unfinished),
            keep_inference_input_mutations=True,
        )
        # torch has no symbolic description of some resizings' backward ops.
        resizes = keeping_resizes() if _is_static(module) else nullcontext()
        keeping = keeping_passes((settings, unfinished), example_inputs, start) if is_kept else nullcontext()
        with _tracing_settings(module), resizes, in_linear_time(), keeping, refusing_untraceable():
            return compiler(module, example_inputs)

    def _compile(
        self, settings: Settings, coverage: Coverage, kind: str, device_type: str, module: GraphModule
    ) -> Assembled:
        def fusable(node: Node) -> bool:
            return (settings.fused_draws or not is_draw(node)) and can_fuse(node, device_type)

        compile_subgraphs(module, partial(self._compile, settings, coverage, f"{kind} subgraph", device_type))
        if device_type == "cuda":
            fold_constants(module)
            send_constants(module)
            pad_matmuls(module.graph)
        input_views = result_positions().input_views if kind in ("forward", "inference") else ()
        nodes = prepare(module.graph, fusable, input_views)
        steps = partition(nodes, {node for node in nodes if (is_update(node) if is_write(node) else fusable(node))})
        count_graph(coverage, steps)
        return assemble(module, steps, kind, settings, self._on_region)

    def _start(self, replays: Replays, compiled: Pass) -> Boxed:
        """Takes up a pass that has just been compiled, or loaded."""
        if compiled.device_type == "cpu" and compiled.coverage.regions:
            _warn_of_emulation()
        run: Boxed = compiled.assembled
        if compiled.recording:
            run = replays.wrap(run, compiled.recording, compiled.kind)
        uncounted = [compiled.coverage]
        if compiled.kind != "backward":
            self.coverage.add(uncounted.pop())

        def counting(arguments: list[Any]) -> Any:
            if uncounted:
                self.coverage.add(uncounted.pop())
            return run(arguments)

        return counting if uncounted else run


def _is_static(module: GraphModule) -> bool:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    sizes = (
        size
        for each in values
        for size in (each.shape if isinstance(each, torch.Tensor) and not each.is_nested else [each])
    )
    return all(static(size) is not None for size in sizes if isinstance(size, torch.SymInt))


@contextmanager
def _tracing_settings(module: GraphModule) -> Iterator[None]:
    # No saved tensor's memory is reused here, so there is no reason to forbid a second backward pass.
    settings = {"donated_buffer": False}
    # A gradient mostly comes laid out like its result. But copied into the layout of overlapping windows, it is lost.
    if hasattr(aot_config, like_results := "guess_tangent_strides_as_outputs"):
        settings[like_results] = returns_dense(module)
    # This pass refuses draws under a checkpoint, even in inference. It serves only graphs that call autograd.
    if hasattr(aot_config, remat := "remat_using_tags_for_fwd_loss_bwd_graph"):
        settings[remat] = getattr(aot_config, remat) and getattr(torch._dynamo.config, "trace_autograd_ops", False)
    # Despite its home, fallback_random is what stops AOTAutograd from dropping unused draws.
    with aot_config.patch(settings), inductor_config.patch(fallback_random=True):
        yield


@cache
def _warn_of_emulation() -> None:
    warnings.warn(
        "the fuser is emulating its CUDA kernels, as these tensors are on the CPU; this is far slower than torch",
        stacklevel=2,
    )


default = Backend()  # what backend="fuser" stands for

if "fuser" not in torch.compiler.list_backends():  # an installation has an entry point
    torch._dynamo.register_backend(default, name="fuser")
