"""What a call's recipes say about types, without building any tensor."""

import torch

from corpus.case import Call, SameAs, ScalarRecipe
from fuser.ir import Program, Type, Value, verify
from fuser.ir.arguments import argument_types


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
