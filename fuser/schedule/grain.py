"""The order in which a value's elements lie in the memory that it is worked out from.

Nothing here decides a result: loops that follow the grain only read memory in order.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from fuser import tuning
from fuser.lower.graph import Effect, Overlay, Prim, Ragged, Reduce, Source, View, in_order
from fuser.lower.index import (
    ONE,
    ZERO,
    Division,
    Expr,
    Index,
    axis_variables,
    dense_strides,
    divisions_in,
    dot,
    flatten,
    product,
    unflatten,
)
from fuser.options import DeviceProfile
from fuser.schedule.patterns import reshapes


class Digit(NamedTuple):
    """A part of an axis: `index[dim] // place % extent`."""

    dim: int
    place: Expr
    extent: Expr


@dataclass(frozen=True)
class Walk:
    """An order for the elements of a shape, or of some of its axes."""

    shape: Index
    digits: tuple[Digit, ...]  # outermost first

    @staticmethod
    def by_steps(shape: Index, steps: dict[Digit, int]) -> Walk:
        """`steps` has the digits in row-major order. Those that take no step keep their places."""
        moving = iter(sorted(filter(steps.__getitem__, steps), key=lambda digit: -steps[digit]))
        digits: list[Digit] = []
        for digit in (next(moving) if step else digit for digit, step in steps.items()):
            if digits and (digits[-1].dim, digits[-1].place) == (digit.dim, digit.place * digit.extent):
                digit = digit._replace(extent=digit.extent * digits.pop().extent)
            digits.append(digit)
        return Walk(shape, tuple(digits))

    @staticmethod
    def row_major(shape: Index) -> Walk:
        return Walk(shape, tuple(Digit(dim, ONE, extent) for dim, extent in enumerate(shape) if extent.value > 1))

    @property
    def extent(self) -> Expr:
        return product(digit.extent for digit in self.digits)

    @property
    def innermost_first(self) -> list[int]:
        """All axes."""
        return list(dict.fromkeys([*(digit.dim for digit in self.digits[::-1]), *range(len(self.shape))]))

    def along(self, dims: Container[int]) -> Walk:
        return replace(self, digits=tuple(digit for digit in self.digits if digit.dim in dims))

    def across(self, dims: Container[int]) -> Walk:
        """Along the other axes."""
        return replace(self, digits=tuple(digit for digit in self.digits if digit.dim not in dims))

    def index(self, position: Expr, start: Index | None = None) -> Index:
        """Of the element at that position. On the axes that are left out, it is as in `start`, or else 0."""
        index = list(start or (ZERO,) * len(self.shape))
        for digit, at in zip(self.digits, unflatten(position, [digit.extent for digit in self.digits]), strict=True):
            index[digit.dim] += at * digit.place
        return tuple(index)

    def position(self, index: Index) -> Expr:
        def value(digit: Digit) -> Expr:
            at = index[digit.dim] if digit.place == ONE else index[digit.dim] // digit.place
            return at if digit.place.value * digit.extent.value == self.shape[digit.dim].value else at % digit.extent

        return flatten(list(map(value, self.digits)), [digit.extent for digit in self.digits])


@dataclass(frozen=True)
class Trail:
    """From a value's index to an offset in some memory."""

    origin: object
    strides: Index
    itemsize: int
    count: int  # about how many distinct elements it reaches
    moves: tuple[Callable[[Index], Index], ...] = ()

    def offset(self, index: Index) -> Expr:
        for move in self.moves:
            index = move(index)
        return dot(index, self.strides)

    def steps(self, shape: Index) -> dict[Digit, int]:
        """How far each digit moves it. An axis has several where a reshape has merged axes that lie apart."""
        axes = axis_variables(shape)
        offset = self.offset(axes)
        first, divisions = offset.at({}), divisions_in(offset)

        def step(digit: Digit) -> int:
            """Where an element is repeated, as by upsampling, the first step goes nowhere."""
            ends = (digit.place.value, digit.place.value * (digit.extent.value - 1))
            moves = (abs(offset.at(dict.fromkeys(axes[digit.dim].variables, end)) - first) for end in ends)
            return next(filter(None, moves), 0)

        return {
            digit: step(digit)
            for dim, extent in enumerate(shape)
            if extent.value > 1
            for digit in _digits(dim, extent, [each for each in divisions if each.numerator == axes[dim]])
        }

    def walk(self, shape: Index) -> Walk:
        return Walk.by_steps(shape, self.steps(shape))

    def spacing(self, shape: Index) -> int:
        """The bytes that memory moves for each element, gaps included."""
        return min(min(filter(None, self.steps(shape).values()), default=0) * self.itemsize, tuning.SECTOR)


