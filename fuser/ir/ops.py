"""The op table. The frontend, the verifier, the code generator, the grammar and the docs all read it."""

import math
import operator
from collections.abc import Callable
from functools import partial

from fuser.ir import index_rules, library_rules, pointwise_rules
from fuser.ir import shape_rules as rules
from fuser.ir.dtypes import DataType, Number
from fuser.ir.program import Arg
from fuser.ir.spec import Family, Op, Param, Pointwise, Takes, Typing

_ANALYTIC = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh",
    "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "sqrt", "rsqrt", "sigmoid", "silu",
)  # fmt: skip
# The pointwise ops that take complex operands. The helpers are in codegen/include/complex.cuh.
_ON_COMPLEX = {
    **{name: f"cast<{{type}}>(complex_{name}(in_double({{0}})))" for name in _ANALYTIC},
    "pow": "cast<{type}>(complex_pow(in_double({0}), in_double({1})))",
    "reciprocal": "cast<{type}>(1) / {0}",
    "neg": "-{0}",
    "abs": "hypot{f}({0}.re, {0}.im)",
    "real": "{0}.re",
    "imag": "{0}.im",
    "isreal": "{0}.im == 0",
    "isnan": "{0} != {0}",
    "isinf": "fabs{f}({0}.re) == infinity() || fabs{f}({0}.im) == infinity()",
    "isfinite": "fabs{f}({0}.re) < infinity() && fabs{f}({0}.im) < infinity()",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "truediv": "{0} / {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lerp": "{0} + {2} * ({1} - {0})",
    "addcmul": "{0} + {1} * ({2} * {3})",
}


def _pointwise(
    name: str,
    operands: str,
    typing: Typing,
    floats: str | None = None,
    ints: str | None = None,
    bools: str | None = None,
    host: Callable[..., Number] | None = None,
) -> Op:
    """`operands` names the parameters; a trailing ! marks one that must be a scalar."""
    rule = Pointwise(typing, floats, ints, bools, host, _ON_COMPLEX.get(name))
    params = tuple(
        Param(word.rstrip("!"), Takes.SCALAR if word.endswith("!") else Takes.OPERAND) for word in operands.split()
    )
    return Op(name, Family.POINTWISE, params, partial(pointwise_rules.infer_pointwise, rule), pointwise=rule)


def _math(name: str) -> Op:
    return _pointwise(name, "arg", Typing.FLOATING, name + "{f}({0})")


def _comparison(name: str, sign: str) -> Op:
    code = f"{{0}} {sign} {{1}}"
    return _pointwise(name, "lhs rhs", Typing.PREDICATE, code, code, host=getattr(operator, name))


def _divide(dividend: Number, divisor: Number) -> Number:
    if isinstance(dividend, float):
        return dividend / divisor
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


def _truncated_remainder(dividend: Number, divisor: Number) -> Number:
    return abs(dividend) % abs(divisor) * (-1 if dividend < 0 else 1)


def _power(base: Number, exponent: Number) -> Number:
    rough = math.pow(base, exponent)  # raises where the exact integer would be enormous
    if isinstance(base, float) or isinstance(exponent, float):
        return rough
    return int(base ** abs(exponent)) if exponent >= 0 or abs(base) == 1 else 0


def _invert(number: int) -> int:
    return not number if isinstance(number, bool) else ~number


def _shift_left(number: int, count: int) -> int:
    return number << min(count, 64)


def _clamp(number: Number, low: Number, high: Number) -> Number:
    return _minimum(_maximum(number, low), high)


def _maximum(first: Number, second: Number) -> Number:
    return second if math.isnan(second) else max(first, second)


def _minimum(first: Number, second: Number) -> Number:
    return second if math.isnan(second) else min(first, second)


def _required(takes: Takes, *names: str) -> tuple[Param, ...]:
    return tuple(Param(name, takes) for name in names)


def _optional(name: str, takes: Takes, default: Arg = None) -> Param:
    return Param(name, takes, required=False, default=default)


