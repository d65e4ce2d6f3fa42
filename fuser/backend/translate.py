"""Turns nodes of an ATen graph into a FusionDefinition that gives torch's dtypes and strides."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fuser.backend.builder import Builder, Operand, fuser_dtype
from fuser.backend.conform import is_left
from fuser.backend.movement import MOVEMENT
from fuser.backend.pointwise import POINTWISE
from fuser.backend.reductions import REDUCTIONS
from fuser.backend.scatters import SCATTERS
from fuser.backend.values import SCALARS, example, innermost_first, is_dense, is_plain, is_tensor, static
from fuser.backend.views import VIEWS
from fuser.backend.windows import WINDOWS
from fuser.errors import FusionError, UnsupportedError
from fuser.frontend.definition import FusionDefinition
from fuser.frontend.handles import Scalar
from fuser.ir import DataType, Program

RULES = {**POINTWISE, **VIEWS, **MOVEMENT, **REDUCTIONS, **SCATTERS, **WINDOWS}
_COPIES = [
    getattr(torch.ops.aten, name).default
    for name in ("slice_scatter", "select_scatter", "diagonal_scatter", "copy", "copy_")
]
_UPDATE = torch.ops.aten.copy_.default
_EMPTIES = (torch.ops.aten.new_empty.default, torch.ops.aten.new_empty_strided.default)
_LOG = logging.getLogger("fuser.backend")


def can_fuse(node: Node, device_type: str) -> bool:
    """Whether `node` runs on that type of device and translates, which is found out by translating it."""
    if node.op != "call_function" or node.target not in RULES or is_left(node):
        return False
    try:
        _check(node, device_type)
        translate(node.all_input_nodes, [node], [], example(node).device)
    except FusionError as reason:
        _LOG.debug("%s is left to torch: %s", node.format_node(), reason)
        return False
    return True


def _check(node: Node, device_type: str) -> None:
    result = example(node)
    if not is_tensor(node) or result.device.type != device_type or node.kwargs.get("pin_memory"):
        raise UnsupportedError(f"its result is no ordinary {device_type} tensor")
    if not is_plain(result) or not (
        node.target in VIEWS or node.target is _UPDATE or is_dense(result) or _is_only_copied(node)
    ):
        raise UnsupportedError("the fuser cannot make a tensor of its dtype, sizes or layout")
    if node.target in _EMPTIES and not all(user.target in _COPIES or user.target in VIEWS for user in node.users):
        raise UnsupportedError("it is memory for torch to fill")
    if result.is_complex():
        raise UnsupportedError("its result is complex")
    for operand in map(example, node.all_input_nodes):
        if isinstance(operand, torch.Tensor):
            at_hand = operand.device == result.device or (operand.is_cpu and not operand.ndim)
            if not is_plain(operand) or operand.is_complex() or not at_hand:
                raise UnsupportedError("the fuser cannot read an operand of that dtype, sizes, layout or device")
        elif not isinstance(operand, SCALARS):
            raise UnsupportedError("an operand is neither a tensor nor a number")


def _is_only_copied(node: Node) -> bool:
    """Then its layout is of no account. An assignment to a slice is traced so, with the slice's gaps."""
    return all(user.target in _COPIES and user.args[0] is not node for user in node.users)


def translate(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node], device: torch.device) -> Program:
    """`nodes` are in order. Each output gets memory of its own, laid out as in eager. A `copy_` writes its input."""
    with FusionDefinition() as fd:
        values: dict[Node, Any] = {node: _declare(fd, example(node), device) for node in inputs}
        shared: dict[object, Any] = {}
        for node in nodes:
            values[node] = _apply(Builder(fd, example(node), shared), node, values)
            if node.target is _UPDATE:
                fd.add_output(values[node].handle, alias_input=values[node.all_input_nodes[0]].handle)
        for node in outputs:
            _add_output(fd, values[node])
    return fd.program.pruned().renumbered()


def _declare(fd: FusionDefinition, value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor):
        if isinstance(value, torch.SymBool | bool):
            return fd.define_scalar(dtype=DataType.Bool)
        return fd.define_scalar(dtype=DataType.Int if isinstance(value, torch.SymInt | int) else DataType.Double)
    shape = [-1 if size is None else size for size in map(static, value.shape)]
    # Plans follow the real strides. Those of torch's kernels' results are not always the traced ones.
    handle = fd.define_tensor(shape, False, fuser_dtype(value.dtype), is_cpu=value.device != device)
    return Operand(handle, value)


def _apply(builder: Builder, node: Node, values: dict[Node, Any]) -> Operand:
    args, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
    handle = builder.cast(RULES[node.target](builder, *args, **keywords), builder.dtype)
    if isinstance(handle, Scalar):  # as of torch.mul(2, 3), whose operands are all numbers
        handle = builder.ops.full([], handle, handle.dtype())
    sizes = [static(size) for size in builder.result.shape]
    assert len(sizes) == handle.ndim and all(
        theirs is None or mine in (-1, theirs) for mine, theirs in zip(handle.type.shape, sizes, strict=True)
    ), f"{node.format_node()} was translated to {handle}, not to shape {sizes}"
    result = Operand(handle, builder.result)
    if any(mine == -1 and theirs is not None for mine, theirs in zip(handle.type.shape, sizes, strict=True)):
        # torch knows a size that the fuser does not. If it is 1, the axis broadcasts, and outputs must know that.
        return Operand(builder.ops.reshape(handle, result.shape), builder.result)
    return result


def _add_output(fd: FusionDefinition, output: Operand) -> None:
    handle = output.handle
    if any(axis.expanded for axis in handle.type.axes):
        handle = fd.ops.reshape(handle, output.shape)  # or the fuser would keep the stride of 0
    order = innermost_first(output.example)
    # Two nodes may be one value, as a tensor and its clone are. `set` keeps their memory apart.
    fd.add_output(fd.ops.set(handle), stride_order=[order.index(dim) for dim in range(output.rank)])
