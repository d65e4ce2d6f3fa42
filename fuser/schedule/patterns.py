"""Questions about a graph's shape, for the rewrites that look for one."""

from fuser.lower.graph import Map, Prim, Reduce, View
from fuser.lower.index import axis_variables, flatten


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
