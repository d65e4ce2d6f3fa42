"""Rows for pointwise ops, reductions, scans, sorts and factories."""

import torch

from corpus.pytorch.case import Word
from corpus.pytorch.operators import BINARY, FOREACH_BINARY, FOREACH_TERNARY, FOREACH_UNARY, UNARY, foreach
from fuzz.languages.pytorch.grammar.builder import Term
from fuzz.languages.pytorch.grammar.draws import Draws
from fuzz.languages.pytorch.grammar.table import (
    ANY,
    AXES,
    FLOAT,
    FLOAT_AXES,
    NUMBER,
    NUMBER_AXES,
    WHOLE,
    Arguments,
    Row,
    args,
    ranked,
    resized,
)

_DEVICE = Word("device")
_IN_UNIT_RANGE = "acos asin atanh erfinv logit ndtri entr"
_POSITIVE = "log log2 log10 log1p sqrt rsqrt digamma lgamma acosh reciprocal"
_BITWISE = "bitwise_and bitwise_or bitwise_xor gcd lcm"
_ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 rrelu selu
    silu softplus softshrink softsign tanhshrink erfcx i0e i1 i1e log_ndtr ndtr frexp"""


def _reduced(d: Draws, x: Term, **more: object) -> Arguments:
    return args(x, d.dims(x), **d.some(keepdim=True, **more))


def _along(d: Draws, x: Term) -> Arguments:
    return args(x, d.dim(x), **d.some(keepdim=True))


def _listed(d: Draws, x: Term, more: int) -> Arguments:
    """Lists of tensors, or for the last of two a number."""
    first = [x, *(d.operand(FLOAT) if d.dice.chance(0.6) else d.like(x) for _ in range(d.pick(1, 2)))]
    if more == 1 and d.dice.chance(0.4):
        return args(first, d.pick(2, 0.5, -1, 1))
    return args(first, *([d.partner(each, False) for each in first] for _ in range(more)))


def _typed(d: Draws) -> dict[str, object]:
    return {"dtype": d.any_dtype(), "device": _DEVICE}


def _boundaries(d: Draws, x: Term) -> Term:
    return d.like(x, lambda _: [5], kind="arange", low=0, high=4)


ROWS = (
    Row(f"{UNARY} angle isfinite isinf isnan isneginf isposinf signbit", ANY, lambda d, x: args(x)),
    Row(_IN_UNIT_RANGE, FLOAT, lambda d, x: args(d.call("sigmoid", x))),
    Row(_POSITIVE, NUMBER, lambda d, x: args(d.call("add", d.call("abs", x), 1))),
    Row(_ACTIVATIONS, FLOAT, lambda d, x: args(x)),
    Row("round", FLOAT, lambda d, x: args(x, decimals=d.pick(0, 1, -1))),
    Row("logit", FLOAT, lambda d, x: args(x, eps=d.pick(0.25, 1e-3))),
    Row("nan_to_num", ANY, lambda d, x: args(x, **d.some(nan=2.0, posinf=3.0, neginf=-1.0))),
    Row("celu elu leaky_relu", FLOAT, lambda d, x: args(x, d.pick(0.5, 2.0, -0.5, 1.0))),
    Row("hardshrink softshrink", FLOAT, lambda d, x: args(x, d.pick(0.0, 1.0, 2.5))),
    Row("gelu", FLOAT, lambda d, x: args(x, approximate="tanh")),
    Row("hardtanh", NUMBER, lambda d, x: args(x, d.pick(-2, 0, -0.5), d.pick(1, 2, 3.5))),
    Row("softplus", FLOAT, lambda d, x: args(x, d.pick(1.0, 2.0, 0.5), d.pick(20.0, 1.0))),
    Row("threshold", NUMBER, lambda d, x: args(x, d.pick(0, 1, -1, 0.5), d.pick(0, 3, -2))),
    Row("glu", FLOAT_AXES, lambda d, x: args(x, d.dim(x))),
    Row("prelu", FLOAT_AXES, lambda d, x: args(x, d.like(x, lambda shape: shape[1:2] or [1]))),
    Row(
        f"{BINARY} float_power fmax fmin isclose logaddexp logaddexp2 maximum minimum rsub xlog1py",
        ANY,
        lambda d, x: args(x, d.other(x)),
    ),
    Row(_BITWISE, WHOLE, lambda d, x: args(x, d.other(x))),
    Row("bitwise_left_shift bitwise_right_shift", WHOLE, lambda d, x: args(x, d.pick(0, 1, 3, 7, 8))),
    Row("add sub mul div pow remainder floor_divide", ANY, lambda d, x: args(d.number(x), x)),
    Row("add sub rsub", NUMBER, lambda d, x: args(x, d.other(x), alpha=d.pick(2, -1, 0, 1, 0.5))),
    Row("div", NUMBER, lambda d, x: args(x, d.other(x), rounding_mode=d.pick("floor", "trunc"))),
    Row("xlogy xlog1py", FLOAT, lambda d, x: args(x, d.call("exp", d.partner(x)))),
    Row(
        "addcdiv addcmul", NUMBER, lambda d, x: args(x, d.partner(x), d.partner(x), **d.some(value=d.pick(2, -1, 0.5)))
    ),
    Row("lerp", FLOAT, lambda d, x: args(x, d.partner(x, False), d.other(x))),
    Row("clamp", NUMBER, lambda d, x: args(x, d.number(x), d.number(x))),
    Row("clamp", NUMBER, lambda d, x: args(x, d.partner(x), d.partner(x))),
    Row("clamp_max clamp_min", NUMBER, lambda d, x: args(x, d.other(x))),
    Row("where", ANY, lambda d, x: args(d.mask(x), *d.dice.sample([x, d.other(x)], 2))),
    Row("to", ANY, lambda d, x: args(x, d.any_dtype())),
    Row("type_as", ANY, lambda d, x: args(x, d.operand(ANY))),
    Row(foreach(f"{FOREACH_UNARY} norm zero"), FLOAT, lambda d, x: _listed(d, x, 0)),
    Row(foreach(f"{FOREACH_BINARY} copy"), FLOAT, lambda d, x: _listed(d, x, 1)),
    Row(foreach(FOREACH_TERNARY), FLOAT, lambda d, x: _listed(d, x, 2)),
    # Reductions.
    Row("all amax amin any argmax argmin count_nonzero max min nansum prod sum aminmax", ANY, lambda d, x: args(x)),
    Row("mean median nanmean std var vector_norm", FLOAT, lambda d, x: args(x)),
    Row("all amax amin any logsumexp nansum sum", AXES, _reduced),
    Row("mean nanmean", FLOAT_AXES, _reduced),
    Row("sum mean", AXES, lambda d, x: args(x, d.dims(x), dtype=d.pick(torch.float32, torch.float64))),
    Row("std std_mean var var_mean", FLOAT_AXES, lambda d, x: _reduced(d, x, correction=d.pick(0, 2))),
    Row("argmax argmin max median min prod", AXES, _along),
    Row("aminmax count_nonzero trapezoid cumulative_trapezoid", AXES, lambda d, x: args(x, dim=d.dim(x))),
    Row("vector_norm", FLOAT_AXES, lambda d, x: args(x, d.pick(0, 1, 2, 3, torch.inf, -torch.inf), d.dims(x))),
    Row("dist", FLOAT, lambda d, x: args(x, d.partner(x), d.pick(1, 2, torch.inf))),
    Row("trace", ranked(2), lambda d, x: args(x)),
    Row("sum_to_size", AXES, lambda d, x: args(x, resized(d.dim(x), 1)(d.sizes(x)))),
    # Scans and sorts.
    Row("cummax cummin cumprod cumsum logcumsumexp", ANY, lambda d, x: args(x, d.dim(x))),
    Row("argsort sort", ANY, lambda d, x: args(x, dim=d.dim(x), **d.some(descending=True, stable=True))),
    Row("msort", AXES, lambda d, x: args(x)),
    Row("kthvalue topk", NUMBER_AXES, lambda d, x: args(x, d.below(x, dim := d.dim(x), 1), dim)),
    Row("topk", NUMBER_AXES, lambda d, x: args(x, d.below(x, -1, 1), largest=False)),
    Row("bucketize", NUMBER, lambda d, x: args(x, _boundaries(d, x), **d.some(right=True, out_int32=True))),
    Row("searchsorted", NUMBER, lambda d, x: args(_boundaries(d, x), x, **d.some(right=True))),
    Row("isin", NUMBER, lambda d, x: args(x, _boundaries(d, x), **d.some(invert=True))),
    # Constants, which a compiler folds.
    Row("ones_like zeros_like", ANY, lambda d, x: args(x, **d.some(dtype=d.any_dtype()))),
    Row("full_like", ANY, lambda d, x: args(x, d.number(x), **d.some(dtype=d.any_dtype()))),
    Row("new_ones new_zeros", ANY, lambda d, x: args(x, d.sizes(x))),
    Row("new_full", ANY, lambda d, x: args(x, d.sizes(x), d.number(x))),
    Row("ones zeros", ANY, lambda d, x: args(d.sizes(x), **_typed(d))),
    Row("full", ANY, lambda d, x: args(d.sizes(x), d.number(x), **_typed(d))),
    Row("arange eye", AXES, lambda d, x: args(d.size(x, -1), **_typed(d))),
    Row("arange", AXES, lambda d, x: args(d.pick(0, -2, 1), d.size(x, -1), d.pick(1, 2, 0.5), device=_DEVICE)),
    Row("linspace", AXES, lambda d, x: args(d.pick(0, -1), d.pick(1, 4), d.size(x, -1), device=_DEVICE)),
    Row("tensor", ANY, lambda d, x: args(d.pick(2, 0.5, [1, 2, 3], [3.0]), **_typed(d))),
)
