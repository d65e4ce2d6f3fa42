"""The shortest script that shows a fusion's recorded failure. The full repro also checks all that did not fail."""

from collections.abc import Iterator
from dataclasses import replace
from textwrap import dedent, indent
from typing import cast

from corpus.case import Call, Case, SameAs, TensorRecipe
from corpus.entry import Entry
from corpus.export.compiled import is_all_dynamic, marked_axes, model_source
from corpus.export.literals import MOST_SPELLED, tensor_literal
from corpus.export.scripts import assembled, device_line, module_of, seeded_text
from corpus.export.tolerances import demands
from corpus.export.torch_code import torch_function
from corpus.recipes import make_tensor, storage_size
from corpus.spelling import spelled_for
from corpus.targets import backend_of, backend_text
from fuser.ir import TensorInput
from fuser.ir.script import definition_text, number_text

_TOLERANCES = ("rtol", "atol")
# What comparing all outputs and inputs shows.
_COMPARED = tuple(f"wrong-result: {each}" for each in ("values", "nan", "shape", "dtype", "count", "input-changed"))


def as_brief(entry: Entry) -> str | None:
    """None if only the full repro shows it."""
    case: Case = entry.case
    is_silent = entry.kind == "wrong-result"
    if (
        entry.status != "failing"
        or case.options is not None
        or (is_silent and not (entry.signature or "").startswith(_COMPARED))
    ):
        return None
    if backend := backend_of(entry.target):
        imports, functions, lines = _compiled(case, backend, is_silent)
    elif (made := _defined(entry, is_silent)) is None:
        return None
    else:
        imports, functions, lines = made
    return assembled(replace(entry, title=""), imports, functions, ["\n".join(lines)], device_line(entry))


def _compiled(case: Case, backend: str, is_silent: bool) -> tuple[str, list[str], list[str]]:
    imports, spelled = backend_text(backend)
    dynamic = ", dynamic=True" * is_all_dynamic(case.program)
    lines = ["torch.set_num_threads(1)", f"compiled = torch.compile(model, backend={spelled}, fullgraph=True{dynamic})"]
    marks = [
        f"torch._dynamo.maybe_mark_dynamic(inputs[{at}], {dims})" for at, dims in marked_axes(case.program).items()
    ]
    for call in case.calls:
        lines += [*_inputs(case, call, is_silent), *marks]
        lines.append(_comparison("compiled(*inputs)", "model", "") if is_silent else "compiled(*inputs)")
    return imports, [model_source(case)], lines


def _defined(entry: Entry, is_silent: bool) -> tuple[str, list[str], list[str]] | None:
    case, module = entry.case, module_of(entry)
    body = dedent(definition_text(spelled_for(module, case.program)).partition("\n")[2])
    functions = [
        f"with FusionDefinition() as fd:\n{indent(body, '    ')}",
        *[torch_function(case, "eager")] * is_silent,
    ]
    has_device = any(isinstance(spec, TensorInput) and not spec.is_cpu for spec in case.program.inputs)
    run = f"fd.execute(inputs{'' if has_device else ', device=device'})"
    lines: list[str] = []
    for call in case.calls:
        asked = demands(case.program, call) if is_silent else []
        is_comparable = all(
            each.type.dtype.itemsize > 1 or not each.type.dtype.torch.is_floating_point for each in asked
        )
        if not is_comparable or any(
            each.keywords.keys() - {*_TOLERANCES} or None in each.keywords.values() for each in asked
        ):
            return None
        rtol, atol = (
            max((cast(float, each.keywords.get(name, 0)) for each in asked), default=0) for name in _TOLERANCES
        )
        lines += _inputs(case, call, is_silent)
        lines.append(_comparison(run, "eager", f"rtol={rtol}, atol={atol}, ") if is_silent else run)
    return f"from {module} import DataType, FusionDefinition", functions, lines


def _comparison(run: str, reference: str, tolerances: str) -> str:
    return (
        f"actual, expected = [*{run}, *inputs], [*{reference}(*copies), *copies]\n"
        f"torch.testing.assert_close(actual, expected, {tolerances}equal_nan=True)"
    )


def _inputs(case: Case, call: Call, twice: bool) -> Iterator[str]:
    """Defines `inputs`, and if `twice` then `copies`."""
    names = [f"t{at}" for at in range(len(call))]
    lines = []
    for name, spec, recipe in zip(names, case.program.inputs, call, strict=True):
        on_host = isinstance(spec, TensorInput) and spec.is_cpu
        if isinstance(recipe, SameAs):
            text = names[recipe.position]
        elif not isinstance(recipe, TensorRecipe):
            text = number_text(recipe.value)
        elif storage_size(recipe) > MOST_SPELLED:
            text = seeded_text(recipe, on_host)
        else:
            text = tensor_literal(make_tensor(recipe, "cpu"), '"cpu"' if on_host else "device")
        lines.append(f"{name} = {text}")
    listed = f"[{', '.join(names)}]"
    if twice:
        yield "\n    ".join(["def make_inputs():", *lines, f"return {listed}\n"])
        yield "inputs, copies = make_inputs(), make_inputs()"
    else:
        yield from (*lines, f"inputs = {listed}")
