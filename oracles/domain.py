"""What a way of computing must offer, and the steps that ops are spelled in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from numbers import Real
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from fuser.errors import BadIndexError
from oracles import eager, movement
from oracles.promotion import working_dtype
from oracles.table import Row, row_for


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
    def item(self, scalar: T) -> float:
        """The Python number, for a size or a setting."""

    @abstractmethod
    def unspecified(self, example: T) -> T:
        """A result for which any value will do."""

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

    @abstractmethod
    def scan(self, op: str, arg: T, dim: int) -> T:
        """The running sum, prod, max or min of a tensor that is not empty."""

    @abstractmethod
    def scatter(self, arg: T, index: T, src: T, dim: int) -> T:
        """As torch.scatter, where `src` has the shape of `index`, which is not empty. Calls `check_indices`."""

    @abstractmethod
    def combine(self, op: str, arg: T, index: T, src: T, dim: int) -> T:
        """As `scatter`, but each element is reduced with all the values that name it. Calls `fold_into`."""

    def fold_into(self, op: str, arg: T, targets: Tensor, values: T) -> T:
        """Reduces each element of `arg` with the `values` whose target is its row-major position.

        Elements with equally many terms are reduced together, so nothing is padded and each term is held once.
        """
        keys = torch.cat([torch.arange(prod(arg.shape), device=targets.device), targets.flatten()])
        terms = self.move(lambda *planes: torch.cat([plane.flatten() for plane in planes]), arg, values)
        order, counts = keys.argsort(stable=True), keys.bincount()
        starts, places, totals = counts.cumsum(0) - counts, [], []
        for count in torch.unique(counts[counts > 1]).tolist():
            places.append((counts == count).nonzero())
            picks = order[starts[places[-1]] + torch.arange(count, device=keys.device)]
            totals.append(self.fold_rows(op, self.move(partial(torch.take, index=picks), terms)))

        def placed(base: Tensor, *planes: Tensor) -> Tensor:
            return base.flatten().index_put((torch.cat(places),), torch.cat(planes)).view(base.shape)

        return self.move(placed, arg, *totals)

    def fold_rows(self, op: str, terms: T) -> T:
        """What a scatter makes of each row of a matrix, as a column."""
        return self.reduce(op, terms, (1,))

    @abstractmethod
    def random(self, normal: bool, shape: Sequence[int], first: T, second: T) -> T:
        """Between two ends, or with a mean and a deviation, in their dtype."""

    @abstractmethod
    def matmul(self, lhs: T, rhs: T, bias: T | None) -> T:
        """Of matrices or batches of them, none empty, in any dtype that torch multiplies."""

    @abstractmethod
    def attention(self, query: T, key: T, value: T, bias: T, dropout: float, scale: float) -> tuple[T, T]:
        """The output and the log-sum-exp. There are queries, and `bias` is -inf for the keys left out."""

    @abstractmethod
    def attention_gradients(self, operands: Sequence[T], kept: Tensor, dropout: float, scale: float) -> tuple[T, ...]:
        """`operands` are the first six of `sdpfa_bwd`, none empty. `kept` says which keys each query sees."""

    @abstractmethod
    def sort(self, arg: T, dim: int, count: int, descending: bool, stable: bool, ordered: bool) -> tuple[T, T]:
        """The first `count` values, which are at least one, and their positions; in any order unless `ordered`."""


def check_indices(index: Tensor, bad: Tensor, size: int) -> None:
    if bad.any():
        position = bad.nonzero()[0].tolist()
        raise BadIndexError(f"expected indices from 0 to {size - 1}, got {index[tuple(position)].item()} at {position}")


def scatter_targets(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """The row-major position, in a tensor of `shape`, that each element of `index` names."""
    targets = torch.zeros_like(index)
    for at, size in enumerate(shape):
        along = torch.arange(index.shape[at], device=index.device).view(-1, *[1] * (len(shape) - at - 1))
        targets = targets * size + (index if at == dim else along)
    return targets


class Calculator(Generic[T]):
    """A domain on a device."""

    def __init__(self, domain: Domain[T], device: torch.device) -> None:
        self.domain = domain
        self.device = device

    def number(self, number: Any, dtype: torch.dtype) -> T:
        wide = torch.float64 if isinstance(number, Real) else torch.complex128
        exact = torch.tensor(number, dtype=torch.int64 if hasattr(number, "__index__") else wide, device=self.device)
        return self.domain.lift(eager.cast(exact, dtype))

    def integer(self, extent: T | int) -> int:
        return extent if isinstance(extent, int) else int(self.domain.item(extent))

    def working(self, arg: T, dtype: torch.dtype | None = None) -> T:
        """`arg` cast to `dtype`, and on to the dtype in which ops on that are carried out."""
        dtype = dtype or arg.dtype
        return self.domain.cast(self.domain.cast(arg, dtype), working_dtype(dtype))

    def apply(self, op: str, first: T, *others: T | float) -> T:
        """A pointwise op in `first`'s dtype, which must be a working one."""
        operands = (self.number(each, first.dtype) if isinstance(each, int | float) else each for each in others)
        return self.domain.pointwise(row_for(op, first.dtype), [first, *operands])

    def filled(self, arg: T, shape: Sequence[int]) -> T:
        return self.domain.move(lambda plane: plane.expand(shape), arg)

    def reshaped(self, arg: T, shape: Sequence[int]) -> T:
        return self.domain.move(lambda plane: plane.reshape(shape), arg)

    def gather(self, arg: T, index: T, dim: int) -> T:
        if 0 in index.shape:
            return self.filled(self.number(0, arg.dtype), index.shape)
        movement.check_size(index.shape, self.device)
        return self.domain.gather(arg, index, dim)

    def take(self, arg: T, index: T, dim: int) -> T:
        """A gather in which the other axes broadcast."""
        shape = list(movement.broadcast_shape(arg.shape, index.shape))
        shape[dim] = -1
        return self.gather(self.filled(arg, shape), self.filled(index, shape), dim)
