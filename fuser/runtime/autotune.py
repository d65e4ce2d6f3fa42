"""Times the schedules that the heuristics offer for a plan, and remembers which won."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import cast

import torch

from fuser import tuning
from fuser.ir.arguments import span
from fuser.lower.access import VECTOR_BYTES
from fuser.plan import Plan
from fuser.runtime.disk_cache import cached
from fuser.runtime.launcher import Launcher, Processor

Picks = Mapping[int, int]  # the number of a candidate, by that of its segment


def tuned(
    plan_with: Callable[[Picks], Plan],
    launcher_for: Callable[[Plan, list[object]], Launcher],
    arguments: Sequence[object],
    written: Collection[int],
    processor: Processor,
) -> Plan:
    """The fastest plan found. The inputs at `written` are left as they are, and so are torch's generators."""
    default = plan_with({})

    def search() -> bytes:
        scratch = [_twin(each) if at in written else each for at, each in enumerate(arguments)]

        def restore() -> None:
            """Or a position that each call advances would run out of its table."""
            for at in written:
                cast(torch.Tensor, scratch[at]).copy_(cast(torch.Tensor, arguments[at]).detach())

        def seconds(plan: Plan) -> float:
            return processor.seconds(plan, partial(launcher_for(plan, scratch), scratch, True), restore)

        on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        with torch.random.fork_rng([torch.cuda.current_device()] if on_gpu else []):
            return json.dumps(_best(default, plan_with, seconds, processor)).encode()

    steps = (f"{kernel.grid} {kernel.definition}" for kernel in default.kernels)
    picks = json.loads(cached(["autotune", processor.name, str(default), repr(default.candidates), *steps], search))
    return plan_with({int(segment): pick for segment, pick in picks.items()}) if picks else default


def _best(
    default: Plan, plan_with: Callable[[Picks], Plan], seconds: Callable[[Plan], float], processor: Processor
) -> Picks:
    """One segment at a time, as each hardly changes what another takes; the largest first, while the budget lasts."""
    picks: Picks = {}
    best, compiled = default, {kernel.definition for kernel in default.kernels}
    budget = sum(map(len, compiled)) + tuning.TUNED_CHARACTERS
    for segment, schedules in default.candidates.items():
        rivals = [{**picks, segment: pick} for pick in range(1, len(schedules))]
        plans = list(map(plan_with, rivals))
        processor.compile([plan.kernels for plan in plans])
        to_beat = seconds(best) * tuning.WORTH_SWITCHING
        for rival, plan in zip(rivals, plans, strict=True):
            if (taken := seconds(plan)) < to_beat:
                picks, best, to_beat = rival, plan, taken
        # Segments that share a launch share its kernel, so each candidate compiles all of them again.
        compiled |= {kernel.definition for plan in plans for kernel in plan.kernels}
        if sum(map(len, compiled)) > budget:
            break
    return picks


def _twin(tensor: object) -> torch.Tensor:
    """Other memory with the same strides and alignment."""
    assert isinstance(tensor, torch.Tensor)
    lead = tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize
    memory = torch.empty(lead + span(tensor), dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride(), lead)
