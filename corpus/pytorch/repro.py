"""A torch entry as a script that needs nothing but torch and the backend."""

import math
from collections.abc import Iterator

import torch

from corpus.case import SameAs, ScalarRecipe, TensorRecipe
from corpus.entry import Entry, EntryError
from corpus.export.literals import MOST_SPELLED, tensor_literal
from corpus.export.scripts import assembled, device_line, drawn_text, seeded_text, timing_script
from corpus.pytorch.case import Call, Listed, Program, TorchCase, ViewOf
from corpus.pytorch.inputs import make_input, make_inputs
from corpus.pytorch.operators import find_operator
from corpus.pytorch.settings import compile_keywords
from corpus.pytorch.source import as_function, function_text
from corpus.pytorch.validity import check_case
from corpus.recipes import storage_size
from corpus.targets import backend_of, backend_text
from fuser.ir.script import number_text
from oracles.sampled import Expectation, Guard

_MOST_SKIPPED = 2_000

_RUN = """\
def run(function, inputs):
    outputs = list(function(*inputs))
{more}    return {{"outputs": outputs, "inputs": inputs{keys}}}"""
_GRADIENTS = """\
    roots = [each for each in outputs if each.requires_grad]
    weights = [(torch.arange(each.numel()) % 3 + 1).reshape(each.shape).to(each) for each in roots]
    gradients = list(torch.autograd.grad(roots, [{leaves}], weights, materialize_grads=True) if roots else ())
"""
_SHARING = """\
    addresses = [each.untyped_storage().data_ptr() for each in outputs + inputs if torch.is_tensor(each)]
    shared = [addresses.index(each) for each in addresses]
"""
_REQUIRES_GRAD = "    requires_grad = [each.requires_grad for each in outputs + inputs if torch.is_tensor(each)]\n"


def convolves(case: TorchCase) -> bool:
    return any(find_operator(node.op).family == "convolution" for node in case.program.nodes)


def as_repro(entry: Entry) -> str:
    """It holds the entry's backend against eager, as the oracle does. Raises FusionError if it is invalid."""
    case: TorchCase = entry.case
    check_case(case)
    if (backend := backend_of(entry.target)) is None:
        raise EntryError(f"target: expected a backend of torch.compile, such as compile:inductor, got {entry.target!r}")
    imports, spelled = backend_text(backend)
    keywords = {**({} if backend == "inductor" else {"backend": spelled}), "fullgraph": True}
    keywords |= {name: repr(value).replace("'", '"') for name, value in compile_keywords(case.settings).items()}
    steps = [
        f"torch.set_num_threads({dict(case.settings).get('threads', 1)})  # CPU kernels are generated for that many",
        f"compiled = torch.compile(model, {', '.join(f'{name}={text}' for name, text in keywords.items())})",
    ]
    if convolves(case):
        steps.insert(0, "torch.backends.cudnn.allow_tf32 = False  # or cuDNN may round one side's operands alone")
    functions = [model := function_text(case.program)]
    imports = "\n".join(filter(None, ["import torch.nn.functional as F" * (" F." in model), imports]))
    for number, call in enumerate(case.calls, 1):
        name = "make_inputs" if len(case.calls) == 1 else f"make_inputs_{number}"
        functions.append(f"def {name}():\n" + "".join(f"    {line}\n" for line in _input_lines(case, call)))
        if case.timed:
            steps = [steps[-1], "eager, target = with_backward(model), with_backward(compiled)"]
            return timing_script(entry, imports, functions, steps, "partial(target, *make_inputs())")
        steps += [f"expected, actual = run(model, {name}()), run(compiled, {name}())", *_checks(case.program, call)]
    steps = ["\n".join([*steps, 'print("passed")'])]
    return assembled(entry, imports, [*functions, _run_text(entry)], steps, device_line(entry))


def _run_text(entry: Entry) -> str:
    leaves = [f"inputs[{at}]" for at, spec in enumerate(entry.case.program.inputs) if spec.requires_grad]
    more = {"gradients": _GRADIENTS.format(leaves=", ".join(leaves))} if leaves else {}
    for symptom, key, text in (("sharing", "shared", _SHARING), ("requires-grad", "requires_grad", _REQUIRES_GRAD)):
        if (entry.signature or "").startswith(f"wrong-result: {symptom}"):
            more[key] = text
    return _RUN.format(more="".join(more.values()), keys="".join(f', "{key}": {key}' for key in more))


