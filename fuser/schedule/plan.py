"""The whole compiler for one call: a program and its arguments in, kernels and buffers out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fuser.codegen.kernel import Kernel, write_kernel
from fuser.ir import Program, Type, verify
from fuser.lower.graph import Buffer, LibraryResult, Prim
from fuser.lower.interface import decompose, plan_outputs
from fuser.lower.library import call_for_sums
from fuser.lower.sizes import History, Sizes
from fuser.lower.views import Strided
from fuser.options import DeviceProfile, Options
from fuser.schedule.heuristics import choose_schedule
from fuser.schedule.launches import Part, pack
from fuser.schedule.library_steps import LibraryStep, library_step
from fuser.schedule.loops import Loops
from fuser.schedule.segments import Segment, segment
from fuser.schedule.split import split_reductions
from fuser.schedule.stages import Stage, choose_stages


@dataclass(frozen=True)
class Plan:
    steps: tuple[Kernel | LibraryStep, ...]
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
    prims = decompose(program, types, arguments, Sizes(history))
    stores, results = plan_outputs(program, types, prims)
    stores, rewrites = split_reductions(call_for_sums(stores), profile, options.splits)
    stages, staged = choose_stages(stores, profile)
    segments = segment(stages, staged, profile)
    on_segments(segments)
    return Plan(tuple(_steps(segments, staged, profile, options)), tuple(results), rewrites)


def _steps(
    segments: Sequence[Segment], staged: Mapping[Prim, Stage], profile: DeviceProfile, options: Options
) -> Iterator[Kernel | LibraryStep]:
    launches = pack([(each, choose_schedule(each, staged, profile, options)) for each in segments], profile)

    # Last to first, since a stage is stored only if a later segment turns out to load it.
    loops: dict[Part, Loops] = {}
    calls: dict[Part, LibraryStep] = {}
    wanted: set[Buffer] = set()
    for part in reversed([part for launch in launches for part in launch.parts]):
        if isinstance(part.segment.first.prim, LibraryResult):
            calls[part] = library_step(part.segment, staged)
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
