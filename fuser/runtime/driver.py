"""Starts kernels through the CUDA driver: one at a time, in half the time of CuPy's own launch, or as a graph."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

from fuser.codegen.kernel import Kernel
from fuser.errors import ToolchainError
from fuser.runtime.nvrtc import import_cupy, import_driver
from fuser.runtime.staging import Start, word_offsets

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
    config = _shaped(import_driver().CUlaunchConfig(), (1, 1, 1, block, 1, 1, shared_bytes))
    return int(_checked(import_driver().cuOccupancyMaxPotentialClusterSize(function.ptr, config)))


def starter(loaded: Loaded) -> Start:
    plain = partial(import_cupy().cuda.driver.launchKernel, loaded.function.ptr, *loaded.shape)
    start = _overlapping(loaded) if loaded.overlapping else plain
    start.keeps = loaded  # type: ignore[union-attr]
    return start


def _overlapping(loaded: Loaded) -> Start:
    """CuPy has no binding of the launch that takes attributes."""
    driver = import_driver()
    launch, function, attribute = (
        driver.cuLaunchKernelEx,
        driver.CUfunction(loaded.function.ptr),
        driver.CUlaunchAttribute(),
    )
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1

    @lru_cache(8)
    def config(stream: int) -> Any:
        return _shaped(driver.CUlaunchConfig(), loaded.shape, hStream=stream, attrs=[attribute], numAttrs=1)

    def start(stream: int, addresses: int, _extra: int) -> None:
        _checked(launch(config(stream), function, addresses, 0))

    return start


class Graph:
    """Kernels in turn, with the arguments that are staged end to end at `addresses`.

    It is built node by node: while a stream is captured, no other thread may synchronize the device.
    """

    def __init__(self, chain: Sequence[Loaded], addresses: int) -> None:
        driver = import_driver()
        graph = _checked(driver.cuGraphCreate(0))
        last: Any = None
        link = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)  # renamed in CUDA 13
        try:
            for loaded, offset in zip(chain, word_offsets([each.kernel for each in chain]), strict=True):
                settings = driver.CUDA_KERNEL_NODE_PARAMS()
                _shaped(settings, loaded.shape, func=loaded.function.ptr, kernelParams=addresses + offset)
                after: list[Any] = [last] if last and not loaded.overlapping else []
                node = _checked(driver.cuGraphAddKernelNode(graph, after, len(after), settings))
                if last and loaded.overlapping:
                    edge = driver.CUgraphEdgeData()
                    edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                    edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
                    _checked(link(graph, [last], [node], [edge], 1))
                last = node
            ready = _checked(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)
        self.launch = partial(import_cupy().cuda.runtime.graphLaunch, int(ready), 0)  # on the default stream
        # The driver lets a launch in flight finish first. At exit it may be gone already.
        weakref.finalize(self, driver.cuGraphExecDestroy, ready).atexit = False


def _shaped(struct: Any, shape: Sequence[int], **others: object) -> Any:
    names = [f"{part}Dim{axis}" for part in ("grid", "block") for axis in "XYZ"] + ["sharedMemBytes"]
    for name, value in (*zip(names, shape, strict=True), *others.items()):
        setattr(struct, name, value)
    return struct


def _checked(returned: tuple[Any, ...]) -> Any:
    """A call of the driver gives its status, and then its result if it has one."""
    if returned[0]:
        raise import_cupy().cuda.driver.CUDADriverError(int(returned[0]))
    return returned[-1]
