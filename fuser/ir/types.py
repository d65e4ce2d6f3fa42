"""The types of values. The same classes serve at definition, with sizes unknown, and at a call, with all known."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fuser.ir.dtypes import DataType, Number


class Axis(NamedTuple):
    """One dimension of a tensor.

    A broadcast axis holds one element: with size 1 it stretches to meet another operand, and with any other
    size it is already expanded. An axis declared -1 is no broadcast axis, even in a call where its size is 1.
    """

    size: int | None
    broadcast: bool = False

    @staticmethod
    def of(size: int | None) -> "Axis":
        return Axis(size, size == 1)

    @property
    def stretches(self) -> bool:
        return self.broadcast and self.size == 1

    @property
    def expanded(self) -> bool:
        return self.broadcast and self.size != 1


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DataType
    axes: tuple[Axis, ...]
    # A reduction's own result promotes like a tensor with axes, even when none is left.
    reduced: bool = False

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """Sizes, with -1 for an unknown one."""
        return tuple(-1 if axis.size is None else axis.size for axis in self.axes)

    @property
    def materialized(self) -> "TensorType":
        """With no axis expanded."""
        return TensorType(self.dtype, tuple(Axis.of(axis.size) for axis in self.axes))

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class ScalarType:
    dtype: DataType
    value: Number | None = None  # where the host can work it out, which it does for no complex one
    axes: ClassVar[tuple[Axis, ...]] = ()  # as a tensor of rank 0 has
    shape: ClassVar[tuple[int, ...]] = ()
    rank: ClassVar[int] = 0

    def __str__(self) -> str:
        return f"{self.dtype.name} scalar"


Type = TensorType | ScalarType
