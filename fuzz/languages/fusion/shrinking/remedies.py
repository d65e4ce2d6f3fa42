"""Small edits that each take one trait from a fusion. Which of them end a failure says what its bug needs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from corpus.case import SameAs, TensorRecipe
from corpus.layouts import dense_strides
from fuser.ir import OPS, Arg, Const, DataType, Family, Kind, Node, ScalarType, TensorInput, TensorType
from fuser.ir.layout import row_major
from fuser.ir.nodes import named_args
from fuzz.languages.edits import Edit, swap_name
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.layouts import axis_flags, with_flags
from fuzz.languages.fusion.shrinking.passes import details, graph, shapes
from fuzz.languages.fusion.shrinking.subject import Subject

KIN = {
    name: op.family.value for name, op in OPS.items() if op.family in (Family.POINTWISE, Family.REDUCTION, Family.SCAN)
}
_NEIGHBOURS = (Family.CAST, Family.IDENTITY, Family.BROADCAST)
GLUE = {Family.POINTWISE.value, *(name for name, op in OPS.items() if op.family in _NEIGHBOURS)}
_UNARY, _BINARY = ("abs", "neg", "sin"), ("add", "mul", "sub")
_ALONG_AXES = {Family.REDUCTION: ("sum", "max", "min"), Family.SCAN: ("cumsum", "cummax", "cumprod")}
_LAYOUTS = ("expanded axes", "gaps", "permuted inputs")


def remedies(subject: Subject) -> dict[str, list[Edit]]:
    found: dict[str, list[Edit]] = {}
    for trait, edit in _traits(subject):
        if edit not in found.setdefault(f"no {trait}", []):
            found[f"no {trait}"].append(edit)
    for node in subject.nodes:
        if node.op in KIN:
            others = _ALONG_AXES.get(OPS[node.op].family) or (_UNARY if len(_arguments(node)) == 1 else _BINARY)
            found[swap_name(node.op)] = [Edit(_swapped, node.op, op) for op in others if op != node.op][:2]
    return found


def _traits(subject: Subject) -> Iterator[tuple[str, Edit]]:
    draft, outputs = subject.draft, subject.draft.program.outputs
    tensors = frozenset(spec.value for spec in subject.tensor_inputs)
    if (calls := len(draft.calls)) > 1:
        yield "second call", Edit(graph.keep_calls, (calls - 1,), calls)
    if any(-1 in spec.shape for spec in subject.tensor_inputs):
        yield "symbolic sizes", Edit(shapes.literal_inputs, tensors, None)
    for spec in subject.tensor_inputs:
        for recipe in subject.recipes(spec.value):
            for trait in _LAYOUTS:
                if _has_layout(spec, recipe, trait):
                    yield trait, Edit(details.laid_out, tensors, _relaid, _LAYOUTS.index(trait))
    if any(isinstance(recipe, SameAs) for number in range(calls) for recipe in draft.call(number)):
        yield "input passed twice", Edit(details.separate)
    if any(output.alias for output in outputs):
        yield "writes to inputs", Edit(_without, "alias")
    if any(output.stride_order for output in outputs):
        yield "output layouts", Edit(_without, "stride_order")
    if draft.options is not None:
        yield "forced schedule", Edit(details.unforce, None)
    if any(0 in found.shape for types in subject.types for found in types.values()):
        yield "empty axes", Edit(shapes.fill_empty)
    for dtype, is_tensor in _given_dtypes(subject):
        if kind := _dtype_trait(dtype, is_tensor):
            yield kind, Edit(_floats, kind)


def _has_layout(spec: TensorInput, recipe: TensorRecipe, trait: str) -> bool:
    if trait == "expanded axes":
        return any(flag is None and size != 1 for flag, size in zip(axis_flags(spec), spec.shape, strict=True))
    if trait == "gaps":
        return bool(recipe.offset) or False in spec.contiguity
    return spec.stride_order != row_major(len(spec.shape))


def _relaid(spec: TensorInput, recipe: TensorRecipe, which: int) -> details.Layout:
    trait = _LAYOUTS[which]
    if not _has_layout(spec, recipe, trait):
        return spec, recipe
    order = row_major(len(spec.shape)) if trait == "permuted inputs" else spec.stride_order
    lost = {"expanded axes": None, "gaps": False}.get(trait, True)
    flags = [
        True if flag is lost and size != 1 else flag for flag, size in zip(axis_flags(spec), spec.shape, strict=True)
    ]
    strides = dense_strides(recipe.shape, order, [dim for dim, flag in enumerate(flags) if flag is None])
    return with_flags(spec, flags, order), replace(recipe, strides=strides, offset=recipe.offset * (trait != "gaps"))


def _without(subject: Subject, field: str) -> Draft:
    cleared: dict[str, Any] = {field: None}
    outputs = tuple(replace(output, **cleared) for output in subject.draft.program.outputs)
    return subject.draft.with_program(replace(subject.draft.program, outputs=outputs))


def _given_dtypes(subject: Subject) -> Iterator[tuple[DataType, bool]]:
    """Those that the program names, each with whether it is a tensor's."""
    yield from ((spec.dtype, isinstance(spec, TensorInput)) for spec in subject.inputs)
    for node in subject.nodes:
        is_tensor = not isinstance(subject.declared[node.results[0]], ScalarType)
        yield from ((arg, is_tensor) for arg in node.args if isinstance(arg, DataType))
        yield from ((arg.dtype, False) for arg in node.args if isinstance(arg, Const))


def _dtype_trait(dtype: DataType, is_tensor: bool) -> str | None:
    if dtype in (DataType.Null, DataType.Float):
        return None
    if dtype.kind is Kind.COMPLEX:
        return "complex numbers"
    if dtype.kind is Kind.FLOAT and dtype.itemsize < 4:
        return "narrow floats" if is_tensor else "narrow scalars"
    # A Python number is one of these by default.
    return {Kind.FLOAT: "doubles", Kind.INT: "integers", Kind.BOOL: "bools"}[dtype.kind] if is_tensor else None


def _floats(subject: Subject, trait: str) -> Draft:
    def plainer(dtype: DataType, is_tensor: bool) -> DataType:
        return DataType.Float if _dtype_trait(dtype, is_tensor) == trait else dtype

    def retyped(node: Node) -> Node:
        def argument(arg: Arg) -> Arg:
            if isinstance(arg, Const) and plainer(arg.dtype, False) is not arg.dtype:
                return details.const_of(arg.value.real, DataType.Double)
            is_tensor = isinstance(subject.declared[node.results[0]], TensorType)
            return plainer(arg, is_tensor) if isinstance(arg, DataType) else arg

        return replace(node, args=tuple(map(argument, node.args)))

    inputs = tuple(replace(spec, dtype=plainer(spec.dtype, isinstance(spec, TensorInput))) for spec in subject.inputs)
    return details.with_inputs(subject.draft.with_nodes(retyped), inputs)


def _arguments(node: Node) -> tuple[Arg, ...]:
    """Of a pointwise op: the first two that it was given."""
    return tuple(arg for arg in node.args if arg is not None)[:2]


def _swapped(subject: Subject, old: str, new: str) -> Draft:
    def swap(node: Node) -> Node:
        if OPS[new].family is Family.POINTWISE:
            args = (_arguments(node) * 2)[: len(OPS[new].params)]
        else:
            named = named_args(node)
            args = (node.args[0], *(named.get(param.name, param.default) for param in OPS[new].params[1:]))
        return Node(new, args, node.results[:1])

    return subject.draft.with_nodes(lambda node: swap(node) if node.op == old else node)
