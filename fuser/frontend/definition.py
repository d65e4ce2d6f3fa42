"""FusionDefinition, the class that scripts use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import torch
from torch.compiler import is_dynamo_compiling

from fuser.codegen.kernel import HEADERS, header_text
from fuser.errors import ArgumentTypeError, FusionError, UnsupportedError
from fuser.frontend.absent import ABSENT_HOOKS, ABSENT_MEMBERS, OWN_INSIDES, Absent
from fuser.frontend.custom_op import Backward, FusionOp, as_custom_op
from fuser.frontend.declarations import declare_tensor, read_stride_order
from fuser.frontend.dialects import is_list
from fuser.frontend.handles import Handle, Scalar, Tensor, Vector
from fuser.frontend.operators import Operators
from fuser.frontend.recorder import Recorder, as_number, make_const, show
from fuser.ir import OPS, DataType, Kind, Output, Program, ScalarInput, Value, verify
from fuser.ir.arguments import check_dense, flatten
from fuser.ir.dtypes import FROM_TORCH
from fuser.ir.script import definition_text, repro_script
from fuser.ir.verify import blame
from fuser.options import Options
from fuser.plan import Plan
from fuser.runtime.devices import Device
from fuser.runtime.executor import Executor
from fuser.runtime.locks import PREPARING

# Keywords of nvFuser's execute that steer its own compiler, and mean nothing to this one.
_IGNORED_KEYWORDS = frozenset(
    {"override_user_schedule", "capture_debug_output", "profile", "_enable_options", "_disable_options"}
)
_DECLARABLE = FROM_TORCH | {torch.uint64: DataType.UInt64}


class FusionDefinition:
    """Records a fusion inside a `with` block (or a subclass's `definition` method), then runs it."""

    _hooks: tuple[str, ...] = ()  # which of ABSENT_HOOKS the class defines
    _unsigned: frozenset[Value] = frozenset()  # the inputs that are declared UInt64

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._hooks = tuple(name for name in ABSENT_HOOKS if callable(getattr(cls, name, None)))

    def __init__(self, id: object = None, max_length: int | None = None) -> None:
        """`id` is the 2022 dialect's Fusion object, if any. `max_length` is accepted and unused: there is no limit."""
        self._executor: Executor | None = None
        self._last_repro: str | None = None
        self._fusion = None  # scripts delete nvFuser's attribute of this name once they have set `fec`
        self._start()
        if isinstance(id, Fusion):
            id.definition = self
            self._recorder.true_division = True

    @classmethod
    def from_program(cls, program: Program) -> Self:
        """A finished definition of `program`. Raises FusionError if it is invalid."""
        if not isinstance(program, Program):
            raise FusionError(f"from_program: expected a fuser.ir.Program, got {show(program)}")
        verify(program)
        fd = cls()
        fd._finish(program)
        return fd

    def __enter__(self) -> Self:
        if self._executor is not None or self._recorder.types:
            raise FusionError("expected a new FusionDefinition, got one that has been used")
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self._finish(self._recorder.program())

    def __repr__(self) -> str:
        return definition_text(self.program)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle keeps the program, and leaves plans and compiled kernels behind."""
        finished = None if self._executor is None else self._executor.program
        return {**vars(self), "_executor": finished}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["_executor"] is not None:
            self._finish(state["_executor"])

    def definition(self) -> None:
        """A subclass may define the fusion here instead of in a `with` block."""
        raise FusionError("expected a finished definition, got one whose `with` block has not ended, or failed")

    @property
    def program(self) -> Program:
        """What has been recorded so far, or what a subclass's `definition` records."""
        if self._executor is None and self._has_definition():
            with PREPARING:
                if not self._attempted and not self._recorder.types:
                    self._defined()
        return self._recorder.program() if self._executor is None else self._executor.program

    @property
    def fusion(self) -> FusionHandle:
        return FusionHandle(self)

    @property
    def fec(self) -> ExecutorCache:
        return ExecutorCache(self)

    @fec.setter
    def fec(self, cache: ExecutorCache) -> None:
        """From now on this shares the plans of an equal definition."""
        if not isinstance(cache, ExecutorCache) or repr(cache.definition.program) != repr(self.program):
            raise FusionError(f"fec: expected what cache_compile gave for this fusion, got {show(cache)}")
        self._recorder.sealed, self._executor = True, cache.definition._defined()

    def define_tensor(self, *args: Any, **keywords: Any) -> Tensor:
        """Declares a tensor input, by `shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[]` or by
        `sizes, strides, dtype=Float, static_sizes=False, is_cpu=False`."""
        with blame("define_tensor"):
            spec = declare_tensor(self._recorder.next_value(), args, keywords)
            unsigned = spec.dtype is DataType.UInt64
            tensor: Tensor = self._recorder.add_input(replace(spec, dtype=DataType.Int) if unsigned else spec)
        if unsigned:
            tensor.is_unsigned = True
            self._unsigned |= {spec.value}
        return tensor

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        """Declares an input with `tensor`'s dtype and layout."""
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentTypeError(f"from_pytorch: expected a torch tensor, got {type(tensor).__name__}")
        with blame("from_pytorch"):
            check_dense(tensor)
        if tensor.dtype not in _DECLARABLE:
            raise UnsupportedError(f"from_pytorch: expected one of {list(FROM_TORCH)}, got {tensor.dtype}")
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=_DECLARABLE[tensor.dtype],
            static_sizes=static_sizes,
            is_cpu=tensor.dim() == 0 and tensor.is_cpu,
        )

    def define_scalar(self, value: object = None, dtype: DataType | None = None) -> Scalar:
        """A constant; or, with no value, a scalar input."""
        with blame("define_scalar"):
            if isinstance(value, DataType) and dtype is None:
                value, dtype = None, value
            if value is None:
                spec = ScalarInput(self._recorder.next_value(), DataType.Double if dtype is None else dtype)
                scalar: Scalar = self._recorder.add_input(spec)
                return scalar
            number = as_number(value)
            if number is None:
                raise ArgumentTypeError(f"value: expected a number or None, got {show(value)}")
            return self._recorder.constant(make_const(number, dtype))

    define_constant = define_scalar

    def define_vector(
        self, values: int | Sequence[object] | None = None, dtype: DataType = DataType.Int, *, size: int | None = None
    ) -> Vector:
        """A shape: of the given integers and scalars, or of that many (`size`) new scalar inputs."""
        with blame("define_vector"):
            if (values is None) == (size is None):
                raise FusionError(f"expected either values or size, got {values!r} and {size!r}")
            values = size if values is None else values
            if type(values) is int and 0 <= values <= 64:
                values = [None] * values
            if values is None or isinstance(values, int) or not is_list(values):
                raise FusionError(f"expected a length of 0 to 64, or a list of integers and scalars, got {values!r}")
            for given in values:
                if not isinstance(given, Scalar | None) and type(as_number(given)) is not int:
                    raise FusionError(f"expected integers, got {show(given)}")
            items = [item if isinstance(item, Scalar) else self.define_scalar(item, dtype) for item in values]
            for item in items:
                if item.dtype().kind not in (Kind.INT, Kind.FLOAT):  # a float is cast where it is used as a size
                    raise FusionError(f"expected integers, got {item!r}")
        return Vector(len(items), items.__getitem__)

    def add_input(self, handle: Handle) -> None:
        """The 2022 dialect's second step. Declaring a value makes it an input; these calls put the inputs in order."""
        self._recorder.take_next(handle)

    def add_output(
        self,
        output: Tensor,
        alias_input: Tensor | Sequence[int] | None = None,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Returns `output` from `execute`; or, with `alias_input`, writes it into that input instead."""
        if isinstance(alias_input, list | tuple | range) and stride_order is None:
            alias_input, stride_order = None, alias_input
        with blame("add_output"):
            self._recorder.check_open()
            value = self._recorder.tensor_value(output)
            alias = None if alias_input is None else self._recorder.tensor_value(alias_input)
            order = read_stride_order(stride_order)
        if alias is None and hasattr(self, "_selected_device"):  # which only Thunder sets
            value = self._unexpanded(output).ref
        self._recorder.add_output(Output(value, order, alias))

    def execute(
        self,
        inputs: Sequence[object],
        *,
        device: Device = None,
        options: Options | None = None,
        save_repro_inputs: bool = False,
        print_repro: bool = False,
        **ignored: object,
    ) -> list[torch.Tensor]:
        """Runs the fusion: CUDA tensors on their GPU, on torch's current stream; CPU tensors on the emulator.

        Without tensor inputs it runs on `device`, else on CUDA if there is one. No gradients are recorded.
        """
        if ignored and (unknown := ignored.keys() - _IGNORED_KEYWORDS):
            raise ArgumentTypeError(f"execute: expected keywords such as device= and options=, got {min(unknown)}=")
        executor = self._executor or self._defined()
        if self._hooks and not ignored.get("override_user_schedule"):
            raise UnsupportedError(f"{type(self).__name__}.{self._hooks[0]}: {ABSENT_HOOKS[self._hooks[0]]}")
        if self._unsigned:
            inputs = self._arguments(inputs)
        if save_repro_inputs or print_repro:
            self._last_repro = self.repro_script_for(inputs)
            if print_repro:
                print(self._last_repro)
        if is_dynamo_compiling():  # or torch.compile would go on to trace the planner
            torch._dynamo.graph_break(msg="execute cannot be traced; make it an operator with fd.as_custom_op")
            return torch.compiler.disable(executor.run)(inputs, device, options)  # type: ignore[no-any-return, no-untyped-call]
        return executor.run(inputs, device, options)

    def explain(self, inputs: Sequence[object], *, device: Device = None, options: Options | None = None) -> Plan:
        """The plan that `execute` follows for these inputs. Nothing is compiled or run, unless to autotune."""
        return self._defined().plan(self._arguments(inputs), device, options)

    def precompile(self, *calls: Sequence[object], device: Device = None, options: Options | None = None) -> None:
        """Compiles what `execute` will need for each of these lists of inputs, in one run of the compiler."""
        self._defined().precompile([self._arguments(inputs) for inputs in calls], device, options)

    def as_custom_op(
        self, name: str, backward: FusionDefinition | Backward | None = None, *, options: Options | None = None
    ) -> FusionOp:
        """Registers the fusion with torch.library. The op takes the inputs one by one, and returns a list.

        `backward` takes the inputs and then the outputs' gradients, and gives the tensor inputs' gradients.
        """
        with blame("as_custom_op"):
            rule = backward._defined().program if isinstance(backward, FusionDefinition) else backward
            return as_custom_op(self._defined().program, name, rule, options)

    def validate(
        self,
        inputs: Sequence[object],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        **keywords: Any,
    ) -> list[torch.Tensor]:
        """Runs the fusion and returns its outputs; raises AssertionError if the oracle rejects them."""
        from oracles.validation import validate  # the one import against the packages' order

        self._defined()
        atomic = isinstance(options := keywords.get("options"), Options) and options.atomic_sums
        return validate(
            self.program,
            self._arguments(inputs),
            lambda: self.execute(inputs, **keywords),
            reference_outputs,
            atomic_sums=atomic,
        )

    def repro_script_for(self, inputs: Sequence[object] | None = None) -> str:
        """A whole script that defines this fusion and runs it on inputs laid out like `inputs`."""
        return repro_script(self.program, None if inputs is None else self._arguments(inputs))

    def last_repro_script(self) -> str:
        if self._last_repro is None:
            raise FusionError("last_repro_script: expected an earlier execute(save_repro_inputs=True), got none")
        return self._last_repro

    def cuda_code_for(self, inputs: Sequence[object], intrinsic_code: bool = False, **ignored: object) -> str:
        """The source of the kernels for these inputs; with `intrinsic_code`, after that of the headers."""
        return _cuda_code(self.explain(inputs), intrinsic_code)

    def last_cuda_code(self, intrinsic_code: bool = False, **ignored: object) -> str:
        plan = None if self._executor is None else self._executor.last_plan
        if plan is None:
            raise FusionError("last_cuda_code: expected an earlier execute, got none")
        return _cuda_code(plan, intrinsic_code)

    def _start(self) -> None:
        self._recorder = Recorder()
        self._attempted = False  # whether `definition` has been called
        self.ops = self.Ops = Operators(self._recorder)

    def _arguments(self, inputs: Sequence[object]) -> list[object]:
        """One flat list, in which a uint64 tensor for a UInt64 input is seen as the int64 of the same bits."""
        arguments = flatten(inputs)
        for at, (spec, given) in enumerate(zip(self.program.inputs, arguments, strict=False)):
            if spec.value in self._unsigned and isinstance(given, torch.Tensor) and given.dtype is torch.uint64:
                arguments[at] = given.view(torch.int64)
        return arguments

    def _unexpanded(self, output: Tensor) -> Tensor:
        """Dense unless it is a view, as in eager. Thunder hands outputs to Inductor, which asserts eager's strides."""
        if not any(axis.expanded for axis in output.type.axes):
            return output
        maker = next((node for node in self._recorder.nodes if output.ref in node.results), None)
        if maker is None or (OPS[maker.op].family.moves and maker.op not in ("cast", "stride_order")):
            return output
        dense: Tensor = self.ops.reshape(output, output.shape())
        return self.ops.stride_order(dense, maker.args[1]) if maker.op == "stride_order" else dense

    def _has_definition(self) -> bool:
        return type(self).definition is not FusionDefinition.definition

    def _finish(self, program: Program) -> Executor:
        self._recorder.sealed = True
        self._executor = Executor(program)
        return self._executor

    def _defined(self) -> Executor:
        with PREPARING:  # a subclass's `definition` runs at its first use, which may come in several threads at once
            if self._executor is not None:
                return self._executor
            if self._has_definition() and self._attempted:
                self._start()  # an earlier attempt failed partway
            self._attempted = True
            self.definition()
            return self._finish(self._recorder.program())


for _name, _reason in ABSENT_MEMBERS.items():
    setattr(FusionDefinition, _name, Absent(f"fd.{_name}", _reason))


def _cuda_code(plan: Plan, with_headers: bool) -> str:
    headers = [f"// {name}\n{header_text(name)}" for name in HEADERS if with_headers]
    return "\n".join([*headers, *(kernel.source for kernel in plan.kernels)])


class ExecutorCache:
    """The direct dialect's `fd.fec`."""

    def __init__(self, fd: FusionDefinition) -> None:
        self.definition = fd
        self.execute, self.get_cuda_kernel = fd.execute, fd.cuda_code_for


class FusionHandle(Absent):
    """The direct dialect's `fd.fusion`. It serves only to name the fusion to an LRUCache."""

    def __init__(self, fd: FusionDefinition) -> None:
        super().__init__("fd.fusion", OWN_INSIDES)
        self.definition = fd


class Fusion:
    """The 2022 dialect's handle: `with FusionDefinition(fusion) as fd: ...`, then `fusion.execute(inputs)`."""

    def __init__(self) -> None:
        self.definition = FusionDefinition()

    def execute(self, inputs: Sequence[object], **keywords: Any) -> list[torch.Tensor]:
        return self.definition.execute(inputs, **keywords)


class FusionManager:
    """The earliest dialect's way to a Fusion."""

    @staticmethod
    def get() -> Fusion:
        return Fusion()
