"""Carries out a plan: allocates its buffers, launches its kernels and builds its results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.autograd.graph import increment_version

from fuser.codegen.kernel import Kernel, Shared
from fuser.ir import DataType
from fuser.lower.graph import Buffer
from fuser.lower.scalars import Argument
from fuser.options import DeviceProfile, Options
from fuser.schedule.plan import Plan

Launch = Callable[[Sequence[int | float]], None]  # takes a value for each of the kernel's parameters


class Backend(Protocol):
    profile: DeviceProfile
    fault_address: int

    def load(self, kernels: Sequence[Kernel], options: Options) -> list[Launch]: ...


class _Allocation(NamedTuple):
    slot: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Step(NamedTuple):
    """One launch, with all that can be worked out ahead of the call."""

    launch: Launch
    allocations: list[_Allocation]
    words: list[int | float]  # its arguments, with holes for the next two
    pointers: list[tuple[int, int]]  # (word, slot)
    scalars: list[tuple[int, int, type]]  # (word, slot, float or int)
    released: list[int]  # slots that nothing needs afterwards


class Launcher:
    """Keeps a call's tensors in numbered slots: its inputs first, then the buffers that it allocates."""

    def __init__(self, plan: Plan, inputs: int, device: torch.device, backend: Backend, options: Options) -> None:
        self._device = device
        self._inputs = inputs
        self._slots: dict[Buffer, int] = {}
        self._steps = [
            self._step(kernel, launch, backend.fault_address)
            for kernel, launch in zip(plan.kernels, backend.load(plan.kernels, options), strict=True)
        ]
        self._empties = self._allocations([result.buffer for result in plan.results])
        self._updated = [
            each.position for kernel in plan.kernels for each in kernel.writes if each.position is not None
        ]

        returned = {result.buffer for result in plan.results}
        last_use = {buffer: number for number, kernel in enumerate(plan.kernels) for buffer in kernel.reads}
        for buffer, number in last_use.items():
            if buffer in self._slots and buffer not in returned:
                self._steps[number].released.append(self._slots[buffer])
        self._results = []
        for result in plan.results:
            buffer = result.buffer
            whole = buffer.position is None and result.sizes == buffer.sizes
            self._results.append((self._slot(buffer), None if whole else result))

    def __call__(self, arguments: list[Any]) -> list[torch.Tensor]:
        slots = arguments + [None] * len(self._slots)
        for launch, allocations, words, pointers, scalars, released in self._steps:
            for slot, sizes, strides, dtype in allocations:
                slots[slot] = torch.empty_strided(sizes, strides, dtype=dtype, device=self._device)
            words = words.copy()
            for word, slot in pointers:
                words[word] = slots[slot].data_ptr()
            for word, slot, kind in scalars:
                words[word] = kind(slots[slot])
            launch(words)
            for slot in released:
                slots[slot] = None
        for slot in self._updated:
            increment_version(slots[slot])  # so that autograd refuses a tensor that it saved before the update
        for slot, sizes, strides, dtype in self._empties:
            slots[slot] = torch.empty_strided(sizes, strides, dtype=dtype, device=self._device)
        return [
            slots[slot]
            if view is None
            else slots[slot].detach().as_strided(view.sizes, view.strides, slots[slot].storage_offset() + view.offset)
            for slot, view in self._results
        ]

    def _slot(self, buffer: Buffer) -> int:
        return self._slots[buffer] if buffer.position is None else buffer.position

    def _allocations(self, buffers: Sequence[Buffer]) -> list[_Allocation]:
        """Gives a slot to each buffer that has none."""
        allocations = []
        for buffer in buffers:
            if buffer.position is None and buffer not in self._slots:
                self._slots[buffer] = self._inputs + len(self._slots)
                strides = tuple(stride.value for stride in buffer.strides)
                allocations.append(_Allocation(self._slots[buffer], buffer.sizes, strides, buffer.dtype.torch))
        return allocations

    def _step(self, kernel: Kernel, launch: Launch, fault_address: int) -> _Step:
        step = _Step(launch, self._allocations(kernel.writes), [], [], [], [])
        for word, parameter in enumerate(kernel.parameters):
            carried = parameter.carries
            step.words.append(fault_address if carried is Shared.FAULT else carried if type(carried) is int else 0)
            if isinstance(carried, Buffer):
                step.pointers.append((word, self._slot(carried)))
            elif isinstance(carried, Argument):
                step.scalars.append((word, carried.position, float if carried.dtype is DataType.Double else int))
        return step
