"""Torch programs from end to end: targets, stages, settings, the minimizer, repros and the report."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from corpus.case import TensorRecipe, Values
from corpus.entry import Entry
from corpus.pytorch.case import Node
from corpus.pytorch.repro import as_repro
from corpus.store import read_entry, write_entry
from fuser import DataType
from fuzz.cli import main
from fuzz.errors import MissingTargetError
from fuzz.targets import load_target
from fuzz.targets.compiled import CompiledTarget
from fuzz.workers.runner import run_case
from tests.campaign.helpers import ROOT, chain
from tests.pytorch.helpers import W, X, Y, Z, case_of, doubled

PLANTED = "compile:tests.pytorch.planted:"


def command(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, words)))
    return stop.value.code, *capsys.readouterr()


def test_a_wrong_gradient_is_found_minimized_printed_and_reported(tmp_path, capsys):
    target, ops = f"{PLANTED}sigmoid_gradient_off", "sigmoid,add,add_,getitem,cat"
    flags = ["--device", "cpu", "--workers", 1, "--seed", 1, "--cases", 60, "--max-findings", 1, "--max-ops", 6]
    flags += ["--target", target, "--language", "torch", "--ops", ops, "--dtypes", "float", "--config", "threads=2"]
    status, out, _ = command(capsys, "run", *flags, "--out", tmp_path, "--json")
    [finding] = json.loads(out)["findings"]
    assert (status, finding["signature"], finding["ops"]) == (1, "wrong-result: gradient [backend] (sigmoid)", 1)
    entry = read_entry(finding["entry"])
    assert entry.case.settings == () and entry.case.calls[0][0].shape == ()

    script = as_repro(entry)
    assert "fuzz" not in script.partition("import")[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "['gradients'][0]" in done.stderr
    assert (
        script[script.index("def model") :].partition("\n\n")[0]
        in command(capsys, "show", finding["entry"], "--as", "issue")[1]
    )
    page = Path(command(capsys, "report", tmp_path)[1].strip()).read_text(encoding="utf-8")
    assert "v1 = torch.sigmoid(v0)" in page and 'class="graph"' in page


def test_by_default_a_campaign_takes_each_language_of_its_target(tmp_path, capsys):
    flags = ["--device", "cpu", "--workers", 1, "--seed", 1, "--cases", 4, "--ops", "neg,selu", "--max-ops", 2]
    assert command(capsys, "run", *flags, "--target", "compile:eager", "--out", tmp_path)[0] == 0
    ledger = json.loads((tmp_path / "campaign.json").read_text())
    assert ledger["settings"]["languages"] == ["fusion", "torch"] and ledger["tally"]["judged"] == 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--language torch", "takes no torch programs"),
        ("--language jax", "expected one of fusion, torch"),
        ("--ops avg_pool2d", "an op of the fusion language"),
        ("--config threads=2", "only torch programs have settings"),
        ("--config threads", "expected KEY=VALUE"),
        ("--config cpp.cxx=clang++", "could name a program"),
        ("--target fuser-backend --config freezing=true", "does not support the setting freezing"),
        (f"--target {PLANTED}sigmoid_gradient_off --config mode=max-autotune", "does not support the setting mode"),
    ],
)
def test_bad_usage_is_named(tmp_path, capsys, flags, words):
    status, _, err = command(capsys, "run", "--device", "cpu", "--cases", 1, "--out", tmp_path / "new", *flags.split())
    assert status == 2 and words in err and not (tmp_path / "new").exists()


def test_a_fusion_takes_no_settings_and_a_torch_program_has_no_plan(tmp_path, capsys):
    write_entry(Entry(chain("neg")), fusion := tmp_path / "fusion.json")
    write_entry(Entry(doubled(), "inductor"), program := tmp_path / "torch.json")
    assert "has no settings" in command(capsys, "replay", fusion, "--config", "threads=2")[2]
    assert "for a torch program" in command(capsys, "show", program, "--as", "plan")[2]


@pytest.mark.parametrize(
    ("name", "words"), [("nope", "aot_eager"), ("math:nope", "AttributeError"), ("math:pi", "a function")]
)
def test_a_missing_backend_is_named(name, words):
    with pytest.raises(MissingTargetError, match=words):
        load_target(f"compile:{name}", "cpu")


@pytest.mark.parametrize("stage", ["Dynamo", "AOTAutograd", "backend"])
def test_the_first_stage_that_fails_alike_owns_a_failure(monkeypatch, stage):
    target = load_target(f"{PLANTED}cat_of_one_dropped", "cpu")
    if stage != "backend":
        monkeypatch.setattr(target, "stages", {**target.stages, stage: target.backend})
    case = case_of([Node("cat", ((X,),), results=Y)], [Y], torch.ones(3))
    assert run_case(target, case).failure.symptom == f"wrong-result: sharing [{stage}]"


def test_a_stage_owns_a_wrong_gradient_that_its_own_error_hides():
    nodes = [Node("add", (X, Y), results=Z), Node("atan2_", (Y, Z))]
    case = case_of(nodes, [Z], torch.ones(1).requires_grad_(), torch.tensor([torch.inf]))
    assert "modified by an inplace" in run_case(load_target("compile:aot_eager", "cpu"), case).failure.message
    assert run_case(load_target("fuser-backend", "cpu"), case).failure.symptom == "wrong-result: gradient [AOTAutograd]"


def test_what_eager_refuses_is_invalid_and_no_finding():
    case = case_of([Node("view", (X, (3,)), results=Y)], [Y], torch.ones(4))
    assert "v1 = v0.view([3]): torch eager refuses it" in run_case(load_target("compile:eager", "cpu"), case).invalid


def test_a_large_result_hides_no_error_in_a_small_one():
    nodes = [Node("exp", (X,), results=Z), Node("sigmoid", (Y,), results=W)]
    case = case_of(nodes, [Z, W], torch.tensor([20.0]), torch.tensor([0.5]).requires_grad_())
    exec(as_repro(Entry(case, "compile:aot_eager")).replace("torch.set_num_threads(1)", ""), {})
    with pytest.raises(AssertionError, match="not close"):
        exec(as_repro(Entry(case, f"{PLANTED}sigmoid_gradient_off")).replace("torch.set_num_threads(1)", ""), {})


def test_a_repro_passes_where_only_rounding_and_ties_differ():
    nodes = [Node("softmax", (X, 0), results=Y), Node("topk", (X, 2), results=(Z, W))]
    case = case_of(nodes, [Y, W], torch.tensor([1.0, 3, 3, 3]).requires_grad_(), settings=(("dynamic", True),))
    script = as_repro(Entry(case, "compile:aot_eager_decomp_partition"))
    assert "correct compilers may differ" in script and "dynamic=True" in script
    exec(script.replace("torch.set_num_threads(1)", ""), {})


@pytest.mark.parametrize("setting", ["default", "asked for", "mixed", "frozen"])
def test_convolutions_are_judged_without_tf32(device, monkeypatch, setting):
    if setting == "asked for":
        monkeypatch.setattr(torch.backends.cudnn, "fp32_precision", "tf32")
    if setting == "mixed":
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    if setting == "frozen":  # as importing torch's own test helpers leaves them
        monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    seen = []

    def watching(module, _):
        cudnn = torch.backends.cudnn
        return lambda *inputs: seen.append((cudnn.conv.fp32_precision, cudnn.allow_tf32)) or module(*inputs)

    # Off a boundary, these weights get a float32 kernel of cuDNN's. Their copy in a CUDA graph could get one in TF32.
    weights = TensorRecipe(
        dtype=DataType.Float, shape=(2, 2, 1), strides=(2, 1, 1), offset=1, values=Values(kind="normal")
    )
    case = case_of([Node("conv1d", (X, Y), results=Z)], [Z], torch.ones(2, 13), torch.ones(2, 2, 1))
    case = replace(case, calls=((case.calls[0][0], weights),))
    assert run_case(CompiledTarget(watching, device), case).passed
    assert set(seen) == {("ieee", False)} and torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert torch.backends.cudnn.rnn.fp32_precision == ("ieee" if setting == "mixed" else "tf32")
    replayed = replace(case, calls=case.calls * 3, settings=(("cuda_graphs", True),))
    assert run_case(load_target("fuser-backend", device), replayed).passed
    assert "allow_tf32 = False" in as_repro(Entry(case, target="inductor"))


def test_an_unknown_operator_is_named_with_its_place():
    case = case_of([Node("neg", (X,), results=Z)], [Z], torch.ones(2))
    case = replace(case, program=replace(case.program, nodes=(replace(case.program.nodes[0], op="nope"),)))
    assert run_case(load_target("compile:eager", "cpu"), case).invalid.startswith("ops[0], nope:")
