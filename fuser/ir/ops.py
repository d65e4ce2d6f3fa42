"""The op table. The frontend, the verifier, the code generator, the grammar and the docs all read it."""

import math
import operator
from functools import partial
from typing import Any

from fuser.ir import axis_rules as axes
from fuser.ir import index_rules, library_rules, pointwise_rules
from fuser.ir import shape_rules as rules
from fuser.ir.dtypes import DataType, Kind, Number
from fuser.ir.program import Arg
from fuser.ir.spec import (
    DIVISION,
    INTEGER_LOOP,
    LONG_CALL,
    SHORT_CALL,
    Cost,
    Counts,
    Family,
    Op,
    Param,
    Pointwise,
    Takes,
    Typing,
)

_BOOLS, _INTS, _FLOATS, _COMPLEXES = (frozenset([kind]) for kind in Kind)
_REALS, _INEXACT, _NUMBERS = _INTS | _FLOATS, _FLOATS | _COMPLEXES, _INTS | _FLOATS | _COMPLEXES


def _op(name: str, family: Family, params: tuple[Param, ...], infer: Any, relate: Any, **rest: Any) -> Op:
    return Op(name, family, params, infer, relate=relate, **rest)


def _pointwise(name: str, operands: str, *columns: Any, **named_columns: Any) -> Op:
    """`operands` names the parameters; a trailing ! marks one that must be a scalar. The rest are a `Pointwise`."""
    rule = Pointwise(*columns, **named_columns)
    params = tuple(
        Param(word.rstrip("!"), Takes.SCALAR if word.endswith("!") else Takes.OPERAND) for word in operands.split()
    )
    infer = partial(pointwise_rules.infer_pointwise, rule)
    return _op(name, Family.POINTWISE, params, infer, axes.elementwise, pointwise=rule)


def _math(name: str) -> Op:
    periodic = name in ("sin", "cos", "tan")  # reducing a large angle takes much code
    return _pointwise(name, "arg", Typing.FLOATING, _INEXACT, cost=LONG_CALL if periodic else SHORT_CALL)


def _divide(dividend: Number, divisor: Number) -> Number:
    if isinstance(dividend, float):
        return dividend / divisor
    return abs(dividend) // abs(divisor) * (-1 if dividend < 0 else 1) * (-1 if divisor < 0 else 1)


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


def _optional(name: str, takes: Takes, default: Arg = None, counts: Counts | None = None) -> Param:
    return Param(name, takes, required=False, default=default, counts=counts)


_ARITHMETIC, _FLOATING, _KEEP, _PREDICATE = Typing.ARITHMETIC, Typing.FLOATING, Typing.KEEP, Typing.PREDICATE
_UNARY, _BINARY = "arg", "lhs rhs"
_CHOICE = _required(Takes.OPERAND, "condition", "chosen", "other")
_FLOAT_REMAINDER = Cost(100, 50)

