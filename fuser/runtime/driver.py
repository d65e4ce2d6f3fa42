"""Starts kernels through the CUDA driver: one at a time, in half the time of CuPy's own launch, or as a graph."""

import ctypes
import struct
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from fuser.codegen.kernel import Kernel
from fuser.errors import ToolchainError
from fuser.runtime.nvrtc import import_cupy
from fuser.runtime.staging import Start, word_offsets

# CUlaunchConfig: the grid, the block, bytes of shared memory, the stream, and an array of attributes.
_CONFIG = struct.Struct("7IPPI0P")
# One CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and after padding, true.
_MAY_OVERLAP = (ctypes.c_int32 * 18)(6, 0, 1)
# CUDA_KERNEL_NODE_PARAMS_v1: the function, the same shape, the arguments' addresses, and `extra`.
_NODE = struct.Struct("P7IPP")
# CUgraphEdgeData, which says the same of two nodes: from the programmatic port, and of the programmatic type.
_OVERLAPPING_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
# The statuses by which a driver turns down what is newer than it is: an insufficient driver, a call that needs a
# newer one, an invalid image, no binary for the GPU, no compiler of PTX, PTX's version, and compiling turned off.
_TOO_NEW = (35, 36, 200, 209, 221, 222, 223)


class Loaded(NamedTuple):
    kernel: Kernel
    function: Any  # CuPy's, which keeps its module loaded
    overlapping: bool  # whether it may start before the writes of the last kernel have landed

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kernel.grid, 1, 1, self.kernel.schedule.block, 1, 1, self.kernel.shared_bytes


def can_overlap(architecture: int) -> bool:
    """Drivers before CUDA 12.3 cannot have such launches in a graph."""
    return architecture >= 90 and import_cupy().cuda.runtime.driverGetVersion() >= 12030


def make_context_current(index: int) -> None:
    """A new thread has none until it calls the runtime, which by itself would make one on GPU 0."""
    cuda = import_cupy().cuda
    if not cuda.driver.ctxGetCurrent():
        cuda.runtime.setDevice(index)


@contextmanager
def blaming_an_old_driver() -> Iterator[None]:
    cuda = import_cupy().cuda
    try:
        yield
    except (cuda.driver.CUDADriverError, cuda.runtime.CUDARuntimeError) as error:
        if error.status not in _TOO_NEW:
            raise
        driver, compiler = cuda.runtime.driverGetVersion(), cuda.nvrtc.getVersion()
        raise ToolchainError(
            f"The NVIDIA driver, which is for CUDA {driver // 1000}.{driver % 1000 // 10}, cannot run the code "
            f"of NVRTC {compiler[0]}.{compiler[1]} ({error}). Update it, or install CuPy and NVRTC for its version."
        ) from None


def largest_cluster(function: Any, block: int, shared_bytes: int) -> int:
    """How many such blocks can start together. A slice of a GPU, as under MIG, has room for fewer than the whole."""
    size, config = ctypes.c_int(), _CONFIG.pack(1, 1, 1, block, 1, 1, shared_bytes, 0, 0, 0)
    _check(_driver().cuOccupancyMaxPotentialClusterSize(byref(size), c_void_p(function.ptr), config))
    return size.value


def starter(loaded: Loaded) -> Start:
    plain = partial(import_cupy().cuda.driver.launchKernel, loaded.function.ptr, *loaded.shape)
    start = _overlapping(loaded) if loaded.overlapping else plain
    start.keeps = loaded  # type: ignore[union-attr]
    return start


def _overlapping(loaded: Loaded) -> Start:
    """CuPy has no binding of the launch that takes attributes."""
    launch, function, pointer = _driver().cuLaunchKernelEx, c_void_p(loaded.function.ptr), lru_cache(8)(c_void_p)
    config = lru_cache(8)(lambda stream: _CONFIG.pack(*loaded.shape, stream, ctypes.addressof(_MAY_OVERLAP), 1))

    def start(stream: int, addresses: int, _extra: int) -> None:
        _check(launch(config(stream), function, pointer(addresses), None))

    return start


class Graph:
    """Kernels in turn, with the arguments that are staged end to end at `addresses`.

    It is built node by node: while a stream is captured, no other thread may synchronize the device.
    """

    def __init__(self, chain: Sequence[Loaded], addresses: int) -> None:
        driver, graph, ready = _driver(), c_void_p(), c_void_p()
        _check(driver.cuGraphCreate(byref(graph), 0))
        try:
            last = None
            for loaded, offset in zip(chain, word_offsets([each.kernel for each in chain]), strict=True):
                node, settings = c_void_p(), _NODE.pack(loaded.function.ptr, *loaded.shape, addresses + offset, 0)
                after = byref(last) if last and not loaded.overlapping else None
                _check(driver.cuGraphAddKernelNode(byref(node), graph, after, c_size_t(after is not None), settings))
                if last and loaded.overlapping:
                    ends = byref(last), byref(node)
                    _check(driver.cuGraphAddDependencies_v2(graph, *ends, _OVERLAPPING_EDGE, c_size_t(1)))
                last = node
            _check(driver.cuGraphInstantiateWithFlags(byref(ready), graph, ctypes.c_ulonglong(0)))
        finally:
            driver.cuGraphDestroy(graph)
        self.launch = partial(import_cupy().cuda.runtime.graphLaunch, ready.value, 0)  # on the default stream
        # The driver lets a launch in flight finish first. At exit it may be gone already.
        weakref.finalize(self, driver.cuGraphExecDestroy, ready).atexit = False


def _check(status: int) -> None:
    if status:
        raise import_cupy().cuda.driver.CUDADriverError(status)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
