"""Where a plan meets its caller: the inputs as buffers, and the outputs as stores or views."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fuser.errors import FusionError
from fuser.ir import Output, Program, TensorInput, Type, Value
from fuser.ir.aliases import WrittenView, written_views
from fuser.ir.arguments import input_name
from fuser.ir.layout import innermost_first, may_overlap
from fuser.lower import build
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.decompose import Decomposer
from fuser.lower.graph import Buffer, HostScalar, Prim, Source, Store
from fuser.lower.index import ONE, ZERO, Index, as_expr, dense_strides
from fuser.lower.sizes import Sizes
from fuser.lower.updates import update_stores
from fuser.lower.views import Strided, strided_view


def decompose(
    program: Program, types: Mapping[Value, Type], arguments: Sequence[object], sizes: Sizes
) -> dict[Value, Prim]:
    """A primitive for each input, and for each value that an output needs."""
    nodes = program.pruned().nodes
    used = {*(value for node in nodes for value in node.operands), *(output.value for output in program.outputs)}
    decomposer = Decomposer(types, sizes, used)
    for position, (spec, argument) in enumerate(zip(program.inputs, arguments, strict=True)):
        if isinstance(spec, TensorInput) and not spec.is_cpu:
            assert isinstance(argument, torch.Tensor)
            buffer = _input_buffer(position, spec, decomposer.shape_of(spec.value), argument, sizes)
            decomposer.prims[spec.value] = Source(spec.dtype, buffer.shape, (), buffer)
        else:
            decomposer.prims[spec.value] = HostScalar(spec.dtype, (), (), position)
    for node in nodes:
        decomposer.add(node)
    return decomposer.prims


def _input_buffer(position: int, spec: TensorInput, shape: Index, tensor: torch.Tensor, sizes: Sizes) -> Buffer:
    strides, dense = [ZERO] * len(shape), ONE
    for dim in innermost_first(tensor.stride()):
        stride = tensor.stride(dim)
        if stride and shape[dim].value > 1:
            # As a product of extents, a dense stride cancels against the divisions of a reshape.
            strides[dim] = dense if stride == dense.value else sizes.of((spec.value, "stride", dim), stride)
            dense = strides[dim] * shape[dim]
    lead = sizes.of((spec.value, "lead"), tensor.data_ptr() % VECTOR_BYTES // spec.dtype.itemsize)
    return Buffer(f"T{spec.value.id}", spec.dtype, shape, tuple(strides), lead, position)


def plan_outputs(
    program: Program, types: Mapping[Value, Type], prims: Mapping[Value, Prim], overlapping: bool
) -> tuple[list[Prim], list[Strided]]:
    """The stores that a call must make, and what the call then returns."""
    laid_out: dict[Value, Any] = {node.results[0]: node.args[1] for node in program.nodes if node.op == "stride_order"}
    copied = {node.results[0] for node in program.nodes if node.op == "set"}
    mutates = any(output.alias is not None for output in program.outputs)
    views = written_views(program, lambda value: types[value].dtype)
    inputs = {value: prim.buffer for value, prim in prims.items() if isinstance(prim, Source)}
    stores: list[Prim] = []
    updates: dict[Buffer, Prim] = {}
    results: dict[Output, Strided] = {}
    for output in dict.fromkeys(program.outputs):
        prim, found = prims[output.value], types[output.value]
        if output.alias is not None:
            target = inputs[output.alias]
            _check_writable(program, target)
            if prim.count:
                updates[target] = build.cast(prim, target.dtype)
            continue
        order = output.stride_order or laid_out.get(output.value)
        if output in views:
            shared = _written_memory(views[output], inputs[views[output].target], types) if prim.count else None
        elif order is None and not mutates and output.value not in copied:  # a write may reach any input's memory
            shared = strided_view(prim)
        else:
            shared = None
        if shared:
            results[output] = shared
            continue
        expanded = [dim for dim, axis in enumerate(found.axes) if axis.expanded and prim.count]
        if expanded:
            prim = build.view(prim, build.with_unit_axes(prim.shape, expanded), lambda index: index)
        strides = dense_strides(
            [extent if extent.value else ONE for extent in prim.shape],
            None if order is None else innermost_first(order),
        )
        buffer = Buffer(f"out{len(results)}", prim.dtype, prim.shape, strides)
        if prim.count:
            stores.append(Store(prim.dtype, prim.shape, (prim,), buffer))
        shown = tuple(0 if dim in expanded else stride.value for dim, stride in enumerate(strides))
        results[output] = Strided(buffer, found.shape, shown)
    stores += update_stores(updates, stores, overlapping)
    return stores, [results[output] for output in program.outputs if output.alias is None]


def _written_memory(view: WrittenView, memory: Buffer, types: Mapping[Value, Type]) -> Strided | None:
    """Op by op, since what the output holds depends on whether torch would copy at any of them."""
    decomposer = Decomposer(types, Sizes({}))
    shown = Strided(memory, memory.sizes, tuple(stride.value for stride in memory.strides))
    for node in view.nodes:
        if node.op == "reshape":
            sizes = tuple(extent.value for extent in decomposer.shape_of(node.results[0]))
            try:
                strides = torch.empty_strided(shown.sizes, shown.strides, device="meta").view(sizes).stride()
            except RuntimeError:
                return None
            shown = replace(shown, sizes=sizes, strides=strides)
            continue
        shape, steps = (tuple(map(as_expr, numbers)) for numbers in (shown.sizes, shown.strides))
        so_far = Buffer(memory.name, memory.dtype, shape, steps)
        decomposer.prims[node.operands[0]] = Source(memory.dtype, shape, (), so_far)
        decomposer.add(node)
        step = strided_view(decomposer.prims[node.results[0]])
        assert step is not None, f"{node.op} is no view"
        shown = replace(step, buffer=memory, offset=shown.offset + step.offset)
    return shown


def _check_writable(program: Program, buffer: Buffer) -> None:
    assert buffer.position is not None
    strides = [stride.value for stride in buffer.strides]
    if may_overlap(buffer.sizes, strides):
        raise FusionError(
            f"{input_name(buffer.position, program.inputs[buffer.position])}: expected elements that do not "
            f"overlap, as alias_input writes them, got shape {list(buffer.sizes)} with strides {strides}"
        )
