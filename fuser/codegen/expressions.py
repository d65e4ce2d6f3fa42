"""Each opcode as a C++ expression over its operands {0}, {1}, ...

{type} is the result's type. {f} is "f" on Float and empty on Double, as in C's math library. The helpers are in
`include/scalar.cuh`, `include/calls.cuh` and `include/complex.cuh`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fuser.codegen.text import C_TYPES
from fuser.ir import DataType
from fuser.lower.opcodes import Own, dtype_within


class Spelling(NamedTuple):
    """By the kind of the operands, in the order of `Kind`. Each that the op's row lists must be here."""

    bools: str | None = None
    ints: str | None = None
    floats: str | None = None
    complexes: str | None = None


def _real(floats: str, ints: str | None = None, complexes: str | None = None) -> Spelling:
    return Spelling(None, ints or floats, floats, complexes)


def _analytic(name: str, floats: str | None = None) -> Spelling:
    on_complex = f"analytic({{0}}, complex_{name}, complex_{name})"
    return Spelling(floats=floats or name + "{f}({0})", complexes=on_complex)


def _operator(sign: str, ints: str | None = None) -> Spelling:
    code = f"{{0}} {sign} {{1}}"
    return _real(code, ints and ints + "({0}, {1})", code)


SPELLINGS: dict[str, Spelling] = {
    **{name: _analytic(name) for name in ("acos", "asin", "atan", "cos", "cosh", "sin", "sinh", "tanh")},
    **{name: _analytic(name) for name in ("exp", "exp2", "expm1", "sqrt", "rsqrt", "log", "log10", "log1p", "log2")},
    **{name: _analytic(name, f"call_{name}<{{type}}>({{0}})") for name in ("acosh", "asinh", "atanh", "tan")},
    **{name: Spelling(floats=f"call_{name}<{{type}}>({{0}})") for name in ("erfc", "erfinv", "erfcinv", "lgamma")},
    "erf": Spelling(floats="erf{f}({0})"),
    "reciprocal": Spelling(floats="1 / {0}", complexes="cast<{type}>(1) / {0}"),
    "sigmoid": _analytic("sigmoid", "inverse(1 + exp{f}(-{0}))"),
    "silu": _analytic("silu", "rounded_product({0}, inverse(1 + exp{f}(-{0})))"),
    "neg": _real("-{0}", "wrapping_neg({0})", "-{0}"),
    "abs": _real("fabs{f}({0})", "{0} < 0 ? wrapping_neg({0}) : {0}", "hypot{f}({0}.re, {0}.im)"),
    "relu": _real("{0} < 0 ? 0 : {0}"),
    "sign": _real("({0} > 0) - ({0} < 0)"),
    **{name: _real(name + "{f}({0})", "{0}") for name in ("ceil", "floor", "trunc")},
    "round": _real("rint{f}({0})", "{0}"),
    "frac": _real("{0} - trunc{f}({0})", "0"),
    "isfinite": _real("fabs{f}({0}) < infinity()", "true", "is_finite({0}.re) && is_finite({0}.im)"),
    "isinf": _real("fabs{f}({0}) == infinity()", "false", "is_infinite({0})"),
    "isnan": _real("{0} != {0}", "false", "{0} != {0}"),
    "isneginf": _real("{0} == -infinity()", "false"),
    "isposinf": _real("{0} == infinity()", "false"),
    "isreal": _real("true", "true", "{0}.im == 0"),
    "real": _real("{0}", "{0}", "{0}.re"),
    "imag": _real("0", "0", "{0}.im"),
    "signbit": _real("sign_bit({0})", "{0} < 0"),
    "bitwise_not": Spelling(bools="!{0}", ints="~{0}"),
    "logical_not": Spelling(bools="!{0}"),
    "add": _operator("+", "wrapping_add"),
    "sub": _operator("-", "wrapping_sub"),
    "mul": _operator("*", "wrapping_mul"),
    "div": _operator("/", "int_div"),
    "truediv": _operator("/"),
    "mod": Spelling(ints="int_mod({0}, {1})"),
    "fmod": _real("call_fmod<{type}>({0}, {1})", "int_mod({0}, {1})"),
    "remainder": _real(
        "with_sign_of_divisor(call_fmod<{type}>({0}, {1}), {1})", "with_sign_of_divisor(int_mod({0}, {1}), {1})"
    ),
    "pow": _real("pow{f}({0}, {1})", "int_pow({0}, {1})", "cast<{type}>(complex_pow(in_double({0}), in_double({1})))"),
    "atan2": Spelling(floats="call_atan2<{type}>({0}, {1})"),
    "complex": Spelling(floats="make_complex({0}, {1})"),
    "nextafter": Spelling(floats="nextafter{f}({0}, {1})"),
    "maximum": _real("maximum({0}, {1})"),
    "minimum": _real("minimum({0}, {1})"),
    **{name: _operator(sign) for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}.items()},
    **{name: _operator(sign) for name, sign in {"gt": ">", "ge": ">="}.items()},
    "bitwise_and": Spelling(ints="{0} & {1}"),
    "bitwise_or": Spelling(ints="{0} | {1}"),
    "bitwise_xor": Spelling(ints="{0} ^ {1}"),
    "bitwise_left_shift": Spelling(ints="shift_left({0}, {1})"),
    "bitwise_right_shift": Spelling(ints="shift_right({0}, {1})"),
    "logical_right_shift": Spelling(ints="shift_right_logical({0}, {1})"),
    "gcd": Spelling(ints="int_gcd({0}, {1})"),
    "logical_and": Spelling(bools="{0} && {1}"),
    "logical_or": Spelling(bools="{0} || {1}"),
    "lerp": Spelling(floats="lerp({0}, {1}, {2})", complexes="{0} + {2} * ({1} - {0})"),
    "addcmul": _real(
        "multiply_add({1}, {2} * {3}, {0})",
        "wrapping_add({0}, wrapping_mul({1}, wrapping_mul({2}, {3})))",
        "{0} + {1} * ({2} * {3})",
    ),
    "clamp": _real("minimum(maximum({0}, {1}), {2})"),
    "threshold": _real("{0} <= {1} ? {2} : {0}"),
}

