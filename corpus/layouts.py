"""Layouts without tensors: what a call's recipes say about types, and how outputs ask for their strides."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count

import torch

from corpus.case import Call, SameAs, ScalarRecipe, TensorRecipe
from fuser.ir import Node, Output, Program, Type, Value, verify
from fuser.ir.arguments import argument_types
from fuser.ir.layout import innermost_first, may_overlap


def call_types(program: Program, call: Call) -> dict[Value, Type]:
    """Every value's type in this call, with all sizes known. Raises FusionError if the call does not suit."""
    arguments: list[object] = []
    for recipe in call:
        if isinstance(recipe, ScalarRecipe):
            arguments.append(recipe.value)
        elif isinstance(recipe, SameAs):
            arguments.append(arguments[recipe.position])
        else:
            arguments.append(torch.empty_strided(recipe.shape, recipe.strides, dtype=recipe.dtype.torch, device="meta"))
    return verify(program, argument_types(program, arguments))


def overlaps(recipe: TensorRecipe) -> bool:
    return may_overlap(recipe.shape, recipe.strides)


def dense_strides(shape: Sequence[int], order: Sequence[int], expanded: Collection[int] = ()) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in innermost_first(order):
        if dim not in expanded or shape[dim] == 1:
            strides[dim] = step
            step *= max(shape[dim], 1)
    return tuple(strides)


def unused_values(program: Program) -> Iterator[Value]:
    defined = [spec.value for spec in program.inputs] + [value for node in program.nodes for value in node.results]
    return map(Value, count(max((value.id for value in defined), default=0) + 1))


def with_layout_ops(program: Program) -> Program:
    """For nvFuser's direct bindings, which lay an output out by an op and not by an argument of `add_output`."""
    fresh = unused_values(program)
    nodes, outputs = list(program.nodes), []
    for output in program.outputs:
        value = output.value
        if output.stride_order is not None:
            value = next(fresh)
            nodes.append(Node("stride_order", (output.value, output.stride_order), (value,)))
        outputs.append(Output(value, alias=output.alias))
    return replace(program, nodes=tuple(nodes), outputs=tuple(outputs))
