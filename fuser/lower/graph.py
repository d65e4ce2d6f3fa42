"""The few primitives that every op decomposes into. Each says what one element of its result is."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from math import prod
from typing import Self, TypeVar, dataclass_transform

import torch

from fuser.ir import DataType, Number
from fuser.lower.index import ZERO, Expr, Index, dot
from fuser.lower.opcodes import identity_of

_Walked = TypeVar("_Walked")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class _Unique:
    """Each subclass is a frozen dataclass that compares by identity. Its fields' repr could be the whole graph."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Buffer(_Unique):
    """Strided memory: an input, an output or an intermediate."""

    name: str
    dtype: DataType
    shape: Index
    strides: Index
    lead: Expr = ZERO  # elements from the last 16-byte boundary to its first
    position: int | None = None  # among the call's inputs, if it is one

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(extent.value for extent in self.shape)

    @property
    def span(self) -> Expr:
        """Elements from its first to its last, gaps included."""
        return dot([extent - 1 for extent in self.shape], self.strides) + 1 if all(self.sizes) else ZERO

    @property
    def nbytes(self) -> int:
        """Of its distinct elements."""
        return self.dtype.itemsize * prod(
            size if stride.value else min(size, 1) for size, stride in zip(self.sizes, self.strides, strict=True)
        )


class Prim(_Unique):
    dtype: DataType
    shape: Index
    operands: tuple[Prim, ...]

    @property
    def count(self) -> int:
        return prod(extent.value for extent in self.shape)

    @property
    def needs(self) -> tuple[Prim, ...]:
        """All that must come before it."""
        return self.operands

    def over(self, new: Mapping[Prim, Prim]) -> Self:
        """The same primitive, of what `new` puts in the place of each that it needs."""
        operands = tuple([new[each] for each in self.operands])
        return self if operands == self.operands else replace(self, operands=operands)


class Source(Prim):
    buffer: Buffer


class Fill(Prim):
    value: Number


class HostScalar(Prim):
    """The call's input at `position`, passed by value."""

    position: int


class Coordinate(Prim):
    """An integer that is a function of the element's index."""

    of: Callable[[Index], Expr]


class Map(Prim):
    """An opcode applied to the operands' elements. Each operand has this shape, or is 0-d."""

    op: str


class Statistic(Map):
    """Worked out once, beside the reductions that it is made of, so that other kernels load it and not them."""


class View(Prim):
    """The operand's element at another index."""

    source_index: Callable[[Index], Index]


class Reindexed(View):
    """A gather whose positions are a function of the index. To the caller it is a new tensor, never a view."""


class Held(View):
    """Its operand, worked out before an input that it depends on is updated."""


class Overlay(Prim):
    """Pad and cat: the first operand that covers the index when placed at its corner.

    With `filled`, the last operand is a 0-d value for whatever the others leave; without, they leave nothing.
    """

    corners: tuple[Index, ...]
    filled: bool


class Gather(Prim):
    """Operands (table, positions): the table's element, with axis `dim` of the index read from `positions`."""

    dim: int
    label: str | None  # names the op when a position is out of range; None if none can be


class Combining(Prim):
    combiner: str  # a pointwise op that has an identity

    @property
    def identity(self) -> Number:
        return identity_of(self.combiner, self.dtype)


class Reduce(Combining):
    """Folds the axes `dims` away. They hold at least two elements."""

    dims: tuple[int, ...]

    @property
    def terms(self) -> int:
        """Of each result."""
        return self.operands[0].count // self.count


class Deviations(Reduce):
    """The sum of (x - mean of x) squared, where any stable way to work it out will do."""


class Bands(Reduce):
    """Partial results down the columns of a matrix: the operand's axes are (band, row in the band, columns...).

    Past the matrix's `rows`, the operand holds the identity.
    """

    rows: Expr


class Ragged(Combining):
    """Operands (terms, counts): folds as many of the terms along their last axis as each count says, in order."""


class Scan(Combining):
    """The running fold along `dim`, each element included. That axis holds at least two."""

    dim: int


class Effect(Prim):
    """Changes memory or a generator's state, and so has a place in an order that its operands do not tell."""

    after: tuple[Prim, ...] = field(default=(), kw_only=True)  # the effects that it must follow

    @property
    def needs(self) -> tuple[Prim, ...]:
        return (*self.after, *self.operands)

    def over(self, new: Mapping[Prim, Prim]) -> Self:
        operands, after = (tuple(new[each] for each in some) for some in (self.operands, self.after))
        return self if (*after, *operands) == self.needs else replace(self, operands=operands, after=after)


class Store(Effect):
    """Writes its first operand to memory, and stands for what that memory then holds."""

    target: Buffer | None = None  # an output or an input; without one, it is an intermediate that a later launch reads
    # Where each element lies in the target, if it has another shape or only a part of it is written.
    place: Callable[[Index], Index] | None = None

    @property
    def updates(self) -> bool:
        """Whether it writes an input."""
        return self.target is not None and self.target.position is not None


class Scatter(Store):
    """Operands (values, positions, and perhaps a mask): each value goes to its own index, but for axis `dim`.

    Unless it updates an input, it writes into the memory of the one store that it comes after, its base. Of values that
    overwrite each other, any one wins.
    """

    _: KW_ONLY
    dim: int
    label: str  # names the op when a position is out of range
    combiner: str | None = None  # the pointwise op that joins each value to what is there, atomically

    @property
    def base(self) -> Prim:
        return self.after[0].operands[0]


class LibraryCall(_Unique):
    name: str
    function: Callable[..., Sequence[torch.Tensor]]


class LibraryResult(Effect):
    """One result of a call of torch on the operands, each of which is empty or a view of memory."""

    call: LibraryCall
    number: int


class Key(LibraryResult):
    """The seed or the offset that a call takes from torch's generator, for all its random ops."""


def walk(
    roots: Iterable[_Walked], done: Container[_Walked], parts_of: Callable[[_Walked], Iterable[_Walked]]
) -> Iterator[_Walked]:
    """What `roots` need and `done` lacks, parts first. Iterative, as programs and expressions may be very deep."""
    seen: set[_Walked] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            yield item
        elif item not in seen and item not in done:
            seen.add(item)
            stack.append((item, True))
            stack += ((part, False) for part in reversed(list(parts_of(item))))


def in_order(roots: Iterable[Prim], done: Container[Prim] = ()) -> list[Prim]:
    return list(walk(roots, done, lambda prim: prim.needs))


def rewritten(roots: Sequence[Prim], rule: Callable[[Prim, Prim], Prim]) -> list[Prim]:
    """What to compute in the place of `roots`. `rule` gets each primitive, and the same over its new operands."""
    new: dict[Prim, Prim] = {}
    for prim in in_order(roots):
        new[prim] = rule(prim, prim.over(new))
    return [new[root] for root in roots]
