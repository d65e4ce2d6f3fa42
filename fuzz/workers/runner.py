"""Runs one case on a target, in this process, and says what came of it and whose fault that is."""

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

import oracles
from corpus.recipes import RecipeError
from fuser import FusionError, ToolchainError
from fuzz.errors import Skip
from fuzz.languages import Case, language_of
from fuzz.targets.base import Inputs, Prepared, Target
from fuzz.workers import sharing
from fuzz.workers.race import Race
from oracles.failures import Failure, classify_exception, wrong_result

OUT_OF_MEMORY = "out of memory"
_LAST_STAGE = "backend"
_OUT_OF_MEMORY_TEXT = re.compile(
    r"CUDA(?: error:)? out of memory|_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation"
    r"|std::bad_alloc|can(?:no|')t allocate memory|\[CUDA\]: out of memory"
    # A compiler that the target runs is the largest process, and so the first that the kernel kills.
    r"|Killed signal terminated program|out of memory allocating|LLVM ERROR: out of memory",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Outcome:
    """What came of a case. It passed if the first four are None; at most one of them is set."""

    failure: Failure | None = None  # the target's fault
    skipped: str | None = None  # why it could not be tried
    invalid: str | None = None  # why the case is no valid program with valid inputs
    fault: str | None = None  # the traceback of a bug in fusefuzz itself, the oracle included
    decided: float | None = None  # the share of output elements that the oracle could pin down
    excused: bool = False  # it was skipped only after it had run, and shown no fault of the target
    unconfirmed: Failure | None = None  # a failure of the first try that did not recur in a fresh worker

    @property
    def passed(self) -> bool:
        return (self.failure, self.skipped, self.invalid, self.fault) == (None, None, None, None)


class Watcher:
    """Hears how a case is going, so that it is known what was running should this process die."""

    def target_running(self, running: bool) -> None:
        pass

    def eager_running(self, running: bool) -> None:
        """On a timed case, where it may take very long."""

    def printed(self, repro: str) -> None:
        pass

    def prepared(self, prepared: Prepared) -> None:
        pass


class _Timer(Watcher):
    """For a second run of a case, whose time counts and whose plan does not."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def target_running(self, running: bool) -> None:
        self._watcher.target_running(running)

    def eager_running(self, running: bool) -> None:
        self._watcher.eager_running(running)


class _Ended(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def says_out_of_memory(text: str) -> bool:
    return _OUT_OF_MEMORY_TEXT.search(text) is not None


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or says_out_of_memory(str(error))


def _unsupported(what: str) -> Skip:
    return Skip(f"the target does not support {what}")


@contextmanager
def _convolutions_in_float32() -> Iterator[None]:
    """By default cuDNN may use TF32, and whether it does depends even on where an operand lies.

    Inductor reads the older flag, which raises unless both of the newer settings agree with it. Its public setter
    raises once a target has frozen torch's flags.
    """
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restored:
        if cudnn.conv.fp32_precision == "tf32":
            for op in (cudnn.conv, cudnn.rnn):
                restored.callback(setattr, op, "fp32_precision", op.fp32_precision)
            restored.callback(torch._C._set_cudnn_allow_tf32, True)
            torch._C._set_cudnn_allow_tf32(False)
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


def run_case(target: Target, case: Case, *, expects_error: bool = False, watcher: Watcher | None = None) -> Outcome:
    """With `expects_error`, the case passes only if the target refuses it cleanly. Raises only ToolchainError.

    Where the target has stages, the first that fails alike owns the failure, and its name ends the symptom.
    """
    watcher = watcher or Watcher()
    outcome = _run(target, case, expects_error, watcher)
    failure = outcome.failure
    if failure is None or failure.kind in ("device-fault", "slow") or (stages := target.earlier_stages(case)) is None:
        return outcome

    def fails_alike(stage: Target) -> bool:
        earlier = failure if stage is target else _run(stage, case, expects_error, _Timer(watcher)).failure
        if earlier is None or earlier.symptom == failure.symptom:
            return earlier is not None
        return (mended := stage.working_round(earlier)) is not None and fails_alike(mended)

    owner = next((name for name, stage in stages.items() if fails_alike(stage)), _LAST_STAGE)
    return Outcome(failure=replace(failure, symptom=f"{failure.symptom} [{owner}]"))


def _run(target: Target, case: Case, expects_error: bool, watcher: Watcher) -> Outcome:

    @contextmanager
    def targets_turn() -> Iterator[None]:
        watcher.target_running(True)
        try:
            yield
            if target.device == "cuda":
                torch.cuda.synchronize()  # or the oracle would be the one to meet a kernel's fault
        except (Skip, ToolchainError):
            raise
        except (Exception, SystemExit) as error:
            if _is_out_of_memory(error):
                raise Skip(OUT_OF_MEMORY) from None
            if not expects_error and (limit := target.stated_limit(error)):
                raise _unsupported(limit) from None
            refused = expects_error and target.is_clean_refusal(error)
            raise _Ended(Outcome() if refused else Outcome(failure=classify_exception(error))) from None
        finally:
            watcher.target_running(False)

    @contextmanager
    def eagers_turn() -> Iterator[None]:
        watcher.eager_running(True)
        try:
            yield
        finally:
            watcher.eager_running(False)

    on_device = ExitStack()
    try:
        language = language_of(case)
        if language.name not in target.languages:
            raise _unsupported(f"the language {language.name}")
        timed = language.is_timed(case) and not expects_error
        if timed and (reason := target.untimeable()):
            raise Skip(reason)
        on_device.enter_context(sharing.shared(target.device))
        calls = language.make_calls(case, target.device)
        if not expects_error:
            language.check_calls(case, calls)
            if not timed and language.convolves(case):
                on_device.enter_context(_convolutions_in_float32())
            if limit := target.unsupported(case):
                raise _unsupported(limit)
            if repro := target.repro(case):
                watcher.printed(repro)
        if race := Race(target, case, calls[0], targets_turn, eagers_turn) if timed else None:
            calls = [race.inputs]
            on_device.close()  # nobody need wait for a compiler
        with targets_turn():
            prepared = target.prepare(case, calls)
        watcher.prepared(prepared)
        if race:
            return Outcome(failure=race.finish(prepared))

        def run(inputs: Inputs) -> Sequence[torch.Tensor]:
            with targets_turn():
                return prepared.run(inputs)

        if not expects_error:
            try:
                outcome = _judge_calls(case, calls, run, target)
            except _Ended as ended:
                outcome = ended.outcome
            excuse = prepared.excuse(outcome.failure) if outcome.failure else prepared.idle()
            return Outcome(skipped=excuse, excused=True) if excuse else outcome
        for inputs in calls:
            run(inputs)
        return Outcome(failure=wrong_result("accepted", "expected an error for an invalid case, got none"))
    except _Ended as ended:
        return ended.outcome
    except Skip as skip:
        return Outcome(skipped=str(skip))
    except oracles.TooLarge:
        return Outcome(skipped="too large for the oracle")
    except (FusionError, RecipeError) as error:
        return Outcome(invalid=str(error))
    except ToolchainError:
        raise
    except Exception as error:
        return Outcome(skipped=OUT_OF_MEMORY) if _is_out_of_memory(error) else Outcome(fault=traceback.format_exc())
    finally:
        on_device.close()


def _judge_calls(
    case: Case, calls: Sequence[Inputs], run: Callable[[Inputs], Sequence[torch.Tensor]], target: Target
) -> Outcome:
    decided = []
    for number, inputs in enumerate(calls, 1):
        judge = language_of(case).expect(case, inputs, target.device, target.numerics())
        outputs = run(inputs)
        if not isinstance(outputs, list | tuple) or not all(map(torch.is_tensor, outputs)):
            return Outcome(failure=wrong_result("count", f"expected a list of tensors, got {outputs!r:.200}"))
        verdict = judge(outputs, inputs)
        if verdict.symptom is not None:
            which = f"call {number} of {len(calls)}: " if len(calls) > 1 else ""
            return Outcome(failure=wrong_result(verdict.symptom, f"{which}{verdict}"))
        decided.append(verdict.decided)
    return Outcome(decided=fmean(decided))
