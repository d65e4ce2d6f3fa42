"""The whole compiler for one call: a program and its arguments in, kernels and buffers out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from fuser.codegen.kernel import Kernel, write_kernel
from fuser.ir import Program, TensorInput, Type, verify
from fuser.lower.decompose import Decomposer
from fuser.lower.graph import Buffer, HostScalar, Prim, Source, TorchResult
from fuser.lower.sizes import History, Sizes
from fuser.lower.views import Strided
from fuser.options import DeviceProfile, Options
from fuser.schedule.heuristics import choose_schedule
from fuser.schedule.interface import input_buffer, plan_outputs
from fuser.schedule.launches import Part, pack
from fuser.schedule.loops import Loops
from fuser.schedule.segments import Segment, segment
from fuser.schedule.split import split_reductions
from fuser.schedule.stages import Stage, choose_stages
from fuser.schedule.torch_steps import TorchStep, torch_step


@dataclass(frozen=True)
class Plan:
    steps: tuple[Kernel | TorchStep, ...]
    results: tuple[Strided, ...]
    rewrites: frozenset[str] = frozenset()

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """In launch order."""
        return tuple(step for step in self.steps if isinstance(step, Kernel))

    @property
    def features(self) -> frozenset[str]:
        """Names of the schedules and code paths that it takes."""
        features = self.rewrites.union(*(kernel.features for kernel in self.kernels))
        shared = {"output:view"} if any(result.buffer.position is not None for result in self.results) else set()
        return features | shared | {f"launches:{min(len(self.kernels), 4)}"}

    @property
    def work(self) -> int:
        """Roughly how many element operations its kernels do."""
        return sum(kernel.work for kernel in self.kernels)

    def __str__(self) -> str:
        lines = [f"{len(self.kernels)} launch{'' if len(self.kernels) == 1 else 'es'}"]
        for step in self.steps:
            moved = sum(buffer.nbytes for buffer in (*step.reads, *step.writes))
            if isinstance(step, Kernel):
                lines.append(f"{step.name}: grid {step.grid}, buffers of {moved:,} bytes")
                lines += (f"  runs   {schedule}" for schedule in step.schedules)
            else:
                lines.append(f"{step.call.name}, by torch: buffers of {moved:,} bytes")
            for verb, buffers in (("reads ", step.reads), ("writes", step.writes)):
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
    on_segments: Callable[[Sequence[Segment]], None] = lambda _: None,
) -> Plan:
    types = verify(program, argument_types)
    sizes = Sizes(history)
    decomposer = Decomposer(types, sizes)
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
    new, rewrites = split_reductions([prim for prim, _ in writes], profile, options.splits)
    stages, staged = choose_stages([(new[prim], buffer) for prim, buffer in writes], profile)
    segments = segment(stages, staged, profile)
    on_segments(segments)
    return Plan(tuple(_steps(segments, staged, profile, options)), tuple(results), rewrites)


def _steps(
    segments: Sequence[Segment], staged: Mapping[Prim, Stage], profile: DeviceProfile, options: Options
) -> Iterator[Kernel | TorchStep]:
    launches = pack([(each, choose_schedule(each, staged, profile, options)) for each in segments], profile)

    # Last to first, since a stage is stored only if a later segment turns out to load it.
    loops: dict[Part, Loops] = {}
    calls: dict[Part, TorchStep] = {}
    wanted: set[Buffer] = set()
    for part in reversed([part for launch in launches for part in launch.parts]):
        if isinstance(part.segment.first.prim, TorchResult):
            calls[part] = torch_step(part.segment, staged)
            wanted.update(calls[part].reads)
        else:
            loops[part] = Loops(part.segment, part.schedule, staged, wanted)
            wanted |= loops[part].reads

    cached = set[Buffer]()
    last: Kernel | None = None
    for launch in launches:
        if launch.parts[0] in calls:
            yield calls[launch.parts[0]]
            last = None
            continue
        strands = [
            live for strand in launch.strands if (live := [loops[part] for part in strand if loops[part].passes])
        ]
        if not strands:
            continue
        # What the device's cache still has of a large buffer is the end at which the last kernel stopped.
        large = {each for part in launch.parts if part.large for each in (*loops[part].reads, *loops[part].writes)}
        large = {buffer for buffer in large if 2 * buffer.nbytes > profile.cache_bytes}
        backwards = not cached.isdisjoint(large) and strands[0][0].schedule.cluster == 1
        cached = set() if backwards else large or cached
        kernel = write_kernel(
            strands,
            backwards=backwards,
            wide_index=options.wide_index,
            row_bytes=profile.shared_bytes,
            overlapped=last,
        )
        yield kernel
        # The memory of an input that it updates may be another input's too, which the next would not wait for.
        last = kernel if all(buffer.position is None for buffer in kernel.writes) else None
