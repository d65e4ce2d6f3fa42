"""Walks a program op by op, deriving shapes and dtypes. What the elements are is left to a domain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from math import nan, prod
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from fuser.errors import BadIndexError
from fuser.ir import Arg, Const, DataType, Node, Output, Program, Value
from oracles import eager, movement
from oracles.composites import COMPOSITES
from oracles.contraction import may_reach_an_addition
from oracles.domain import Calculator, Domain, T
from oracles.matmul_settings import MatmulSettings
from oracles.promotion import Rule, Tier, is_whole, operand_dtype, promoted, working_dtype
from oracles.table import POINTWISE, ROUNDED_PRODUCT, Row, row_for


def device_of(inputs: Sequence[object]) -> torch.device:
    """Where a call runs. Beside GPU tensors, those on the CPU are its is_cpu inputs."""
    devices = (each.device for each in inputs if isinstance(each, Tensor) and not each.is_cpu)
    return next(devices, torch.device("cpu"))


def matmul_settings(inputs: Sequence[object]) -> MatmulSettings:
    """Those in force for a call. Without a tensor that has axes, it may run on the GPU."""
    placed = any(isinstance(each, Tensor) and each.ndim for each in inputs)
    return MatmulSettings.on(device_of(inputs) if placed or not torch.cuda.is_available() else torch.device("cuda"))


def requested_orders(program: Program) -> list[tuple[int, ...] | None]:
    """The stride order that each returned output must have, if any."""
    orders: dict[Value, Any] = {node.results[0]: node.args[1] for node in program.nodes if node.op == "stride_order"}
    return [output.stride_order or orders.get(output.value) for output in program.outputs if output.alias is None]


class Shared(NamedTuple):
    """An output that is the memory of a written input, as `steps` view it."""

    position: int  # of that input
    steps: tuple[Callable[[Tensor], Tensor], ...]

    def of(self, tensor: Tensor) -> Tensor:
        for step in self.steps:
            tensor = step(tensor)
        return tensor

    def views(self, tensor: Any) -> bool:
        """Whether torch needs no copy on the way."""
        stand_in = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
        shown = self.of(stand_in)
        return shown.numel() > 0 and (shown is stand_in or shown._base is stand_in)


@dataclass(frozen=True, slots=True)
class _Operand(Generic[T]):
    elements: T
    tier: Tier


def _elements(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return tuple(map(_elements, arg))
    return arg.elements if isinstance(arg, _Operand) else arg


class Interpreter(Generic[T]):
    """Runs one valid program. The methods named `_op_*` take the arguments of an op, in the op table's order."""

    def __init__(self, domain: Domain[T], device: torch.device) -> None:
        self._domain = domain
        self._device = device
        self._calculator = Calculator(domain, device)
        self._values: dict[Value, _Operand[T]] = {}
        self._views: dict[Value, tuple[Value, Callable[[Tensor], Tensor]]] = {}  # of what, and how
        self.shared: dict[Output, Shared] = {}  # once it has run

    def run(self, program: Program, inputs: Sequence[object], originals: Sequence[object] | None = None) -> list[T]:
        """The value of every `add_output`; that of an aliased one in its input's dtype. Writes nothing.

        If `inputs` are copies, `originals` have the call's own strides.
        """
        nodes = program.pruned().nodes
        self._fusable = may_reach_an_addition(nodes)
        last_use = {value: position for position, node in enumerate(nodes) for value in node.operands}
        last_use.update({output.value: len(nodes) for output in program.outputs})
        dtypes = {spec.value: spec.dtype.torch for spec in program.inputs}
        for spec, given in zip(program.inputs, inputs, strict=True):
            if spec.value not in last_use:
                continue
            if isinstance(given, Tensor):
                self._values[spec.value] = self._tensor(self._domain.lift(given.detach().to(self._device)))
            else:
                self._values[spec.value] = _Operand(self._calculator.number(given, dtypes[spec.value]), Tier.SCALAR)
        for position, node in enumerate(nodes):
            self._values.update(zip(node.results, self._apply(node), strict=True))
            for value in {*node.operands, *node.results}:
                if last_use.get(value, position) == position:
                    del self._values[value]
        results = {output: self._values[output.value].elements for output in program.outputs}
        positions = {spec.value: position for position, spec in enumerate(program.inputs)}
        written: dict[int, T] = {}
        homes: dict[Value, int] = {}  # the written input that holds a value after the call
        for output, result in results.items():
            if output.alias is not None:
                at = homes[output.alias] = positions[output.alias]
                results[output] = written[at] = self._domain.cast(result, dtypes[output.alias])
                if output.value not in positions and result.dtype is dtypes[output.alias]:
                    homes.setdefault(output.value, at)
        returned = (output for output in program.outputs if output.alias is None)
        for output, order in zip(returned, requested_orders(program), strict=True):
            shared = None if order is not None else self._traced(output.value, homes)
            if shared and shared.views((originals or inputs)[shared.position]):
                self.shared[output], results[output] = shared, self._domain.move(shared.of, written[shared.position])
        return [results[output] for output in program.outputs]

    def _traced(self, value: Value, homes: Mapping[Value, int]) -> Shared | None:
        """Back through views, to the nearest value that has a home."""
        steps = []
        while value not in homes and value in self._views:
            value, step = self._views[value]
            steps.append(step)
        return Shared(homes[value], tuple(reversed(steps))) if value in homes else None

    def _apply(self, node: Node) -> tuple[_Operand[T], ...]:
        args = [self._resolve(arg) for arg in node.args]
        result: _Operand[T] | tuple[_Operand[T], ...]
        try:
            if node.op == "mul" and node.results[0] not in self._fusable:
                result = self._pointwise(node.op, *args, row=ROUNDED_PRODUCT)
            elif node.op in POINTWISE:
                result = self._pointwise(node.op, *args)
            elif node.op in movement.VIEWS:
                result = self._view(node, *args)
            elif node.op == "cast" and args[0].elements.dtype is args[1] and node.operands:
                self._views[node.results[0]] = node.operands[0], lambda plane: plane
                result = self._derived(args[0].elements, args[0])
            elif node.op in COMPOSITES:
                result = self._composite(COMPOSITES[node.op], *args)
            else:
                result = getattr(self, f"_op_{node.op}")(*args)
        except BadIndexError as error:
            raise BadIndexError(f"T{node.results[0].id} = {node.op}: index: {error}") from None
        return result if isinstance(result, tuple) else (result,)

    def _resolve(self, arg: Arg) -> Any:
        if isinstance(arg, Value):
            return self._values[arg]
        if isinstance(arg, Const):
            return _Operand(self._calculator.number(arg.value, arg.dtype.torch), Tier.SCALAR)
        if isinstance(arg, tuple):
            return tuple(map(self._resolve, arg))
        if isinstance(arg, DataType):
            return None if arg is DataType.Null else arg.torch
        return arg

    def _sizes(self, arg: Any) -> Any:
        """`arg` with its scalars as Python integers."""
        if isinstance(arg, tuple):
            return tuple(map(self._sizes, arg))
        return self._calculator.integer(arg.elements) if isinstance(arg, _Operand) else arg

    def _scalar(self, scalar: _Operand[T] | None, default: float, dtype: torch.dtype) -> T:
        return self._calculator.number(default, dtype) if scalar is None else self._domain.cast(scalar.elements, dtype)

    def _tensor(self, elements: T) -> _Operand[T]:
        return _Operand(elements, Tier.AXES if elements.shape else Tier.ZERO_DIM)

    def _derived(self, elements: T, *operands: _Operand[T]) -> _Operand[T]:
        """A scalar if all that it came from are."""
        scalar = all(operand.tier is Tier.SCALAR for operand in operands)
        return _Operand(elements, Tier.SCALAR) if scalar else self._tensor(elements)

    def _pointwise(self, op: str, *operands: _Operand[T], row: Row | None = None) -> _Operand[T]:
        rule = POINTWISE[op].rule
        dtype = operand_dtype(rule, [(operand.elements.dtype, operand.tier) for operand in operands])
        if op == "bitwise_not" and dtype is torch.bool:
            op = "logical_not"
        working = [self._calculator.working(each.elements, dtype) for each in operands]
        if op == "logical_right_shift" and dtype.itemsize < 4:
            working[0] = self._calculator.apply("bitwise_and", working[0], 256**dtype.itemsize - 1)
        result = self._domain.pointwise(row if row and not dtype.is_complex else row_for(op, dtype), working)
        if rule is not Rule.PREDICATE and result.dtype is working[0].dtype:  # some ops join or part complex numbers
            result = self._domain.cast(result, dtype)
        return self._derived(result, *operands)

    def _view(self, node: Node, arg: _Operand[T], *rest: Any) -> _Operand[T]:
        function, sizes = movement.VIEWS[node.op], self._sizes(rest)

        def step(plane: Tensor) -> Tensor:
            return function(plane, *sizes)

        if node.op not in movement.COPIES:
            self._views[node.results[0]] = node.operands[0], step
        return self._derived(self._domain.move(step, arg.elements), arg)

    def _composite(self, function: Callable[..., Any], *args: Any) -> tuple[_Operand[T], ...]:
        made = function(self._calculator, *map(_elements, args))
        return tuple(map(self._tensor, made if isinstance(made, tuple) else (made,)))

    def _op_where(self, condition: _Operand[T], *branches: _Operand[T]) -> _Operand[T]:
        dtype = promoted((branch.elements.dtype, branch.tier) for branch in branches)
        chosen, other = (self._domain.cast(branch.elements, dtype) for branch in branches)
        return self._derived(self._domain.where(condition.elements, chosen, other), condition, *branches)

    def _op_cast(self, arg: _Operand[T], dtype: torch.dtype) -> _Operand[T]:
        return self._derived(self._domain.cast(arg.elements, dtype), arg)

    def _op_size(self, arg: _Operand[T], dim: int) -> _Operand[T]:
        return _Operand(self._calculator.number(arg.elements.shape[dim], torch.int64), Tier.SCALAR)

    def _op_pad(self, arg: _Operand[T], pad_widths: Any, value: _Operand[T] | None) -> _Operand[T]:
        pad = partial(movement.pad, pad_widths=self._sizes(pad_widths))
        return self._tensor(self._domain.move(pad, arg.elements, self._scalar(value, 0, arg.elements.dtype)))

    def _op_cat(self, tensors: Sequence[_Operand[T]], dim: int, manual_padding: bool) -> _Operand[T]:
        pieces = [tensor.elements for tensor in tensors]
        if not manual_padding:
            return self._tensor(self._domain.move(lambda *planes: movement.cat(planes, dim), *pieces))
        dtype = pieces[0].dtype
        total = self._calculator.working(pieces[0], dtype)
        for piece in pieces[1:]:
            total = self._domain.overlay(total, self._calculator.working(piece, dtype))
        return self._tensor(self._domain.cast(total, dtype))

    def _op_full(self, shape: Any, fill_value: _Operand[T], dtype: torch.dtype) -> _Operand[T]:
        return self._tensor(self._calculator.filled(self._domain.cast(fill_value.elements, dtype), self._sizes(shape)))

    def _op_iota(
        self, length: Any, start: _Operand[T] | None, step: _Operand[T] | None, dtype: torch.dtype
    ) -> _Operand[T]:
        domain, count = self._domain, self._sizes(length)
        movement.check_size([count], self._device)
        working = working_dtype(dtype) if dtype.is_floating_point else torch.int64
        positions = domain.cast(domain.lift(torch.arange(count, device=self._device)), working)
        offsets = domain.pointwise(POINTWISE["mul"], [positions, self._scalar(step, 1, working)])
        result = domain.pointwise(POINTWISE["add"], [self._scalar(start, 0, working), offsets])
        return self._tensor(domain.cast(result, dtype))

    def _reduction(
        self, op: str, arg: _Operand[T], dims: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None
    ) -> _Operand[T]:
        if dtype is None:
            counts = op in ("sum", "prod") and is_whole(arg.elements.dtype)
            dtype = torch.int64 if counts else arg.elements.dtype
        terms, gone, shape = self._terms(arg.elements, dims, keepdim)
        if 0 in terms.shape:
            result = self._calculator.filled(self._calculator.number(eager.identity(op, dtype), dtype), shape)
        else:
            result = self._finished(self._domain.reduce(op, self._calculator.working(terms, dtype), gone), dtype, shape)
        return _Operand(result, Tier.AXES if arg.elements.shape else Tier.ZERO_DIM)

    _op_sum = partialmethod(_reduction, "sum")
    _op_prod = partialmethod(_reduction, "prod")
    _op_max = partialmethod(_reduction, "max")
    _op_min = partialmethod(_reduction, "min")

    def _op_var(self, *args: Any) -> _Operand[T]:
        return self._op_var_mean(*args)[0]

    def _op_var_mean(
        self, arg: _Operand[T], dims: Sequence[int] | None, correction: int, keepdim: bool
    ) -> tuple[_Operand[T], ...]:
        dtype, calculator = arg.elements.dtype, self._calculator
        terms, gone, shape = self._terms(arg.elements, dims, keepdim)
        dtypes = (dtype.to_real(), dtype)
        if 0 in terms.shape:
            nothing = complex(nan, nan)
            return tuple(self._tensor(calculator.filled(calculator.number(nothing, each), shape)) for each in dtypes)
        divisor = max(0, prod(terms.shape[dim] for dim in gone) - correction)
        moments = self._domain.var_mean(self._calculator.working(terms, dtype), gone, divisor)
        return tuple(self._tensor(self._finished(*pair, shape)) for pair in zip(moments, dtypes, strict=True))

    def _op_welford(self, arg: _Operand[T], dims: Sequence[int] | None) -> tuple[_Operand[T], ...]:
        terms, gone, shape = self._terms(arg.elements, dims, False)
        count, calculator = prod(terms.shape[dim] for dim in gone), self._calculator
        squares, mean = self._op_var_mean(arg, dims, count - 1, False)
        if not count:
            squares = self._tensor(calculator.filled(calculator.number(0, terms.dtype.to_real()), shape))
        return mean, squares, self._tensor(calculator.filled(calculator.number(count, torch.int64), shape))

    def _terms(self, arg: T, dims: Sequence[int] | None, keepdim: bool) -> tuple[T, tuple[int, ...], list[int]]:
        """A reduction's operand with at least one axis, the axes to reduce, and the result's shape."""
        movement.check_size(arg.shape, self._device)
        rank = len(arg.shape)
        if rank == 0:
            return self._calculator.filled(arg, [1]), (0,), []
        gone = tuple(range(rank)) if dims is None else tuple(sorted(dim % rank for dim in dims))
        shape = [1 if dim in gone else size for dim, size in enumerate(arg.shape) if keepdim or dim not in gone]
        return arg, gone, shape

    def _finished(self, reduced: T, dtype: torch.dtype, shape: Sequence[int]) -> T:
        return self._calculator.reshaped(self._domain.cast(reduced, dtype), shape)
