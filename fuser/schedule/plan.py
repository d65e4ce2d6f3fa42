"""The whole compiler for one call: a program and its arguments in, kernels and buffers out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fuser.codegen.kernel import Kernel, write_kernel
from fuser.ir import Program, TensorInput, Type, verify
from fuser.lower.decompose import Decomposer
from fuser.lower.graph import Buffer, HostScalar, Source
from fuser.lower.sizes import History, Sizes
from fuser.options import DeviceProfile, Options
from fuser.schedule.heuristics import choose_schedule
from fuser.schedule.interface import Result, input_buffer, plan_outputs
from fuser.schedule.loops import Loops
from fuser.schedule.segments import segment
from fuser.schedule.split import reduce_in_pieces
from fuser.schedule.stages import choose_stages


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]  # in launch order
    results: tuple[Result, ...]

    @property
    def features(self) -> frozenset[str]:
        """Names of the schedules and code paths that it takes."""
        features = frozenset[str]().union(*(kernel.features for kernel in self.kernels))
        shared = {"output:view"} if any(result.buffer.position is not None for result in self.results) else set()
        return features | shared | {f"launches:{min(len(self.kernels), 4)}"}

    @property
    def work(self) -> int:
        """Roughly how many element operations its kernels do."""
        return sum(kernel.work for kernel in self.kernels)

    def __str__(self) -> str:
        lines = [f"{len(self.kernels)} launch{'' if len(self.kernels) == 1 else 'es'}"]
        for kernel in self.kernels:
            moved = sum(buffer.nbytes for buffer in (*kernel.reads, *kernel.writes))
            lines.append(f"{kernel.name}: {kernel.schedule}, grid {kernel.grid}, buffers of {moved:,} bytes")
            for verb, buffers in (("reads ", kernel.reads), ("writes", kernel.writes)):
                lines.append(f"  {verb} {', '.join(map(_describe, buffers)) or 'nothing'}")
        for number, result in enumerate(self.results):
            whole = result.buffer.position is None and result.sizes == result.buffer.sizes
            view = "" if whole else f" viewed as {list(result.sizes)} with strides {list(result.strides)}"
            lines.append(f"output {number}: {result.buffer.name}{view}")
        return "\n".join(lines)


def _describe(buffer: Buffer) -> str:
    return f"{buffer.name} {buffer.dtype.name}{list(buffer.sizes)}"


def make_plan(
    program: Program,
    arguments: Sequence[object],
    argument_types: Sequence[Type],
    history: History,
    profile: DeviceProfile,
    options: Options,
) -> Plan:
    types = verify(program, argument_types)
    sizes = Sizes(history)
    decomposer = Decomposer(types, sizes, partial(reduce_in_pieces, profile, options.splits))
    for position, (spec, argument) in enumerate(zip(program.inputs, arguments, strict=True)):
        if isinstance(spec, TensorInput) and not spec.is_cpu:
            assert isinstance(argument, torch.Tensor)
            buffer = input_buffer(position, spec, decomposer.shape_of(spec.value), argument, sizes)
            decomposer.prims[spec.value] = Source(spec.dtype, buffer.shape, (), buffer)
        else:
            decomposer.prims[spec.value] = HostScalar(spec.dtype, (), (), position)
    for node in program.pruned().nodes:
        decomposer.add(node)

    writes, results = plan_outputs(program, types, decomposer.prims)
    stages, staged = choose_stages(writes)
    # Last to first, since a stage is stored only if a later kernel turns out to load it.
    kernels: list[Kernel] = []
    wanted: set[Buffer] = set()
    for number, part in reversed(list(enumerate(segment(stages, staged, profile)))):
        loops = Loops(part, choose_schedule(part, staged, profile, options), staged, wanted)
        if loops.passes:
            kernels.append(write_kernel(number, loops, options.wide_index))
            wanted.update(kernels[-1].reads)
    return Plan(tuple(reversed(kernels)), tuple(results))