def _digits(dim: int, extent: Expr, divisions: Sequence[Division]) -> Iterator[Digit]:
    places = [extent]
    for divisor in sorted((each.divisor for each in divisions), key=lambda divisor: -divisor.value):
        if 1 < divisor.value < places[-1].value and places[-1] % divisor == ZERO:
            places.append(divisor)
    return (Digit(dim, place, above // place) for above, place in pairwise([*places, ONE]))


class Grains:
    def __init__(self, profile: DeviceProfile) -> None:
        self._tangled: set[Prim] = set()
        self._cache_bytes = profile.cache_bytes
        self._trails: dict[Prim, tuple[Trail, ...]] = {}
        self._walks: dict[Prim, Walk] = {}

    def trails(self, prim: Prim) -> tuple[Trail, ...]:
        """To the memory that `prim` takes about an element from for each of its own; the most bytes first."""
        return tuple(trail for trail in self._heaviest(prim) if tuning.GRAIN_SHARE * trail.count >= prim.count)

    def walk(self, prim: Prim) -> Walk:
        if prim not in self._walks:
            trails = self._heaviest(prim)
            self._walks[prim] = trails[0].walk(prim.shape) if trails else Walk.row_major(prim.shape)
        return self._walks[prim]

    def is_tangled(self, prim: Prim) -> bool:
        """Whether it is a large reshape that leaves no axis along its memory. Its grain is then row-major."""
        self._heaviest(prim)
        return prim in self._tangled

    def layout(self, prim: Prim, readers: Iterable[Prim]) -> list[int]:
        """Its axes in a buffer, innermost first. `readers` are worked out from it, each from the one before.

        A small table that is read over and over runs the way of the large memory beside which it is read.
        """
        own = self.walk(prim).innermost_first
        views: list[View] = []
        for reader in readers:
            views += [reader] if isinstance(reader, View) else []
            if reader.count > prim.count and self.trails(reader):
                first, second = self.walk(reader).index(ZERO), self.walk(reader).index(ONE)
                for view in reversed(views):
                    first, second = view.source_index(first), view.source_index(second)
                return sorted(own, key=lambda dim: first[dim].at({}) == second[dim].at({}))
        return own

    def _heaviest(self, prim: Prim) -> tuple[Trail, ...]:
        for each in in_order([prim], self._trails):
            found: dict[object, Trail] = {}
            for trail in self._find(each):
                if trail.origin not in found and len(trail.moves) <= tuning.LONGEST_TRAIL:
                    found[trail.origin] = replace(trail, count=each.count) if trail.count > each.count else trail
            ranked = sorted(found.values(), key=lambda trail: -trail.count * trail.itemsize)
            if ranked and self._tangles(each, ranked[0]):
                self._tangled.add(each)
                ranked = [_dense(each)]
            self._trails[each] = tuple(ranked[: tuning.TRAILS])
        return self._trails[prim]

    def _tangles(self, prim: Prim, trail: Trail) -> bool:
        is_large = tuning.CACHE_SHARE * trail.count * trail.itemsize > self._cache_bytes
        is_repeated = prim.count > 2 * trail.count  # so a copy would be far larger than that memory
        if not is_large or is_repeated or not isinstance(prim, View) or not reshapes(prim):
            return False
        if not all(extent.is_constant for extent in prim.shape):  # a symbol may hide digits that do follow the memory
            return False
        before = replace(trail, moves=trail.moves[1:]).spacing(prim.operands[0].shape)
        return before < tuning.SECTOR == trail.spacing(prim.shape)

    def _find(self, prim: Prim) -> Iterator[Trail]:
        if isinstance(prim, Source):
            yield Trail(
                prim.buffer, prim.buffer.strides, prim.dtype.itemsize, prim.buffer.nbytes // prim.dtype.itemsize
            )
        elif isinstance(prim, Effect | Ragged):
            yield _dense(prim)
        elif isinstance(prim, View):
            yield from self._through(prim.operands[0], prim.source_index)
        elif isinstance(prim, Reduce):
            yield from self._through(prim.operands[0], partial(_with_zeros, prim.dims))
        elif isinstance(prim, Overlay):
            for piece, corner in zip(prim.operands, prim.corners, strict=False):
                yield from self._through(piece, partial(_from_corner, corner))
        else:  # a gather is taken to keep its table's order
            yield from (trail for operand in prim.operands if operand.shape for trail in self._trails[operand])

    def _through(self, operand: Prim, move: Callable[[Index], Index]) -> Iterator[Trail]:
        return (replace(trail, moves=(move, *trail.moves)) for trail in self._trails[operand])


def _dense(prim: Prim) -> Trail:
    return Trail(prim, dense_strides(prim.shape), prim.dtype.itemsize, prim.count)


def _with_zeros(dims: Sequence[int], index: Index) -> Index:
    rest = iter(index)
    return tuple(ZERO if dim in dims else next(rest) for dim in range(len(index) + len(dims)))


def _from_corner(corner: Index, index: Index) -> Index:
    return tuple(at - start for at, start in zip(index, corner, strict=True))
