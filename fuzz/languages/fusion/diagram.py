"""A fusion as boxes for the report to draw."""

from collections.abc import Iterator

from corpus.case import Case, Recipe, SameAs, ScalarRecipe
from corpus.layouts import call_types, dense_strides
from fuser.ir import OPS, Arg, Const, DataType, Family, Input, Node, TensorInput, Value
from fuser.ir.layout import row_major
from fuser.ir.program import values_in
from fuser.ir.script import number_text
from fuser.ir.verify import Types, name_of
from fuzz.languages.drawing import Box, Drawing, lay_out


def draw(case: Case) -> Drawing:
    return lay_out(list(_boxes(case)), len(case.calls))


def _boxes(case: Case) -> Iterator[Box]:
    program, call = case.program, case.calls[-1]
    types = call_types(program, call)
    makers: dict[Value, Box] = {}
    for spec, recipe in zip(program.inputs, call, strict=True):
        heading = f"{name_of(spec.value, types)}: {types[spec.value]}"
        makers[spec.value] = Box("input", [heading, *_input_notes(spec, recipe)])
        yield makers[spec.value]
    for node in program.nodes:
        results = [f"{name_of(value, types)}: {types[value]}" for value in node.results]
        box = Box(_role(node), [node.op, *_arguments(node, types), *results], [makers[each] for each in node.operands])
        makers.update(dict.fromkeys(node.results, box))
        yield box
    for output in program.outputs:
        lines = ["output" if output.alias is None else f"written into {name_of(output.alias, types)}"]
        lines += [] if output.stride_order is None else [f"stride_order={list(output.stride_order)}"]
        yield Box("output", lines, [makers[output.value]])


def _role(node: Node) -> str:
    family = OPS[node.op].family
    if family is Family.REDUCTION:
        return "reduction"
    return "movement" if family.moves and family is not Family.CAST else "arithmetic"


def _input_notes(spec: Input, recipe: Recipe) -> Iterator[str]:
    """What is unusual about an input, and so probably part of the bug."""
    if isinstance(spec, TensorInput) and -1 in spec.shape:
        yield f"declared {list(spec.shape)}"
    if isinstance(spec, TensorInput) and spec.is_cpu:
        yield "on the CPU"
    if isinstance(recipe, SameAs):
        yield f"the same tensor as input {recipe.position}"
    elif isinstance(recipe, ScalarRecipe):
        yield f"= {recipe.value}"
    else:
        if recipe.strides != dense_strides(recipe.shape, row_major(len(recipe.shape))):
            yield f"strides {list(recipe.strides)}"
        if recipe.offset:
            yield f"offset {recipe.offset}"
        if recipe.values.special:
            yield "with special values"
        elif recipe.values.kind == "constant" and recipe.values.low != 1:
            yield f"all {recipe.values.low}"


def _arguments(node: Node, types: Types) -> Iterator[str]:
    """Those that no edge stands for, unless they are at their default."""

    def text(arg: Arg) -> str:
        if isinstance(arg, Value):
            return name_of(arg, types)
        if isinstance(arg, Const):
            return number_text(arg.value)
        if isinstance(arg, DataType):
            return arg.name
        return f"[{', '.join(map(text, arg))}]" if isinstance(arg, tuple) else repr(arg)

    for param, arg in zip(OPS[node.op].params, node.args, strict=True):
        items = arg if isinstance(arg, tuple) else (arg,)
        is_drawn = items and len(list(values_in(items))) == len(items)
        if not is_drawn and (param.required or arg != param.default or param.name == "dim"):
            yield f"{param.name}={text(arg)}"
