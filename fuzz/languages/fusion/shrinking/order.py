"""What "simpler" means. A candidate replaces the best case only if its key is less, so minimizing always ends."""

import math
from collections.abc import Iterator
from dataclasses import fields
from typing import NamedTuple

from corpus.case import SameAs, ScalarRecipe, TensorRecipe, Values
from corpus.layouts import dense_strides
from fuser import Options
from fuser.ir import OPS, Arg, Const, DataType, Family, Number, TensorInput, TensorType, Value
from fuser.ir.layout import row_major
from fuzz.languages.fusion.shrinking.subject import Subject

_DTYPES = (
    DataType.Null, DataType.Float, DataType.Int, DataType.Bool,
    DataType.Double, DataType.Int32, DataType.Half, DataType.BFloat16, *DataType,
)  # fmt: skip
PLAIN_OPS = ("neg", "add")
_VALUE_KINDS = ("constant", "arange", "integers", "uniform", "normal")


class Simplicity(NamedTuple):
    """Compared field by field, in this order. Less is simpler."""

    ops: int
    calls: int
    outputs: int  # an alias or a stride order counts as one more
    operands: int  # inputs, and uses of values
    elements: int  # of every tensor in every call; an empty axis counts as 2, so 1 is simplest
    axes: int
    symbolic: int  # axes declared -1
    dtypes: int
    layouts: tuple[int, int]  # departures from plain contiguous tensors, then how far strides and offsets reach
    options: int
    arithmetic: int  # pointwise ops other than the plainest
    arguments: tuple[int, float]  # optional arguments given, then how plain the numbers are
    values: tuple[int, float]  # kinds of recipe, then how plain their numbers are


def simplicity(subject: Subject) -> Simplicity:
    draft, outputs = subject.draft, subject.draft.program.outputs
    tensors = [found for types in subject.types for found in types.values() if isinstance(found, TensorType)]
    leaves = [leaf for node in subject.nodes for leaf in _leaves(node.args)]
    recipes = [call[spec.value] for call in draft.calls for spec in subject.inputs]
    tensor_recipes = [recipe for recipe in recipes if isinstance(recipe, TensorRecipe)]
    dtypes = [spec.dtype for spec in subject.inputs] + [leaf for leaf in leaves if isinstance(leaf, DataType)]
    shared = sum(isinstance(recipe, SameAs) for number in range(len(draft.calls)) for recipe in draft.call(number))
    return Simplicity(
        ops=len(subject.nodes),
        calls=len(draft.calls),
        outputs=sum(1 + (output.alias is not None) + (output.stride_order is not None) for output in outputs),
        operands=len(subject.inputs) + sum(isinstance(leaf, Value) for leaf in leaves),
        elements=sum(math.prod(size or 2 for size in tensor.shape) for tensor in tensors),
        axes=sum(tensor.rank for tensor in tensors),
        symbolic=sum(spec.shape.count(-1) for spec in subject.tensor_inputs),
        dtypes=sum(map(_DTYPES.index, dtypes)),
        layouts=(
            shared + sum(map(_declared_oddities, subject.tensor_inputs)) + sum(map(_oddities, tensor_recipes)),
            sum(recipe.offset + sum(recipe.strides) for recipe in tensor_recipes),
        ),
        options=0 if draft.options is None else 1 + len(forced_options(draft.options)),
        arithmetic=sum(OPS[node.op].family is Family.POINTWISE and node.op not in PLAIN_OPS for node in subject.nodes),
        arguments=(
            sum(
                not param.required and arg != param.default
                for node in subject.nodes
                for param, arg in zip(OPS[node.op].params, node.args, strict=True)
            ),
            math.fsum(map(_argument_weight, leaves)),
        ),
        values=(
            sum(_kind_weight(recipe.values) for recipe in tensor_recipes),
            math.fsum(map(_recipe_weight, recipes)),
        ),
    )


def forced_options(options: Options) -> list[str]:
    return [field.name for field in fields(options) if getattr(options, field.name) != field.default]


def _leaves(arg: Arg) -> Iterator[Arg]:
    if isinstance(arg, tuple):
        for item in arg:
            yield from _leaves(item)
    else:
        yield arg


def _declared_oddities(spec: TensorInput) -> int:
    loose = sum(size != 1 and not spec.axis_contiguity(dim) for dim, size in enumerate(spec.shape))
    return loose + spec.is_cpu + (spec.stride_order != row_major(len(spec.shape)))


def _oddities(recipe: TensorRecipe) -> int:
    return (recipe.offset != 0) + (recipe.strides != dense_strides(recipe.shape, row_major(len(recipe.shape))))


def _number_weight(number: Number | complex) -> float:
    """1 is plainest, since it disturbs little; then 0, other whole numbers by size, fractions, and non-finite ones."""
    if isinstance(number, complex):
        return _number_weight(number.real) + _number_weight(abs(number.imag) + 1)
    if not math.isfinite(number):
        return 4096
    return 0 if number == 1 else 1 + math.log2(1 + abs(number)) + (number < 0) + 1024 * (number != int(number))


def _argument_weight(leaf: Arg) -> float:
    if isinstance(leaf, Const):
        return _number_weight(leaf.value)
    return abs(leaf) if isinstance(leaf, int) else 0


def _kind_weight(values: Values) -> int:
    return _VALUE_KINDS.index(values.kind) + len(_VALUE_KINDS) * (values.special > 0)


def _recipe_weight(recipe: TensorRecipe | ScalarRecipe) -> float:
    if isinstance(recipe, ScalarRecipe):
        return _number_weight(recipe.value)
    values = recipe.values
    return _number_weight(values.low) + (0 if values.kind == "constant" else _number_weight(values.high))
