"""What a definition hands back to its script: tensors, scalars and vectors of scalars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Number
from typing import Any, Protocol, overload

from fuser.errors import FusionError
from fuser.frontend.indexing import subscript
from fuser.ir import OPS, Const, DataType, TensorType, Type, Value


class Records(Protocol):
    def call(self, name: str, args: tuple[object, ...], keywords: dict[str, object]) -> Any: ...


def _method(handle: Handle, op: str, /, *args: object, **keywords: object) -> Any:
    return handle.recorder.call(op, (handle, *args), keywords)


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Handle, *other: object) -> Any:
        return self.recorder.call(op, (*other, self) if reflected else (self, *other), {})

    return apply


def _comparison(op: str) -> Callable[..., Any]:
    def compare(self: Handle, other: object) -> Any:
        if op in ("eq", "ne"):
            both_tensors = isinstance(self, Tensor) and isinstance(other, Tensor)
            if both_tensors or not isinstance(other, Handle | Number):
                return NotImplemented  # Python then compares identities
        result = self.recorder.call(op, (self, other), {})
        result.is_comparison = True
        return result

    return compare


class Handle:
    """A value of one definition. As in nvFuser, `==` between two tensors compares the handles, not the elements."""

    is_comparison = False
    is_unsigned = False  # declared UInt64, and recorded as the Int of the same bits

    def __init__(self, recorder: Records, ref: Value | Const, type: Type) -> None:
        self.recorder = recorder
        self.ref = ref
        self.type = type

    def dtype(self) -> DataType:
        return self.type.dtype

    def is_tensor(self) -> bool:
        return isinstance(self, Tensor)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Until 2023, each op was also a method of its first operand."""
        if name not in OPS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return partial(_method, self, name)

    def __bool__(self) -> bool:
        if self.is_comparison:
            raise FusionError(
                f"expected a Python bool to branch on, got {self!r}, which has no value until the fusion runs: "
                "use fd.ops.where, or `is` to compare handles"
            )
        return True

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", reflected=True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _comparison("lt"), _comparison("le"), _comparison("gt"), _comparison("ge")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")


class Scalar(Handle):
    def __repr__(self) -> str:
        return f"Scalar({self.ref.value!r})" if isinstance(self.ref, Const) else f"Scalar(S{self.ref.id}: {self.type})"


class Tensor(Handle):
    ref: Value
    type: TensorType

    @property
    def ndim(self) -> int:
        return self.type.rank

    def size(self, dim: int) -> Scalar:
        size: Scalar = self.recorder.call("size", (self, dim), {})
        return size

    def shape(self) -> Vector:
        return Vector(self.ndim, self.size)

    def __getitem__(self, index: object) -> Tensor:
        part: Tensor = subscript(self, index)
        return part

    __iter__ = None  # or Python would loop with `__getitem__`, along a symbolic axis for ever

    def __repr__(self) -> str:
        return f"Tensor(T{self.ref.id}: {self.type})"


class NoSuchEntryError(FusionError, IndexError):
    """A position outside a Vector. Also an IndexError, which is what ends a loop over a sequence."""


class Vector(Sequence[Scalar]):
    """A list of scalars. Each is recorded when first used, so an unused shape adds no op to the program."""

    def __init__(self, size: int, make: Callable[[int], Scalar]) -> None:
        self.size = size
        self._make = make
        self._made: dict[int, Scalar] = {}

    def __len__(self) -> int:
        return self.size

    @overload
    def __getitem__(self, index: int) -> Scalar: ...
    @overload
    def __getitem__(self, index: slice) -> list[Scalar]: ...
    def __getitem__(self, index: int | slice) -> Scalar | list[Scalar]:
        if isinstance(index, slice):
            return [self[position] for position in range(self.size)[index]]
        if not isinstance(index, Integral) or not -self.size <= index < self.size:
            raise NoSuchEntryError(f"expected a position in a vector of {self.size} scalars, got {index!r}")
        position = index % self.size
        if position not in self._made:
            self._made[position] = self._make(position)
        return self._made[position]

    def __add__(self, other: Sequence[object]) -> list[object]:
        """The direct dialect's vectors are lists."""
        return [*self, *other]

    def __radd__(self, other: Sequence[object]) -> list[object]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"Vector(size={self.size})"
