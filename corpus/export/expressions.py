"""Pieces of torch source that know their dtype, and whether they need parentheses."""

import math
from dataclasses import dataclass, replace

from fuser.ir import Const, DataType, Kind, Number
from fuser.ir.dtypes import FLOAT8_DTYPES, convert, convert_complex
from fuser.ir.script import number_text

_CASTS = {
    DataType.Bool: "bool",
    DataType.UInt8: "byte",
    DataType.Int8: "char",
    DataType.Int16: "short",
    DataType.Int32: "int",
    DataType.Int: "long",
    DataType.Half: "half",
    DataType.BFloat16: "bfloat16",
    DataType.Float: "float",
    DataType.Double: "double",
    DataType.ComplexFloat: "cfloat",
    DataType.ComplexDouble: "cdouble",
}
_FLOAT_RANGE = (1e-37, 1e38)


@dataclass(frozen=True)
class Expression:
    """A tensor; or a Python number, which is a literal if `value` is set."""

    text: str
    dtype: DataType
    is_tensor: bool = True
    value: Number | None = None
    compound: bool = False

    def __str__(self) -> str:
        """The text as an operand of an operator or a method."""
        return f"({self.text})" if self.compound else self.text

    def method(self, call: str, dtype: DataType | None = None) -> "Expression":
        return Expression(f"{self}.{call}", dtype or self.dtype)

    def tensor(self) -> "Expression":
        if self.is_tensor:
            return self
        return Expression(f"torch.tensor({self.text}, dtype={self.dtype.torch}, device=device)", self.dtype)

    def number(self) -> "Expression":
        return Expression(f"{self}.item()", self.dtype, is_tensor=False) if self.is_tensor else self

    def to(self, dtype: DataType) -> "Expression":
        """Cast as a kernel casts. A number stays one where torch would read it just so."""
        if dtype is self.dtype:
            return self
        if self.dtype.kind is Kind.COMPLEX and Kind.BOOL < dtype.kind < Kind.COMPLEX:  # torch's own cast warns
            return self.tensor().method("real", self.dtype.real).to(dtype)
        if self.value is not None:
            # torch rounds 0.1 to float32 by itself, and 0.1 reads better than 0.10000000149011612.
            low, high = _FLOAT_RANGE
            plain = (self.dtype, dtype) == (DataType.Double, DataType.Float) and low < abs(self.value) < high
            return replace(self, dtype=dtype) if plain else literal(convert(self.value, dtype), dtype)
        if not self.is_tensor and (self.dtype, dtype) in _LOSSLESS_NUMBERS:
            return replace(self, dtype=dtype)
        through_float = dtype.is_narrow and (self.dtype.kind is Kind.INT or self.dtype is DataType.Double)
        source = self.tensor().to(DataType.Float) if through_float else self.tensor()
        return source.method(f"{_CASTS[dtype]}()" if dtype in _CASTS else f"to({dtype.torch})", dtype)

    def computable(self) -> "Expression":
        """Few of torch's ops take a float8."""
        return self.to(DataType.Float) if self.dtype in FLOAT8_DTYPES else self


_LOSSLESS_NUMBERS = frozenset({(DataType.Int32, DataType.Int), (DataType.Float, DataType.Double)})


def constant(const: Const) -> Expression:
    if isinstance(const.value, complex):
        return Expression(number_text(convert_complex(const.value, const.dtype)), const.dtype, is_tensor=False)
    return literal(convert(const.value, const.dtype), const.dtype)


def literal(value: Number, dtype: DataType) -> Expression:
    negative = math.isfinite(value) and math.copysign(1, value) < 0
    return Expression(number_text(value), dtype, is_tensor=False, value=value, compound=negative)


def call(function: str, *arguments: Expression | str, dtype: DataType) -> Expression:
    texts = (argument if isinstance(argument, str) else argument.text for argument in arguments)
    return Expression(f"{function}({', '.join(texts)})", dtype)


def infix(lhs: Expression, operator: str, rhs: Expression, dtype: DataType) -> Expression:
    left, right = (side.text if side.value is not None and operator != "**" else str(side) for side in (lhs, rhs))
    return Expression(f"{left} {operator} {right}", dtype, lhs.is_tensor or rhs.is_tensor, compound=True)
