"""A fusion as an operator of torch.library, which autograd, torch.compile and torch.export can all see."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import sha256
from keyword import iskeyword
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad

from fuser.errors import ArgumentTypeError, FusionError
from fuser.ir import OPS, Family, Kind, Program, ScalarInput, TensorInput, TensorType, verify
from fuser.ir.arguments import traced_types
from fuser.ir.layout import innermost_first
from fuser.ir.verify import blame
from fuser.options import Options
from fuser.runtime.devices import choose_device
from fuser.runtime.executor import Executor

Backward = Callable[..., Any]
_DIGEST = 'str digest=""'  # a call through torch.ops may leave it out
_SCALARS = {Kind.BOOL: "bool", Kind.INT: "SymInt", Kind.FLOAT: "float", Kind.COMPLEX: "Scalar"}


class FusionOp(CustomOpDef):
    """Its schema returns a tuple, as torch.compile takes no list from an op that writes to an input."""

    digest: str  # goes into traced graphs, or torch's caches would take an edited fusion for the old one of its name
    written: list[int]  # the positions of inputs

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        if torch.is_grad_enabled() and any(getattr(inputs[at], "requires_grad", False) for at in self.written):
            raise FusionError(f"{self}: expected no gradient to pass through an input that it writes: use no_grad")
        if forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)):  # torch.func.jvp would give zeros
            raise FusionError(f"{self}: expected no forward-mode gradient, for which it has no rule: use reverse mode")
        # By name, as torch frees the operator that this holds once another takes its name.
        results = getattr(getattr(torch.ops, self._namespace), self._name).default(*inputs, digest=self.digest)
        return [results] if isinstance(results, torch.Tensor) else list(results or ())

    def __deepcopy__(self, memo: object) -> "FusionOp":
        """A copy of a module keeps its operators, as it does its functions."""
        return self


def _has_tangent(given: object) -> bool:
    return isinstance(given, torch.Tensor) and forward_ad.unpack_dual(given).tangent is not None  # type: ignore[no-untyped-call]


def as_custom_op(program: Program, name: str, backward: Program | Backward | None, options: Options | None) -> FusionOp:
    if not isinstance(name, str) or not all(map(_is_name, name.split("::", 1))):
        raise FusionError(f"name: expected one like 'library::op' or 'op', with no reserved word, got {name!r}")
    namespace, op_name = name.split("::") if "::" in name else ("fuser", name)
    digest = sha256(repr([program, isinstance(backward, Program) and backward]).encode()).hexdigest()[:16]
    if backward is not None:
        _check_backward(program, backward)
    if isinstance(backward, Program):
        backward = as_custom_op(backward, f"{name}_backward", None, options)

    kernels = _Kernels(program, options, f"{namespace}::{op_name}", digest)
    draws = any(OPS[node.op].family is Family.RANDOM or node.op == "sdpfa_fwd" for node in program.pruned().nodes)
    tags = [torch.Tag.nondeterministic_seeded] * draws
    op = FusionOp(namespace, op_name, _schema(program), kernels.run, tags)
    op.digest, op.written = digest, program.written
    op.register_kernel(None, kernels.run)
    op.register_fake(kernels.describe)
    if backward is not None:
        gradients = _Gradients(program, backward)
        op.register_autograd(gradients.work_out, setup_context=gradients.save)
    return op


def _is_name(part: str) -> bool:
    return part.isascii() and part.isidentifier() and not iskeyword(part) and part not in ("aten", "prim", "name")


def _schema(program: Program) -> str:
    written = set(program.written)
    parameters = [
        f"{_SCALARS[spec.dtype.kind]} S{spec.value.id}"
        if isinstance(spec, ScalarInput)
        else f"Tensor{f'(a{spec.value.id}!)' * (at in written)} T{spec.value.id}"
        for at, spec in enumerate(program.inputs)
    ]
    results = ["Tensor" for output in program.outputs if output.alias is None]
    return f"({', '.join([*parameters, '*', _DIGEST])}) -> ({', '.join(results)})"


def _check_backward(program: Program, backward: object) -> None:
    if program.written:
        raise FusionError("backward: expected none for a fusion that writes to an input, as torch allows none")
    if isinstance(backward, Program):
        if len(backward.inputs) != (count := len(program.inputs) + len(program.outputs)):
            raise FusionError(
                f"backward: expected {count} inputs, the fusion's own and then a gradient for each of its outputs, "
                f"got {len(backward.inputs)}"
            )
        _differentiated(program, sum(output.alias is None for output in backward.outputs))
    elif not callable(backward):
        raise ArgumentTypeError(f"backward: expected a FusionDefinition or a function, got {backward!r:.60}")


def _differentiated(program: Program, count: int) -> list[int]:
    """The positions of the inputs that `count` gradients are for. A definition cannot give None for an integer one."""
    tensors = [at for at, spec in enumerate(program.inputs) if isinstance(spec, TensorInput)]
    floats = [at for at in tensors if program.inputs[at].dtype.kind >= Kind.FLOAT]
    if count not in (len(tensors), len(floats)):
        fewer = f", or {len(floats)} without the integer ones" * (floats != tensors)
        raise FusionError(f"backward: expected {len(tensors)} gradients, one for each tensor input{fewer}, got {count}")
    return tensors if count == len(tensors) else floats


class _Kernels:
    """torch needs results that share no memory, with strides that are known when they are traced."""

    def __init__(self, program: Program, options: Options | None, name: str, digest: str) -> None:
        self._name, self._digest = name, digest
        # Autograd and compilers choose the layouts that an op gets, and a plan follows the real strides anyway.
        inputs = [
            replace(spec, contiguity=tuple(each and False for each in spec.contiguity))
            if isinstance(spec, TensorInput)
            else spec
            for spec in program.inputs
        ]
        self._program = replace(program, inputs=tuple(inputs))
        self._executor, self._options = Executor(self._program), options
        self._outputs = [output for output in program.outputs if output.alias is None]
        types = verify(program)
        laid_out: Any = {node.results[0]: node.args[1] for node in program.nodes if node.op == "stride_order"}
        self._orders = [  # of each output's axes, outermost first
            innermost_first(order)[::-1]
            if (order := output.stride_order or laid_out.get(output.value))
            else list(range(types[output.value].rank))
            for output in self._outputs
        ]

    def run(self, *inputs: Any, digest: str = "") -> Any:
        with blame(self._name):
            if digest not in ("", self._digest):
                raise FusionError("expected the fusion that this call was made for, but another has taken its name")
            results = self._executor.run(inputs, None, self._options)
        taken = {each.untyped_storage().data_ptr() for each in inputs if isinstance(each, torch.Tensor)}
        for at, (result, order) in enumerate(zip(results, self._orders, strict=True)):
            memory = result.untyped_storage().data_ptr()
            if memory in taken or not result.permute(order).is_contiguous():
                fresh = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)
                results[at] = fresh.copy_(result)
            taken.add(memory)
        return _as_returned(results)

    def describe(self, *inputs: Any, digest: str = "") -> Any:
        with blame(self._name):
            types = verify(self._program, traced_types(self._program, inputs))
        on_meta = any(isinstance(each, torch.Tensor) and each.device.type == "meta" for each in inputs)
        device = torch.device("meta") if on_meta else choose_device(self._program, inputs, None)
        results = []
        for output, order in zip(self._outputs, self._orders, strict=True):
            found = types[output.value]
            assert isinstance(found, TensorType)
            results.append(torch.empty_permuted(found.shape, order, dtype=found.dtype.torch, device=device))
        return _as_returned(results)


def _as_returned(results: Sequence[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


class _Gradients:
    def __init__(self, program: Program, backward: Backward) -> None:
        self._program, self._backward = program, backward

    def save(self, ctx: Any, inputs: Sequence[Any], keyword_only_inputs: object, output: Any) -> None:
        ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in inputs))
        ctx.numbers = [None if isinstance(each, torch.Tensor) else each for each in inputs]

    def work_out(self, ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        both = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        inputs = [number if saved is None else saved for saved, number in both]
        found = self._backward(*inputs, *incoming)
        found = found if isinstance(found, list | tuple) else [found]
        gradients = dict(zip(_differentiated(self._program, len(found)), found, strict=True))
        return tuple(gradients.get(at) if needed else None for at, needed in enumerate(ctx.needs_input_grad))
