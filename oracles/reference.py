"""What a program computes, in torch eager and in the program's own precision."""

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from fuser.ir import Program
from oracles import eager
from oracles.domain import Domain, check_indices, scatter_targets
from oracles.interpreter import Interpreter, device_of, requested_orders
from oracles.movement import broadcast_shape, check_size, unexpanded, with_stride_order
from oracles.promotion import FLOAT8, widened
from oracles.table import Row

__all__ = ["evaluate"]


def evaluate(program: Program, inputs: Sequence[object], *, device: torch.device | str | None = None) -> list[Tensor]:
    """The returned outputs of a valid call. Aliased outputs are written to their inputs.

    An output has memory of its own, unless it shows a written input.
    It runs on `device`; by default on that of the inputs, or on the CPU if there are none. Raises BadIndexError for
    an index outside its axis, and TooLarge.
    """
    interpreter = Interpreter(Eager(), device_of(inputs) if device is None else torch.device(device))
    values = interpreter.run(program, inputs)
    orders = iter(requested_orders(program))
    given = {spec.value: each for spec, each in zip(program.inputs, inputs, strict=True) if isinstance(each, Tensor)}
    returned, writes = [], []
    for output, value in zip(program.outputs, values, strict=True):
        check_size(value.shape, value.device)
        order = next(orders) if output.alias is None else None
        # Copied before any write, as the value may be a view of an input.
        copy = with_stride_order(value, order) if order else value.clone(memory_format=torch.contiguous_format)
        if shared := interpreter.shared.get(output):
            returned.append(shared.of(given[program.inputs[shared.position].value].detach()))
        elif output.alias is None:
            returned.append(copy)
        else:
            writes.append((given[output.alias], copy))
    for target, value in writes:
        target.detach().copy_(value)
    return returned


class Eager(Domain[Tensor]):
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)  # its own, so that a reference repeats and disturbs nothing

    def lift(self, tensor: Tensor) -> Tensor:
        return tensor

    def item(self, scalar: Tensor) -> float:
        return scalar.item()

    def unspecified(self, example: Tensor) -> Tensor:
        return example

    def cast(self, arg: Tensor, dtype: torch.dtype) -> Tensor:
        return arg if arg.dtype is dtype else eager.cast(unexpanded(arg), dtype).expand(arg.shape)

    def pointwise(self, row: Row, operands: Sequence[Tensor]) -> Tensor:
        return _elementwise(row.eager, *operands)

    def where(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        return _elementwise(torch.where, condition, _movable(chosen), _movable(other)).view(chosen.dtype)

    def move(self, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        return function(*operands)

    def overlay(self, first: Tensor, second: Tensor) -> Tensor:
        return _elementwise(torch.add, first, second)

    def gather(self, arg: Tensor, index: Tensor, dim: int) -> Tensor:
        index, size = index.long(), arg.shape[dim]
        check_indices(index, (index < 0) | (index >= size), size)
        return _movable(arg).gather(dim, index).view(arg.dtype)

    def reduce(self, op: str, arg: Tensor, dims: tuple[int, ...]) -> Tensor:
        return eager.reduce(op, arg, dims)

    def var_mean(self, arg: Tensor, dims: tuple[int, ...], divisor: int) -> tuple[Tensor, Tensor]:
        count = prod(arg.shape[dim] for dim in dims)
        variance, mean = torch.var_mean(arg, dims, correction=count - divisor if divisor else 0, keepdim=True)
        return variance if divisor else variance / 0, mean

    def scan(self, op: str, arg: Tensor, dim: int) -> Tensor:
        return eager.scan(op, arg, dim)

    def scatter(self, arg: Tensor, index: Tensor, src: Tensor, dim: int) -> Tensor:
        index, size = index.long(), arg.shape[dim]
        check_indices(index, (index < 0) | (index >= size), size)
        return _movable(arg).contiguous().scatter(dim, index, _movable(src)).view(arg.dtype)

    def combine(self, op: str, arg: Tensor, index: Tensor, src: Tensor, dim: int) -> Tensor:
        index, size = index.long(), arg.shape[dim]
        check_indices(index, (index < 0) | (index >= size), size)
        return self.fold_into(op, arg, scatter_targets(index, dim, arg.shape), src)

    def random(self, normal: bool, shape: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
        draws = (torch.randn if normal else torch.rand)(tuple(shape), dtype=first.dtype, generator=self._generator)
        return first + (second if normal else second - first) * draws.to(first.device)

    def matmul(self, lhs: Tensor, rhs: Tensor, bias: Tensor | None) -> Tensor:
        return lhs @ rhs if bias is None else torch.addmm(bias, lhs, rhs)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, scale: float
    ) -> tuple[Tensor, Tensor]:
        wide = widened(query.dtype)
        scores = query.to(wide) @ key.to(wide).mT * scale + bias.to(wide)
        if dropout:
            kept = torch.rand(scores.shape, generator=self._generator).to(scores.device) >= dropout
            output = (scores.softmax(-1) * kept / (1 - dropout) @ value.to(wide)).to(query.dtype)
        else:
            query, key, value, bias = (
                each.clone(memory_format=torch.contiguous_format) for each in (query, key, value, bias)
            )
            output = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        return output, scores.logsumexp(-1)

    def attention_gradients(
        self, operands: Sequence[Tensor], kept: Tensor, dropout: float, scale: float
    ) -> tuple[Tensor, ...]:
        """With a mask of its own, which is not the one that `attention` drew."""
        dtype = operands[0].dtype
        incoming, query, key, value, output, normalizer = (each.to(widened(dtype)) for each in operands)
        weights = (query @ key.mT * scale - normalizer[..., None]).exp().where(kept, 0)
        survives = torch.rand(weights.shape, generator=self._generator).to(weights.device) >= dropout
        dropped = weights * survives / (1 - dropout)
        of_scores = (dropped * (incoming @ value.mT) - weights * (incoming * output).sum(-1, keepdim=True)) * scale
        return tuple(each.to(dtype) for each in (of_scores @ key, of_scores.mT @ query, dropped.mT @ incoming))

    def sort(
        self, arg: Tensor, dim: int, count: int, descending: bool, stable: bool, ordered: bool
    ) -> tuple[Tensor, Tensor]:
        arg = eager.with_plain_nans(arg)
        values, indices = (
            arg.sort(stable=True, dim=dim, descending=descending)
            if stable
            else arg.topk(count, dim, descending, ordered)
        )
        return values, indices


def _movable(arg: Tensor) -> Tensor:
    """Few of torch's kernels take a float8."""
    return arg.view(torch.uint8) if arg.dtype in FLOAT8 else arg


def _elementwise(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    check_size(broadcast_shape(*(operand.shape for operand in operands)), operands[0].device)
    return function(*operands)
