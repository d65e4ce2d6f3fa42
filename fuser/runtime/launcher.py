"""Carries out a plan: allocates its buffers, launches its kernels and builds its results."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd.graph import increment_version

from fuser.codegen.kernel import Kernel, Owned
from fuser.ir import DataType
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.graph import Buffer
from fuser.lower.scalars import Argument
from fuser.lower.views import Strided
from fuser.options import DeviceProfile, Options
from fuser.schedule.plan import Plan
from fuser.schedule.torch_steps import TorchStep

Launch = Callable[[Sequence[int | float]], None]  # takes a value for each of the kernel's parameters
Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # takes sizes and strides

_reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


class Backend(Protocol):
    """Its launches and allocations go to the current device, which the caller must have made this one."""

    profile: DeviceProfile
    fault_address: int
    empty: Empty

    def load(self, kernels: Sequence[Kernel], options: Options) -> list[Launch]: ...


class _Allocation(NamedTuple):
    slot: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Step(NamedTuple):
    """One launch or torch call, with all that can be worked out ahead of the call."""

    run: Callable[[list[Any]], None]  # a launch takes its words, and a torch call the slots
    allocations: list[_Allocation]
    words: list[int | float] | None  # a launch's arguments, with holes for the next two
    pointers: list[tuple[int, int]]  # (word, slot)
    scalars: list[tuple[int, int, Callable[[Any], int | float]]]  # (word, slot, how to pass it)
    released: list[int]  # slots that nothing needs afterwards


class Launcher:
    """Keeps a call's tensors in numbered slots: its inputs first, then the buffers that it allocates."""

    def __init__(self, plan: Plan, inputs: int, device: torch.device, backend: Backend, options: Options) -> None:
        self._device, self._empty = device, backend.empty
        self._inputs = inputs
        self._slots: dict[Buffer, int] = {}
        launches = iter(backend.load(plan.kernels, options))
        self._steps = [
            self._launch(step, next(launches), backend.fault_address) if isinstance(step, Kernel) else self._call(step)
            for step in plan.steps
        ]
        self._empties = self._allocations([result.buffer for result in plan.results])
        self._updated = [each.position for step in plan.steps for each in step.writes if each.position is not None]
        self._unfilled = [None] * len(self._slots)

        returned = {result.buffer for result in plan.results}
        last_use = {buffer: number for number, step in enumerate(plan.steps[:-1]) for buffer in step.reads}
        for buffer, number in last_use.items():
            if buffer in self._slots and buffer not in returned and buffer not in plan.steps[-1].reads:
                self._steps[number].released.append(self._slots[buffer])
        self._results = [self._place(result) for result in plan.results]

    def __call__(self, arguments: list[Any]) -> list[torch.Tensor]:
        slots, empty = arguments + self._unfilled, self._empty
        for run, allocations, words, pointers, scalars, released in self._steps:
            for slot, sizes, strides, dtype in allocations:
                slots[slot] = empty(sizes, strides, dtype)
            if words is None:
                run(slots)
            else:
                words = words.copy()
                for word, slot in pointers:
                    words[word] = slots[slot].data_ptr()
                for word, slot, passed in scalars:
                    words[word] = passed(slots[slot])
                run(words)
            for slot in released:
                slots[slot] = None
        for slot in self._updated:
            increment_version(slots[slot])  # so that autograd refuses a tensor that it saved before the update
        for slot, sizes, strides, dtype in self._empties:
            slots[slot] = empty(sizes, strides, dtype)
        return [slots[slot] if view is None else _viewed(slots[slot], view) for slot, view in self._results]

    def _slot(self, buffer: Buffer) -> int:
        return self._slots[buffer] if buffer.position is None else buffer.position

    def _place(self, view: Strided) -> tuple[int, Strided | None]:
        """Its slot; and itself, unless that slot's tensor will do as it is."""
        buffer = view.buffer
        steps = zip(view.sizes, view.strides, buffer.strides, strict=False)
        whole = view.sizes == buffer.sizes and all(size < 2 or mine == its.value for size, mine, its in steps)
        return self._slot(buffer), None if whole and buffer.position is None else view

    def _allocations(self, buffers: Sequence[Buffer]) -> list[_Allocation]:
        """Gives a slot to each buffer that has none."""
        allocations = []
        for buffer in buffers:
            if buffer.position is None and buffer not in self._slots:
                self._slots[buffer] = self._inputs + len(self._slots)
                strides = tuple(stride.value for stride in buffer.strides)
                allocations.append(_Allocation(self._slots[buffer], buffer.sizes, strides, buffer.dtype.torch))
        return allocations

    def _launch(self, kernel: Kernel, launch: Launch, fault_address: int) -> _Step:
        words: list[int | float] = []
        step = _Step(launch, self._allocations(kernel.writes), words, [], [], [])
        for word, parameter in enumerate(kernel.parameters):
            carried = parameter.carries
            words.append(fault_address if carried is Owned.FAULT else carried if type(carried) is int else 0)
            if isinstance(carried, Buffer):
                step.pointers.append((word, self._slot(carried)))
            elif isinstance(carried, Argument):
                step.scalars.append((word, carried.position, _passing(carried)))
        return step

    def _call(self, step: TorchStep) -> _Step:
        empty_operands = self._allocations(step.reads)
        operands = [self._place(operand) for operand in step.operands]
        results = dict(zip(step.results, self._allocations(step.writes), strict=True))

        def run(slots: list[Any]) -> None:
            tensors = [slots[slot] if view is None else _viewed(slots[slot], view) for slot, view in operands]
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                made = step.call.function(*(tensors or [self._device]))
            for number, (slot, sizes, strides, dtype) in results.items():
                tensor = made[number]
                if (tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % VECTOR_BYTES) != (
                    sizes,
                    strides,
                    dtype,
                    0,
                ):
                    tensor = self._empty(sizes, strides, dtype).copy_(tensor)
                slots[slot] = tensor

        return _Step(run, empty_operands, None, [], [], [])


def _passing(argument: Argument) -> Callable[[Any], int | float]:
    if argument.part:
        part = attrgetter(argument.part)
        return lambda number: float(part(complex(number)))
    return float if argument.dtype is DataType.Double else int


def _viewed(tensor: torch.Tensor, view: Strided) -> torch.Tensor:
    if view.buffer.position is None:  # ours alone, so autograd need not know of the view
        ours: torch.Tensor = _reinterpret(tensor, view.sizes, view.strides, view.offset)
        return ours
    base = tensor.detach() if tensor.requires_grad else tensor
    return base.as_strided(view.sizes, view.strides, tensor.storage_offset() + view.offset)
