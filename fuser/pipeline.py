"""The compiler's passes, in order, for one call.

Program -> primitives -> stages -> segments -> schedules -> loops -> text. `runtime/` then compiles and launches it.
"""

from collections.abc import Callable, Sequence

from fuser.codegen.kernel import write_kernel
from fuser.ir import Program, Type, verify
from fuser.lower.interface import decompose, plan_outputs
from fuser.lower.library import call_for_sums
from fuser.lower.sizes import History, Sizes
from fuser.options import DeviceProfile, Options
from fuser.plan import Plan
from fuser.schedule.heuristics import candidates
from fuser.schedule.launches import pack
from fuser.schedule.segments import Segment, segment
from fuser.schedule.split import split_reductions
from fuser.schedule.stages import choose_stages
from fuser.schedule.steps import Launch, make_steps


def make_plan(
    program: Program,
    arguments: Sequence[object],
    argument_types: Sequence[Type],
    history: History,
    profile: DeviceProfile,
    options: Options,
    on_segments: Callable[[Sequence[Segment]], None],
) -> Plan:
    types = verify(program, argument_types)
    prims = decompose(program, types, arguments, Sizes(history))
    stores, results = plan_outputs(program, types, prims)
    stores = call_for_sums(stores)
    stores, rewrites = split_reductions(stores, profile, options.splits)
    stages, staged = choose_stages(stores, profile)
    segments = segment(stages, staged, profile)
    on_segments(segments)
    schedules = {each: next(candidates(each, staged, profile, options), None) for each in segments}
    launches = pack(schedules, profile)
    steps = make_steps(launches, staged, profile)
    written = (write_kernel(step, options.wide_index) if isinstance(step, Launch) else step for step in steps)
    return Plan(tuple(written), tuple(results), rewrites)
