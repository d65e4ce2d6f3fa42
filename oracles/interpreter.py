"""Walks a program op by op, deriving shapes and dtypes. What the elements are is left to a domain."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import nan, prod
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from fuser.errors import BadIndexError
from fuser.ir import Arg, Const, DataType, Node, Program, Value
from oracles import eager, movement
from oracles.contraction import may_reach_an_addition
from oracles.promotion import Rule, Tier, operand_dtype, promoted, working_dtype
from oracles.table import POINTWISE, ROUNDED_PRODUCT, Row


class Elements(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> torch.Size: ...


T = TypeVar("T", bound=Elements)


class Domain(ABC, Generic[T]):
    """A way to compute: on tensors, or on bounds. Arithmetic gets operands of one dtype, of 32 bits or more."""

    @abstractmethod
    def lift(self, tensor: Tensor) -> T: ...

    @abstractmethod
    def integer(self, scalar: T) -> int: ...

    @abstractmethod
    def cast(self, arg: T, dtype: torch.dtype) -> T: ...

    @abstractmethod
    def pointwise(self, row: Row, operands: Sequence[T]) -> T: ...

    @abstractmethod
    def where(self, condition: T, chosen: T, other: T) -> T: ...

    @abstractmethod
    def move(self, function: Callable[..., Tensor], *operands: T) -> T:
        """Applies a function that only rearranges its operands' elements."""

    @abstractmethod
    def overlay(self, first: T, second: T) -> T:
        """The sum of two operands of a manually padded cat."""

    @abstractmethod
    def gather(self, arg: T, index: T, dim: int) -> T:
        """As torch.gather, with a result that is not empty. Calls `check_indices`."""

    @abstractmethod
    def reduce(self, op: str, arg: T, dims: tuple[int, ...]) -> T:
        """sum, prod, max or min of a tensor that is not empty, keeping `dims`."""

    @abstractmethod
    def var_mean(self, arg: T, dims: tuple[int, ...], divisor: int) -> tuple[T, T]:
        """As `reduce`. The variance is the sum of squared deviations over `divisor`."""


def check_indices(index: Tensor, bad: Tensor, size: int) -> None:
    if bad.any():
        position = bad.nonzero()[0].tolist()
        raise BadIndexError(f"expected indices from 0 to {size - 1}, got {index[tuple(position)].item()} at {position}")


def torch_dtype(dtype: DataType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.value)
    return found


def device_of(inputs: Sequence[object]) -> torch.device:
    """Where a call runs. Beside GPU tensors, those on the CPU are its is_cpu inputs."""
    devices = (each.device for each in inputs if isinstance(each, Tensor) and not each.is_cpu)
    return next(devices, torch.device("cpu"))


def requested_orders(program: Program) -> list[tuple[int, ...] | None]:
    """The stride order that each returned output must have, if any."""
    orders: dict[Value, Any] = {node.results[0]: node.args[1] for node in program.nodes if node.op == "stride_order"}
    return [output.stride_order or orders.get(output.value) for output in program.outputs if output.alias is None]


@dataclass(frozen=True, slots=True)
class _Operand(Generic[T]):
    elements: T
    tier: Tier


