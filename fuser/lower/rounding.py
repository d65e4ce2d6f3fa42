"""Keeps products rounded where a value must equal itself.

CUDA's compiler may fuse a product into an addition in one place, and not in another. A value that is worked out twice
could then miss its own row's max, or sort before itself.
"""

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir import Kind
from fuser.lower.graph import Combining, Effect, Fill, Map, Prim, Reduce, Scan, in_order, rewritten
from fuser.lower.opcodes import Own
from fuser.tuning import SHORT_AXIS

_EXTREMES = ("maximum", "minimum")
_COMPARING = frozenset({"eq", "ne", "lt", "le", "gt", "ge", Own.RANK, *_EXTREMES})


def round_compared_products(roots: Sequence[Prim]) -> list[Prim]:
    """What to compute in the place of `roots`. All graphs round alike, so a backward pass finds the forward max."""
    compared: set[Prim] = set()
    for prim in reversed(in_order(roots)):
        if _compares(prim) or (prim in compared and not _is_worked_out_once(prim)):
            compared.update(prim.operands)

    def rounded(prim: Prim, same: Prim) -> Prim:
        if prim in compared and isinstance(same, Map) and same.op == "mul" and same.dtype.kind is Kind.FLOAT:
            return replace(same, op=Own.ROUNDED_PRODUCT)
        return same

    return rewritten(roots, rounded)


def _compares(prim: Prim) -> bool:
    """Floats with one another, and not with a constant."""
    if isinstance(prim, Map):
        is_comparison = prim.op in _COMPARING
    else:
        is_comparison = isinstance(prim, Combining) and prim.combiner in _EXTREMES
    return is_comparison and all(each.dtype.kind is Kind.FLOAT and not isinstance(each, Fill) for each in prim.operands)


def _is_worked_out_once(prim: Prim) -> bool:
    return isinstance(prim, Effect | Scan) or (isinstance(prim, Reduce) and prim.terms > SHORT_AXIS)
