"""Questions about a graph's shape, for the passes that look for one."""

from collections.abc import Container
from typing import TypeGuard

from fuser.lower.graph import Map, Overlay, Prim, Reduce, View
from fuser.lower.index import Var, axis_variables, flatten
from fuser.lower.opcodes import Own


def of_each_row(spread: Prim, second: Reduce, op: str | None) -> Reduce | None:
    """The reduction of the rows of `second` whose own result `spread` gives each element, by way of one `op`."""
    index = axis_variables(second.operands[0].shape)
    kept = flatten([at for dim, at in enumerate(index) if dim not in second.dims], second.shape)
    index, steps = index if spread.shape else (), 0
    while isinstance(spread, View) or (op and is_op(op, spread)):
        steps += not isinstance(spread, View)
        index, spread = spread.source_index(index) if isinstance(spread, View) else index, spread.operands[0]
    if not isinstance(spread, Reduce) or spread.dims != second.dims or steps != bool(op):
        return None
    return spread if len(index) == len(spread.shape) and flatten(index, spread.shape) == kept else None


def is_op(op: str, prim: Prim) -> bool:
    return isinstance(prim, Map) and prim.op == op


def broadcasts(prim: Prim) -> TypeGuard[View]:
    return isinstance(prim, View) and prim.count > prim.operands[0].count


def reshapes(view: View) -> bool:
    """Whether it has its operand's elements, in the same row-major order."""
    index, (operand,) = axis_variables(view.shape), view.operands
    is_whole = view.count == operand.count
    return is_whole and flatten(view.source_index(index), operand.shape) == flatten(index, view.shape)


def shown(prim: Prim, cuts: Container[Prim] = ()) -> Prim:
    """The value under a chain of views, pads and widening casts."""
    while prim not in cuts and (isinstance(prim, View) or only_enlarges(prim)):
        prim = prim.operands[0]
    return prim


def only_enlarges(prim: Prim) -> bool:
    widens = isinstance(prim, Map) and prim.op is Own.CAST and prim.dtype.itemsize > prim.operands[0].dtype.itemsize
    return widens or (isinstance(prim, Overlay) and prim.filled)


def repeating_axes(prim: Prim) -> list[int]:
    """Those along which it is broadcast."""
    index = axes = axis_variables(prim.shape)
    while isinstance(prim, View) or (isinstance(prim, Map) and only_enlarges(prim)):
        index, prim = prim.source_index(index) if isinstance(prim, View) else index, prim.operands[0]
    used = frozenset[Var]().union(*(position.variables for position in index))
    return [dim for dim, axis in enumerate(axes) if axis.variables - used]
