"""Which dtype an op computes in. Written from docs/semantics.md, apart from the compiler's own rules."""

from collections.abc import Iterable
from enum import Enum, IntEnum, auto

import torch

NARROW = (torch.float16, torch.bfloat16)


class Tier(IntEnum):
    """How much say an operand has in promotion, most first."""

    AXES = 0
    ZERO_DIM = 1
    SCALAR = 2


class Rule(Enum):
    """How a pointwise op's operand dtype follows from the promoted one."""

    ARITHMETIC = auto()  # 16-bit floats become Float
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
    return torch.int32 if _kind(dtype) < 2 and dtype.itemsize < 4 else widened(dtype)


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def promoted(operands: Iterable[tuple[torch.dtype, Tier]]) -> torch.dtype:
    by_tier: dict[Tier, torch.dtype] = {}
    for dtype, tier in operands:
        dtype = widened(dtype) if tier is Tier.SCALAR else dtype
        by_tier[tier] = torch.promote_types(by_tier.get(tier, dtype), dtype)
    return by_tier[min(by_tier, key=lambda tier: (-_kind(by_tier[tier]), tier))]


def operand_dtype(rule: Rule, operands: list[tuple[torch.dtype, Tier]]) -> torch.dtype:
    if rule is Rule.LOGICAL:
        return torch.bool
    if rule is Rule.FIRST:
        return operands[0][0]
    dtype = promoted(operands)
    if rule in (Rule.FLOATING, Rule.KEEP_FLOATING) and not dtype.is_floating_point:
        return torch.float32
    return dtype if rule in (Rule.KEEP, Rule.KEEP_FLOATING) else widened(dtype)
