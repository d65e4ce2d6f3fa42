"""Runs one program, remembering the plan for each kind of call that it has seen."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch.autograd import forward_ad

from fuser.codegen.kernel import Kernel
from fuser.errors import FusionError, InternalError, ToolchainError
from fuser.ir import OPS, Program, ScalarInput, TensorInput, Value
from fuser.ir.arguments import argument_types, flatten, scalar_value
from fuser.ir.program import values_in
from fuser.ir.script import call_text, repro_script
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.sizes import History
from fuser.options import DeviceProfile, Options
from fuser.pipeline import planner
from fuser.plan import Plan
from fuser.runtime.autotune import Picks, tuned
from fuser.runtime.cache import RecentCache
from fuser.runtime.debug import Debug
from fuser.runtime.devices import GPUS, Device, choose_device, processor_for
from fuser.runtime.kept_plans import kept_plan
from fuser.runtime.launcher import Launcher, make_launcher
from fuser.runtime.overlap import Overlap
from fuser.runtime.tracers import refuse_tracers

_PLANS_KEPT = 256
_FLAT = (list, tuple)  # a launcher turns down whatever else is wrong with inputs


@dataclass
class _Prepared:
    plan: Plan
    device: torch.device
    has_gradients: bool
    launcher: Launcher | None = None


class Executor:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._plans = RecentCache[_Prepared](_PLANS_KEPT)
        self._last: tuple[Launcher | None, Device, Options | None] = (None, None, None)
        self._history: History = {}
        shaping = _scalars_that_shape(program)
        inputs = list(enumerate(program.inputs))
        self._tensors = [position for position, spec in inputs if isinstance(spec, TensorInput)]
        self._scalars = {
            at: (spec.dtype, spec.value in shaping) for at, spec in inputs if isinstance(spec, ScalarInput)
        }
        self._written = set(program.written)
        self._needs_device = all(isinstance(spec, ScalarInput) or spec.is_cpu for spec in program.inputs)
        self.last_plan: Plan | None = None
        self.keeps_plan = False  # the first, on disk
        self._first_call = ""
        self._should_warn = self._warned = False

    def launcher_for(self, inputs: Sequence[object], device: Device, options: Options | None) -> Launcher | None:
        """What `run` has started for such inputs, if that runs on the current device."""
        prepared = self._prepare(flatten(inputs), device, _in_effect(options))
        return None if _is_elsewhere(prepared.device) else prepared.launcher

    def plan(self, arguments: list[object], device: Device, options: Options | None) -> Plan:
        return self._prepare(arguments, device, options).plan

    def precompile(self, calls: list[list[object]], device: Device, options: Options | None) -> None:
        kernels: defaultdict[torch.device, list[Sequence[Kernel]]] = defaultdict(list)
        for arguments in calls:
            prepared = self._prepare(arguments, device, options)
            kernels[prepared.device].append(prepared.plan.kernels)
        for where, together in kernels.items():
            with self._own_faults(calls[-1], options, "compile", (AssertionError,)):
                processor_for(where).compile(together)

    def run(self, inputs: Sequence[object], device: Device, options: Options | None) -> list[torch.Tensor]:
        refuse_tracers()
        raise_faults()
        options = _in_effect(options)
        launcher, last_device, last_options = self._last
        try:
            repeats = options is last_options and device == last_device and type(inputs) in _FLAT
            results = launcher(inputs) if repeats and launcher is not None else None
            if results is None:
                results = self._run_other(flatten(inputs), device, options)
        except InternalError as error:
            error.repro = error.repro or self._repro(flatten(inputs), options)
            raise
        if self._should_warn and torch.is_grad_enabled():
            self._should_warn, self._warned = False, True
            warnings.warn("an input requires gradients, but execute records none", stacklevel=3)
        if forward_ad._current_level >= 0 and any(map(_has_tangent, flatten(inputs))):
            warnings.warn("an input has a forward-mode tangent, but execute computes none", stacklevel=3)
        return results

    def _run_other(self, arguments: list[object], device: Device, options: Options | None) -> list[torch.Tensor]:
        """A call that is not like the last."""
        prepared = self._prepare(arguments, device, options)
        where = prepared.device
        if prepared.launcher is None:
            argument_types(self.program, arguments)  # the plan may be from an earlier call, with other memory
            with self._own_faults(arguments, options, "compile", (AssertionError,)):
                prepared.launcher = make_launcher(
                    prepared.plan,
                    arguments,
                    self._scalars,
                    self._written,
                    where,
                    processor_for(where),
                    options or Options(),
                )
        self.last_plan, self._last = prepared.plan, (prepared.launcher, device, options)
        self._should_warn = prepared.has_gradients and not self._warned
        with torch.cuda.device(where) if _is_elsewhere(where) else nullcontext():
            results = prepared.launcher(arguments, matched=True)
        if results is None:
            argument_types(self.program, arguments)  # names the input whose memory is gone
            raise InternalError("a plan does not suit the call that it was made for", "run")
        return results

    def _prepare(self, arguments: list[object], device: Device, options: Options | None) -> _Prepared:
        """Rounds the scalars in `arguments` to their dtypes on the way."""
        try:
            current = self._needs_device and choose_device(self.program, arguments, device)
            key = (self._key(arguments), self._shaping_scalars(arguments), device, options, current)
            prepared = self._plans.find(key)
        except (IndexError, RuntimeError, TypeError, ValueError):
            self._make(arguments, device, options)  # its checks name what is wrong
            raise
        return prepared or self._plans.get(key, lambda: self._make(arguments, device, options))

    def _shaping_scalars(self, arguments: list[object]) -> Hashable:
        key = []
        for position, (dtype, shapes) in self._scalars.items():
            value = arguments[position] = scalar_value(dtype, arguments[position])
            if shapes:
                key.append(value)
        return tuple(key)

    def _key(self, arguments: list[object]) -> Hashable:
        """All about the tensors that the checks and the plan depend on."""
        if len(arguments) != len(self.program.inputs):
            raise TypeError("wrong number of inputs")
        key: list[Hashable] = []
        for position in self._tensors:
            tensor = arguments[position]
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"input {position} is no tensor")
            key += (tensor.shape, tensor.stride(), tensor.data_ptr() % VECTOR_BYTES, tensor.dtype, tensor.device)
            key += (tensor.requires_grad, tensor.is_neg(), tensor.is_conj())
        return *key, self._overlapping(arguments)

    def _overlapping(self, arguments: Sequence[Any]) -> bool:
        if not self._written:
            return False
        overlap = Overlap(arguments, self._written)
        return overlap.at(*(arguments[position].data_ptr() for position in overlap.positions))

    def _make(self, arguments: list[object], requested: Device, options: Options | None) -> _Prepared:
        if options is not None and not isinstance(options, Options):
            raise FusionError(f"options: expected fuser.Options, got {options!r}")
        types = argument_types(self.program, arguments)
        device = choose_device(self.program, arguments, requested)
        chosen = options or Options()
        profile = _within(chosen.profile, processor_for(device).profile)
        self._first_call = self._first_call or call_text(arguments, options)
        debug = Debug()
        debug.show_program(self.program)
        overlapping, processor = self._overlapping(arguments), processor_for(device)

        known = (self.program, arguments, types, overlapping, self._history, profile, chosen)
        started = cache(lambda: planner(*known, debug.show_segments))

        def plan_with(picks: Picks) -> Plan:
            with self._own_faults(arguments, options, "plan", (Exception,)):
                return started()(picks)

        def launcher_for(plan: Plan, given: list[object]) -> Launcher:
            return make_launcher(plan, given, self._scalars, self._written, device, processor, chosen)

        # Timing needs copies of what the call updates, which would overlap nothing; and it waits for the device.
        if chosen.autotune and not overlapping and not processor.is_capturing():
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                plan = tuned(plan_with, launcher_for, arguments, self._written, processor)
        elif self.keeps_plan and not self._history and not debug.shows_segments:
            call = (self.program, self._key(arguments), self._shaping_scalars(arguments), profile, chosen)
            plan = kept_plan(call, self._history, lambda: plan_with({}))
        else:
            plan = plan_with({})
        debug.show_plan(plan)
        has_gradients = any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments)
        return _Prepared(plan, device, has_gradients)

    def _repro(self, arguments: list[object], options: Options | None) -> str:
        """Sizes that differ from the first call's are kernel arguments, so that call is part of the story."""
        before = "" if self._first_call == call_text(arguments, options) else self._first_call
        return repro_script(self.program, arguments, options, before)

    @contextmanager
    def _own_faults(
        self, arguments: list[object], options: Options | None, stage: str, kinds: tuple[type[Exception], ...]
    ) -> Iterator[None]:
        """The inputs are checked by now, so a failure in here is the fuser's own, and gets a repro script."""
        try:
            yield
        except (FusionError, ToolchainError, MemoryError, RecursionError):
            raise
        except InternalError as error:
            error.repro = self._repro(arguments, options)
            raise
        except kinds as error:
            reason = (
                str(error) if isinstance(error, AssertionError) and str(error) else f"{type(error).__name__}: {error}"
            )
            raise InternalError(reason, stage, self._repro(arguments, options)) from error


