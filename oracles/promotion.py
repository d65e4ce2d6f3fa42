"""Which dtype an op computes in. Written from docs/semantics.md, apart from the compiler's own rules."""

from collections.abc import Iterable
from enum import Enum, IntEnum, auto

import torch

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
NARROW = (torch.float16, torch.bfloat16, *FLOAT8)


class Tier(IntEnum):
    """How much say an operand has in promotion, most first."""

    AXES = 0
    ZERO_DIM = 1
    SCALAR = 2


class Rule(Enum):
    """How a pointwise op's operand dtype follows from the promoted one."""

    ARITHMETIC = auto()  # narrow floats become Float
    FLOATING = auto()  # so do integers and bools
    KEEP = auto()
    KEEP_FLOATING = auto()  # only integers and bools become Float
    FIRST = auto()  # the first operand's dtype, whatever the others are
    PREDICATE = auto()  # as ARITHMETIC, with a Bool result
    LOGICAL = auto()  # Bool


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW else dtype


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which an op on `dtype` is carried out, before its result is cast back."""
    return torch.int32 if is_whole(dtype) and dtype.itemsize < 4 else widened(dtype)


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def is_whole(dtype: torch.dtype) -> bool:
    return _kind(dtype) < 2


def _holding(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """torch promotes no float8."""
    if first is second or (first not in FLOAT8 and second not in FLOAT8):
        return torch.promote_types(first, second)
    if is_whole(first) or is_whole(second):
        return max(first, second, key=_kind)
    return torch.promote_types(widened(first), widened(second))


def promoted(operands: Iterable[tuple[torch.dtype, Tier]]) -> torch.dtype:
    by_tier: dict[Tier, torch.dtype] = {}
    for dtype, tier in operands:
        dtype = widened(dtype) if tier is Tier.SCALAR else dtype
        by_tier[tier] = _holding(by_tier.get(tier, dtype), dtype)
    winner = min(by_tier, key=lambda tier: (-_kind(by_tier[tier]), tier))
    # A complex number of a lower tier takes the precision of the floats above it.
    floats = [by_tier[tier] for tier in sorted(by_tier) if tier < winner and by_tier[tier].is_floating_point]
    return widened(floats[0]).to_complex() if floats else by_tier[winner]


def operand_dtype(rule: Rule, operands: list[tuple[torch.dtype, Tier]]) -> torch.dtype:
    if rule is Rule.LOGICAL:
        return torch.bool
    if rule is Rule.FIRST:
        return operands[0][0]
    dtype = promoted(operands)
    if rule in (Rule.FLOATING, Rule.KEEP_FLOATING) and is_whole(dtype):
        return torch.float32
    return dtype if rule in (Rule.KEEP, Rule.KEEP_FLOATING) else widened(dtype)
