"""FUSER_DEBUG: prints what each stage of the compiler made, whenever a call needs a new plan."""

import os
import sys
from collections.abc import Sequence

from fuser.errors import FusionError
from fuser.ir import Program
from fuser.ir.script import repro_script
from fuser.listing import list_segments
from fuser.plan import Plan
from fuser.schedule.members import Segment

_LEVELS = ("0", "1", "2", "3", "4")


class Debug:
    """Each stage is printed as soon as it is made, so that those before a failure show."""

    def __init__(self) -> None:
        level = os.environ.get("FUSER_DEBUG") or "0"
        if level not in _LEVELS:
            raise FusionError(f"FUSER_DEBUG: expected one of {', '.join(_LEVELS)}, got {level!r}")
        self._level = int(level)
        self.shows_segments = self._level >= 4

    def show_program(self, program: Program) -> None:
        if self._level >= 3:
            print(repro_script(program, None), file=sys.stderr)

    def show_segments(self, segments: Sequence[Segment]) -> None:
        if self.shows_segments:
            print(list_segments(segments), file=sys.stderr)

    def show_plan(self, plan: Plan) -> None:
        if self._level >= 1:
            print(plan, file=sys.stderr)
        if self._level >= 2:
            print(*(kernel.definition for kernel in plan.kernels), sep="\n", file=sys.stderr)
