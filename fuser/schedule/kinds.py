"""The kinds of schedule."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import gcd
from typing import ClassVar

from fuser.lower.graph import Buffer
from fuser.lower.index import Expr
from fuser.tuning import ROOMY_BLOCK

WARP = 32
SHARED_WORD = 4  # no slot of shared memory is narrower


@dataclass(frozen=True, kw_only=True)
class Schedule(ABC):
    """How a segment's elements are dealt out to threads."""

    kind: ClassVar[str]
    vector: int  # the most elements at once
    block: int
    unaligned: bool = False  # vectors are used also where they do not divide an extent, or start off a boundary

    def __str__(self) -> str:
        return ", ".join([self.kind, f"vector {self.vector}{' unaligned' * self.unaligned}", *self._details()])

    @abstractmethod
    def _details(self) -> list[str]: ...

    @property
    def name(self) -> str:
        """Among a plan's features."""
        return self.kind

    @property
    def cluster(self) -> int:
        """Blocks that share a row."""
        return 1

    @property
    def resident(self) -> int:
        """Blocks that must fit a multiprocessor at once, which bounds their registers."""
        return 1

    @property
    def most_threads(self) -> int:
        """In a block of any launch of its kernel."""
        return self.block

    @property
    def persistent(self) -> bool:
        """Whether loaded columns are kept for later passes."""
        return False

    @property
    def solitary(self) -> bool:
        """Whether it needs a launch to itself."""
        return False

    def lanes(self, extent: Expr) -> int:
        """The vector width for an extent."""
        return self.vector if self.unaligned and extent.value >= self.vector else gcd(self.vector, extent.content)


@dataclass(frozen=True, kw_only=True)
class Elementwise(Schedule):
    """For segments without reductions."""

    # Blocks take turns among this many equal stretches of the elements, which read the same cache lines.
    stretches: int = 1

    def __str__(self) -> str:
        return super().__str__() + ", interleaved" * (self.stretches > 1)


@dataclass(frozen=True, kw_only=True)
class Pointwise(Elementwise):
    """Adjacent threads take adjacent vectors, and each takes `steps` of them."""

    kind = "pointwise"
    steps: int
    run: Expr | None = None  # vectors start afresh after this many elements
    peeled_for: Buffer | None = None  # they line up with this updated input, and not with dense memory

    def _details(self) -> list[str]:
        return [f"block {self.block}", f"steps {self.steps}", *["peeled for an update"] * bool(self.peeled_for)]


@dataclass(frozen=True, kw_only=True)
class Tiled(Elementwise):
    """Each thread takes a vector from several adjacent rows of a matrix, and so can load its transpose in vectors."""

    kind = "tiled"
    width: Expr  # of the matrix that the elements are seen as
    thread_rows: int
    threads_wide: int  # of a block's tile

    def _details(self) -> list[str]:
        tall = self.block // self.threads_wide * self.thread_rows
        return [f"block {self.block}", f"tile {tall} x {self.threads_wide * self.vector}"]


@dataclass(frozen=True, kw_only=True)
class ByRows(Schedule):
    """For reductions and scans. Each of its kinds is legal with any `row_threads` up to `block`."""

    row_threads: int  # of one block
    unroll: int = 1  # the most turns of a long loop that may be unrolled
    persistent: bool = False

    @property
    def name(self) -> str:
        return self.kind + "-persistent" * self.persistent

    @property
    def threads(self) -> int:
        """All that share a row."""
        return self.row_threads * self.cluster


@dataclass(frozen=True, kw_only=True)
class Inner(ByRows):
    """Adjacent threads share a row, and vectors run along it. In a cluster, each block has one row."""

    kind = "inner"
    shared: bool = False  # a persistent row is kept in shared memory, not in registers
    cluster: int = 1
    resident: int = 1

    def _details(self) -> list[str]:
        more = [f"cluster {self.cluster}"] * (self.cluster > 1)
        more += [f"persistent{' in shared memory' * self.shared}"] * self.persistent
        return [f"block {self.block}", f"{self.threads} threads a row", *more]

    @property
    def solitary(self) -> bool:
        return self.cluster > 1 or self.shared


@dataclass(frozen=True, kw_only=True)
class Fitted(ByRows):
    """An inner schedule that holds `steps` vectors in each thread, and gives a row as many whole warps as that takes.

    Where the rows' length varies, a row may have part of a warp, and the kernel is told how many threads; so it holds
    rows of many lengths in the same registers.
    """

    kind = "inner"
    steps: int
    branches: bool  # each step is skipped if idle, which also keeps the steps' registers apart
    persistent: bool = True
    solitary: bool = True
    most_threads: int = ROOMY_BLOCK  # more would leave each too few registers

    def _details(self) -> list[str]:
        return ["fitted", f"steps {self.steps}", "persistent"] + ["idle steps skipped"] * self.branches


@dataclass(frozen=True, kw_only=True)
class Outer(ByRows):
    """Adjacent threads sit on adjacent rows, and vectors run across rows."""

    kind = "outer"
    run: Expr | None = None  # vectors start afresh after this many rows
    depth: int = 1  # adjacent columns that a thread takes at once, so that it has vectors along the rows too

    def _details(self) -> list[str]:
        more = [f"tile {self.vector} x {self.depth}"] * (self.depth > 1) + ["persistent"] * self.persistent
        return [f"block {self.block}", f"{self.threads} threads a row", *more]


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def power_of_two_below(number: int) -> int:
    return 1 << number.bit_length() - 1


def parts_needed(whole: int, part: int) -> int:
    return -(-whole // part)


def steps_in_registers(extent: Expr, threads: int, chunks: int) -> int:
    """The turns of an unrolled loop over an extent's `chunks`; rounded up if it varies, for fewer variants."""
    steps = parts_needed(chunks, threads)
    return steps if extent.is_constant else power_of_two_above(steps)
