"""The features of inputs and outputs that a target may do without."""

from collections.abc import Iterable

from corpus.case import Case, Recipe, SameAs, TensorRecipe
from fuser.ir import Input, Output, TensorInput
from fuzz.languages.fusion.features.inputs import tensor_triggers

# Each as a campaign counts it, with the words for a reason to skip.
OPTIONAL = {
    "input:symbolic": "axes declared -1",
    "input:extent-0": "empty inputs",
    "input:permuted": "permuted inputs",
    "input:gapped": "inputs with gaps",
    "input:expanded": "expanded inputs",
    "input:overlapping": "overlapping inputs",
    "input:offset": "inputs at an offset",
    "input:passed-twice": "a tensor that is passed twice",
    "input:cpu-tensor": "inputs declared is_cpu",
    "input:scalar": "scalar inputs",
    "input:special-values": "special values in inputs",
    "form:output-stride-order": "outputs with a stride order",
    "family:inplace-update": "writes to inputs",
}


def of_input(spec: Input, recipes: Iterable[Recipe]) -> set[str]:
    """`recipes` are those of one input, in each call."""
    found = set()
    for recipe in recipes:
        if isinstance(spec, TensorInput) and isinstance(recipe, TensorRecipe):
            found.update(tensor_triggers(spec, recipe))
        else:
            found.add("input:passed-twice" if isinstance(recipe, SameAs) else "input:scalar")
    return found & OPTIONAL.keys()


def of_output(output: Output) -> set[str]:
    present = {"form:output-stride-order": output.stride_order, "family:inplace-update": output.alias}
    return {name for name, setting in present.items() if setting}


def of_case(case: Case) -> set[str]:
    """`case` must be valid."""
    inputs = (of_input(spec, (call[at] for call in case.calls)) for at, spec in enumerate(case.program.inputs))
    return set().union(*inputs, *map(of_output, case.program.outputs))
