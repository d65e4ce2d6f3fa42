"""What a schedule is."""

from dataclasses import dataclass
from math import gcd
from typing import Literal

from fuser.lower.index import Expr

WARP = 32
MOST_FITTED_THREADS = 512  # more would leave each too few registers


@dataclass(frozen=True)
class Schedule:
    """How a segment's elements are dealt out to threads.

    Without reductions:
    pointwise: adjacent threads take adjacent vectors, and each takes `steps` of them.
    tiled: the elements are seen as a matrix `width` wide. A thread takes a vector from each of `steps` adjacent rows,
        so that it can load a transposed operand in vectors too. A block's tile is `row_threads` threads wide.

    With reductions, where both are legal with any `row_threads` up to `block`:
    inner: adjacent threads share a row, and vectors run along it.
    outer: adjacent threads sit on adjacent rows, and vectors run across rows.

    A `fitted` inner schedule gives each thread `steps` vectors, and a row as many whole warps as that takes. Where the
    rows' length varies, a row may have part of a warp, and the kernel is told how many threads; so it holds rows of
    many lengths in the same registers.
    """

    kind: Literal["pointwise", "tiled", "inner", "outer"]
    vector: int  # the most elements at once
    block: int
    row_threads: int = 1  # of one block
    steps: int = 1
    unroll: int = 1  # the most turns of a long loop that may be unrolled
    persistent: bool = False  # loaded columns are kept for later passes
    shared: bool = False  # they are kept in shared memory, not in registers
    fitted: bool = False
    branches: bool = False  # each step is skipped if idle, which also keeps the steps' registers apart
    resident: int = 1  # blocks that must fit a multiprocessor at once, which bounds their registers
    cluster: int = 1  # blocks that share a row; more than one needs an inner schedule with one row to a block
    unaligned: bool = False  # vectors are used also where they do not divide an extent, or start off a boundary
    width: Expr | None = (
        None  # of a tiled matrix; else of the runs of elements, or of outer rows, that start new vectors
    )

    def __str__(self) -> str:
        parts = [
            self.kind,
            f"vector {self.vector}{' unaligned' * self.unaligned}",
            "fitted" if self.fitted else f"block {self.block}",
        ]
        if self.kind == "pointwise" or self.fitted:
            parts.append(f"steps {self.steps}")
        elif self.kind == "tiled":
            parts.append(f"tile {self.block // self.row_threads * self.steps} x {self.row_threads * self.vector}")
        else:
            parts.append(f"{self.threads} threads a row")
        parts += [f"cluster {self.cluster}"] * (self.cluster > 1)
        parts += [f"persistent{' in shared memory' * self.shared}"] * self.persistent
        parts += ["idle steps skipped"] * self.branches
        return ", ".join(parts)

    @property
    def reduces(self) -> bool:
        return self.kind in ("inner", "outer")

    @property
    def threads(self) -> int:
        """All that share a row."""
        return self.row_threads * self.cluster

    @property
    def most_threads(self) -> int:
        """In a block of any launch of its kernel."""
        return MOST_FITTED_THREADS if self.fitted else self.block

    def lanes(self, extent: Expr) -> int:
        """The vector width for an extent."""
        return self.vector if self.unaligned and extent.value >= self.vector else gcd(self.vector, extent.content)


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