class Interpreter(Generic[T]):
    """Runs one valid program. The methods named `_op_*` take the arguments of an op, in the op table's order."""

    def __init__(self, domain: Domain[T], device: torch.device) -> None:
        self._domain = domain
        self._device = device
        self._values: dict[Value, _Operand[T]] = {}

    def run(self, program: Program, inputs: Sequence[object]) -> list[T]:
        """The value of every `add_output`; that of an aliased one in its input's dtype. Writes nothing."""
        nodes = program.pruned().nodes
        self._fusable = may_reach_an_addition(nodes)
        last_use = {value: position for position, node in enumerate(nodes) for value in node.operands}
        last_use.update({output.value: len(nodes) for output in program.outputs})
        dtypes = {spec.value: torch_dtype(spec.dtype) for spec in program.inputs}
        for spec, given in zip(program.inputs, inputs, strict=True):
            if spec.value not in last_use:
                continue
            if isinstance(given, Tensor):
                self._values[spec.value] = self._tensor(self._domain.lift(given.detach().to(self._device)))
            else:
                self._values[spec.value] = _Operand(self._number(given, dtypes[spec.value]), Tier.SCALAR)
        for position, node in enumerate(nodes):
            self._values.update(zip(node.results, self._apply(node), strict=True))
            for value in {*node.operands, *node.results}:
                if last_use.get(value, position) == position:
                    del self._values[value]
        results = [self._values[output.value].elements for output in program.outputs]
        return [
            result if output.alias is None else self._domain.cast(result, dtypes[output.alias])
            for output, result in zip(program.outputs, results, strict=True)
        ]

    def _apply(self, node: Node) -> tuple[_Operand[T], ...]:
        args = [self._resolve(arg) for arg in node.args]
        result: _Operand[T] | tuple[_Operand[T], ...]
        try:
            if node.op == "mul" and node.results[0] not in self._fusable:
                result = self._pointwise(node.op, *args, row=ROUNDED_PRODUCT)
            elif node.op in POINTWISE:
                result = self._pointwise(node.op, *args)
            elif node.op in movement.VIEWS:
                result = self._view(movement.VIEWS[node.op], *args)
            else:
                result = getattr(self, f"_op_{node.op}")(*args)
        except BadIndexError as error:
            raise BadIndexError(f"T{node.results[0].id} = {node.op}: index: {error}") from None
        return result if isinstance(result, tuple) else (result,)

    def _resolve(self, arg: Arg) -> Any:
        if isinstance(arg, Value):
            return self._values[arg]
        if isinstance(arg, Const):
            return _Operand(self._number(arg.value, torch_dtype(arg.dtype)), Tier.SCALAR)
        if isinstance(arg, tuple):
            return tuple(map(self._resolve, arg))
        if isinstance(arg, DataType):
            return None if arg is DataType.Null else torch_dtype(arg)
        return arg

    def _sizes(self, arg: Any) -> Any:
        """`arg` with its scalars as Python integers."""
        if isinstance(arg, tuple):
            return tuple(map(self._sizes, arg))
        return self._domain.integer(arg.elements) if isinstance(arg, _Operand) else arg

    def _number(self, number: Any, dtype: torch.dtype) -> T:
        whole = hasattr(number, "__index__")
        exact = torch.tensor(number, dtype=torch.int64 if whole else torch.float64, device=self._device)
        return self._domain.lift(eager.cast(exact, dtype))

    def _scalar(self, scalar: _Operand[T] | None, default: float, dtype: torch.dtype) -> T:
        return self._number(default, dtype) if scalar is None else self._domain.cast(scalar.elements, dtype)

    def _tensor(self, elements: T) -> _Operand[T]:
        return _Operand(elements, Tier.AXES if elements.shape else Tier.ZERO_DIM)

    def _derived(self, elements: T, *operands: _Operand[T]) -> _Operand[T]:
        """A scalar if all that it came from are."""
        scalar = all(operand.tier is Tier.SCALAR for operand in operands)
        return _Operand(elements, Tier.SCALAR) if scalar else self._tensor(elements)

    def _working(self, arg: T, dtype: torch.dtype) -> T:
        return self._domain.cast(self._domain.cast(arg, dtype), working_dtype(dtype))

    def _filled(self, scalar: T, shape: Sequence[int]) -> T:
        return self._domain.move(lambda plane: plane.expand(shape), scalar)

    def _pointwise(self, op: str, *operands: _Operand[T], row: Row | None = None) -> _Operand[T]:
        rule = POINTWISE[op].rule
        dtype = operand_dtype(rule, [(operand.elements.dtype, operand.tier) for operand in operands])
        if op == "bitwise_not" and dtype is torch.bool:
            op = "logical_not"
        working = [self._working(each.elements, dtype) for each in operands]
        result = self._domain.pointwise(row or POINTWISE[op], working)
        return self._derived(self._domain.cast(result, torch.bool if rule is Rule.PREDICATE else dtype), *operands)

    def _view(self, function: Callable[..., Tensor], arg: _Operand[T], *rest: Any) -> _Operand[T]:
        sizes = self._sizes(rest)
        return self._derived(self._domain.move(lambda plane: function(plane, *sizes), arg.elements), arg)

    def _op_where(self, condition: _Operand[T], *branches: _Operand[T]) -> _Operand[T]:
        dtype = promoted((branch.elements.dtype, branch.tier) for branch in branches)
        chosen, other = (self._domain.cast(branch.elements, dtype) for branch in branches)
        return self._derived(self._domain.where(condition.elements, chosen, other), condition, *branches)

    def _op_cast(self, arg: _Operand[T], dtype: torch.dtype) -> _Operand[T]:
        return self._derived(self._domain.cast(arg.elements, dtype), arg)

    def _op_size(self, arg: _Operand[T], dim: int) -> _Operand[T]:
        return _Operand(self._number(arg.elements.shape[dim], torch.int64), Tier.SCALAR)

    def _op_pad(self, arg: _Operand[T], pad_widths: Any, value: _Operand[T] | None) -> _Operand[T]:
        pad = partial(movement.pad, pad_widths=self._sizes(pad_widths))
        return self._tensor(self._domain.move(pad, arg.elements, self._scalar(value, 0, arg.elements.dtype)))

    def _op_cat(self, tensors: Sequence[_Operand[T]], dim: int, manual_padding: bool) -> _Operand[T]:
        pieces = [tensor.elements for tensor in tensors]
        if not manual_padding:
            return self._tensor(self._domain.move(lambda *planes: movement.cat(planes, dim), *pieces))
        dtype = pieces[0].dtype
        total = self._working(pieces[0], dtype)
        for piece in pieces[1:]:
            total = self._domain.overlay(total, self._working(piece, dtype))
        return self._tensor(self._domain.cast(total, dtype))

    def _op_full(self, shape: Any, fill_value: _Operand[T], dtype: torch.dtype) -> _Operand[T]:
        return self._tensor(self._filled(self._domain.cast(fill_value.elements, dtype), self._sizes(shape)))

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

    def _op_gather(self, arg: _Operand[T], index: _Operand[T], dim: int) -> _Operand[T]:
        return self._gather(arg.elements, index.elements, dim)

    def _op_take_along_axis(self, arg: _Operand[T], index: _Operand[T], dim: int) -> _Operand[T]:
        return self._take(arg.elements, index.elements, dim)

    def _op_index_select(self, arg: _Operand[T], index: _Operand[T], dim: int) -> _Operand[T]:
        shape = [1] * len(arg.elements.shape)
        shape[dim] = prod(index.elements.shape)
        return self._take(arg.elements, self._domain.move(lambda plane: plane.reshape(shape), index.elements), dim)

    def _take(self, arg: T, index: T, dim: int) -> _Operand[T]:
        shape = list(movement.broadcast_shape(arg.shape, index.shape))
        shape[dim] = -1
        return self._gather(self._filled(arg, shape), self._filled(index, shape), dim)

    def _gather(self, arg: T, index: T, dim: int) -> _Operand[T]:
        if 0 in index.shape:
            return self._tensor(self._filled(self._number(0, arg.dtype), index.shape))
        movement.check_size(index.shape, self._device)
        return self._tensor(self._domain.gather(arg, index, dim))

    def _reduction(
        self, op: str, arg: _Operand[T], dims: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None
    ) -> _Operand[T]:
        if dtype is None:
            counts = op in ("sum", "prod") and not arg.elements.dtype.is_floating_point
            dtype = torch.int64 if counts else arg.elements.dtype
        terms, gone, shape = self._terms(arg.elements, dims, keepdim)
        if 0 in terms.shape:
            result = self._filled(self._number(eager.identity(op, dtype), dtype), shape)
        else:
            result = self._finished(self._domain.reduce(op, self._working(terms, dtype), gone), dtype, shape)
        return _Operand(result, Tier.AXES if arg.elements.shape else Tier.ZERO_DIM)

    def _op_sum(self, *args: Any) -> _Operand[T]:
        return self._reduction("sum", *args)

    def _op_prod(self, *args: Any) -> _Operand[T]:
        return self._reduction("prod", *args)

    def _op_max(self, *args: Any) -> _Operand[T]:
        return self._reduction("max", *args)

    def _op_min(self, *args: Any) -> _Operand[T]:
        return self._reduction("min", *args)

    def _op_var(self, *args: Any) -> _Operand[T]:
        return self._op_var_mean(*args)[0]

    def _op_var_mean(
        self, arg: _Operand[T], dims: Sequence[int] | None, correction: int, keepdim: bool
    ) -> tuple[_Operand[T], ...]:
        dtype = arg.elements.dtype
        terms, gone, shape = self._terms(arg.elements, dims, keepdim)
        if 0 in terms.shape:
            return (self._tensor(self._filled(self._number(nan, dtype), shape)),) * 2
        divisor = max(0, prod(terms.shape[dim] for dim in gone) - correction)
        moments = self._domain.var_mean(self._working(terms, dtype), gone, divisor)
        return tuple(self._tensor(self._finished(moment, dtype, shape)) for moment in moments)

    def _terms(self, arg: T, dims: Sequence[int] | None, keepdim: bool) -> tuple[T, tuple[int, ...], list[int]]:
        """A reduction's operand with at least one axis, the axes to reduce, and the result's shape."""
        movement.check_size(arg.shape, self._device)
        rank = len(arg.shape)
        if rank == 0:
            return self._filled(arg, [1]), (0,), []
        gone = tuple(range(rank)) if dims is None else tuple(sorted(dim % rank for dim in dims))
        shape = [1 if dim in gone else size for dim, size in enumerate(arg.shape) if keepdim or dim not in gone]
        return arg, gone, shape

    def _finished(self, reduced: T, dtype: torch.dtype, shape: Sequence[int]) -> T:
        return self._domain.move(lambda plane: plane.reshape(shape), self._domain.cast(reduced, dtype))