def _input_lines(case: TorchCase, call: Call) -> Iterator[str]:
    program = case.program
    names = [str(spec.name) for spec in program.inputs]
    for spec, recipe in zip(program.inputs, call, strict=True):
        if isinstance(recipe, ScalarRecipe):
            text = number_text(recipe.value)
        elif isinstance(recipe, SameAs):
            text = names[recipe.position]
        elif isinstance(recipe, ViewOf):
            text = f"{names[recipe.position]}.as_strided({recipe.shape}, {recipe.strides}, {recipe.offset})"
        elif case.timed and isinstance(recipe, TensorRecipe):
            text = f"{drawn_text(recipe, on_host=False)}.detach()"
        else:
            text = _tensor_text(recipe)
        yield f"{spec.name} = {text}{'.requires_grad_()' * spec.requires_grad}"
    yield f"return [{', '.join(names)}]"


def _tensor_text(recipe: TensorRecipe | Listed) -> str:
    """Of a tensor that is the view of no other, as the targets get it."""
    if isinstance(recipe, TensorRecipe) and storage_size(recipe) > MOST_SPELLED and not _is_even(recipe):
        return f"{seeded_text(recipe, on_host=False)}.detach()"
    text = tensor_literal(make_input(recipe, [], "cpu"))
    return f"{text}.detach()" if ".as_strided(" in text else text


def _is_even(recipe: TensorRecipe) -> bool:
    return recipe.values.kind == "constant" and not recipe.values.special


def _checks(program: Program, call: Call) -> Iterator[str]:
    """One line, unless rounding can move some element anywhere, or some results further than others."""
    inputs, written = make_inputs(program, call, "cpu"), make_inputs(program, call, "cpu")
    try:
        with Guard():  # type: ignore[no-untyped-call]
            as_function(program, "cpu")(*written)
        expectation = Expectation(as_function(program, "cpu"), inputs)
    except Exception as error:
        raise EntryError(f"torch eager refuses it: {str(error).strip().splitlines()[0]:.400}") from None
    places = [("outputs", at) for at in range(len(program.outputs))]
    places += [("gradients", at) for at in range(sum(spec.requires_grad for spec in program.inputs))]
    places += [("inputs", at) for at, each in enumerate(inputs) if torch.is_tensor(each)]
    tolerances = {}
    for (part, at), allowed in zip(places, expectation.allowances(), strict=True):
        yield from _skipping(f'results["{part}"][{at}]', allowed)
        tolerances[part, at] = _tolerance(allowed)
    widest = max(tolerances.values(), key=float, default="0")
    yield f"torch.testing.assert_close(actual, expected, rtol=0, atol={widest}, equal_nan=True)"
    made = ((part, at) for part, at in places if part != "inputs" or written[at]._version != inputs[at]._version)
    if closer := [f'("{part}", {at}, {tolerances[part, at]})' for part, at in made if tolerances[part, at] != widest]:
        yield f"for part, at, atol in [{', '.join(closer)}]:  # rounding moves these less"
        yield "    torch.testing.assert_close(actual[part][at], expected[part][at], rtol=0, atol=atol, equal_nan=True)"


def _skipping(place: str, allowed: torch.Tensor) -> Iterator[str]:
    if skipped := allowed.isinf().flatten().nonzero().flatten().tolist():
        # Past the limit, the whole tensor goes unchecked.
        whole = len(skipped) > _MOST_SKIPPED or len(skipped) == allowed.numel()
        yield "for results in (expected, actual):  # correct compilers may differ here"
        masked = f"{place}.detach().flatten().index_fill(0, torch.tensor({skipped}, device=device), 0)"
        yield f"    {place} = {f'{place}.shape' if whole else masked}"


def _tolerance(allowed: torch.Tensor) -> str:
    largest = allowed.nan_to_num(posinf=0).max().item() if allowed.numel() else 0
    return f"{math.ldexp(1, math.frexp(largest)[1]):.1e}" if largest else "0"
