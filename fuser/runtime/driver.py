"""Starts kernels through the CUDA driver, in half the time of CuPy's own launch."""

import ctypes
import struct
from functools import cache, lru_cache, partial
from typing import Any

from fuser.codegen.kernel import Kernel
from fuser.runtime.nvrtc import import_cupy
from fuser.runtime.staging import Start

# CUlaunchConfig: the grid, the block, bytes of shared memory, the stream, and an array of attributes.
_CONFIG = struct.Struct("7IPPI0P")
# One CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and after padding, true.
_MAY_OVERLAP = (ctypes.c_int32 * 18)(6, 0, 1)


def can_overlap(architecture: int) -> bool:
    """Drivers before CUDA 12.3 cannot capture such launches in a graph."""
    return architecture >= 90 and import_cupy().cuda.runtime.driverGetVersion() >= 12030


def make_context_current() -> None:
    """A new thread has none until it calls the runtime."""
    cuda = import_cupy().cuda
    if not cuda.driver.ctxGetCurrent():
        cuda.runtime.free(0)


def starter(kernel: Kernel, function: Any, overlapping: bool) -> Start:
    """With `overlapping`, the kernel may start before the writes of the last have landed. `function` is CuPy's."""
    shape = (kernel.grid, 1, 1, kernel.schedule.block, 1, 1, kernel.shared_bytes)
    plain = partial(import_cupy().cuda.driver.launchKernel, function.ptr, *shape)
    start = _overlapping(function.ptr, shape) if overlapping else plain
    start.function = function  # type: ignore[union-attr]  # which keeps its module loaded
    return start


def _overlapping(function: int, shape: tuple[int, ...]) -> Start:
    """CuPy has no binding of the launch that takes attributes."""
    launch, handle, pointer = _driver().cuLaunchKernelEx, ctypes.c_void_p(function), lru_cache(8)(ctypes.c_void_p)
    config = lru_cache(8)(lambda stream: _CONFIG.pack(*shape, stream, ctypes.addressof(_MAY_OVERLAP), 1))

    def start(stream: int, addresses: int, _extra: int) -> None:
        if status := launch(config(stream), handle, pointer(addresses), None):
            raise import_cupy().cuda.driver.CUDADriverError(status)

    return start


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
