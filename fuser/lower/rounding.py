"""Keeps products rounded where a value must equal itself.

CUDA's compiler may fuse a product into an addition in one place, and not in another. A value that is worked out twice
could then miss its own row's max, or sort before itself.
"""

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir import Kind
from fuser.lower.graph import Combining, Effect, Fill, Map, Prim, Reduce, Scan, Scatter, in_order, rewritten
from fuser.lower.opcodes import Own
from fuser.tuning import SHORT_AXIS

_EXTREMES = ("maximum", "minimum")
_COMPARING = frozenset({"eq", "ne", "lt", "le", "gt", "ge", Own.RANK, *_EXTREMES})


def round_compared_products(roots: Sequence[Prim], everywhere: bool) -> list[Prim]:
    """What to compute in the place of `roots`. `everywhere` is for results that the caller compares."""
    compared: set[Prim] = set()
    for prim in reversed(in_order(roots)):
        if everywhere or _compares(prim) or (prim in compared and not _is_worked_out_once(prim)):
            compared.update(prim.operands)

    def rounded(prim: Prim, same: Prim) -> Prim:
        if prim in compared and isinstance(same, Map) and same.op == "mul" and same.dtype.kind is Kind.FLOAT:
            return replace(same, op=Own.ROUNDED_PRODUCT)
        return same

    return rewritten(roots, rounded)


def _compares(prim: Prim) -> bool:
    """Whether it holds values against one another. Integers count, as they may be cast from floats.

    A comparison with a constant does not: either answer is right for a value that close to it.
    """
    if isinstance(prim, Map):
        return prim.op in _COMPARING and not any(isinstance(each, Fill) for each in prim.operands)
    return isinstance(prim, Combining | Scatter) and prim.combiner in _EXTREMES


def _is_worked_out_once(prim: Prim) -> bool:
    """A shorter reduction may be written out wherever it is used; see `schedule/cuts.py`."""
    return isinstance(prim, Effect | Scan) or (isinstance(prim, Reduce) and prim.terms > SHORT_AXIS)
