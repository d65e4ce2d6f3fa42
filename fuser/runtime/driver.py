"""Launches a kernel through the CUDA driver, in half the time of CuPy's own launch."""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from fuser.codegen.kernel import Kernel
from fuser.errors import InternalError
from fuser.runtime.launcher import Launch
from fuser.runtime.nvrtc import import_cupy

_WORD = 8
_MOST_ARGUMENTS = 4096  # all that a launch can pass
# CUlaunchConfig: the grid, the block, bytes of shared memory, the stream, and an array of attributes.
_CONFIG = struct.Struct("7IPPI")
# One CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and after padding, true.
_MAY_OVERLAP = (ctypes.c_int32 * 18)(6, 0, 1)


class _Staging(threading.local):
    """Where a launch's arguments lie while the driver reads them. Each thread has its own, so none needs a lock."""

    def __init__(self) -> None:
        words = (ctypes.c_int64 * _MOST_ARGUMENTS)()
        start = ctypes.addressof(words)
        self.addresses = (ctypes.c_int64 * _MOST_ARGUMENTS)(*range(start, start + ctypes.sizeof(words), _WORD))
        self.arguments = words, ctypes.addressof(self.addresses)
        self.config = ctypes.create_string_buffer(_CONFIG.size + _WORD)


_STAGING = _Staging()


def can_overlap(architecture: int) -> bool:
    """Drivers before CUDA 12.3 cannot capture such launches in a graph."""
    return architecture >= 90 and import_cupy().cuda.runtime.driverGetVersion() >= 12030


def launch_for(kernel: Kernel, function: Any, gpu: int, overlapping: bool) -> Launch:
    """`function` is CuPy's, and keeps its module loaded for as long as the result lives."""
    cuda = import_cupy().cuda
    pack = struct.Struct("".join("d" if each.c_type == "double" else "q" for each in kernel.parameters)).pack_into
    shape = (kernel.grid, 1, 1, kernel.schedule.block, 1, 1, kernel.shared_bytes)
    start = (
        _overlapping(function.ptr, shape) if overlapping else partial(cuda.driver.launchKernel, function.ptr, *shape)
    )
    current_stream = torch._C._cuda_getCurrentRawStream

    def launch(*arguments: int | float, _loaded: object = function) -> None:
        words, addresses = _STAGING.arguments
        pack(words, 0, *arguments)
        try:
            start(current_stream(gpu), addresses, 0)
        except cuda.driver.CUDADriverError:
            try:
                cuda.runtime.free(0)  # a new thread has no context until it calls the runtime
                start(current_stream(gpu), addresses, 0)
            except (cuda.driver.CUDADriverError, cuda.runtime.CUDARuntimeError) as error:
                raise InternalError(f"CUDA error: {error}, in {kernel.name}", "run") from None

    return launch


def _overlapping(function: int, shape: tuple[int, ...]) -> Callable[[int, int, int], None]:
    """Like CuPy's `launchKernel`, which cannot ask that a kernel start before the last one's writes have landed."""
    launch_with_config, handle = _driver().cuLaunchKernelEx, ctypes.c_void_p(function)
    attributes = ctypes.addressof(_MAY_OVERLAP)

    def start(stream: int, _addresses: int, _extra: int) -> None:
        config = _STAGING.config
        _CONFIG.pack_into(config, 0, *shape, stream, attributes, 1)
        if status := launch_with_config(config, handle, _STAGING.addresses, None):
            raise import_cupy().cuda.driver.CUDADriverError(status)

    return start


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
