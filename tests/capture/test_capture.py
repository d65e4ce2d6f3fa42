import json
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from corpus.capture import capture
from corpus.capture.translation import Translation
from corpus.pytorch.case import ViewOf
from corpus.pytorch.inputs import make_inputs
from corpus.pytorch.source import as_function, function_text
from corpus.store import read_entry
from fuser import FusionError
from fuzz.cli import main
from fuzz.targets import load_target
from fuzz.workers.runner import run_case
from oracles.sampled import with_gradients


def ramp(*shape):
    return torch.linspace(-2, 3, torch.Size(shape).numel()).reshape(shape).clone()


def captured(function, inputs, folder, **keywords):
    (path,) = capture(function, inputs, folder, **keywords)
    return read_entry(path).case


def results_of(case):
    inputs = make_inputs(case.program, case.calls[0], "cpu")
    return with_gradients(as_function(case.program, "cpu"), inputs), inputs


def ops_of(case):
    return [node.op for node in case.program.nodes]


def writing(x, y):
    x[1:, ::2] = y.sum()
    x.t()[0] += 2
    F.hardtanh(x, -1.0, 2.5, True)
    return x * y


def autocasting(x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ y.T).relu().softmax(-1)


FUNCTIONS = {
    "writes": writing,
    "autocast": autocasting,
    "methods that differ from functions": lambda x, y: (x.where(x > 0, y), x.flip(0, 1), x.softmax(0, torch.float64)),
    "functions that differ from F": lambda x, y: torch.layer_norm(x, [4], y[0], y[1], 0.1, False),
    "several results": lambda x, y: (x.max(0).values, *torch.split(y, 2, 1), torch.var_mean(x)[1], x.nanmedian(0)[1]),
    "composites": lambda x, y: (torch.vander(x[0]), torch.special.expit(y), torch.cartesian_prod(x[0], y[0]), (-x).mT),
    "constants": lambda x, y: x.half() * torch.tensor([1, 2, 3, 4]) + x.new_tensor([0.5]) - torch.ones(4).to("cpu"),
    "numbers first": lambda x, y: (2 - x, 3 / y, 2**x, ~(x > y), -x // 2),
    "aten": lambda x, y: torch.ops.aten.addcmul(x, y, torch.ops.prims.rev.default(y, [0]), value=2),
    "data": lambda x, y: (x.sin().data * 2, x.data.mul_(3) + y),
    "idle dropout": lambda x, y: F.dropout(F.relu(x, inplace=False), 0.5, training=False) + y,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_entry_computes_what_the_function_does_and_its_inputs_are_left_alone(name, tmp_path):
    inputs = (ramp(3, 4), ramp(4, 3).t())
    case = captured(FUNCTIONS[name], inputs, tmp_path)
    torch.testing.assert_close(inputs, (ramp(3, 4), ramp(4, 3).t()))
    actual, after = results_of(case)
    for expected in tree_leaves(FUNCTIONS[name](*inputs)):
        assert any(each.dtype == expected.dtype and torch.equal(each, expected) for each in actual)
    assert any(torch.equal(each, inputs[0]) for each in after)
    assert run_case(load_target("compile:eager", "cpu"), case).passed


def test_listed_operators_stay_as_they_were_written(tmp_path):
    case = captured(lambda x: F.gelu(x.float() + 1)[..., 1:].log_softmax(0), (ramp(2, 3),), tmp_path)
    assert ops_of(case) == ["to", "add", "gelu", "getitem", "aten.log_softmax.int"]
    assert "v3[..., 1:]" in function_text(case.program)


def test_gradients_of_parameters_and_parts_without_them(tmp_path):
    layer = torch.nn.Linear(4, 2)

    def model(x):
        with torch.no_grad():
            scale = layer.weight.abs().max()
        return layer(x) * scale

    case = captured(model, (ramp(3, 4),), tmp_path, grad=True)
    assert [node.op for node in case.program.nodes if node.no_grad] == ["abs", "max"]
    assert layer.weight.grad is None
    expected = with_gradients(lambda *_: [model(ramp(3, 4))], [layer.weight, layer.bias])
    torch.testing.assert_close(results_of(case)[0], expected)
    assert not any(spec.requires_grad for spec in captured(model, (ramp(3, 4),), tmp_path).program.inputs)


def test_grad_takes_the_inputs_that_can_have_one_if_none_asks(tmp_path):
    case = captured(lambda x, count: x * count.add_(1), (ramp(3), ramp(3)), tmp_path, grad=True)
    assert sorted(spec.requires_grad for spec in case.program.inputs) == [False, True]


def test_a_gradient_of_ones_own_is_refused_and_not_replaced(tmp_path):
    class Tripling(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient * 3)

    with pytest.raises(FusionError, match="autograd_function_apply"):
        capture(lambda x: Tripling.apply(x), (ramp(3),), tmp_path, grad=True)


def test_each_side_of_a_graph_break_is_an_entry_and_may_write_to_the_other(tmp_path):
    def model(x):
        hidden = x * 2
        torch._dynamo.graph_break()
        return hidden.relu_() + 1

    paths = capture(model, (ramp(4).requires_grad_(),), tmp_path, grad=True)
    assert [ops_of(read_entry(path).case) for path in paths] == [["mul"], ["clone", "relu_", "add"]]


def test_inputs_that_overlap_still_do(tmp_path):
    base = ramp(10)
    case = captured(lambda x, y: x.mul_(2) + y, (base[2:6], base[4:8]), tmp_path)
    assert sum(isinstance(recipe, ViewOf) for recipe in case.calls[0]) == 2
    assert torch.equal(base, ramp(10))
    assert torch.equal(results_of(case)[0][0], base[2:6].mul_(2) + base[4:8])


def test_dynamic_sizes_and_numbers_stay_variables(tmp_path):
    def model(x, shift, scale):
        return x.reshape(x.shape[0] * x.shape[1]) * scale + shift

    case = captured(model, (ramp(3, 4), 5, 0.25), tmp_path, dynamic=True)
    assert case.settings == (("dynamic", True),)
    inputs = make_inputs(case.program, case.calls[0], "cpu")
    other = [ramp(5, 2) if torch.is_tensor(each) else each * 2 for each in inputs]
    assert torch.equal(as_function(case.program, "cpu")(*other)[0], model(ramp(5, 2), 10, 0.5))


CALLS = []


@torch.library.custom_op("capture_tests::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x)
    return x.clone()


logged.register_fake(torch.empty_like)


def inferring(x):
    with torch.inference_mode():
        return x.sin()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: F.dropout(x, 0.5), "dropout draws random numbers"),
        (lambda x: x + torch.rand_like(x), "aten.rand_like"),
        (lambda x: torch.linalg.inv(x), "aten.linalg_inv_ex"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond is not among"),
        (inferring, "enters inference_mode"),
        (lambda x: torch.vmap(torch.sin)(x), "uses torch.func.vmap"),
    ],
)
def test_a_graph_that_no_entry_can_hold_is_refused_by_name(function, cause, tmp_path):
    with pytest.raises(FusionError, match=cause):
        capture(function, (ramp(2, 2),), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_custom_op_runs_only_once_and_the_other_graphs_are_kept(tmp_path):
    def model(x):
        x = logged(x)
        torch._dynamo.graph_break()
        return x + 1

    with pytest.warns(UserWarning, match="capture_tests.logged"):
        assert len(capture(model, (ramp(2),), tmp_path)) == 1
    assert len(CALLS) == 1


def test_a_wrong_translation_is_not_saved(tmp_path, monkeypatch):
    call = Translation.call
    monkeypatch.setattr(Translation, "call", lambda self, path, *rest: call(self, path.replace("sin", "cos"), *rest))
    with pytest.raises(FusionError, match="would differ"):
        capture(lambda x: x.sin(), (ramp(3),), tmp_path)


def test_data_is_no_constant(tmp_path, monkeypatch):
    assert ops_of(captured(lambda x: x.sin().data * 2, (ramp(3),), tmp_path)) == ["sin", "detach", "mul"]
    monkeypatch.setattr("corpus.capture.translation._DATA", "some other op")
    with pytest.raises(FusionError, match="tracing cannot follow _get_data_attr"):
        capture(lambda x: x.sin().data * 2, (ramp(3),), tmp_path)


def test_a_weight_may_be_used_twice_under_autocast(tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 8)
    with torch.autocast("cpu"):
        case = captured(lambda x: layer(layer(x).relu()), (torch.randn(4, 8),), tmp_path, grad=True)
    assert sum(spec.requires_grad for spec in case.program.inputs) == 2


def test_the_trial_call_leaves_a_modules_buffers_alone(tmp_path):
    capture(norm := torch.nn.BatchNorm1d(3, affine=False), (ramp(4, 3),), tmp_path, grad=True)
    assert norm.num_batches_tracked == 1


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="expected a tuple"):
        capture(torch.sin, ramp(3), tmp_path)
    with pytest.raises(FusionError, match="finds a graph"):
        capture(lambda x: x, (ramp(3),), tmp_path)


def command(capfd, *arguments):
    torch.compiler.reset()
    with pytest.raises(SystemExit) as stop, warnings.catch_warnings(action="ignore"):
        main(["capture", *map(str, arguments)])
    return stop.value.code, *capfd.readouterr()


def script_of(folder, text):
    (folder / "train.py").write_text(f"import os, sys, torch\n{text}\n")
    return folder / "train.py"


def test_the_command_keeps_backend_and_settings_and_outlives_the_script(tmp_path, capfd):
    text = """
def broken(graph, inputs, **settings):
    raise RuntimeError("no compiler")
print("chatter"), os.system("echo more")
torch.manual_seed(0)
torch.compile(lambda x: x.cos(), backend="aot_eager")(torch.ones(int(sys.argv[2])))
torch.compile(lambda x: x + torch.rand(2), backend="eager")(torch.ones(2))
assert torch.equal(torch.rand(1), torch.rand(3, generator=torch.manual_seed(0))[2:])
torch.compile(lambda x: x.sin(), backend=broken, options={"unroll": 4, "cxx": "/bin/cc"})(torch.ones(2))
"""
    status, out, err = command(capfd, script_of(tmp_path, text), "--out", tmp_path / "out", "--json", "--", "-n", 7)
    first, refused, last = json.loads(out)
    assert (status, refused["entry"]) == (1, None)
    assert all(word in err for word in ("chatter", "more", "no compiler"))
    first, last = read_entry(first["entry"]), read_entry(last["entry"])
    assert (first.target, first.case.calls[0][0].shape) == ("compile:aot_eager", (7,))
    assert (last.target, last.case.settings) == ("compile:train:broken", (("unroll", 4),))
    assert any("cxx is left out" in note for note in last.notes)


def test_a_script_may_have_a_module_named_like_one_of_ours(tmp_path, capfd):
    (tmp_path / "corpus.py").write_text("SIZE = 3")
    text = "from corpus import SIZE; torch.compile(lambda x: x.sin(), backend='eager')(torch.ones(SIZE))"
    assert command(capfd, script_of(tmp_path, text), "--out", tmp_path / "out")[0] == 0
    assert sys.modules["corpus"].capture.capture is capture


@pytest.mark.parametrize(
    ("name", "target", "note"),
    [("own.py", "compile:own:mine", "in the folder of own.py"), ("own-2.py", "inductor", "use --target")],
)
def test_a_scripts_own_backend_is_named_if_it_can_be_imported(name, target, note, tmp_path, capfd):
    text = "mine = lambda graph, _: graph; torch.compile(lambda x: x.sin(), backend=mine)(torch.ones(2))"
    script = script_of(tmp_path, text).rename(tmp_path / name)
    entry = read_entry(json.loads(command(capfd, script, "--out", tmp_path, "--json")[1])[0]["entry"])
    assert entry.target == target and note in entry.notes[0]


def test_the_command_keeps_inductors_settings(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph.forward)
    text = """
with torch._inductor.config.patch({"cpp.simdlen": 1}):
    torch.compile(lambda x: x.cos(), options={"cpp_wrapper": True})(torch.ones(2))
"""
    status, out, _ = command(capfd, script_of(tmp_path, text), "--out", tmp_path, "--json")
    entry = read_entry(json.loads(out)[0]["entry"])
    assert (status, entry.target, entry.notes) == (0, "inductor", ())
    assert dict(entry.case.settings) == {"cpp.simdlen": 1, "cpp_wrapper": True}


@pytest.mark.parametrize(("text", "cause"), [("x = (", "is not a Python script"), ("pass", "handed no graph")])
def test_the_command_names_what_is_wrong_with_a_script(text, cause, tmp_path, capfd):
    status, _, err = command(capfd, script_of(tmp_path, text), "--out", tmp_path)
    assert (status, cause in err) == (2, True)
    status, _, err = command(capfd, tmp_path / "absent.py", "--out", tmp_path)
    assert (status, "absent.py: No such file" in err) == (2, True)