_POINTWISE = (
    *map(_math, ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh")),
    *(_pointwise(name, _UNARY, _FLOATING, _FLOATS, cost=SHORT_CALL) for name in ("erf", "erfc")),
    *map(_math, ("exp", "exp2", "expm1", "log", "log10", "log1p", "log2")),
    _pointwise("rsqrt", _UNARY, _FLOATING, _INEXACT),
    *(_pointwise(name, _UNARY, _FLOATING, _FLOATS, cost=LONG_CALL) for name in ("erfinv", "erfcinv", "lgamma")),
    _pointwise("sqrt", _UNARY, _FLOATING, _INEXACT, math.sqrt, DIVISION),
    _pointwise("reciprocal", _UNARY, _FLOATING, _INEXACT, lambda x: 1 / x, DIVISION),
    _math("sigmoid"),
    _pointwise("silu", _UNARY, Typing.KEEP_FLOATING, _INEXACT, cost=SHORT_CALL),
    _pointwise("neg", _UNARY, _ARITHMETIC, _NUMBERS, operator.neg),
    _pointwise("abs", _UNARY, Typing.REAL, _NUMBERS, abs),
    _pointwise("relu", _UNARY, _KEEP, _REALS, lambda x: max(x, 0)),
    _pointwise("sign", _UNARY, _KEEP, _REALS, lambda x: (x > 0) - (x < 0)),
    _pointwise("ceil", _UNARY, _KEEP, _REALS, math.ceil),
    _pointwise("floor", _UNARY, _KEEP, _REALS, math.floor),
    _pointwise("round", _UNARY, _KEEP, _REALS, round),
    _pointwise("trunc", _UNARY, _KEEP, _REALS, math.trunc),
    _pointwise("frac", _UNARY, _KEEP, _REALS),
    *(_pointwise(name, _UNARY, _PREDICATE, _NUMBERS) for name in ("isfinite", "isinf", "isnan")),
    *(_pointwise(name, _UNARY, _PREDICATE, _REALS) for name in ("isneginf", "isposinf")),
    _pointwise("isreal", _UNARY, _PREDICATE, _NUMBERS),
    *(_pointwise(name, _UNARY, Typing.REAL, _NUMBERS) for name in ("real", "imag")),
    _pointwise("signbit", _UNARY, _PREDICATE, _REALS),
    _pointwise("bitwise_not", _UNARY, _KEEP, _BOOLS | _INTS, _invert),
    _pointwise("logical_not", _UNARY, Typing.LOGICAL, _BOOLS, operator.not_),
    _pointwise("add", _BINARY, _ARITHMETIC, _NUMBERS, operator.add, identity=lambda _: 0),
    _pointwise("sub", _BINARY, _ARITHMETIC, _NUMBERS, operator.sub),
    _pointwise("mul", _BINARY, _ARITHMETIC, _NUMBERS, operator.mul, identity=lambda _: 1),
    _pointwise("div", _BINARY, _ARITHMETIC, _NUMBERS, _divide, DIVISION),
    _pointwise("truediv", _BINARY, _FLOATING, _INEXACT, operator.truediv, DIVISION),
    _pointwise("mod", _BINARY, _ARITHMETIC, _INTS, _truncated_remainder, INTEGER_LOOP),
    _pointwise("fmod", _BINARY, _ARITHMETIC, _REALS, _truncated_remainder, _FLOAT_REMAINDER),
    _pointwise("remainder", _BINARY, _ARITHMETIC, _REALS, operator.mod, _FLOAT_REMAINDER),
    _pointwise("pow", _BINARY, _ARITHMETIC, _NUMBERS, _power, LONG_CALL._replace(ints=INTEGER_LOOP.ints)),
    _pointwise("atan2", _BINARY, _FLOATING, _FLOATS, cost=LONG_CALL),
    _pointwise("complex", "real imag", Typing.COMPLEX, _FLOATS),
    _pointwise("nextafter", _BINARY, _FLOATING, _FLOATS, cost=DIVISION),
    _pointwise("maximum", _BINARY, _ARITHMETIC, _REALS, _maximum, identity=lambda dtype: dtype.lowest),
    _pointwise("minimum", _BINARY, _ARITHMETIC, _REALS, _minimum, identity=lambda dtype: dtype.highest),
    *(_pointwise(name, _BINARY, _PREDICATE, _NUMBERS, getattr(operator, name)) for name in ("eq", "ne")),
    *(_pointwise(name, _BINARY, _PREDICATE, _REALS, getattr(operator, name)) for name in ("lt", "le", "gt", "ge")),
    _pointwise("bitwise_and", _BINARY, _KEEP, _INTS, operator.and_),
    _pointwise("bitwise_or", _BINARY, _KEEP, _INTS, operator.or_),
    _pointwise("bitwise_xor", _BINARY, _KEEP, _INTS, operator.xor),
    _pointwise("bitwise_left_shift", _BINARY, _KEEP, _INTS, _shift_left),
    _pointwise("bitwise_right_shift", _BINARY, _KEEP, _INTS, operator.rshift),
    _pointwise("logical_right_shift", _BINARY, _KEEP, _INTS),
    _pointwise("gcd", _BINARY, _KEEP, _INTS, math.gcd, INTEGER_LOOP),
    _pointwise("logical_and", _BINARY, Typing.LOGICAL, _BOOLS, operator.and_),
    _pointwise("logical_or", _BINARY, Typing.LOGICAL, _BOOLS, operator.or_),
    _pointwise("lerp", "start end weight", _FLOATING, _INEXACT),
    _pointwise("addcmul", "arg lhs rhs scale!", _ARITHMETIC, _NUMBERS),
    _pointwise("clamp", "arg min! max!", Typing.FIRST, _REALS, _clamp),
    _pointwise("threshold", "arg threshold! value!", Typing.FIRST, _REALS),
    _op("where", Family.POINTWISE, _CHOICE, pointwise_rules.infer_where, axes.elementwise),
)

_ARG = Param("arg", Takes.TENSOR)
_SHAPE = Param("shape", Takes.EXTENTS, counts=Counts.EACH_AXIS)
_DIM = Param("dim", Takes.INT, counts=Counts.OPERAND_AXES)
_DIMS = Param("dims", Takes.INTS, counts=Counts.OPERAND_AXES)
_SOME_DIMS = _optional("dims", Takes.INTS, counts=Counts.OPERAND_AXES)
_DTYPE = Param("dtype", Takes.DTYPE)
_KEEPDIM = _optional("keepdim", Takes.BOOL, False)
_REDUCE = (_ARG, _SOME_DIMS, _KEEPDIM, _optional("dtype", Takes.DTYPE, DataType.Null))
_VARIANCE = (_ARG, _SOME_DIMS, _optional("correction", Takes.INT, 1, Counts.NOTHING), _KEEPDIM)
_INDEXED = (_ARG, Param("index", Takes.TENSOR), _DIM)
_SLICE = (
    _ARG,
    *(Param(name, Takes.EXTENTS, counts=Counts.EACH_AXIS) for name in ("start_indices", "end_indices")),
    _optional("strides", Takes.EXTENTS, counts=Counts.EACH_AXIS),
    _optional("manual_normalization", Takes.BOOL, False),
)
_CAT = (
    Param("tensors", Takes.TENSORS),
    _optional("dim", Takes.INT, 0, Counts.OPERAND_AXES),
    _optional("manual_padding", Takes.BOOL, False),
)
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
_ATTENTION_BACKWARD = (
    *_required(Takes.TENSOR, "grad_output", "query", "key", "value", "output", "log_sumexp"),
    *(_optional(name, Takes.SETTING) for name in ("dropout_p", "is_causal")),
    *(_optional(name, Takes.TENSOR) for name in ("philox_seed", "philox_offset")),
    _optional("scale", Takes.SETTING),
)
_TOPK = (
    _ARG,
    Param("k", Takes.EXTENT),
    _optional("dim", Takes.INT, -1, Counts.OPERAND_AXES),
    _optional("largest", Takes.BOOL, True),
    _optional("sorted", Takes.BOOL, False),
)
_ARGSORT = (_ARG, _DIM, _optional("descending", Takes.BOOL, False), _optional("stable", Takes.BOOL, False))
_FACTORS = _required(Takes.TENSOR, "arg1", "arg2")
_LINEAR = (*_FACTORS, _optional("bias", Takes.TENSOR))
_ORDER = (_ARG, Param("stride_order", Takes.INTS, counts=Counts.ORDER))
_NEW_AXES = (_ARG, Param("is_broadcast_dim", Takes.BOOLS, counts=Counts.EACH_AXIS))
_IN_DIM = (_ARG, _SHAPE, Param("broadcast_dims", Takes.INTS, counts=Counts.RESULT_AXES))
_RESHAPE = (_ARG, Param("new_shape", Takes.EXTENTS, counts=Counts.EACH_AXIS))
_SQUEEZE = (_ARG, _DIMS, _optional("squeeze_expanded", Takes.BOOL, False))
_PAD = (_ARG, Param("pad_widths", Takes.EXTENTS, counts=Counts.EACH_END), _optional("value", Takes.SCALAR))
_ROWS = _required(Takes.TENSOR, "acc", "index", "value")

_indexing = partial(_op, indexing=("arg", "index"))
_lookup = partial(_op, indexing=("weight", "input"))
_put = partial(_op, indexing=("acc", "index"))
_backward = partial(_op, results=3, further_like=("key", "value"))


def _scatter(name: str, infer: Any) -> Op:
    return _indexing(name, Family.SCATTER, _SCATTER, infer, axes.scatter)


_STRUCTURAL = (
    _op("cast", Family.CAST, (Param("arg", Takes.OPERAND), _DTYPE), pointwise_rules.infer_cast, axes.like),
    _op("set", Family.IDENTITY, (Param("arg", Takes.OPERAND),), pointwise_rules.infer_set, axes.like),
    _op("segment_set", Family.IDENTITY, (_ARG,), pointwise_rules.infer_set, axes.like),
    _op("stride_order", Family.IDENTITY, _ORDER, rules.stride_order, axes.like),
    _op("broadcast", Family.BROADCAST, _NEW_AXES, rules.broadcast, axes.broadcast),
    _op("broadcast_in_dim", Family.BROADCAST, _IN_DIM, rules.broadcast_in_dim, axes.expand),
    _op("expand", Family.BROADCAST, (_ARG, _SHAPE), rules.expand, axes.expand),
    _op("reshape", Family.RESHAPE, _RESHAPE, rules.reshape, axes.reshape),
    _op("squeeze", Family.RESHAPE, _SQUEEZE, rules.squeeze, axes.squeeze),
    _op("permute", Family.PERMUTE, (_ARG, _DIMS), rules.permute, axes.permute),
    _op("slice", Family.SLICE, _SLICE, rules.slice_, axes.slice_),
    _op("select", Family.SLICE, (_ARG, Param("index", Takes.EXTENT), _DIM), rules.select, axes.select),
    _op("pad", Family.PAD, _PAD, rules.pad, axes.pad),
    _op("cat", Family.CAT, _CAT, rules.cat, axes.cat),
    _op("triu", Family.MASK, (_ARG, _optional("diagonal", Takes.INT, 0, Counts.NOTHING)), rules.triu, axes.triu),
    *(_op(name, Family.REDUCTION, _REDUCE, rules.accumulation, axes.reduction) for name in ("sum", "prod")),
    *(_op(name, Family.REDUCTION, _REDUCE, rules.extremum, axes.reduction) for name in ("max", "min")),
    _op("var", Family.REDUCTION, _VARIANCE, rules.var, axes.reduction),
    _op("var_mean", Family.REDUCTION, _VARIANCE, rules.var_mean, axes.reduction, results=2),
    _op("welford", Family.REDUCTION, (_ARG, _SOME_DIMS), rules.welford, axes.reduction, results=3),
    *(_op(name, Family.SCAN, _SCAN, rules.running_total, axes.line) for name in ("cumsum", "cumprod")),
    *(_op(name, Family.SCAN, _SCAN, rules.running_extremum, axes.line) for name in ("cummax", "cummin")),
    _indexing("gather", Family.GATHER, _INDEXED, index_rules.gather, axes.gather),
    _indexing("take_along_axis", Family.GATHER, _INDEXED, index_rules.take_along_axis, axes.take_along_axis),
    _indexing("index_select", Family.GATHER, _INDEXED, index_rules.index_select, axes.index_select),
    _lookup("embedding_fwd", Family.EMBEDDING, _EMBEDDING, index_rules.embedding_fwd, axes.embedding_fwd),
    *(_scatter(name, index_rules.scatter) for name in ("scatter", "scatter_add", "scatter_prod")),
    *(_scatter(name, index_rules.scatter_extremum) for name in ("scatter_max", "scatter_min")),
    _put("index_put_accumulate", Family.SCATTER, _ROWS, index_rules.index_put_accumulate, axes.index_put_accumulate),
    _op("full", Family.FACTORY, (_SHAPE, Param("fill_value", Takes.SCALAR), _DTYPE), rules.full, axes.full),
    _op("iota", Family.FACTORY, _IOTA, rules.iota, axes.iota),
    _op("uniform", Family.RANDOM, (*_required(Takes.SCALAR, "minval", "maxval"), *_DRAW), rules.random, axes.random),
    _op("normal", Family.RANDOM, (*_required(Takes.SCALAR, "mean", "std"), *_DRAW), rules.random, axes.random),
    *(_op(name, Family.RANDOM, (_ARG, *_KEY), rules.random_like, axes.like) for name in ("rand_like", "randn_like")),
    _op("matmul", Family.MATMUL, _FACTORS, library_rules.matmul, axes.matmul),
    _op("linear", Family.MATMUL, _LINEAR, library_rules.linear, axes.linear),
    _op("sdpfa_fwd", Family.MATMUL, _ATTENTION, library_rules.sdpfa_fwd, axes.sdpfa_fwd, results=4),
    _backward("sdpfa_bwd", Family.MATMUL, _ATTENTION_BACKWARD, library_rules.sdpfa_bwd, axes.sdpfa_bwd),
    _op("topk", Family.SORT, _TOPK, library_rules.topk, axes.topk, results=2),
    _op("argsort", Family.SORT, _ARGSORT, library_rules.argsort, axes.line),
    _op("size", Family.SIZE, (_ARG, _DIM), rules.size, axes.size),
)

OPS: dict[str, Op] = {op.name: op for op in (*_POINTWISE, *_STRUCTURAL)}

# nvFuser's other ops, known by name so that using one says why instead of suggesting a typo.
WHY_UNSUPPORTED = {
    **dict.fromkeys(
        ("grouped_mm", "scaled_mm", "cutlass_nvfp4_grouped_mm", "preprocess_grouped_matmul_input_sf"),
        "grouped and block-scaled matmuls are out of its scope",
    ),
    **dict.fromkeys(("nv_block_quantize", "nv_grouped_block_quantize"), "float4 is out of its scope"),
}
UNSUPPORTED_OPS = frozenset(WHY_UNSUPPORTED)
