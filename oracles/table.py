"""The oracle's pointwise ops, one row each."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from oracles import eager
from oracles.promotion import Rule


@dataclass(frozen=True)
class Row:
    rule: Rule
    eager: Callable[..., Tensor]


def _rows(rule: Rule, names: str) -> dict[str, Row]:
    return {name: Row(rule, getattr(eager, name, None) or getattr(torch, name)) for name in names.split()}


POINTWISE = {
    **_rows(Rule.FLOATING, "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh erf erfc exp exp2 expm1"),
    **_rows(Rule.FLOATING, "log log10 log1p log2 rsqrt sqrt reciprocal sigmoid atan2 lerp"),
    **_rows(Rule.ARITHMETIC, "neg add sub mul div fmod remainder pow maximum minimum addcmul"),
    **_rows(Rule.KEEP, "abs relu sign ceil floor round trunc frac bitwise_not bitwise_and bitwise_or bitwise_xor"),
    **_rows(Rule.KEEP, "bitwise_left_shift bitwise_right_shift logical_right_shift gcd"),
    **_rows(Rule.PREDICATE, "isfinite isinf isnan isneginf isposinf signbit eq ne lt le gt ge"),
    **_rows(Rule.LOGICAL, "logical_not logical_and logical_or"),
    **_rows(Rule.FIRST, "clamp threshold"),
    "silu": Row(Rule.KEEP_FLOATING, torch.nn.functional.silu),
    "truediv": Row(Rule.FLOATING, torch.div),
    "mod": Row(Rule.ARITHMETIC, eager.fmod),
}
