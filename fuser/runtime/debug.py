"""FUSER_DEBUG: prints what each stage of the compiler made, whenever a call needs a new plan."""

import os
import sys

from fuser.errors import FusionError
from fuser.frontend.script import repro_script
from fuser.ir import Program
from fuser.schedule.plan import Plan

_LEVELS = ("0", "1", "2", "3")


def show_plan(program: Program, plan: Plan) -> None:
    """Level 1 shows the plan, 2 also the kernels' source, and 3 also the program."""
    level = os.environ.get("FUSER_DEBUG") or "0"
    if level not in _LEVELS:
        raise FusionError(f"FUSER_DEBUG: expected one of {', '.join(_LEVELS)}, got {level!r}")
    if level >= "3":
        print(repro_script(program, None), file=sys.stderr)
    if level >= "1":
        print(plan, file=sys.stderr)
    if level >= "2":
        print(*(kernel.definition for kernel in plan.kernels), sep="\n", file=sys.stderr)
