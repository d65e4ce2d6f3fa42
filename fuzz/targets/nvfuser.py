"""nvFuser: the module `nvfuser_direct`, or the older `nvfuser`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

from corpus.case import Case
from corpus.layouts import call_types
from corpus.recipes import make_inputs
from corpus.spelling import NVFUSER_MODULES
from fuser.ir import verify
from fuzz.errors import MissingTargetError
from fuzz.languages.fusion.grammar import Limits
from fuzz.targets.base import COMPILE_SECONDS_AN_OP, Inputs, Prepared, too_new_for
from fuzz.targets.module import ModuleTarget, import_target
from fuzz.targets.nvfuser_limits import (
    LEAST_CAPABILITY,
    STATED,
    may_copy,
    meets_least_integer,
    refuses,
    refuses_call,
    refuses_program,
)
from oracles.failures import Failure


def load(device: str, name: str = "nvfuser") -> "NvFuserTarget":
    for candidate in NVFUSER_MODULES if name == "nvfuser" else [name]:
        if module := import_target(candidate):
            return NvFuserTarget(module, device)
    raise MissingTargetError(
        f"target {name!r} is not installed: install the wheel that matches your torch and CUDA, such as "
        "nvfuser-cu130-torch210 (https://github.com/NVIDIA/Fuser#installation)"
    )


load_direct = partial(load, name="nvfuser_direct")


class NvFuserTarget(ModuleTarget):
    def __init__(self, module: ModuleType, device: str) -> None:
        # A stand-in of the same name has no native extension, and may well run on the CPU.
        if device != "cuda" and any(hasattr(module, extension) for extension in ("_C_DIRECT", "_C")):
            raise MissingTargetError(f"target {module.__name__!r} runs only on a CUDA device, and the device is cpu")
        super().__init__(module, device)
        self.dtypes -= too_new_for(device, LEAST_CAPABILITY)

    def narrow(self, limits: Limits) -> Limits:
        return replace(super().narrow(limits), refuses=refuses)

    def unsupported(self, case: Case) -> str | None:
        program = case.program
        calls = [call_types(program, call) for call in case.calls]
        reasons = [refuses(node, types) for types in (verify(program), *calls) for node in program.nodes]
        reasons += [refuses_call(program, call) for call in case.calls]
        return next(filter(None, reasons), None) or refuses_program(program, calls)

    def prepare(self, case: Case, calls: Sequence[Inputs]) -> Prepared:
        def excuse(failure: Failure) -> str | None:
            program = case.program
            if failure.symptom == "wrong-result: sharing" and may_copy(program, verify(program)):
                return "the target may copy a view of a written value"
            has_gcd = failure.symptom == "wrong-result: values" and any(node.op == "gcd" for node in program.nodes)
            if has_gcd and any(meets_least_integer(program, make_inputs(call, "cpu", program)) for call in case.calls):
                return "a gcd of the least integer has no meaning"
            return None

        extra = COMPILE_SECONDS_AN_OP * len(case.program.nodes)
        return replace(super().prepare(case, calls), extra_seconds=extra, excuse=excuse)

    def stated_limit(self, error: BaseException) -> str | None:
        return next((reason for words, reason in STATED.items() if words in str(error)), None)
