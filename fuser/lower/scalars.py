"""What one thread computes: a graph of scalar expressions, in which equal ones are one object."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from fuser.ir import DataType, Number
from fuser.lower.graph import Buffer
from fuser.lower.index import Atom, Expr, Var
from fuser.lower.predicate import Predicate


class Scalar:
    """`uses` lists all that it is computed from, and so which loop variables it depends on."""

    def __init__(self, dtype: DataType, *uses: Scalar | Expr | Predicate) -> None:
        self.dtype = dtype
        self.uses = uses
        self.variables: frozenset[Var] = frozenset[Var]().union(*(use.variables for use in uses))

    @property
    def parts(self) -> Iterator[Scalar | Atom]:
        return (part for use in self.uses for part in named_in(use))


def expressions_in(use: Expr | Predicate) -> tuple[Expr, ...]:
    return use.bounds if isinstance(use, Predicate) else (use,)


def named_in(use: Scalar | Expr | Predicate) -> Iterator[Scalar | Atom]:
    """What must have a name before `use` can be spelled."""
    if isinstance(use, Scalar):
        return iter([use])
    return (atom for expr in expressions_in(use) for atom in expr.atoms)


class Literal(Scalar):
    def __init__(self, dtype: DataType, spelling: str, value: Number) -> None:
        """`spelling` is the value's repr, which tells -0.0 from 0.0 when equal literals are merged."""
        super().__init__(dtype)
        self.value = value


class Argument(Scalar):
    def __init__(self, dtype: DataType, position: int) -> None:
        super().__init__(dtype)
        self.position = position


class Compute(Scalar):
    """A C++ expression over its operands: scalars, indices or predicates."""

    def __init__(self, dtype: DataType, code: str, *operands: Scalar | Expr | Predicate) -> None:
        super().__init__(dtype, *operands)
        self.code = code


class Load(Scalar):
    """`width` consecutive elements. Where the predicate fails, nothing is read and the value is zero."""

    def __init__(self, buffer: Buffer, offset: Expr, predicate: Predicate, width: int) -> None:
        super().__init__(buffer.dtype, offset, predicate)
        self.buffer, self.offset, self.predicate, self.width = buffer, offset, predicate, width


class Checked(Scalar):
    """`position` if it lies in [0, extent), else 0; where the predicate holds, a bad one is reported."""

    def __init__(self, position: Scalar, extent: Expr, predicate: Predicate, label: str) -> None:
        super().__init__(DataType.Int, position, extent, predicate)
        self.label = label


class DataIndex(Var):
    """A checked position, as a variable of the index algebra."""

    def __init__(self, checked: Checked, extent: int) -> None:
        super().__init__("position", extent, checked.variables)
        self.checked = checked


class Reduced(Scalar):
    """The result of a reduction that an earlier pass of the same kernel finishes. It varies with the row alone."""


_Made = TypeVar("_Made", bound=Scalar | DataIndex)


class ScalarPool:
    def __init__(self) -> None:
        self._made: dict[tuple[Any, ...], Any] = {}

    def make(self, kind: type[_Made], *args: Any) -> _Made:
        key = (kind, *args)
        if key not in self._made:
            self._made[key] = kind(*args)
        made: _Made = self._made[key]
        return made

    def literal(self, value: Number, dtype: DataType) -> Literal:
        return self.make(Literal, dtype, repr(value), value)

    def unwanted(self, dtype: DataType, predicate: Predicate) -> Scalar:
        """A placeholder under a predicate that is known never to hold. The emulator checks that."""
        return self.make(Compute, dtype, "unwanted<{type}>({0})", predicate)

    @property
    def loads(self) -> list[Load]:
        return [made for made in self._made.values() if isinstance(made, Load)]
