"""Passes that make what is left ordinary: dtypes, layouts, options, arguments and values.

Each tries everything at once first, since most details do not matter to most failures.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace

from corpus.case import ScalarRecipe, TensorRecipe, Values
from corpus.layouts import dense_strides
from fuser import Options
from fuser.frontend.recorder import make_const
from fuser.ir import OPS, Arg, Const, DataType, Input, Kind, Node, Number, TensorInput, Value
from fuser.ir.dtypes import convert
from fuser.ir.layout import row_major
from fuzz.languages.edits import Edit
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.layouts import axis_flags, restrided, with_flags
from fuzz.languages.fusion.shrinking.order import forced_options
from fuzz.languages.fusion.shrinking.passes.blocks import Block, blocks
from fuzz.languages.fusion.shrinking.sampling import constant
from fuzz.languages.fusion.shrinking.subject import Subject

Layout = tuple[TensorInput, TensorRecipe]


def simplify_dtypes(subject: Subject) -> Iterator[Edit]:
    """Moves inputs, casts and factories to Float; failing that, integers to Int."""
    names = [spec.value for spec in subject.inputs]
    names += [node.results[0] for node in subject.nodes if any(isinstance(arg, DataType) for arg in node.args)]
    for block in blocks(names):
        yield from (Edit(_retype, block, integers) for integers in (DataType.Float, DataType.Int))


def _retype(subject: Subject, block: Block, integers: DataType) -> Draft:
    def plainer(dtype: DataType) -> DataType:
        if dtype is DataType.Null or (dtype is DataType.Bool and integers is DataType.Int):
            return dtype
        return integers if dtype.kind is Kind.INT else DataType.Float

    def retype_node(node: Node) -> Node:
        args = tuple(plainer(arg) if isinstance(arg, DataType) else arg for arg in node.args)
        return replace(node, args=args) if node.results[0] in block else node

    inputs = tuple(replace(spec, dtype=plainer(spec.dtype)) if spec.value in block else spec for spec in subject.inputs)
    return with_inputs(subject.draft.with_nodes(retype_node), inputs)


def with_inputs(draft: Draft, inputs: tuple[Input, ...]) -> Draft:
    """With the same inputs in other dtypes."""
    calls = tuple(
        {spec.value: _as_dtype(arguments[spec.value], spec.dtype) for spec in inputs} for arguments in draft.calls
    )
    return replace(draft, program=replace(draft.program, inputs=inputs), calls=calls)


def _as_dtype(recipe: TensorRecipe | ScalarRecipe, dtype: DataType) -> TensorRecipe | ScalarRecipe:
    if isinstance(recipe, TensorRecipe):
        return replace(recipe, dtype=dtype)
    return ScalarRecipe(float(recipe.value.real)) if dtype.kind is Kind.FLOAT else recipe


def simplify_layouts(subject: Subject) -> Iterator[Edit]:
    """Makes inputs separate and contiguous; failing that, drops or shrinks offsets, gaps and stride orders."""
    yield from (Edit(laid_out, block, _contiguous) for block in blocks(spec.value for spec in subject.tensor_inputs))
    yield Edit(separate)
    for spec in subject.tensor_inputs:
        block = Block.of(spec.value)
        yield Edit(laid_out, block, _contiguous_at_offset)
        yield from (Edit(laid_out, block, _cap_offset, cap) for cap in (0, 1, 2, 4, 8))
        yield Edit(laid_out, block, _dense)
        yield from (Edit(laid_out, block, _cap_gaps, cap) for cap in (0, 1, 2, 4, 8))


def laid_out(subject: Subject, block: Container[Value], change: Callable[..., Layout], *args: int) -> Draft:
    specs: dict[Value, Input] = {spec.value: spec for spec in subject.inputs}
    old = {spec.value: spec for spec in subject.tensor_inputs if spec.value in block}

    def relayout(_: int, name: Value, recipe: TensorRecipe) -> TensorRecipe:
        if name in old:
            specs[name], recipe = change(old[name], recipe, *args)
        return recipe

    draft = subject.draft.with_tensors(relayout)
    return draft.with_program(replace(draft.program, inputs=tuple(specs.values())))


def _contiguous(spec: TensorInput, recipe: TensorRecipe) -> Layout:
    return _contiguous_at_offset(replace(spec, is_cpu=False), replace(recipe, offset=0))


def _contiguous_at_offset(spec: TensorInput, recipe: TensorRecipe) -> Layout:
    order = row_major(len(spec.shape))
    flags = [None if size == 1 else True for size in spec.shape]
    return with_flags(spec, flags, order), replace(recipe, strides=dense_strides(recipe.shape, order))


def _dense(spec: TensorInput, recipe: TensorRecipe) -> Layout:
    """Without gaps, but with the declared order and expanded axes."""
    flags = [None if flag is None else True for flag in axis_flags(spec)]
    strides = dense_strides(recipe.shape, spec.stride_order, [dim for dim, flag in enumerate(flags) if flag is None])
    return with_flags(spec, flags, spec.stride_order), replace(recipe, strides=strides)


def _cap_offset(spec: TensorInput, recipe: TensorRecipe, cap: int) -> Layout:
    return spec, replace(recipe, offset=min(recipe.offset, cap))


def _cap_gaps(spec: TensorInput, recipe: TensorRecipe, cap: int) -> Layout:
    return spec, restrided(recipe, spec, recipe.shape, widest_gap=cap)


def separate(subject: Subject) -> Draft:
    return replace(subject.draft, twins=frozenset())


def drop_options(subject: Subject) -> Iterator[Edit]:
    """Leaves forced scheduling choices to the heuristics. Without its `atomic_sums`, a timed case is slow by design."""
    if subject.draft.options is not None and not subject.draft.timed:
        yield from (Edit(unforce, name) for name in (None, *forced_options(subject.draft.options)))


def unforce(subject: Subject, name: str | None) -> Draft:
    options = subject.draft.options
    if name is None or options is None:
        return replace(subject.draft, options=None)
    return replace(subject.draft, options=replace(options, **{name: getattr(Options(), name)}))


def simplify_arguments(subject: Subject) -> Iterator[Edit]:
    """Makes constants 1 and leaves optional arguments out; then lets constants stand for tensors."""
    yield from (Edit(_plain_arguments, block) for block in blocks(node.results[0] for node in subject.nodes))
    inputs = {spec.value for spec in subject.tensor_inputs}
    for node in subject.nodes:
        for position, (param, arg) in enumerate(zip(OPS[node.op].params, node.args, strict=True)):
            choices: list[Arg] = [] if param.required else [param.default]
            if isinstance(arg, Const):
                choices += [const_of(number, arg.dtype) for number in (1, 0, 2)]
            elif (
                isinstance(arg, Value) and arg in inputs and position and sum(map(subject.is_tensor, node.operands)) > 1
            ):
                choices.append(const_of(1, subject.declared[arg].dtype))
            yield from (Edit(_set_argument, node.results[0], position, choice) for choice in choices if choice != arg)


def const_of(number: Number, dtype: DataType) -> Const:
    return make_const(convert(number, dtype), dtype)


def _plain_arguments(subject: Subject, block: Block) -> Draft:
    def plain(node: Node) -> Node:
        args = []
        for param, arg in zip(OPS[node.op].params, node.args, strict=True):
            if isinstance(arg, Const):
                arg = const_of(1, arg.dtype) if param.required else param.default
            args.append(arg)
        return replace(node, args=tuple(args)) if node.results[0] in block else node

    return subject.draft.with_nodes(plain)


def _set_argument(subject: Subject, name: Value, position: int, arg: Arg) -> Draft:
    def change(node: Node) -> Node:
        return (
            replace(node, args=(*node.args[:position], arg, *node.args[position + 1 :]))
            if name in node.results
            else node
        )

    return subject.draft.with_nodes(change)


def simplify_values(subject: Subject) -> Iterator[Edit]:
    """Fills inputs with ones; failing that, with one of their own values, a count, or small whole numbers."""
    yield from (Edit(_fill, block, constant(1)) for block in blocks(spec.value for spec in subject.inputs))
    for spec in subject.tensor_inputs:
        block, sample = Block.of(spec.value), subject.samples[0].get(spec.value)
        yield from (Edit(_fill, block, constant(number)) for number in (0, *(sample.landmarks() if sample else ())))
        if spec.dtype is not DataType.Bool:
            yield Edit(_fill, block, Values(kind="arange", low=1, high=100))
            yield Edit(_fill, block, Values(kind="integers", low=-4, high=4, seed=spec.value.id))
        yield Edit(_without_special, spec.value)


def _fill(subject: Subject, block: Block, values: Values) -> Draft:
    dtypes = {spec.value: spec.dtype for spec in subject.inputs}

    def fill(name: Value, recipe: TensorRecipe | ScalarRecipe) -> TensorRecipe | ScalarRecipe:
        if name not in block:
            return recipe
        if isinstance(recipe, TensorRecipe):
            return replace(recipe, values=values)
        return ScalarRecipe(convert(values.low, dtypes[name]))

    calls = tuple({name: fill(name, arguments[name]) for name in dtypes} for arguments in subject.draft.calls)
    return replace(subject.draft, calls=calls)


def _with_ones(subject: Subject) -> Draft:
    return subject.draft.with_tensors(lambda *args: replace(args[2], values=constant(1)))


WITH_ONES = Edit(_with_ones)


def _without_special(subject: Subject, name: Value) -> Draft:
    def change(_: int, other: Value, recipe: TensorRecipe) -> TensorRecipe:
        return replace(recipe, values=replace(recipe.values, special=0.0)) if other == name else recipe

    return subject.draft.with_tensors(change)