# These are spelled alike for every dtype. {width} is the result's lanes, and {operands} all of them.
OWN_SPELLINGS = {
    Own.CAST: "cast<{type}>({0})",
    Own.SELECT: "{0} ? {1} : {2}",
    Own.ROUNDED_PRODUCT: "rounded_product({0}, {1})",
    Own.INDEX: "{0}",
    Own.RANDOM_LOW: "philox({operands}, false)",
    Own.RANDOM_HIGH: "philox({operands}, true)",
    Own.RANDOM_WORD: "philox_word({operands})",
    Own.UNIT_INTERVAL: "unit_interval<{type}>({0})",
    Own.RANK: "rank_of({0})",
    Own.OF_RANK: "float_of_rank({0})",
    Own.LANE: "lane_of({0}, {1})",
    Own.SPLAT: "splat<{width}>({0})",
    Own.SHIFTED: "shifted<{width}>({operands})",
    Own.UNWANTED: "unwanted<{type}>({0})",
}


def expression(op: str, operands: Sequence[str], given: DataType, result: DataType, width: int = 1) -> str:
    """`given` is the operands' dtype."""
    code = OWN_SPELLINGS[op] if isinstance(op, Own) else SPELLINGS[op][given.kind]
    assert code is not None, f"{op} has no spelling for {given.name}"
    suffix = "f" if given.real is DataType.Float else ""
    return code.format(*operands, operands=", ".join(operands), type=C_TYPES[result], f=suffix, width=width)


def combined(op: str, first: str, second: str, dtype: DataType) -> str:
    """Two values of `dtype`, joined by an op that has an identity."""
    working = dtype_within(op, dtype)
    if working is dtype:
        return expression(op, (first, second), dtype, dtype)
    first, second = (expression(Own.CAST, [each], dtype, working) for each in (first, second))
    return expression(Own.CAST, [combined(op, first, second, working)], working, dtype)


def combiner_text(op: str, dtype: DataType) -> str:
    c_type = C_TYPES[dtype]
    return f"[]({c_type} a, {c_type} b) -> {c_type} {{ return {combined(op, 'a', 'b', dtype)}; }}"
