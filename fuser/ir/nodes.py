"""A node, read by its op's row."""

from collections.abc import Mapping
from typing import Any

from fuser.ir.axes import AxisOf, Fit, Pair, Relation, Slot
from fuser.ir.ops import OPS
from fuser.ir.program import Node, Value
from fuser.ir.shape_rules import known
from fuser.ir.spec import Takes
from fuser.ir.types import Type


def named_args(node: Node) -> dict[str, Any]:
    return {param.name: arg for param, arg in zip(OPS[node.op].params, node.args, strict=True)}


def with_args(node: Node, **changes: Any) -> Node:
    return Node(node.op, tuple((named_args(node) | changes).values()), node.results)


def with_extents(node: Node, extents: Mapping[Slot, Any]) -> Node:
    args = named_args(node)
    for (*_, param, at), extent in extents.items():
        if param is not None:
            args[param] = extent if at is None else (*args[param][:at], extent, *args[param][at + 1 :])
    return with_args(node, **args)


def axes_of(value: Value, types: Mapping[Value, Type]) -> list[AxisOf]:
    return [AxisOf(value, dim) for dim in range(types[value].rank)]


def relations(node: Node, types: Mapping[Value, Any]) -> list[Relation]:
    """How the axes of a valid node relate. `types` are as declared, or those of one call."""

    def described(name: str, takes: Takes, arg: Any, position: int | None = None) -> object:
        if takes is Takes.EXTENT:
            number = known(types.get(arg, arg))
            return Slot(arg, -1 if number is None else number, name, position)
        if takes.item in (Takes.EXTENT, Takes.TENSOR):
            return [described(name, takes.item, item, at) for at, item in enumerate(arg or ())]
        if takes in (Takes.OPERAND, Takes.TENSOR, Takes.SCALAR, Takes.SETTING):
            return axes_of(arg, types) if isinstance(arg, Value) else []
        return arg

    op, (first, *further) = OPS[node.op], (axes_of(result, types) for result in node.results)
    args: dict[str, Any] = {
        param.name: described(param.name, param.takes, arg) for param, arg in zip(op.params, node.args, strict=True)
    }
    assert op.relate is not None
    models = zip([args[name] for name in op.further_like] or [first] * len(further), further, strict=True)
    alike = (Pair(model[axis.dim], Fit.EQUAL, axis) for model, axes in models for axis in axes)
    return [*op.relate(first, *args.values()), *alike]
