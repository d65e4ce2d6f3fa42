"""Runs a plan's kernels on a GPU through CuPy, on torch's memory and torch's current stream."""

import atexit
import ctypes
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch

from fuser.codegen.kernel import Kernel, module_source
from fuser.errors import BadIndexError, InternalError
from fuser.options import DeviceProfile, Options
from fuser.runtime.cache import KernelCache
from fuser.runtime.faults import Fault
from fuser.runtime.launcher import Launch
from fuser.runtime.nvrtc import compile_cubin, import_cupy


class _Stream(NamedTuple):
    """All that CuPy asks of a stream. Its own class, like torch's, takes microseconds to make."""

    ptr: int


class Gpu:
    """The backend for one device."""

    def __init__(self, index: int) -> None:
        self.index = index
        properties = torch.cuda.get_device_properties(index)
        self.profile = DeviceProfile(multiprocessors=properties.multi_processor_count)
        self._architecture = 10 * properties.major + properties.minor
        self._functions = KernelCache(self._compile)
        # Pinned memory has one address for the host and the device, so looking at it costs no synchronization.
        self._fault_memory = torch.zeros(ctypes.sizeof(Fault), dtype=torch.uint8, device="cpu", pin_memory=True)
        self.fault_address = self._fault_memory.data_ptr()
        self.fault = Fault.from_address(self.fault_address)
        self._checks_indices = False
        atexit.register(self._report_at_exit)

    def load(self, kernels: Sequence[Kernel], options: Options) -> list[Launch]:
        self._checks_indices |= any("index:checked" in kernel.features for kernel in kernels)
        return list(map(self._launch, kernels, self._functions.get_all(kernels)))

    def _compile(self, kernels: list[Kernel]) -> list[Any]:
        cubin = compile_cubin(module_source(kernels), self._architecture)
        cupy = import_cupy()
        module = cupy.cuda.function.Module()  # each function keeps it loaded
        with cupy.cuda.Device(self.index):
            module.load(cubin)
            return [module.get_function(kernel.name) for kernel in kernels]

    def _launch(self, kernel: Kernel, function: Any) -> Launch:
        index, grid, block, shared_bytes = self.index, (kernel.grid,), (kernel.schedule.block,), kernel.shared_bytes
        driver_error = import_cupy().cuda.driver.CUDADriverError

        def launch(arguments: Sequence[int | float]) -> None:
            # torch's public getters for these two take longer than the launch itself.
            with nullcontext() if torch._C._cuda_getDevice() == index else torch.cuda.device(index):
                try:
                    function(grid, block, arguments, shared_bytes, _Stream(torch._C._cuda_getCurrentRawStream(index)))
                except driver_error as error:
                    raise InternalError(f"CUDA error: {error}, in {kernel.name}", "run") from None

        return launch

    def raise_fault(self) -> None:
        """Raises the bad index that some earlier kernel has reported, if any has."""
        if self.fault.complete:
            # Kernels still running may meet more bad indices, which would be blamed on a later call.
            torch.cuda.synchronize(self.index)
            raise self.fault.take(f" (in an earlier call on cuda:{self.index}, whose outputs are wrong)")

    def _report_at_exit(self) -> None:
        if self._checks_indices:
            with suppress(RuntimeError):  # a context that is already broken has made its own noise
                torch.cuda.synchronize(self.index)
            if self.fault.complete:
                print(f"fuser.{BadIndexError.__name__}: {self.fault.take(' (never raised)')}", file=sys.stderr)
