"""The compiler's passes, in order, for one call.

Program -> primitives -> stages -> segments -> schedules -> loops -> text. `runtime/` then compiles and launches it.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from fuser.codegen.kernel import write_kernel
from fuser.ir import Program, Type, verify
from fuser.lower.interface import decompose, plan_outputs
from fuser.lower.rounding import round_compared_products
from fuser.lower.scatters import lower_scatters
from fuser.lower.sizes import History, Sizes
from fuser.lower.updates import hold_values
from fuser.options import DeviceProfile, Options
from fuser.plan import Plan
from fuser.schedule.grain import Grains
from fuser.schedule.heuristics import worth_timing
from fuser.schedule.launches import pack
from fuser.schedule.members import Segment
from fuser.schedule.review import Review
from fuser.schedule.segments import segment
from fuser.schedule.split import split_reductions
from fuser.schedule.stages import choose_stages
from fuser.schedule.steps import Launch, make_steps


def planner(
    program: Program,
    arguments: Sequence[object],
    argument_types: Sequence[Type],
    overlapping: bool,
    history: History,
    profile: DeviceProfile,
    options: Options,
    on_segments: Callable[[Sequence[Segment]], None],
) -> Callable[[Mapping[int, int]], Plan]:
    """Runs the passes that all of a call's plans share, and returns what runs the rest.

    That takes, by a segment's number, which of its candidate schedules to pick instead of the first.
    `overlapping` says that an input which is updated may share memory with another.
    """
    types = verify(program, argument_types)
    prims = decompose(program, types, arguments, Sizes(history))
    stores, results = plan_outputs(program, types, prims, overlapping)
    stores, scatters = lower_scatters(stores, profile, options)
    grains = Grains(profile)
    stores, splits = split_reductions(stores, grains, profile, options.splits)
    stores = hold_values(round_compared_products(stores, options.rounded_products), overlapping)
    stages, staged = choose_stages(stores, grains, profile, options.inlines, overlapping)
    review = Review(stages, staged, profile, options)
    segments = review.regrouped(segment(stages, staged, profile))
    on_segments(segments)

    def plan_with(picks: Mapping[int, int]) -> Plan:
        schedules = {
            each: next(islice(review.ranked(each), picks.get(number, 0), None), None)
            for number, each in enumerate(segments)
        }
        offered = worth_timing(segments, review.ranked, profile) if options.autotune and not picks else {}
        launches = pack(schedules, profile)
        steps = make_steps(launches, staged, profile)
        written = (write_kernel(step, options.wide_index) if isinstance(step, Launch) else step for step in steps)
        tuned = {"schedule:tuned"} if picks else set()
        return Plan(tuple(written), tuple(results), frozenset(scatters | splits | review.features | tuned), offered)

    return plan_with
