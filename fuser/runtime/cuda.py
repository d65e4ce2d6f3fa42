"""Runs a plan's kernels on a GPU through CuPy, on torch's memory and torch's current stream."""

import atexit
import ctypes
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fuser.codegen.kernel import Kernel, module_source
from fuser.errors import BadIndexError, InternalError
from fuser.options import DeviceProfile, Options
from fuser.runtime.cache import RecentCache
from fuser.runtime.faults import Fault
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
        self._modules = RecentCache[Any](512)
        # Pinned memory has one address for the host and the device, so looking at it costs no synchronization.
        self._fault_memory = torch.zeros(ctypes.sizeof(Fault), dtype=torch.uint8, device="cpu", pin_memory=True)
        self.fault_address = self._fault_memory.data_ptr()
        self.fault = Fault.from_address(self.fault_address)
        self.checks_indices = False
        atexit.register(self._report_at_exit)

    def load(self, kernels: Sequence[Kernel], options: Options) -> "GpuModule":
        source = module_source(kernels)
        self.checks_indices |= any("index:checked" in kernel.features for kernel in kernels)
        return GpuModule(self, self._modules.get(source, lambda: self._compile(source)), kernels)

    def _compile(self, source: str) -> Any:
        cubin = compile_cubin(source, self._architecture)
        cupy = import_cupy()
        module = cupy.cuda.function.Module()
        with cupy.cuda.Device(self.index):
            module.load(cubin)
        return module

    def raise_fault(self) -> None:
        """Raises the bad index that some earlier kernel has reported, if any has."""
        if self.fault.complete:
            # Kernels still running may meet more bad indices, which would be blamed on a later call.
            torch.cuda.synchronize(self.index)
            raise self.fault.take(f" (in an earlier call on cuda:{self.index}, whose outputs are wrong)")

    def _report_at_exit(self) -> None:
        if self.checks_indices:
            with suppress(RuntimeError):  # a context that is already broken has made its own noise
                torch.cuda.synchronize(self.index)
            if self.fault.complete:
                print(f"fuser.{BadIndexError.__name__}: {self.fault.take(' (never raised)')}", file=sys.stderr)


class GpuModule:
    def __init__(self, gpu: Gpu, module: Any, kernels: Sequence[Kernel]) -> None:
        self._index = gpu.index
        self._names = [kernel.name for kernel in kernels]
        self._driver_error = import_cupy().cuda.driver.CUDADriverError
        with torch.cuda.device(self._index):
            self._launches = [
                (module.get_function(kernel.name), (kernel.grid,), (kernel.schedule.block,), kernel.shared_bytes)
                for kernel in kernels
            ]

    def launch(self, number: int, arguments: Sequence[int | float]) -> None:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self.launch(number, arguments)
        function, grid, block, shared_bytes = self._launches[number]
        try:
            function(grid, block, arguments, shared_bytes, _Stream(torch._C._cuda_getCurrentRawStream(self._index)))
        except self._driver_error as error:
            raise InternalError(f"CUDA error: {error}, in {self._names[number]}", "run") from None
