import ast
import re
import sys
import types
import warnings
from dataclasses import replace

import pytest
import torch

import fuser
from corpus.case import Case, TensorRecipe, Values
from corpus.entry import Entry, EntryError
from corpus.export import as_cuda, as_issue, as_plan, as_script, as_torch, issue, runtime
from corpus.export.scripts import seeded_text
from corpus.importer import import_report
from corpus.recipes import make_inputs, make_tensor
from corpus.store import read_entry, shipped_corpus
from fuser import DataType, DeviceProfile, FusionDefinition, Options
from fuser.ir import DTYPES, Kind
from fuzz.grammar import Limits, case_at
from oracles import expect
from oracles.failures import classify_exception
from oracles.interpreter import requested_orders
from oracles.reference import evaluate
from tests.triage.support import case_of, only, round_trip_difference, run_script, sample

SMALL = Limits(max_elements=1024, max_ops=25)
PRINTED = case_of(sample("printed.txt"))
BY_HAND = case_of(sample("by_hand.txt"))
AWKWARD = 'coding: rot13\n"""\rraise SystemExit(9)\n````\n<b>@all</b> \x1b[2J\ud800\\'


def test_export_then_import_gives_the_same_case():
    for index in range(60):
        case = case_at(2, index, SMALL)
        assert round_trip_difference(case, as_script(Entry(case))) is None, index


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_printed_torch_code_agrees_with_the_oracle():
    for index in range(120):
        case = case_at(3, index, SMALL)
        model = run_script(as_torch(Entry(case)))["model"]
        device = model.__globals__["device"]
        for call in case.calls:
            inputs = make_inputs(call, device, case.program)
            expectation = expect(case.program, inputs)
            outputs = model(*inputs)
            reference = evaluate(case.program, make_inputs(call, device, case.program))
            assert [(each.shape, each.dtype) for each in outputs] == [(each.shape, each.dtype) for each in reference]
            # Layout is no part of the torch code, so values that need one go into tensors of the reference's.
            laid_out = [
                ours if order is None else torch.empty_like(theirs).copy_(ours)
                for ours, theirs, order in zip(outputs, reference, requested_orders(case.program), strict=True)
            ]
            verdict = expectation.judge(laid_out, inputs)
            assert verdict.ok or verdict.symptom == "strides", f"case {index}: {verdict}"


@pytest.mark.parametrize("dtype", DTYPES)
def test_repros_rebuild_the_same_bytes(dtype):
    low, high = (dtype.lowest, dtype.highest) if dtype.kind is Kind.INT and dtype.itemsize < 4 else (-3, 70_000)
    fills = [Values(kind=kind, low=low, high=high, seed=5) for kind in ("integers", "uniform", "normal", "arange")]
    fills += [Values(kind="uniform", low=low / 1, high=high / 1, special=0.5), Values(kind="constant", low=1, high=1)]
    fills += [Values(kind="constant", low=float("nan"))] * dtype.torch.is_floating_point
    recipes = [TensorRecipe(dtype=dtype, shape=(9, 7, 2), strides=(1, 11, 0), offset=3, values=fill) for fill in fills]
    recipes.append(replace(recipes[0], strides=(1, 2**22, 0)))
    for recipe in recipes:
        rebuilt, original = eval(seeded_text(recipe, False), vars(runtime)), make_tensor(recipe)
        assert (rebuilt.stride(), rebuilt.storage_offset()) == (recipe.strides, recipe.offset)
        assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (rebuilt, original))), recipe


def test_a_minimized_repro_needs_no_generator_of_inputs():
    case = case_of(
        "with FusionDefinition() as fd:\n"
        "    fd.add_output(fd.ops.mul(fd.define_tensor([2, 3]), fd.define_tensor([3], dtype=DataType.Int)))\n"
        "fd.execute([torch.ones(2, 3), torch.zeros(3, dtype=torch.int64)])\n"
    )
    script = as_script(Entry(case))
    assert imported_modules(script) == {"torch", "fuser"} and "seeded_tensor" not in script
    assert round_trip_difference(case, script) is None
    assert [each.tolist() for each in run_script(script)["inputs"]] == [[[1.0] * 3] * 2, [0] * 3]


def imported_modules(script):
    nodes = list(ast.walk(ast.parse(script)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {
        name.partition(".")[0] for name in names + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    }


def test_repros_need_nothing_of_ours():
    allowed = {"numpy", "torch", *sys.stdlib_module_names}
    assert imported_modules(as_script(Entry(PRINTED, target="some.module"))) - allowed == {"some"}
    assert imported_modules(as_torch(Entry(PRINTED))) <= allowed


def planted(monkeypatch, spoil):
    class Planted(fuser.FusionDefinition):
        def execute(self, inputs):
            outputs = super().execute(inputs)
            spoil(inputs, outputs)
            return outputs

    module = types.SimpleNamespace(FusionDefinition=Planted, DataType=DataType)
    monkeypatch.setitem(sys.modules, "planted", module)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda inputs, outputs: outputs[0][5:6].mul_(1.001),
        lambda inputs, outputs: outputs.append(outputs[0]),
        lambda inputs, outputs: inputs[0].zero_(),
        lambda inputs, outputs: inputs[2].zero_(),
    ],
)
def test_a_script_fails_on_a_wrong_result(monkeypatch, spoil):
    planted(monkeypatch, spoil)
    with pytest.raises(AssertionError):
        run_script(as_script(Entry(BY_HAND, target="planted")))


