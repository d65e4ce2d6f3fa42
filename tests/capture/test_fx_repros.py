"""`import` of the repros that the installed PyTorch writes."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.repro.after_aot import save_graph_repro
from torch._dynamo.repro.after_dynamo import generate_dynamo_fx_repro_string
from torch.fx.experimental.proxy_tensor import make_fx

from corpus.pytorch.inputs import make_inputs
from corpus.pytorch.source import as_function
from corpus.store import read_entry, save_entry
from tests.triage.support import case_of, only


def model(x, y, index):
    values, places = torch.max(x + torch.tensor([1.0, 2, 3, 4]), 0)
    y[1:].mul_(2)
    halves = torch.full((4,), -math.inf).maximum(values * y[index].sum() * x.shape[0]).half().split(2)
    return halves[1], places


def runnable(function, inputs, mode="real"):
    text = io.StringIO()
    save_graph_repro(text, make_fx(function, tracing_mode=mode)(*inputs), inputs, "inductor", tracing_mode=mode)
    return text.getvalue()


@pytest.fixture(scope="module")
def script():
    return runnable(model, [torch.ones(4, 3).t(), torch.ones(5), torch.tensor([1])])


def assert_same(case, function, arguments):
    ours, theirs = (make_inputs(case.program, case.calls[0], "cpu") for _ in range(2))
    torch.testing.assert_close(as_function(case.program, "cpu")(*ours), function(*theirs[arguments]))
    torch.testing.assert_close(ours, theirs)


def test_a_runnable_graph_keeps_its_ops_layouts_and_constants(script, tmp_path):
    entry = read_entry(save_entry(only(script).entry, tmp_path))
    assert (entry.target, entry.case.calls[0][0].strides) == ("inductor", (1, 3))
    assert_same(entry.case, model, slice(3))


def test_a_pasted_one_gives_the_same(script):
    pasted = f"It fails:\n```python\n{script}\n```\nThanks".replace("\n", "\r\n")
    assert case_of(pasted) == case_of(script)


def test_symbolic_sizes_and_settings():
    with torch._inductor.config.patch({"cpp.simdlen": 1, "cpp.cxx": ("/bin/cc",)}):
        result = only(runnable(model, [torch.ones(3, 4), torch.ones(5), torch.tensor([1])], "symbolic"))
    assert dict(result.entry.case.settings).items() >= {("cpp.simdlen", 1), ("dynamic", True)}
    assert any("cpp.cxx is left out" in note for note in result.notes)
    assert_same(result.entry.case, model, slice(3))


def test_inputs_with_one_storage_share_it():
    def overlapping(x, y):
        return (x.add_(1) * y,)

    base = torch.ones(6)
    case = case_of(runnable(overlapping, [base[:4], base[2:]]))
    assert_same(case, overlapping, slice(1, 3))
    _, x, y = make_inputs(case.program, case.calls[0], "cpu")
    assert y.data_ptr() - x.data_ptr() == 8


def test_a_minifier_script_from_after_dynamo_keeps_gradients_and_backend():
    def function(x):
        y = F.gelu(-x).float()
        y[..., 1:] = 2
        y += 1
        return (y.sum(0, keepdim=True) ** 2,)

    scripts = []

    def backend(graph, inputs):
        scripts.append(generate_dynamo_fx_repro_string(graph, inputs, "aot_eager"))
        return graph.forward

    torch.compile(function, backend=backend)(torch.ones(2, 3, requires_grad=True))
    entry = only(scripts[0]).entry
    assert (entry.target, entry.case.program.inputs[0].requires_grad) == ("compile:aot_eager", True)
    assert_same(entry.case, function, slice(1))


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("open({path!r}, 'w')", "open is not among"),
        ("torch.save(x_1, {path!r})", "torch.save is not among"),
        ("torch.ops.aten.from_file.default({path!r}, True, 4)", "aten.from_file.default is not among"),
        ("x_1.numpy().tofile({path!r})", "is not among"),
        ("import os", "expected a statement as torch.fx prints them"),
        ("z = absent + 1", "`absent` is not defined"),
        ("z = torch.ops.aten.mm.default(x_1, x_1)", "torch refuses this call"),
        ("z = 9 ** 9 ** 9", "at most 64 bits"),
        ("z = torch.zeros(10000000000).unbind(0)", "is not among"),
        ("z = torch.zeros(10000000000); z = z.unbind(0)", "more tensors than the limit"),
    ],
)
def test_nothing_is_executed_and_what_cannot_be_read_is_named(statement, cause, script, tmp_path):
    head, tail = script.split("        return (")
    result = only(f"{head}        {statement.format(path=str(tmp_path / 'made'))}\n        return ({tail}")
    assert (result.status, list(tmp_path.iterdir())) == ("unsupported", [])
    assert result.notes[0].startswith(f"line {head.count(chr(10)) + 1}: ")
    assert cause in result.notes[0]


@pytest.mark.parametrize("end", ["        return (", "def load_args", "    buf2 =", "dtype_hint"])
def test_a_script_that_is_cut_short_says_so(end, script):
    assert only(script.partition(end)[0]).status == "truncated"


def test_any_other_torch_script_is_sent_to_capture():
    result = only("import torch\nprint(torch.compile(torch.sin)(torch.ones(3)))\n")
    assert result.status == "no-program"
    assert "`fusefuzz capture`" in result.notes[-1]
