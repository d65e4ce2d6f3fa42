"""Writes one kernel: its signature, and which of its blocks run which segments."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from importlib.resources import files
from zlib import crc32

from fuser.codegen.body import Body
from fuser.codegen.part import PartWriter
from fuser.codegen.rows import RowWriter
from fuser.codegen.shared import SharedMemory
from fuser.codegen.text import C_TYPES, reciprocal
from fuser.ir import DataType
from fuser.lower.graph import Buffer
from fuser.lower.opcodes import Own, cost_of
from fuser.lower.scalars import Argument
from fuser.schedule.kinds import Pointwise, Schedule
from fuser.schedule.layout import ElementwiseLayout, RowLayout
from fuser.schedule.loops import Loops, Writing
from fuser.schedule.steps import Launch

INCLUDE = files("fuser.codegen") / "include"
HEADERS = tuple(sorted(each.name for each in INCLUDE.iterdir() if each.name.endswith(".cuh")))
EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'
_MAX_NARROW_INDEX = 2**31 - 1


class Owned(Enum):
    """Arguments that the runtime owns."""

    FAULT = "the record in which kernels report a bad index"


@dataclass(frozen=True)
class Parameter:
    """Each is 8 bytes wide. It carries a buffer's address, one of the call's scalars, or a size."""

    c_type: str
    name: str
    carries: Buffer | Argument | int | Owned

    @property
    def is_real(self) -> bool:
        return isinstance(self.carries, Argument) and self.carries.dtype is DataType.Double


@dataclass(frozen=True)
class Kernel:
    """One launch."""

    name: str
    definition: str
    parameters: tuple[Parameter, ...]
    schedules: tuple[Schedule, ...]  # of its segments
    grid: int
    shared_bytes: int
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    features: frozenset[str]
    work: int
    writing: tuple[Writing, ...] = ()  # how it writes each of `writes`; whole, if this is empty
    overlaps: bool = False  # whether it may start early, as it waits by itself for the kernel before it

    @property
    def schedule(self) -> Schedule:
        """Of its last and largest segment. They all have the same block and cluster."""
        return self.schedules[-1]

    @property
    def source(self) -> str:
        """CUDA C++ that compiles with the headers in `fuser/codegen/include` on the path."""
        return module_source([self])

    @property
    def checks_indices(self) -> bool:
        return any(parameter.carries is Owned.FAULT for parameter in self.parameters)

    @property
    def entry_point(self) -> str:
        """For the emulator: `enter_` and the kernel's name, which calls it with arguments from an array of words."""
        words = (f"__builtin_bit_cast({each.c_type}, words[{slot}])" for slot, each in enumerate(self.parameters))
        call = f"{self.name}({', '.join(words).replace(' __restrict__', '')})"
        return f'namespace fuser {{ extern "C" void enter_{self.name}(void** words) {{ {call}; }} }}\n'

    def renamed(self, name: str) -> "Kernel":
        return replace(self, name=name, definition=self.definition.replace(f" {self.name}(", f" {name}("))


def module_source(kernels: Sequence[Kernel]) -> str:
    definitions = "\n".join(kernel.definition for kernel in kernels)
    return f'#include "fuser.cuh"\n\nnamespace fuser {{\n\n{definitions}\n}}  // namespace fuser\n'


@cache
def header_text(name: str) -> str:
    return (INCLUDE / name).read_text(encoding="utf-8")


def write_kernel(launch: Launch, wide_index: bool) -> Kernel:
    strands, overlaps = launch.strands, launch.awaits is not None
    writer = _KernelWriter(wide_index)
    lines = writer.strands(strands, launch.backwards)
    if overlaps:
        lines.insert(0, "await_last_kernel();")
        writer.features.add("launch:overlapped")
    parts = [loops for strand in strands for loops in strand]
    schedule = parts[-1].schedule

    writes = {buffer: how for loops in parts for buffer, how in loops.writes.items()}
    reads = tuple(buffer for buffer in writer.reads if buffer not in writes)
    # With `restrict`, the compiler may move a load of what another thread stored across the wait between.
    awaited = {*(each for each in writes if each in writer.reads), *(launch.awaits or ())}
    parameters = [
        *(_pointer(each, each in reads, each not in awaited) for each in (*reads, *writes)),
        *(Parameter(C_TYPES[each.dtype], name, each) for name, each in writer.arguments.items()),
        *(Parameter("int64", f"size{position}", size) for position, size in enumerate(writer.sizes)),
    ]
    if writer.checks_indices:
        parameters.append(Parameter("Fault*", "fault", Owned.FAULT))

    name = _name(parts, writer, lines)
    cluster = f" FUSER_CLUSTER({schedule.cluster})" * (schedule.cluster > 1)
    bounds = f"{schedule.most_threads}" + f", {schedule.resident}" * (schedule.resident > 1 and len(parts) == 1)
    signature = ",\n".join(f"    {parameter.c_type} {parameter.name}" for parameter in parameters)
    definition = (
        f'extern "C" __global__ void __launch_bounds__({bounds}){cluster} {name}(\n{signature}) {{\n'
        + "".join(f"{line}\n" for line in _indented(lines))
        + "}\n"
    )
    return Kernel(
        name, definition, tuple(parameters), tuple(loops.schedule for loops in parts), writer.grid,
        writer.shared_bytes, reads, tuple(writes), frozenset(writer.features), writer.work, tuple(writes.values()),
        overlaps,
    )  # fmt: skip


