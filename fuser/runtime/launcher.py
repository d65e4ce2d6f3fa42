"""Carries out a plan, by writing a Python function that allocates its buffers, launches it and builds its results.

A launch takes a few microseconds, so loops over the plan's steps would cost as much again. The function's text holds
only numbers and names of our own.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch.autograd.graph import increment_version

from fuser.codegen.kernel import Kernel, Owned, Parameter
from fuser.errors import FusionError, InternalError
from fuser.ir import DataType
from fuser.ir.arguments import scalar_value, span
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.graph import Buffer
from fuser.lower.scalars import Argument
from fuser.lower.views import Strided
from fuser.options import DeviceProfile, Options
from fuser.plan import Plan
from fuser.runtime.overlap import Overlap
from fuser.runtime.staging import MOST_ARGUMENTS, Staging, Start, word_format
from fuser.schedule.kinds import parts_needed
from fuser.schedule.steps import LibraryStep

Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # takes sizes and strides
_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
Scalars = Mapping[int, tuple[DataType, bool]]  # by position: the dtype, and whether the plan depends on the value

# Intermediates share one allocation up to this size. Further ones have their own, freed after their last use.
_WORKSPACE_BYTES, _WORKSPACE_ALIGNMENT = 32 * 2**20, 256

# A CUDA graph keeps no kernel loaded, and nothing says when one is dropped, so what one has recorded stays for good.
_CAPTURED: set[tuple[Start, ...]] = set()

_guards: Any = torch._C._dynamo.guards


class Processor(Protocol):
    """Its launches and allocations go to the current device, which the caller must have made this one."""

    name: str
    profile: DeviceProfile
    fault_address: int
    empty: Empty
    staging: Staging
    current_stream: Callable[[], int]
    is_capturing: Callable[[], bool]  # whether the current stream is being recorded as a CUDA graph
    launch_errors: tuple[type[Exception], ...]

    def compile(self, plans: Sequence[Sequence[Kernel]]) -> None:
        """Compiles the kernels of these plans together, so that loading each finds them ready."""

    def load(self, kernels: Sequence[Kernel], options: Options) -> list[Start]: ...

    def seconds(self, plan: Plan, call: Callable[[], object], prepare: Callable[[], None]) -> float:
        """How long `call`, which carries out `plan`, keeps the device busy. `prepare` goes before each, untimed."""

    def chain(self, kernels: Sequence[Kernel], starts: Sequence[Start]) -> Start:
        """Starts them all, with their arguments staged end to end."""


class Launcher(Protocol):
    def __call__(self, inputs: Sequence[object], matched: bool = False) -> list[torch.Tensor] | None:
        """The results; or None, with nothing done, if the plan does not suit these inputs and the current device.

        `matched` says that the caller has compared them already. Only their memory is checked then.
        """


def make_launcher(
    plan: Plan,
    arguments: Sequence[Any],
    scalars: Scalars,
    written: Collection[int],
    device: torch.device,
    processor: Processor,
    options: Options,
) -> Launcher:
    """For calls like the one with `arguments`, whose scalars are rounded. The plan updates those at `written`."""
    writer = _Writer(plan, device, processor)
    writer.check_layouts(arguments, scalars)
    writer.check_memory(arguments)
    if written:
        writer.check_overlap(Overlap(arguments, written), arguments)
    writer.run_steps(processor.load(plan.kernels, options))
    source = "def launcher(inputs, matched=False):\n" + "".join(f"    {line}\n" for line in writer.lines)
    exec(compile(source, "<fuser launcher>", "exec"), writer.names)
    launcher: Launcher = writer.names.pop("launcher")  # in no cycle, so its kernels are unloaded with the plan
    return launcher


def _listed(names: Iterable[str]) -> str:
    return f"[{', '.join(names)}]"


class _Writer:
    def __init__(self, plan: Plan, device: torch.device, processor: Processor) -> None:
        self._plan, self._device, self._processor = plan, device, processor
        self._tensors: dict[Buffer, str] = {}  # those that are not inputs
        self._layouts: dict[Buffer, _Layout] = {}  # of those that it allocates
        # An output that is broadcast is allocated so, which saves making a view of it.
        self._returned = {result.buffer: result for result in plan.results if result.buffer.position is None}
        self._in_workspace: dict[Buffer, int] = {}  # at these offsets
        self.lines: list[str] = []
        self.names: dict[str, Any] = {
            "processor": processor,
            "empty": processor.empty,
            "staging": processor.staging,
            "current_stream": processor.current_stream,
            "InternalError": InternalError,
            "increment_version": increment_version,
            "reinterpret": _guards._reinterpret_tensor,
            "view_of_input": _view_of_input,
            "rounded": _rounded,
        }

    def _named(self, stem: str, value: object) -> str:
        name = f"{stem}{len(self.names)}"
        self.names[name] = value
        return name

    def check_layouts(self, arguments: Sequence[Any], scalars: Scalars) -> None:
        tensors = {f"in{at}": each for at, each in enumerate(arguments) if at not in scalars}
        # Dynamo's own check of class, dispatch keys, dtype, device, gradient flag, sizes and strides. It turns down
        # one tensor passed twice, which only costs time.
        guards = _guards.TensorGuards(*tensors.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        tests = [f"not getattr({name}, 'is_nested', True)" for name in tensors]  # on which that check would abort
        tests += [f"{self._named('laid_out_alike', guards.check)}({', '.join(tensors)})"]
        if self._device.type == "cuda":  # torch's public getter takes longer than a launch
            tests.append(f"{self._named('current_gpu', torch._C._cuda_getDevice)}() == {self._device.index}")
        self.lines += [
            f"if len(inputs) != {len(arguments)}: return None",
            f"{_listed(f'in{at}' for at in range(len(arguments)))} = inputs",
            f"if not (matched or {' and '.join(tests)}): return None",
        ]
        for at, (dtype, shapes) in scalars.items():
            name, planned = f"in{at}", self._named("planned", arguments[at])
            ready = f"type({name}) is float" if dtype is DataType.Double else f"{name} is {planned}"
            if type(arguments[at]) is int:
                ready = f"type({name}) is int and {dtype.lowest} <= {name} <= {dtype.highest}"
            convert = f"({name} := rounded({self._named('dtype', dtype)}, {name})) is not None"
            suits = f"({ready} or {convert})" + f" and {name} == {planned}" * shapes
            self.lines.append(f"if not (matched or {suits}): return None")

    def check_memory(self, arguments: Sequence[Any]) -> None:
        """A storage can shrink under a tensor that still looks the same, as sharded parameters do."""
        for at, tensor in enumerate(arguments):
            if not isinstance(tensor, torch.Tensor):
                continue
            name = f"in{at}"
            self.lines.append(f"{name}_at = {name}.data_ptr()")
            if tensor.numel():
                needed = f"({name}.storage_offset() + {span(tensor)}) * {tensor.itemsize}"
                moved = f"not {name}_at or {name}_at % {VECTOR_BYTES} != {tensor.data_ptr() % VECTOR_BYTES}"
                self.lines.append(f"if {moved} or {name}.untyped_storage().nbytes() < {needed}: return None")

    def check_overlap(self, overlap: Overlap, arguments: Sequence[Any]) -> None:
        planned = overlap.at(*(arguments[at].data_ptr() for at in overlap.positions))
        addresses = ", ".join(f"in{at}_at" for at in overlap.positions)
        self.lines.append(f"if {self._named('overlap', overlap.at)}({addresses}) is not {planned}: return None")

    def run_steps(self, starts: Sequence[Start]) -> None:
        steps, kernels, results = self._plan.steps, self._plan.kernels, self._plan.results
        if starts:
            keep = self._named("keep", partial(_CAPTURED.add, tuple(starts)))
            self.lines += ["words, addresses = staging.place", "stream = current_stream()"]
            self.lines.append(f"if stream and processor.is_capturing(): {keep}()")  # the default stream never is
        for_torch = (buffer for step in steps if isinstance(step, LibraryStep) for buffer in step.reads)
        self._allocate_workspace({*self._returned, *for_torch})
        kept = {*self._returned, *self._in_workspace}
        # With nothing to do or to free between its kernels, a plan starts them all at once.
        if (
            len(steps) == len(kernels) > 1
            and all(each in kept or each.position is not None for kernel in kernels for each in kernel.writes)
            and sum(len(kernel.parameters) for kernel in kernels) <= MOST_ARGUMENTS
        ):
            self._launch(kernels, self._processor.chain(kernels, starts))
        else:
            self._run_one_by_one(iter(starts))
        # So that autograd refuses a tensor that it saved before the update.
        updated = {each.position: None for step in steps for each in step.writes if each.position is not None}
        self.lines += (f"increment_version(in{position})" for position in updated)
        self._allocate(result.buffer for result in results)  # the empty ones
        self.lines.append(f"return {_listed(map(self._tensor, results))}")

    def _run_one_by_one(self, starts: Iterator[Start]) -> None:
        steps = self._plan.steps
        last_use = {buffer: step for step in steps for buffer in step.reads if buffer not in self._returned}
        for step in steps:
            if isinstance(step, Kernel):
                self._launch([step], next(starts))
            else:
                self._call_torch(step)
            for buffer in dict.fromkeys(step.reads) if step is not steps[-1] else ():
                if buffer in self._tensors and last_use.get(buffer) is step:
                    self.lines.append(f"del {self._tensors[buffer]}")

    def _allocate_workspace(self, need_tensors: Container[Buffer]) -> None:
        size = 0
        for buffer in dict.fromkeys(buffer for kernel in self._plan.kernels for buffer in kernel.writes):
            end = size + parts_needed(buffer.nbytes, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
            if buffer.position is None and buffer not in need_tensors and end <= _WORKSPACE_BYTES:
                self._in_workspace[buffer], size = size, end
        if size:
            self.lines.append(f"workspace = empty(({size},), (1,), {self._named('dtype', torch.uint8)})")
            self.lines.append("workspace_at = workspace.data_ptr()")

    def _declare(self, buffer: Buffer) -> str:
        return self._tensors.setdefault(buffer, f"buffer{len(self._tensors)}")

    def _allocate(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer.position is None and buffer not in self._tensors and buffer not in self._in_workspace:
                sizes, strides, dtype = _layout(buffer)
                if shown := self._returned.get(buffer):
                    sizes, strides = shown.sizes, shown.strides
                self._layouts[buffer] = sizes, strides, dtype
                self.lines.append(f"{self._declare(buffer)} = empty({sizes}, {strides}, {self._named('dtype', dtype)})")

    def _tensor(self, view: Strided, exact: bool = False) -> str:
        """Unless it is to be `exact`, an axis of size 1 may have any stride."""
        buffer, how = view.buffer, f"{view.sizes}, {view.strides}, {view.offset}"
        if buffer.position is not None:
            whole = view.sizes == buffer.sizes and _steps_alike(view, _layout(buffer)[1])
            return f"in{buffer.position}.detach()" if whole else f"view_of_input(in{buffer.position}, {how})"
        sizes, strides, _ = self._layouts.get(buffer) or _layout(buffer)
        if view.sizes == sizes and _steps_alike(view, strides) and not (exact and view.strides != strides):
            return self._tensors[buffer]
        return f"reinterpret({self._tensors[buffer]}, {how})"  # ours alone, so autograd need not know of the view

    def _launch(self, kernels: Sequence[Kernel], start: Start) -> None:
        self._allocate(buffer for kernel in kernels for buffer in kernel.writes)
        words = (self._word(parameter) for kernel in kernels for parameter in kernel.parameters)
        pack, names = self._named("pack", word_format(*kernels).pack_into), " or ".join(each.name for each in kernels)
        self.lines += [
            f"{pack}(words, 0, {', '.join(words)})",
            f"try: {self._named('start', start)}(stream, addresses, 0)",
            "except processor.launch_errors as error:",
            f"    raise InternalError(f'CUDA error: {{error}}, in {names}', 'run') from None",
        ]

    def _word(self, parameter: Parameter) -> str:
        match carried := parameter.carries:
            case Buffer() if carried in self._in_workspace:
                return f"workspace_at + {self._in_workspace[carried]}"
            case Buffer(position=None):
                return f"{self._tensors[carried]}.data_ptr()"
            case Buffer():
                return f"in{carried.position}_at"
            case Argument():
                number = f"complex(in{carried.position}).{carried.part}" if carried.part else f"in{carried.position}"
                return f"{'float' if carried.dtype is DataType.Double else 'int'}({number})"
            case _:
                return str(self._processor.fault_address if carried is Owned.FAULT else carried)

    def _call_torch(self, step: LibraryStep) -> None:
        self._allocate(step.reads)  # the empty ones
        layouts = {number: _layout(buffer) for number, buffer in step.results.items()}
        call = partial(_call_torch, step.call.function, layouts, self._device, self._processor.empty)
        operands = ", ".join(self._tensor(each, exact=True) for each in step.operands)
        self.lines.append(f"{_listed(map(self._declare, step.writes))} = {self._named('call', call)}({operands})")


def _layout(buffer: Buffer) -> _Layout:
    return buffer.sizes, tuple(stride.value for stride in buffer.strides), buffer.dtype.torch


def _steps_alike(view: Strided, strides: Sequence[int]) -> bool:
    steps = zip(view.sizes, view.strides, strides, strict=True)
    return not view.offset and all(size < 2 or mine == its for size, mine, its in steps)


def _call_torch(
    function: Callable[..., Sequence[torch.Tensor]],
    layouts: Mapping[int, _Layout],
    device: torch.device,
    empty: Empty,
    *operands: torch.Tensor,
) -> list[torch.Tensor]:
    """The results that `layouts` has by number, laid out as it says."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        made = function(*(operands or [device]))
    results = []
    for number, layout in layouts.items():
        tensor = made[number]
        suits = (tensor.shape, tensor.stride(), tensor.dtype) == layout and tensor.data_ptr() % VECTOR_BYTES == 0
        results.append(tensor if suits else empty(*layout).copy_(tensor))
    return results


def _rounded(dtype: DataType, argument: object) -> object:
    try:
        return scalar_value(dtype, argument)
    except FusionError:
        return None


def _view_of_input(tensor: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    base = tensor.detach() if tensor.requires_grad else tensor
    return base.as_strided(sizes, strides, tensor.storage_offset() + offset)
