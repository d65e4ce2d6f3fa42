"""How types, numbers, indices and predicates are spelled in C++."""

import math
from collections.abc import Callable

import numpy as np

from fuser.ir import DataType, Kind, Number
from fuser.ir.dtypes import working_dtype
from fuser.lower.index import Atom, Expr
from fuser.lower.predicate import Predicate

C_TYPES = {
    DataType.Bool: "bool",
    DataType.UInt8: "uint8",
    DataType.Int8: "int8",
    DataType.Int16: "int16",
    DataType.Int32: "int",
    DataType.Int: "int64",
    DataType.Float8_e4m3fn: "float8_e4m3",
    DataType.Float8_e5m2: "float8_e5m2",
    DataType.Half: "half",
    DataType.BFloat16: "bfloat16",
    DataType.Float: "float",
    DataType.Double: "double",
    DataType.ComplexFloat: "complex<float>",
    DataType.ComplexDouble: "complex<double>",
}


def vector_type(dtype: DataType, width: int) -> str:
    return C_TYPES[dtype] if width == 1 else f"Vector<{C_TYPES[dtype]}, {width}>"


def literal(value: Number, dtype: DataType) -> str:
    """An expression of exactly this type and value, safe to put beside any operator."""
    if dtype.kind is Kind.BOOL:
        return "true" if value else "false"
    if (working := working_dtype(dtype).real) is not dtype:
        return f"cast<{C_TYPES[dtype]}>({literal(value, working)})"
    if dtype.kind is Kind.INT:
        suffix = "LL" if dtype is DataType.Int else ""
        # C++ has no literal for the lowest integer: it would negate one that is too large.
        text = f"{value + 1}{suffix} - 1" if value == dtype.lowest else f"{value}{suffix}"
    elif math.isfinite(value):
        text = f"{np.float32(value)!s}f" if dtype is DataType.Float else repr(value)
    else:
        text = "not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "-infinity()"
        text = text if dtype is DataType.Float else f"double({text})"
    return f"({text})" if text.startswith("-") else text


def reciprocal(divisor: int) -> int:
    """A shift above a 32-bit multiplier, which divide any number below 2^31 exactly (Granlund and Montgomery)."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // divisor)


def index_text(expr: Expr, name: Callable[[Atom], str]) -> str:
    text = ""
    for monomial, coefficient in sorted(expr.terms.items(), key=lambda term: (term[1] < 0, not term[0], -abs(term[1]))):
        factors = [name(atom) for atom in monomial] + [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
        sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
        text += sign + " * ".join(factors)
    return text or "0"


def predicate_text(predicate: Predicate, name: Callable[[Atom], str]) -> str:
    tests = []
    for bound in predicate.bounds:
        positive = Expr({monomial: factor for monomial, factor in bound.terms.items() if factor > 0})
        negative = positive - bound
        if negative.variables and not positive.variables:
            tests.append(f"{index_text(negative, name)} < {index_text(positive + 1, name)}")
        else:
            tests.append(f"{index_text(positive, name)} >= {index_text(negative, name)}")
    return " && ".join(tests) or "true"
