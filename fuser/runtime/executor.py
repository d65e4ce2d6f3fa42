"""Runs one program, remembering the plan for each kind of call that it has seen."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fuser.codegen.kernel import Kernel
from fuser.errors import FusionError, InternalError, ToolchainError
from fuser.frontend.script import call_text, repro_script
from fuser.ir import OPS, Program, ScalarInput, Takes, Value
from fuser.ir.arguments import argument_types, scalar_type, span
from fuser.ir.program import values_in
from fuser.lower.evaluate import VECTOR_BYTES
from fuser.lower.sizes import History
from fuser.options import Options
from fuser.runtime.cache import RecentCache
from fuser.runtime.devices import GPUS, Device, backend_for, choose_device
from fuser.runtime.launcher import Launcher
from fuser.schedule.plan import Plan, make_plan

_PLANS_KEPT = 256


@dataclass
class _Prepared:
    plan: Plan
    device: torch.device
    spans: list[tuple[int, int]]  # (input, elements of storage that it needs)
    launcher: Launcher | None = None


class Executor:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._plans = RecentCache[_Prepared](_PLANS_KEPT)
        self._history: History = {}
        self._shaping = _scalars_that_shape(program)
        self._first_call = ""
        self._warned = False

    def plan(self, arguments: list[object], device: Device, options: Options | None) -> Plan:
        return self._prepare(arguments, device, options).plan

    def precompile(self, calls: list[list[object]], device: Device, options: Options | None) -> None:
        kernels: defaultdict[torch.device, list[Kernel]] = defaultdict(list)
        for arguments in calls:
            prepared = self._prepare(arguments, device, options)
            kernels[prepared.device] += prepared.plan.kernels
        for where, together in kernels.items():
            with self._own_faults(calls[-1], options, "compile", (AssertionError,)):
                backend_for(where).load(together, options or Options())

    def run(self, arguments: list[object], device: Device, options: Options | None) -> list[torch.Tensor]:
        for gpu in GPUS:
            gpu.raise_fault()
        prepared = self._prepare(arguments, device, options)
        if prepared.launcher is None:
            self._warn_of_gradients(arguments)
            backend = backend_for(prepared.device)
            with self._own_faults(arguments, options, "compile", (AssertionError,)):
                prepared.launcher = Launcher(
                    prepared.plan, len(arguments), prepared.device, backend, options or Options()
                )
        try:
            return prepared.launcher(arguments)
        except InternalError as error:
            error.repro = self._repro(arguments, options)
            raise

    def _prepare(self, arguments: list[object], device: Device, options: Options | None) -> _Prepared:
        try:
            key = (self._key(arguments), device, options)
            hash(key)
        except (RuntimeError, TypeError, ValueError):
            self._make(arguments, device, options)  # its checks name what is wrong
            raise
        prepared = self._plans.get(key, lambda: self._make(arguments, device, options))
        # A storage can shrink under a tensor that still looks the same, as sharded parameters do.
        for position, elements in prepared.spans:
            tensor: Any = arguments[position]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + elements) * tensor.itemsize:
                argument_types(self.program, arguments)
        return prepared

    def _key(self, arguments: list[object]) -> Hashable:
        """All that the checks and the plan depend on. Rounds the scalars in `arguments` to their dtypes on the way."""
        key: list[Hashable] = []
        on_device = False
        for position, (spec, argument) in enumerate(zip(self.program.inputs, arguments, strict=True)):
            if isinstance(spec, ScalarInput):
                value = arguments[position] = scalar_type(spec.dtype, argument).value
                key.append(value if spec.value in self._shaping else None)
            elif isinstance(argument, torch.Tensor):
                on_device |= not spec.is_cpu
                layout = (argument.shape, argument.stride(), argument.data_ptr() % VECTOR_BYTES, argument.is_neg())
                key.append((layout, argument.dtype, argument.device, argument.requires_grad))
            else:
                raise TypeError(f"input {position} is no tensor")
        if not on_device and torch.cuda.is_available():
            key.append(torch.cuda.current_device())
        return tuple(key)

    def _make(self, arguments: list[object], requested: Device, options: Options | None) -> _Prepared:
        if options is not None and not isinstance(options, Options):
            raise FusionError(f"options: expected fuser.Options, got {options!r}")
        types = argument_types(self.program, arguments)
        device = choose_device(self.program, arguments, requested)
        chosen = options or Options()
        profile = chosen.profile or backend_for(device).profile
        self._first_call = self._first_call or call_text(arguments, options)
        with self._own_faults(arguments, options, "plan", (Exception,)):
            plan = make_plan(self.program, arguments, types, self._history, profile, chosen)
        tensors = [(position, each) for position, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
        return _Prepared(plan, device, [(position, span(each)) for position, each in tensors if each.numel()])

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

    def _warn_of_gradients(self, arguments: list[object]) -> None:
        if not self._warned and any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments):
            self._warned = True
            warnings.warn("an input requires gradients, but execute records none", stacklevel=4)


def _scalars_that_shape(program: Program) -> set[Value]:
    """The scalars on whose values some tensor's shape or layout depends."""
    shaping: set[Value] = set()
    for node in reversed(program.nodes):
        feeds_a_shape = not shaping.isdisjoint(node.results) and node.op != "size"
        for param, arg in zip(OPS[node.op].params, node.args, strict=True):
            if feeds_a_shape or param.takes in (Takes.EXTENT, Takes.EXTENTS):
                shaping.update(values_in(arg))
    return shaping
