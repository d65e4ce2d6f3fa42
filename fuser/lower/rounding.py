"""Keeps products rounded where a value must equal itself.

CUDA's compiler may fuse a product into an addition in one place, and not in another. A value that is worked out twice
could then miss its own row's max, or sort before itself.
"""

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir import Kind
from fuser.lower.graph import Combining, Effect, Fill, Map, Prim, Reduce, Scan, in_order
from fuser.lower.opcodes import Own
from fuser.tuning import SHORT_AXIS

_EXTREMES = ("maximum", "minimum")
_COMPARING = frozenset({"eq", "ne", "lt", "le", "gt", "ge", Own.RANK, *_EXTREMES})


def round_compared_products(roots: Sequence[Prim]) -> list[Prim]:
    """What to compute in the place of `roots`. All graphs round alike, so a backward pass finds the forward max."""
    ordered = in_order(roots)
    compared: set[Prim] = set()
    for prim in reversed(ordered):
        if _compares(prim) or (prim in compared and not _is_worked_out_once(prim)):
            compared.update(prim.operands)
    new: dict[Prim, Prim] = {}
    for prim in ordered:
        same = new[prim] = prim.over(new)
        if prim in compared and isinstance(same, Map) and same.op == "mul" and same.dtype.kind is Kind.FLOAT:
            new[prim] = replace(same, op=Own.ROUNDED_PRODUCT)
    return [new[root] for root in roots]


def _compares(prim: Prim) -> bool:
    """Floats with one another, and not with a constant."""
    if isinstance(prim, Map):
        is_comparison = prim.op in _COMPARING
    else:
        is_comparison = isinstance(prim, Combining) and prim.combiner in _EXTREMES
    return is_comparison and all(each.dtype.kind is Kind.FLOAT and not isinstance(each, Fill) for each in prim.operands)


def _is_worked_out_once(prim: Prim) -> bool:
    return isinstance(prim, Effect | Scan) or (isinstance(prim, Reduce) and prim.terms > SHORT_AXIS)
