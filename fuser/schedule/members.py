"""What a segment is made of.

A segment has rows, and each of its stages has some number of columns in every row. A stage may read another of
the same segment only at the very element that the other computes there: for a reduction, that is the row's own.
A segment may also fold down its columns, a band of rows at a time; those totals are for later kernels only.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from fuser.lower.evaluate import Evaluator
from fuser.lower.graph import Prim, Reduce, Scan
from fuser.lower.index import ZERO, Expr, Index
from fuser.lower.predicate import Predicate
from fuser.lower.scalars import Scalar
from fuser.schedule.stages import Stage

Locate = Callable[[Expr, Expr], Index]


@dataclass(eq=False)
class Member:
    """A stage placed in a segment."""

    stage: Stage
    columns: Expr
    locate: Locate  # (row, column) -> the index that it computes; for a reduction, the operand's index
    reads: list[Member] = field(default_factory=list)  # members whose values it takes without going through memory
    down_columns: bool = False  # whether it folds bands of rows, rather than each row

    def element(self, evaluator: Evaluator, row: Expr, column: Expr, predicate: Predicate) -> Scalar:
        """The value that it stores there; for a reduction, the one that it folds in."""
        prim, index = self.stage.prim, self.locate(row, column)
        if isinstance(prim, Reduce):
            return evaluator.element(prim.operands[0], index, predicate)
        return evaluator.compute(prim, index, predicate)

    def result_index(self, row: Expr, column: Expr) -> Index:
        if reduction := self.stage.reduction:
            return tuple(at for dim, at in enumerate(self.locate(row, ZERO)) if dim not in reduction.dims)
        return self.locate(row, column)


@dataclass(eq=False)
class Segment:
    """A pointwise segment has one row."""

    rows: Expr
    members: dict[Stage, Member]

    @property
    def reductions(self) -> list[Member]:
        return [member for member in self.members.values() if member.stage.reduction and not member.down_columns]

    @property
    def first(self) -> Stage:
        return next(iter(self.members))

    @property
    def largest(self) -> int:
        """The most elements that one of its stages works out."""
        return max(stage.count for stage in self.members)

    @property
    def scans(self) -> bool:
        return isinstance(self.first.prim, Scan)

    @property
    def _banded(self) -> Prim | None:
        return next((member.stage.prim for member in self.members.values() if member.down_columns), None)

    @property
    def band(self) -> Expr | None:
        """The rows that one group of threads takes in turn, if the segment folds down its columns."""
        return self._banded.operands[0].shape[1] if self._banded else None

    @property
    def bands(self) -> Expr | None:
        return self._banded.shape[0] if self._banded else None

    @cached_property
    def size(self) -> int:
        """About how many primitives it works out. What stages share is worked out again in some passes, not in all."""
        each = [stage.inlined for stage in self.members]
        return max(len(frozenset[Prim]().union(*each)), sum(map(len, each)) // 2)

    @property
    def buffers(self) -> int:
        """At most how many it reads and writes."""
        return len(self.leaves) + len(self.members)

    @property
    def leaves(self) -> frozenset[Prim]:
        return frozenset[Prim]().union(*(stage.leaves for stage in self.members))
