"""The fuser as a target."""

from collections.abc import Sequence

import torch

import fuser
from corpus.case import Case
from fuser.runtime.emulator import check_toolchain
from fuser.runtime.nvrtc import import_cupy
from fuzz.errors import Skip
from fuzz.targets.base import Inputs, Prepared, Target

# In element operations, as `Plan.work` counts them.
_EMULATOR_MAX_WORK = 2 * 10**9
_EMULATOR_WORK_A_SECOND = 2 * 10**6  # far below its real speed, so that a busy machine is no hang either


def load_toolchain(device: str) -> None:
    """At the start, so that a missing one shows at once and no case's time pays for it."""
    if device == "cuda":
        import_cupy()
    else:
        check_toolchain()


class FuserTarget(Target):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        load_toolchain(device)

    def prepare(self, case: Case, calls: Sequence[Inputs]) -> Prepared:
        fd = fuser.FusionDefinition.from_program(case.program)
        plans = [fd.explain(inputs, device=self.device, options=case.options) for inputs in calls]
        emulated_work = sum(plan.work for plan in plans) if self.device == "cpu" else 0
        if emulated_work > _EMULATOR_MAX_WORK:
            raise Skip("too large for the emulator")
        fd.precompile(*calls, device=self.device, options=case.options)

        def run(inputs: Inputs) -> list[torch.Tensor]:
            outputs = fd.execute(inputs, device=self.device, options=case.options)
            fuser.synchronize()
            return outputs

        features = frozenset(feature for plan in plans for feature in plan.features)
        return Prepared(run, features, emulated_work / _EMULATOR_WORK_A_SECOND)

    def is_clean_refusal(self, error: BaseException) -> bool:
        return isinstance(error, fuser.FusionError)
