"""Strides of recipes, and the declarations that go with them."""

from collections.abc import Sequence
from dataclasses import replace

from corpus.case import TensorRecipe
from fuser.ir import TensorInput
from fuser.ir.layout import innermost_first


def with_flags(spec: TensorInput, flags: Sequence[bool | None], order: Sequence[int]) -> TensorInput:
    """`spec` with a contiguity flag for each axis, and a stride order that may have holes."""
    dims = innermost_first(order)
    return replace(
        spec,
        contiguity=tuple(flags[dim] for dim in reversed(dims)),
        stride_order=tuple(dims.index(dim) for dim in range(len(dims))),
    )


def axis_flags(spec: TensorInput) -> list[bool | None]:
    return [spec.axis_contiguity(dim) for dim in range(len(spec.shape))]


def redeclared(spec: TensorInput, shape: Sequence[int]) -> TensorInput:
    """`spec` with another declared shape. As nvFuser requires, an axis of size 1 is marked as broadcast."""
    flags = [None if size == 1 else flag for size, flag in zip(shape, axis_flags(spec), strict=True)]
    return with_flags(replace(spec, shape=tuple(shape)), flags, spec.stride_order)


def restrided(
    recipe: TensorRecipe, spec: TensorInput, shape: Sequence[int], widest_gap: int | None = None
) -> TensorRecipe:
    """`recipe` at another shape, with the same order of axes, expanded axes and gaps between rows."""
    strides, old_step, new_step = list(recipe.strides), 1, 1
    for dim in innermost_first(spec.stride_order):
        flag, stride = spec.axis_contiguity(dim), recipe.strides[dim]
        if recipe.shape[dim] == 1 and flag is not False:
            strides[dim] = new_step
        elif flag is None or (stride == 0 and not flag):
            strides[dim] = 0
        else:
            gap = 0 if flag else stride - old_step
            if gap >= 0:
                strides[dim] = new_step + (gap if widest_gap is None else min(gap, widest_gap))
            old_step = stride * max(recipe.shape[dim], 1)
            if shape[dim] != 1:
                new_step = strides[dim] * max(shape[dim], 1)
    return replace(recipe, shape=tuple(shape), strides=tuple(strides))