def _pointer(buffer: Buffer, const: bool, restrict: bool) -> Parameter:
    return Parameter(f"{'const ' * const}{C_TYPES[buffer.dtype]}*{' __restrict__' * restrict}", buffer.name, buffer)


def _name(parts: Sequence[Loops], writer: "_KernelWriter", lines: Sequence[str]) -> str:
    """Such as inner_max_sum_exp_4821, for whoever reads a profile. The number keeps different kernels apart there."""
    text = "\n".join(lines)
    words: list[str] = [loops.schedule.kind for loops in parts]
    words += [
        _FOLD_NAMES.get(fold.reduction.combiner, "fold")
        for loops in parts
        for each in loops.passes
        for fold in each.folds
    ]
    words += ["scan" for loops in parts for each in loops.passes if each.scan]
    words += ["scatter" for loops in parts for how in loops.writes.values() if how >= Writing.SCATTER]
    called = [op for op in writer.opcodes if cost_of(op).transcendental or op in ("sqrt", "rsqrt")]
    called += ["random"] * (Own.UNIT_INTERVAL in writer.opcodes) + ["indexed"] * writer.checks_indices
    return "_".join([*dict.fromkeys(words), *called[:3], f"{crc32(text.encode()) % 10000:04}"])


_FOLD_NAMES = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _KernelWriter:
    """Writes the statements, and gathers what they need from the caller."""

    def __init__(self, wide_index: bool) -> None:
        self.reads: dict[Buffer, None] = {}
        self.arguments: dict[str, Argument] = {}
        self.sizes: list[int] = []
        self.features: set[str] = set()
        self.opcodes: dict[str, None] = {}
        self.grid = self.shared_bytes = self.work = 0
        self.checks_indices = False
        self._wide_index = wide_index

    def _size(self, value: int) -> str:
        """As an argument, so that the text stays the same for other sizes."""
        self.sizes.append(value)
        return f"size{len(self.sizes) - 1}"

    def strands(self, strands: Sequence[Sequence[Loops]], backwards: bool) -> list[str]:
        lines = [f"unsigned block = {'gridDim.x - 1 - blockIdx.x' if backwards else 'blockIdx.x'};"]
        if backwards:
            self.features.add("launch:backwards")
        for strand in strands:
            grid = strand[0].layout.grid
            self.grid += grid
            if strand is strands[-1]:
                lines += self._strand(strand)
            else:
                blocks = self._size(grid)
                lines += [f"if (block < {blocks}) {{", *_indented([*self._strand(strand), "return;"]), "}"]
                lines.append(f"block -= {blocks};")
                self.features.add("launch:side-by-side")
        return lines

    def _strand(self, strand: Sequence[Loops]) -> list[str]:
        shared = SharedMemory(strand[0].row_bytes)  # a segment that holds rows there has the launch to itself
        parts = [self._part(loops, shared) for loops in strand]
        self.shared_bytes = max(self.shared_bytes, shared.bytes)
        if len(parts) == 1:
            return [*shared.declarations, *parts[0]]
        assert all(loops.layout.grid == 1 for loops in strand), "a segment that runs in turn has several blocks"
        self.features.add("launch:in-turn")
        return [line for part in parts for line in ("__syncthreads();", "{", *_indented(part), "}")][1:]

    def _part(self, loops: Loops, shared: SharedMemory) -> list[str]:
        body, schedule, layout = Body(), loops.schedule, loops.layout
        writer = RowWriter(loops, layout, body, shared) if isinstance(layout, RowLayout) else PartWriter(loops, body)
        writer.write()
        self.work += writer.work
        wide = self._wide_index or body.largest_index > _MAX_NARROW_INDEX
        self.checks_indices |= body.checks_indices
        self.reads.update(body.reads)
        self.opcodes.update(body.opcodes)
        self.arguments.update((each.name, each) for each in body.arguments)
        self.features |= body.features | {
            f"schedule:{schedule.name}",
            f"index:{64 if wide else 32}-bit",
            f"passes:{min(len(loops.passes), 4)}",
            *["store:peeled"] * (isinstance(schedule, Pointwise) and schedule.peeled_for is not None),
            *(
                f"update:{'in-place' if buffer in body.reads else 'apart'}"
                for buffer in loops.writes
                if buffer.position is not None
            ),
        }
        setup = [f"const Index n{position} = {self._size(each.low)};" for position, each in enumerate(body.symbols)]
        setup += (f"const int64 {name} = {self._size(reciprocal(each.value))};" for each, name in body.divisors.items())
        if isinstance(layout, ElementwiseLayout) and layout.schedule.stretches > 1:
            stretches, length = map(self._size, (layout.stretches, layout.grid // layout.stretches))
            setup.append(f"block = block % unsigned({stretches}) * unsigned({length}) + block / unsigned({stretches});")
            self.features.add("launch:interleaved")
        return [f"// {schedule}", f"using Index = {'int64' if wide else 'int'};", *setup, *body.lines]
