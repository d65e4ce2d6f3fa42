"""The passes, in the order that they run: big cuts first."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fuzz.minimize.draft import Edit
from fuzz.minimize.passes import graph
from fuzz.minimize.subject import Subject


@dataclass(frozen=True)
class Pass:
    """`edits` lists proposals, boldest first. It may be hopeful: invalid, repeated and no simpler ones cost nothing."""

    edits: Callable[[Subject], Iterator[Edit]]
    frugal_candidates: float = math.inf  # how many of them one sweep may try when attempts are costly

    @property
    def name(self) -> str:
        return self.edits.__name__


PASSES = (
    Pass(graph.drop_calls),
    Pass(graph.drop_unused),
    Pass(graph.drop_outputs),
    Pass(graph.cut_ops),
    Pass(graph.bypass_ops),
    Pass(graph.cut_to_constants, frugal_candidates=0),
)
