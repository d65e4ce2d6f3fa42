"""What a caller may impose on the compiler. No option changes what a program computes."""

from dataclasses import dataclass
from typing import Literal

from fuser.errors import FusionError
from fuser.tuning import LARGE_FOR_GRAIN


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise FusionError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")


def _check_positive(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise FusionError(f"{name}: expected a positive integer, got {value!r}")


BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)
ROW_THREADS = (1, 2, 4, 8, 16, *BLOCK_SIZES)
VECTOR_WIDTHS = (1, 2, 4, 8)
CLUSTER_SIZES = (1, 2, 4, 8)
STEP_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """What the heuristics know of a device; an H100 by default.

    A tiny made-up one sends small tensors down the paths that large ones take on real hardware.
    """

    multiprocessors: int = 132
    max_block: int = 1024
    # The registers in which one thread may hold a row between passes; an element takes at least one.
    row_registers: int = 64
    # The longest row that one block works through alone while other multiprocessors have nothing to do.
    block_elements: int = 65536
    # Blocks that can share a row. Before compute capability 9.0, there are no clusters.
    max_cluster: int = 8
    # The shared memory in which one block may hold rows.
    shared_bytes: int = 192 * 1024
    # The last-level cache.
    cache_bytes: int = 50 * 2**20

    @property
    def band_registers(self) -> int:
        """Columns for which one thread may keep running totals."""
        return max(self.row_registers // 4, VECTOR_WIDTHS[-1])

    def is_large(self, elements: int) -> bool:
        """Whether it matters in which order that many are read."""
        return LARGE_FOR_GRAIN * elements >= self.multiprocessors * self.block_elements

    def __post_init__(self) -> None:
        check_choice("max_block", self.max_block, BLOCK_SIZES)
        check_choice("max_cluster", self.max_cluster, CLUSTER_SIZES)
        for name in ("multiprocessors", "row_registers", "block_elements", "shared_bytes", "cache_bytes"):
            _check_positive(name, getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class Options:
    """Forced scheduling choices; None leaves one to the heuristics.

    Every combination is valid for every program: where a kernel cannot take a value, it takes the nearest
    legal one.
    """

    profile: DeviceProfile | None = None
    vector: int | None = None  # elements that a thread loads and stores at once
    block: int | None = None  # threads in a block
    steps: int | None = None  # vectors that a thread of a pointwise, tiled or fitted kernel handles
    reduction: Literal["inner", "outer"] | None = None  # whether adjacent threads share a row or sit on adjacent rows
    row_threads: int | None = None  # threads that share a row
    persistent: bool | None = None  # whether rows are held between passes
    shared: bool | None = None  # whether they are held in shared memory, rather than in registers
    fitted: bool | None = None  # whether a row held in registers gets just the threads it needs
    cluster: int | None = None  # blocks that share a row
    tiled: bool | None = None  # whether a kernel whose operands lie in different orders works in tiles
    interleaved: bool | None = None  # whether blocks that read the same cache lines are started together
    unaligned: bool | None = None  # whether vectors are used also where they do not line up with memory
    splits: int | None = None  # pieces that each reduction is cut into, and then reduced again
    inline: bool | None = None  # whether short reductions and scatters are written out as expressions
    atomic_sums: bool = False  # scatters add floats in any order, so the last bits may differ from call to call
    rounded_products: bool = False  # no real `mul` is fused into an addition, even where nothing here compares it
    autotune: bool = False  # times the schedules that are not forced, and keeps the best in the disk cache
    wide_index: bool = False  # 64-bit index arithmetic, even where 32 bits would do
    reverse: bool = False  # the emulator runs threads and blocks last to first, to expose races

    @property
    def inlines(self) -> bool:
        """Unless it is forced, not where a choice for reductions is, which would then have nothing to apply to."""
        for_rows = (
            self.reduction,
            self.row_threads,
            self.persistent,
            self.shared,
            self.fitted,
            self.cluster,
            self.splits,
        )
        return all(each is None for each in for_rows) if self.inline is None else self.inline

    @property
    def forces_a_kind(self) -> bool:
        """Whether a forced choice is one that only some kinds of schedule have."""
        of_some = (self.steps, self.reduction, self.persistent, self.shared, self.fitted, self.cluster, self.tiled)
        return any(each is not None for each in of_some)

    def __post_init__(self) -> None:
        if self.profile is not None and not isinstance(self.profile, DeviceProfile):
            raise FusionError(f"profile: expected a DeviceProfile, got {self.profile!r}")
        check_choice("vector", self.vector, (None, *VECTOR_WIDTHS))
        check_choice("block", self.block, (None, *BLOCK_SIZES))
        check_choice("steps", self.steps, (None, *STEP_COUNTS))
        check_choice("reduction", self.reduction, (None, "inner", "outer"))
        check_choice("row_threads", self.row_threads, (None, *ROW_THREADS))
        check_choice("cluster", self.cluster, (None, *CLUSTER_SIZES))
        for name in ("persistent", "shared", "fitted", "tiled", "interleaved", "unaligned", "inline"):
            check_choice(name, getattr(self, name), (None, False, True))
        for name in ("atomic_sums", "rounded_products", "autotune", "wide_index", "reverse"):
            check_choice(name, getattr(self, name), (False, True))
        if self.splits is not None:
            _check_positive("splits", self.splits)