def raise_faults() -> None:
    """Raises the bad index that a kernel of an earlier call has reported, if any has."""
    for gpu in GPUS:
        if gpu.fault.complete:
            gpu.raise_fault()


def circumstances() -> Hashable:
    """For one who calls launchers directly: what `Executor.run` goes by, besides its arguments."""
    return torch._C._cuda_getDevice() if GPUS else None, torch._C._get_deterministic_algorithms()


def is_watched() -> bool:
    """Whether a dispatch mode or forward-mode differentiation is to see each op. Neither sees a launcher's."""
    return bool(torch._C._len_torch_dispatch_stack()) or forward_ad._current_level >= 0


def _is_elsewhere(device: torch.device) -> bool:
    return device.type == "cuda" and device.index != torch._C._cuda_getDevice()


def _in_effect(options: Options | None) -> Options | None:
    repeats = isinstance(options, Options) and torch._C._get_deterministic_algorithms()
    return _repeatable(options) if repeats else options


@lru_cache
def _repeatable(options: Options) -> Options:
    return replace(options, atomic_sums=False)


def _has_tangent(arg: object) -> bool:
    return isinstance(arg, torch.Tensor) and forward_ad.unpack_dual(arg).tangent is not None  # type: ignore[no-untyped-call]


def _within(asked: DeviceProfile | None, real: DeviceProfile) -> DeviceProfile:
    """A made-up device, less what the real one cannot do."""
    if asked is None:
        return real
    return replace(
        asked,
        max_cluster=min(asked.max_cluster, real.max_cluster),
        shared_bytes=min(asked.shared_bytes, real.shared_bytes),
    )


def _scalars_that_shape(program: Program) -> set[Value]:
    """The scalars on whose values some tensor's shape or layout depends."""
    shaping: set[Value] = set()
    for node in reversed(program.nodes):
        feeds_a_shape = not shaping.isdisjoint(node.results) and node.op != "size"
        for param, arg in zip(OPS[node.op].params, node.args, strict=True):
            if feeds_a_shape or param.takes.on_host:
                shaping.update(values_in(arg))
    return shaping
