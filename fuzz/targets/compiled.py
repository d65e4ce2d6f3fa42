"""A backend of torch.compile as a target. Dynamo is loaded with this module, which takes seconds."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from inspect import signature
from pkgutil import resolve_name
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import exc
from torch._dynamo.utils import counters

from corpus.case import Case
from corpus.export.comparing import agrees, observed, widened
from corpus.export.compiled import baseline_source, defined, is_all_dynamic, marked_axes, model_source
from corpus.formats import FUSION, TORCH
from corpus.pytorch.case import Setting, TorchCase
from corpus.pytorch.inputs import make_inputs as make_program_inputs
from corpus.pytorch.settings import compile_keywords
from corpus.pytorch.source import as_function
from corpus.recipes import make_inputs
from corpus.targets import COMPILE
from fuser import FusionError
from fuser.ir import OPS, Family
from fuzz.errors import MissingTargetError, Skip, UnavailableError
from fuzz.languages.fusion.grammar import Limits
from fuzz.targets.base import COMPILE_SECONDS_AN_OP, Inputs, Prepared, Target, narrowed
from oracles.failures import Failure
from oracles.sampled import Expectation, with_gradients
from oracles.sampled.calls import copied
from oracles.timing import with_backward

Model = Callable[..., tuple[torch.Tensor, ...]]

# Dynamo turns the first result into a constant, so it is False exactly when the frame ran as plain Python.
_TRACED = "def traced(*inputs): return torch.compiler.is_dynamo_compiling(), model(*inputs)"
_DATA_DEPENDENT = ("Could not guard on data-dependent", "Could not extract specialized integer from data-dependent")
_STATED = {
    "as_strided() is non-compositional": "a write through as_strided of a view",
    "aot_autograd() does not yet handle": "that kind of aliased input",
    "aliased inputs that are mutated in the graph, but": "a write to aliased inputs of changing size",
    "a tensor being mutated that has internal overlap": "a write through overlapping windows",
}
_APPROXIMATE = "differs from eager only by the backend's approximate arithmetic"
_NOTHING_LEFT = "nothing was left to compile"
_OVERWRITTEN = "needed for gradient computation has been modified by an inplace operation"
_COMMON_SETTINGS = ("dynamic", "threads")
_ROUNDING_MAY_EXPLAIN = ("wrong-result: values", "wrong-result: nan")


class CompiledTarget(Target):
    """Whatever would run in eager mode is skipped with the reason, so a pass always comes from the backend."""

    languages = (FUSION, TORCH)
    skips_rounding = True
    # Each stage of torch.compile, with the backend that adds it to those before.
    stages: Mapping[str, str] = {
        "Dynamo": "eager",
        "AOTAutograd": "aot_eager",
        "decomposition": "aot_eager_decomp_partition",
    }

    def __init__(self, backend: str | Callable[..., Any], device: str) -> None:
        super().__init__(device)
        self.backend = backend

    def narrow(self, limits: Limits) -> Limits:
        """Without random ops, whose draws eager would not repeat."""
        ops = {name for name in limits.ops if OPS[name].family is not Family.RANDOM}
        return narrowed(super().narrow(limits), ops=ops, options=False)

    def narrow_any(self, language: str, limits: Any) -> Any:
        if language == FUSION:
            return self.narrow(limits)
        if limit := self.unknown_setting(limits.config):
            raise UnavailableError(f"--config: the target does not support {limit}")
        return replace(limits, varied=[({"dynamic": True}, 0.15)])

    def earlier_stages(self, case: Any) -> Mapping[str, Target] | None:
        if not isinstance(case, TorchCase):
            return None
        return {name: self if each == self.backend else _Stage(each, self.device) for name, each in self.stages.items()}

    def unsupported(self, case: Case | TorchCase) -> str | None:
        if isinstance(case, TorchCase):
            return self.unknown_setting(dict(case.settings))
        return "random ops" if any(OPS[node.op].family is Family.RANDOM for node in case.program.nodes) else None

    def knows_setting(self, key: str) -> bool:
        """Beside `dynamic` and `threads`. Another backend gets it as `mode` or in `options`, if it takes that."""
        backend = torch._dynamo.lookup_backend(self.backend)
        try:
            signature(backend).bind(None, [], **{"mode" if key == "mode" else "options": None})
        except TypeError:
            return False
        return True

    def unknown_setting(self, settings: Mapping[str, Setting]) -> str | None:
        unknown = (key for key in settings if key not in _COMMON_SETTINGS and not self.knows_setting(key))
        return next((f"the setting {key}" for key in unknown), None)

    def stated_limit(self, error: BaseException) -> str | None:
        if isinstance(error, exc.FailOnRecompileLimitHit):
            return "that many recompiles"
        if any(words in str(error) for words in _DATA_DEPENDENT):
            return "a size that depends on data"
        if found := next((limit for words, limit in _STATED.items() if words in str(error)), None):
            return found
        return "tracing it as one graph" if isinstance(error, exc.Unsupported) else None

    def prepare(self, case: Case | TorchCase, calls: Sequence[Inputs]) -> Prepared:
        torch._dynamo.reset()
        counters.clear()
        return self._prepare_program(case) if isinstance(case, TorchCase) else self._prepare_fusion(case)

    def _prepare_program(self, case: TorchCase) -> Prepared:
        model = as_function(case.program, self.device)
        compiled = torch.compile(model, backend=self.backend, fullgraph=True, **compile_keywords(case.settings))
        both = with_backward(compiled)

        def run(inputs: Inputs) -> Sequence[torch.Tensor]:
            if case.timed:
                timed_results: list[torch.Tensor] = _with_stack_room(both, inputs)
                return timed_results
            threads = torch.get_num_threads()
            torch.set_num_threads(int(dict(case.settings).get("threads", threads)))
            try:
                with warnings.catch_warnings(action="ignore"):
                    results: list[torch.Tensor] = _with_stack_room(with_gradients, [compiled, inputs])
            finally:
                torch.set_num_threads(threads)
            return results

        return Prepared(
            run,
            extra_seconds=COMPILE_SECONDS_AN_OP * len(case.program.nodes),
            excuse=lambda failure: self._approximation(case, failure),
            idle=lambda: None if counters["stats"]["unique_graphs"] else _NOTHING_LEFT,
            timed=lambda inputs: partial(both, *inputs),
        )

    def _approximation(self, case: TorchCase, failure: Failure) -> str | None:
        """An approximate quotient, or a flushed subnormal, can tip a rounding or a comparison."""
        if failure.kind == "wrong-result" and (exactly := self.without_approximations()):
            with exactly, suppress(Exception):  # any other failure leaves this one standing
                calls = [make_program_inputs(case.program, call, self.device) for call in case.calls]
                run, model = self.prepare(case, calls).run, partial(as_function, case.program)
                if all(Expectation(model(self.device), each, model("cpu")).judge(run(each), each).ok for each in calls):
                    return _APPROXIMATE
        return None

    def _prepare_fusion(self, case: Case) -> Prepared:
        try:
            names = defined(model_source(case) + _TRACED, self.device)
        except FusionError:
            raise Skip("the program has no spelling in torch") from None
        dynamic = is_all_dynamic(case.program) or None
        compiled = torch.compile(names["traced"], backend=self.backend, fullgraph=True, dynamic=dynamic)
        marks, made = marked_axes(case.program), 0
        actual: list[torch.Tensor] = []

        def marked(inputs: Inputs) -> Inputs:
            for position, dims in marks.items():
                torch._dynamo.maybe_mark_dynamic(inputs[position], dims)
            return inputs

        def run(inputs: Inputs) -> Sequence[torch.Tensor]:
            nonlocal made, actual
            made += 1
            was_traced, outputs = _with_stack_room(compiled, marked(inputs))
            if not was_traced:
                raise Skip("torch.compile fell back to eager")
            actual = observed(outputs, list(inputs))
            return list(outputs)

        mode = "dynamic" if dynamic else "marked" if marks else "static"
        return Prepared(
            run,
            frozenset({f"shapes:{mode}"}),
            COMPILE_SECONDS_AN_OP * len(case.program.nodes),
            excuse=lambda failure: self._excuse(case, made, names["model"], actual, failure) if made else None,
            idle=lambda: None if self.compiled_anything() else _NOTHING_LEFT,
            timed=lambda inputs: partial(compiled, *marked(inputs)),
        )

    def compiled_anything(self) -> bool:
        """Whether the backend has had work since `prepare`."""
        return counters["stats"]["unique_graphs"] > 0

    def without_approximations(self) -> AbstractContextManager[object] | None:
        """Turns off the approximate arithmetic that the backend uses by design, if it has any."""
        return None

    def _excuse(self, case: Case, made: int, model: Model, actual: list[torch.Tensor], failure: Failure) -> str | None:
        """A backend answers for doing what eager does, within PyTorch's tolerances; the oracle is stricter.

        The last of the calls `made` is the one that failed.
        """

        def results(function: Model, wide: bool) -> list[torch.Tensor]:
            inputs: list[object] = list(make_inputs(case.calls[made - 1], self.device, case.program))
            inputs = widened(inputs) if wide else inputs
            with warnings.catch_warnings(action="ignore"):
                return observed(function(*inputs), inputs)

        if failure.kind == "device-fault" or self.context_lost():
            return None  # nothing more can run in this process
        try:
            expected = results(model, wide=False)
        except (RuntimeError, IndexError, OverflowError, TypeError, ValueError):
            return "torch eager refuses it too"
        if failure.symptom in _ROUNDING_MAY_EXPLAIN:
            baseline = results(defined(baseline_source(case), self.device)["model_float64"], wide=True)
            if all(map(agrees, actual, expected, baseline)):
                return "outside the oracle's bounds, but within PyTorch's tolerances of eager"
            # An approximate quotient can tip a rounding or a comparison, and no tolerance covers that.
            if exactly := self.without_approximations():
                with exactly, suppress(Exception):  # any other failure leaves this one standing
                    if all(map(agrees, self._run_again(case, made), expected, baseline)):
                        return _APPROXIMATE
        return None

    def _run_again(self, case: Case, made: int) -> list[torch.Tensor]:
        """With the earlier calls too, since they decide what is compiled for the last."""
        calls = [make_inputs(call, self.device, case.program) for call in case.calls[:made]]
        run = self.prepare(case, calls).run
        outputs = [run(inputs) for inputs in calls]
        return observed(tuple(outputs[-1]), list(calls[-1]))


class _Stage(CompiledTarget):
    """A backend of torch's own, to which the last stage's settings mean nothing."""

    def prepare(self, case: Case | TorchCase, calls: Sequence[Inputs]) -> Prepared:
        assert isinstance(case, TorchCase)
        settings = tuple(each for each in case.settings if each[0] in _COMMON_SETTINGS)
        return super().prepare(replace(case, settings=settings), calls)

    def working_round(self, failure: Failure) -> Target | None:
        return _StageSavingCopies(self.backend, self.device) if _OVERWRITTEN in failure.message else None


class _StageSavingCopies(_Stage):
    """AOTAutograd may save an input for the backward pass, and then write to it. This lets that pass run."""

    def prepare(self, case: Case | TorchCase, calls: Sequence[Inputs]) -> Prepared:
        prepared = super().prepare(case, calls)

        def run(inputs: Inputs) -> Sequence[torch.Tensor]:
            with torch.autograd.graph.saved_tensors_hooks(lambda each: copied([each.detach()])[0], lambda each: each):
                return prepared.run(inputs)

        return replace(prepared, run=run)

    def working_round(self, failure: Failure) -> None:
        return None


def load(backend: str, device: str) -> CompiledTarget:
    """`backend` is a registered name, or MODULE:ATTRIBUTE."""
    try:
        found = resolve_name(backend) if ":" in backend else torch._dynamo.lookup_backend(backend)
    except Exception as error:
        registered = ", ".join(torch.compiler.list_backends(exclude_tags=()))
        wanted = f"{type(error).__name__}: {error}" if ":" in backend else f"expected MODULE:ATTRIBUTE, or {registered}"
        raise MissingTargetError(f"target {COMPILE + backend!r} is not installed: {wanted}") from None
    if not callable(found):
        raise MissingTargetError(f"target {COMPILE + backend!r}: expected a function, got {found!r:.80}")
    return CompiledTarget(found if ":" in backend else backend, device)


def _with_stack_room(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """CPython keeps frames in chunks of 16 KiB, and unmaps one as soon as it is empty.

    A compiler's recursion crosses their edges some 10,000 times a case. This function's frame is declared a little
    over 512 KiB, so it gets a chunk of 1 MiB, and the rest of that holds all the frames below it.
    """
    return function(*inputs)


_with_stack_room.__code__ = _with_stack_room.__code__.replace(co_stacksize=2**16)