def test_forced_options_reach_only_the_fuser(monkeypatch):
    options = Options(vector=2, profile=DeviceProfile(multiprocessors=2))
    script = as_script(Entry(replace(BY_HAND, options=options)))
    assert run_script(script)["forced"] == {"options": options}
    planted(monkeypatch, lambda inputs, outputs: None)
    assert script.count("from fuser import") == 1
    assert run_script(script.replace("from fuser import", "from planted import"))["forced"] == {}


def test_a_torch_script_fails_when_its_code_is_wrong():
    with pytest.raises(AssertionError, match="expected"):
        run_script(as_torch(Entry(BY_HAND)).replace("torch.rsqrt", "torch.sqrt"))


def test_an_invalid_entry_prints_a_script_that_expects_a_refusal():
    entry = only(sample("printed.txt").replace("[5, 2])", "[5, 3])")).entry
    script = as_script(entry)
    run_script(script)
    assert only(script).entry.case.program == entry.case.program
    with pytest.raises(SystemExit, match="accepted"):
        run_script(script.replace("[5, 3])", "[5, 2])"))


def test_text_stays_text():
    plain = Entry(PRINTED, status="failing")
    awkward = replace(plain, title=AWKWARD, signature=AWKWARD, details=AWKWARD, notes=(AWKWARD,))
    for show in (as_script, as_torch):
        assert ast.dump(ast.parse(show(awkward).encode())) == ast.dump(ast.parse(show(plain)))
    markdown_it = pytest.importorskip("markdown_it")
    page = markdown_it.MarkdownIt().render(as_issue(awkward))
    assert "<b>" not in page and "\x1b" not in page
    assert page.count("<pre>") == 3
    with pytest.raises(EntryError, match="name of a module"):
        as_script(replace(plain, target="os; print(1)"))


def test_an_issue_imports_as_the_same_program_and_failure():
    failure = only(sample("printed.txt")).failure
    entry = Entry(PRINTED, "nvfuser", "failing", failure.symptom, details=failure.text, environment={"torch": "9.9"})
    text = as_issue(entry)
    assert "from nvfuser" in text and "torch: 9.9" in text.partition("<summary>Environment")[2]
    (back,) = import_report(text.encode())
    assert (back.entry.case.program, back.failure.symptom) == (PRINTED.program, failure.symptom)


@pytest.mark.parametrize("name", ["times-own-transpose", "sum-of-sum", "narrow-relu", "copy-into-gapped-input"])
def test_the_issue_for_a_minimized_failure_fits_a_screen_and_its_script_tells_right_from_wrong(name, monkeypatch):
    entry = replace(read_entry(shipped_corpus() / "nvfuser" / f"{name}.json"), target="fuser", title="", environment={})
    text = as_issue(entry)
    assert text.count("\n") <= 50 and " _" not in text.partition("\n")[0]
    [script] = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(script, {})
    broken = (lambda *_, **__: []) if entry.kind == "wrong-result" else None
    monkeypatch.setattr(FusionDefinition, "execute", broken)
    with pytest.raises((AssertionError, TypeError)):
        exec(script, {})


def test_an_issue_shows_no_stack_frame():
    with pytest.raises(ZeroDivisionError) as caught:
        _ = 1 / 0
    failure = classify_exception(caught.value)
    text = as_issue(
        Entry(PRINTED, "fuser", "failing", failure.symptom, failure.kind, failure.message, details=failure.text)
    )
    assert text.startswith("# division by zero, from ") and "ZeroDivisionError" in text and "test_export" not in text


@pytest.mark.parametrize(
    ("results", "ending", "phrase"),
    [
        ("passes passes passes", "", "would not pass"),
        ("passes passes differs", "", "while keeping PyTorch's rules"),
        ("passes passes", "import os; os.abort()", "while keeping PyTorch's rules"),
        ("", "raise SystemExit(1)", "did not finish"),
        ("", "import a_backend_elsewhere", "No module named 'a_backend_elsewhere'"),
        ("passes passes", "print(f'{print}: differs')", "while keeping PyTorch's rules"),
    ],
)
def test_an_inductor_issue_says_whether_it_keeps_the_rules(results, ending, phrase):
    backends = ("eager", "aot_eager", "inductor")
    lines = [f"print('{name}: {result}', flush=True)" for name, result in zip(backends, results.split(), strict=False)]
    assert phrase in "\n".join(issue._trial("\n".join([*lines, ending]), backends))


def test_an_inductor_script_compares_backends_against_float64(monkeypatch):
    script = as_torch(Entry(BY_HAND, target="inductor"))
    assert "fp64_ref=baseline" in script and "tol=" not in script.partition("def run(")[2]

    def compile_with(error):
        # Stands in for the compiler, which takes half a minute to start.
        return lambda model, backend, **_: (
            lambda *args: [each + error if error and backend == "inductor" else each for each in model(*args)]
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        monkeypatch.setattr(torch, "compile", compile_with(0))
        assert run_script(script)["baseline"][0].dtype == torch.float64
        monkeypatch.setattr(torch, "compile", compile_with(1))
        with pytest.raises(AssertionError, match=r"\['inductor'\]"):
            run_script(script)


def test_kernels_and_plans_need_no_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    entry = Entry(Case(PRINTED.program, PRINTED.calls * 2))
    assert "launch" in as_plan(entry) and "Call 2" in as_plan(entry)
    assert "The same kernels" in as_cuda(entry) and "__global__" in as_cuda(entry)
