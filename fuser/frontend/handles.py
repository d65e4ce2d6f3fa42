"""What a definition hands back to its script: tensors, scalars and vectors of scalars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

from fuser.ir import Const, DataType, TensorType, Type, Value

if TYPE_CHECKING:
    from fuser.frontend.recorder import Recorder


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Handle, *other: object) -> Any:
        return self.recorder.call(op, (*other, self) if reflected else (self, *other), {})

    return apply


class Handle:
    """A value of one definition. `==` compares handles, as in nvFuser; `fd.ops.eq` compares elements."""

    def __init__(self, recorder: Recorder, ref: Value | Const, type: Type) -> None:
        self.recorder = recorder
        self.ref = ref
        self.type = type

    def dtype(self) -> DataType:
        return self.type.dtype

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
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

    def __repr__(self) -> str:
        return f"Tensor(T{self.ref.id}: {self.type})"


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
        position = range(self.size)[index]
        if position not in self._made:
            self._made[position] = self._make(position)
        return self._made[position]

    def __repr__(self) -> str:
        return f"Vector(size={self.size})"