_ARITHMETIC, _FLOATING, _KEEP, _PREDICATE = Typing.ARITHMETIC, Typing.FLOATING, Typing.KEEP, Typing.PREDICATE
_UNARY, _BINARY = "arg", "lhs rhs"
_SIGN = "({0} > 0) - ({0} < 0)"
_CLAMP, _THRESHOLD = "minimum(maximum({0}, {1}), {2})", "{0} <= {1} ? {2} : {0}"

# The helpers named here (wrapping_add, maximum, ...) are in codegen/include/scalar.cuh.
_POINTWISE = (
    *map(_math, ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh")),
    *map(_math, ("erf", "erfc", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "rsqrt")),
    *map(_math, ("erfinv", "erfcinv", "lgamma")),
    _pointwise("sqrt", _UNARY, _FLOATING, "sqrt{f}({0})", host=math.sqrt),
    _pointwise("reciprocal", _UNARY, _FLOATING, "1 / {0}", host=lambda x: 1 / x),
    _pointwise("sigmoid", _UNARY, _FLOATING, "1 / (1 + exp{f}(-{0}))"),
    _pointwise("silu", _UNARY, Typing.KEEP_FLOATING, "{0} / (1 + exp{f}(-{0}))"),
    _pointwise("neg", _UNARY, _ARITHMETIC, "-{0}", "wrapping_neg({0})", host=operator.neg),
    _pointwise("abs", _UNARY, Typing.REAL, "fabs{f}({0})", "{0} < 0 ? wrapping_neg({0}) : {0}", host=abs),
    _pointwise("relu", _UNARY, _KEEP, "{0} < 0 ? 0 : {0}", "{0} < 0 ? 0 : {0}", host=lambda x: max(x, 0)),
    _pointwise("sign", _UNARY, _KEEP, _SIGN, _SIGN, host=lambda x: (x > 0) - (x < 0)),
    _pointwise("ceil", _UNARY, _KEEP, "ceil{f}({0})", "{0}", host=math.ceil),
    _pointwise("floor", _UNARY, _KEEP, "floor{f}({0})", "{0}", host=math.floor),
    _pointwise("round", _UNARY, _KEEP, "rint{f}({0})", "{0}", host=round),
    _pointwise("trunc", _UNARY, _KEEP, "trunc{f}({0})", "{0}", host=math.trunc),
    _pointwise("frac", _UNARY, _KEEP, "{0} - trunc{f}({0})", "0"),
    _pointwise("isfinite", _UNARY, _PREDICATE, "fabs{f}({0}) < infinity()", "true"),
    _pointwise("isinf", _UNARY, _PREDICATE, "fabs{f}({0}) == infinity()", "false"),
    _pointwise("isnan", _UNARY, _PREDICATE, "{0} != {0}", "false"),
    _pointwise("isneginf", _UNARY, _PREDICATE, "{0} == -infinity()", "false"),
    _pointwise("isposinf", _UNARY, _PREDICATE, "{0} == infinity()", "false"),
    _pointwise("isreal", _UNARY, _PREDICATE, "true", "true"),
    _pointwise("real", _UNARY, Typing.REAL, "{0}", "{0}"),
    _pointwise("imag", _UNARY, Typing.REAL, "0", "0"),
    _pointwise("signbit", _UNARY, _PREDICATE, "sign_bit({0})", "{0} < 0"),
    _pointwise("bitwise_not", _UNARY, _KEEP, ints="~{0}", bools="!{0}", host=_invert),
    _pointwise("logical_not", _UNARY, Typing.LOGICAL, bools="!{0}", host=operator.not_),
    _pointwise("add", _BINARY, _ARITHMETIC, "{0} + {1}", "wrapping_add({0}, {1})", host=operator.add),
    _pointwise("sub", _BINARY, _ARITHMETIC, "{0} - {1}", "wrapping_sub({0}, {1})", host=operator.sub),
    _pointwise("mul", _BINARY, _ARITHMETIC, "{0} * {1}", "wrapping_mul({0}, {1})", host=operator.mul),
    _pointwise("div", _BINARY, _ARITHMETIC, "{0} / {1}", "int_div({0}, {1})", host=_divide),
    _pointwise("truediv", _BINARY, _FLOATING, "{0} / {1}", host=operator.truediv),
    _pointwise("mod", _BINARY, _ARITHMETIC, ints="int_mod({0}, {1})", host=_truncated_remainder),
    _pointwise("fmod", _BINARY, _ARITHMETIC, "fmod{f}({0}, {1})", "int_mod({0}, {1})", host=_truncated_remainder),
    _pointwise(
        "remainder",
        _BINARY,
        _ARITHMETIC,
        "with_sign_of_divisor(fmod{f}({0}, {1}), {1})",
        "with_sign_of_divisor(int_mod({0}, {1}), {1})",
        host=operator.mod,
    ),
    _pointwise("pow", _BINARY, _ARITHMETIC, "pow{f}({0}, {1})", "int_pow({0}, {1})", host=_power),
    _pointwise("atan2", _BINARY, _FLOATING, "atan2{f}({0}, {1})"),
    _pointwise("complex", "real imag", Typing.COMPLEX, "make_complex({0}, {1})"),
    _pointwise("nextafter", _BINARY, _FLOATING, "nextafter{f}({0}, {1})"),
    _pointwise("maximum", _BINARY, _ARITHMETIC, "maximum({0}, {1})", "maximum({0}, {1})", host=_maximum),
    _pointwise("minimum", _BINARY, _ARITHMETIC, "minimum({0}, {1})", "minimum({0}, {1})", host=_minimum),
    *map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"), ("==", "!=", "<", "<=", ">", ">=")),
    _pointwise("bitwise_and", _BINARY, _KEEP, ints="{0} & {1}", host=operator.and_),
    _pointwise("bitwise_or", _BINARY, _KEEP, ints="{0} | {1}", host=operator.or_),
    _pointwise("bitwise_xor", _BINARY, _KEEP, ints="{0} ^ {1}", host=operator.xor),
    _pointwise("bitwise_left_shift", _BINARY, _KEEP, ints="shift_left({0}, {1})", host=_shift_left),
    _pointwise("bitwise_right_shift", _BINARY, _KEEP, ints="shift_right({0}, {1})", host=operator.rshift),
    _pointwise("logical_right_shift", _BINARY, _KEEP, ints="shift_right_logical({0}, {1})"),
    _pointwise("gcd", _BINARY, _KEEP, ints="int_gcd({0}, {1})", host=math.gcd),
    _pointwise("logical_and", _BINARY, Typing.LOGICAL, bools="{0} && {1}", host=operator.and_),
    _pointwise("logical_or", _BINARY, Typing.LOGICAL, bools="{0} || {1}", host=operator.or_),
    _pointwise("lerp", "start end weight", _FLOATING, "lerp({0}, {1}, {2})"),
    _pointwise(
        "addcmul",
        "arg lhs rhs scale!",
        _ARITHMETIC,
        "{0} + {1} * ({2} * {3})",
        "wrapping_add({0}, wrapping_mul({1}, wrapping_mul({2}, {3})))",
    ),
    _pointwise("clamp", "arg min! max!", Typing.FIRST, _CLAMP, _CLAMP, host=_clamp),
    _pointwise("threshold", "arg threshold! value!", Typing.FIRST, _THRESHOLD, _THRESHOLD),
    Op(
        "where",
        Family.POINTWISE,
        tuple(Param(name, Takes.OPERAND) for name in ("condition", "chosen", "other")),
        pointwise_rules.infer_where,
    ),
)

_ARG = Param("arg", Takes.TENSOR)
_SHAPE = Param("shape", Takes.EXTENTS)
_DIM = Param("dim", Takes.INT)
_DIMS = Param("dims", Takes.INTS)
_DTYPE = Param("dtype", Takes.DTYPE)
_KEEPDIM = _optional("keepdim", Takes.BOOL, False)
_REDUCE = (_ARG, _optional("dims", Takes.INTS), _KEEPDIM, _optional("dtype", Takes.DTYPE, DataType.Null))
_VARIANCE = (_ARG, _optional("dims", Takes.INTS), _optional("correction", Takes.INT, 1), _KEEPDIM)
_INDEXED = (_ARG, Param("index", Takes.TENSOR), _DIM)
_SLICE = (
    _ARG,
    Param("start_indices", Takes.EXTENTS),
    Param("end_indices", Takes.EXTENTS),
    _optional("strides", Takes.EXTENTS),
    _optional("manual_normalization", Takes.BOOL, False),
)
_CAT = (Param("tensors", Takes.TENSORS), _optional("dim", Takes.INT, 0), _optional("manual_padding", Takes.BOOL, False))
_IOTA = (
    Param("length", Takes.EXTENT),
    _optional("start", Takes.SCALAR),
    _optional("step", Takes.SCALAR),
    _optional("dtype", Takes.DTYPE, DataType.Int),
)
_EMBEDDING = (
    Param("input", Takes.TENSOR),
    Param("weight", Takes.TENSOR),
    *(_optional(name, Takes.SCALAR) for name in ("padding_idx", "max_norm")),
    _optional("norm_type", Takes.SETTING),
    *(_optional(name, Takes.SCALAR) for name in ("scale_grad_by_freq", "sparse")),
)
_SCAN = (_ARG, _DIM, _optional("init", Takes.SCALAR))
_SCATTER = (_ARG, Param("index", Takes.TENSOR), Param("src", Takes.OPERAND), _DIM)
_KEY = (_optional("rng_seed", Takes.SCALAR), _optional("rng_offset", Takes.SCALAR))
_DRAW = (_SHAPE, *_KEY, _optional("dtype", Takes.DTYPE, DataType.Float))
_ATTENTION = (
    *_required(Takes.TENSOR, "query", "key", "value"),
    *(_optional(name, Takes.TENSOR) for name in ("bias", "mask")),
    *(_optional(name, Takes.SETTING) for name in ("dropout_p", "is_causal", "scale")),
)
_TOPK = (
    _ARG,
    Param("k", Takes.EXTENT),
    _optional("dim", Takes.INT, -1),
    _optional("largest", Takes.BOOL, True),
    _optional("sorted", Takes.BOOL, False),
)
_ARGSORT = (_ARG, _DIM, _optional("descending", Takes.BOOL, False), _optional("stable", Takes.BOOL, False))
_FACTORS = _required(Takes.TENSOR, "arg1", "arg2")

_STRUCTURAL = (
    Op("cast", Family.CAST, (Param("arg", Takes.OPERAND), _DTYPE), pointwise_rules.infer_cast),
    Op("set", Family.IDENTITY, (Param("arg", Takes.OPERAND),), pointwise_rules.infer_set),
    Op("segment_set", Family.IDENTITY, (_ARG,), pointwise_rules.infer_set),
    Op("stride_order", Family.IDENTITY, (_ARG, Param("stride_order", Takes.INTS)), rules.stride_order),
    Op("broadcast", Family.BROADCAST, (_ARG, Param("is_broadcast_dim", Takes.BOOLS)), rules.broadcast),
    Op(
        "broadcast_in_dim",
        Family.BROADCAST,
        (_ARG, _SHAPE, Param("broadcast_dims", Takes.INTS)),
        rules.broadcast_in_dim,
    ),
    Op("expand", Family.BROADCAST, (_ARG, _SHAPE), rules.expand),
    Op("reshape", Family.RESHAPE, (_ARG, Param("new_shape", Takes.EXTENTS)), rules.reshape),
    Op("squeeze", Family.RESHAPE, (_ARG, _DIMS, _optional("squeeze_expanded", Takes.BOOL, False)), rules.squeeze),
    Op("permute", Family.PERMUTE, (_ARG, _DIMS), rules.permute),
    Op("slice", Family.SLICE, _SLICE, rules.slice_),
    Op("select", Family.SLICE, (_ARG, Param("index", Takes.EXTENT), _DIM), rules.select),
    Op("pad", Family.PAD, (_ARG, Param("pad_widths", Takes.EXTENTS), _optional("value", Takes.SCALAR)), rules.pad),
    Op("cat", Family.CAT, _CAT, rules.cat),
    Op("triu", Family.MASK, (_ARG, _optional("diagonal", Takes.INT, 0)), rules.triu),
    Op("sum", Family.REDUCTION, _REDUCE, rules.accumulation),
    Op("prod", Family.REDUCTION, _REDUCE, rules.accumulation),
    Op("max", Family.REDUCTION, _REDUCE, rules.extremum),
    Op("min", Family.REDUCTION, _REDUCE, rules.extremum),
    Op("var", Family.REDUCTION, _VARIANCE, rules.var),
    Op("var_mean", Family.REDUCTION, _VARIANCE, rules.var_mean, results=2),
    Op("welford", Family.REDUCTION, (_ARG, _optional("dims", Takes.INTS)), rules.welford, results=3),
    *(Op(name, Family.SCAN, _SCAN, rules.running_total) for name in ("cumsum", "cumprod")),
    *(Op(name, Family.SCAN, _SCAN, rules.running_extremum) for name in ("cummax", "cummin")),
    Op("gather", Family.GATHER, _INDEXED, index_rules.gather, indexing=("arg", "index")),
    Op("take_along_axis", Family.GATHER, _INDEXED, index_rules.take_along_axis, indexing=("arg", "index")),
    Op("index_select", Family.GATHER, _INDEXED, index_rules.index_select, indexing=("arg", "index")),
    Op("embedding_fwd", Family.EMBEDDING, _EMBEDDING, index_rules.embedding_fwd, indexing=("weight", "input")),
    Op("scatter", Family.SCATTER, _SCATTER, index_rules.scatter, indexing=("arg", "index")),
    Op(
        "index_put_accumulate",
        Family.SCATTER,
        _required(Takes.TENSOR, "acc", "index", "value"),
        index_rules.index_put_accumulate,
        indexing=("acc", "index"),
    ),
    Op("full", Family.FACTORY, (_SHAPE, Param("fill_value", Takes.SCALAR), _DTYPE), rules.full),
    Op("iota", Family.FACTORY, _IOTA, rules.iota),
    Op("uniform", Family.RANDOM, (*_required(Takes.SCALAR, "minval", "maxval"), *_DRAW), rules.random),
    Op("normal", Family.RANDOM, (*_required(Takes.SCALAR, "mean", "std"), *_DRAW), rules.random),
    *(Op(name, Family.RANDOM, (_ARG, *_KEY), rules.random_like) for name in ("rand_like", "randn_like")),
    Op("matmul", Family.MATMUL, _FACTORS, library_rules.matmul),
    Op("linear", Family.MATMUL, (*_FACTORS, _optional("bias", Takes.TENSOR)), library_rules.linear),
    Op("sdpfa_fwd", Family.MATMUL, _ATTENTION, library_rules.sdpfa_fwd, results=4),
    Op("topk", Family.SORT, _TOPK, library_rules.topk, results=2),
    Op("argsort", Family.SORT, _ARGSORT, library_rules.argsort),
    Op("size", Family.SIZE, (_ARG, _DIM), rules.size),
)

OPS: dict[str, Op] = {op.name: op for op in (*_POINTWISE, *_STRUCTURAL)}

# nvFuser's other ops, known by name so that using one says why instead of suggesting a typo.
WHY_UNSUPPORTED = {
    **dict.fromkeys(
        ("grouped_mm", "scaled_mm", "cutlass_nvfp4_grouped_mm", "preprocess_grouped_matmul_input_sf"),
        "grouped and block-scaled matmuls are out of its scope",
    ),
    **dict.fromkeys(("nv_block_quantize", "nv_grouped_block_quantize"), "float4 is out of its scope"),
    "sdpfa_bwd": "take attention's gradients from torch's autograd",
}
UNSUPPORTED_OPS = frozenset(WHY_UNSUPPORTED)
