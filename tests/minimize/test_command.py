"""`fusefuzz minimize`, on a made-up target in real worker processes."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from corpus.entry import Entry
from corpus.store import read_entry, write_entry
from fuser.ir.script import repro_script
from fuzz.cli import main
from tests.minimize.faults import build, ops, recipe
from tests.minimize.test_passes import ROTARY, largest_input

TARGET = "tests.minimize.planted_target"
ROOT = Path(__file__).parents[2]
OPTIONS = ["--device", "cpu", "--workers", "2", "--json"]


def saved(tmp_path, case=ROTARY, **fields):
    write_entry(Entry(case, target=TARGET, **fields), tmp_path / "in.json")
    return tmp_path / "in.json"


def minimize(capsys, path, out, *extra):
    with pytest.raises(SystemExit) as exit_:
        main(["minimize", str(path), "--out", str(out), *OPTIONS, *extra])
    return exit_.value.code, *capsys.readouterr()


def start(path, out, fault, *extra):
    """A process of its own, since workers get their environment from the first pool that a process starts."""
    command = [sys.executable, "-m", "fuzz", "minimize", path, "--out", out, *OPTIONS, *extra]
    environment = os.environ | {"PLANTED_FAULT": fault}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_an_entry_is_minimized_on_its_own_target(tmp_path, capsys):
    out = tmp_path / "new" / "out.json"
    path = saved(tmp_path, status="failing", signature="an older failure", title="About the older failure")
    status, stdout, stderr = minimize(capsys, path, out)
    result, entry = json.loads(stdout), read_entry(out)
    assert status == 0 and "differs from the reported one" in stderr and not entry.title
    assert (result["entry"], result["ops_before"], result["ops"], result["rate"]) == (str(out), len(ops(ROTARY)), 2, 1)
    assert "A negated slice" in result["signature"] and result["attempts"] <= 60
    assert (entry.status, entry.target, entry.signature) == ("failing", TARGET, result["signature"])
    assert ops(entry.case) == ["slice", "neg"] and largest_input(entry.case) == 1

    status, stdout, stderr = minimize(capsys, out, out)
    assert status == 0 and "differs" not in stderr and read_entry(out).case == entry.case


def test_a_report_is_minimized_and_never_overwritten(tmp_path, capsys):
    report = tmp_path / "report.md"
    report.write_text(text := f"It fails:\n```python\n{repro_script(ROTARY.program, None)}```\n")
    status, stdout, _ = minimize(capsys, report, tmp_path / "out.json", "--target", TARGET)
    assert (status, json.loads(stdout)["ops"]) == (0, 2)
    status, _, stderr = minimize(capsys, report, report, "--target", TARGET)
    assert status == 2 and "--out" in stderr and report.read_text() == text


def test_scripts_are_numbered_as_show_numbers_them(tmp_path, capsys):
    script = repro_script(ROTARY.program, None)
    report = tmp_path / "thread.md"
    report.write_text("\n".join([script.replace("ops.neg", "ops.nonesuch"), script, script]))
    status, _, stderr = minimize(capsys, report, tmp_path / "out.json", "--target", TARGET, "--time", "0.01")
    assert status == 0 and "minimizing script 2," in stderr


def test_a_call_that_only_a_fresh_worker_needs_is_kept(tmp_path):
    case = build(lambda ops, x: ops.abs(ops.neg(ops.slice(x, [0], [2]))), recipe([4]))
    process = start(saved(tmp_path, replace(case, calls=case.calls * 2)), tmp_path / "out.json", "stale")
    _, stderr = process.communicate(timeout=300)
    result = read_entry(tmp_path / "out.json").case
    assert (process.returncode, ops(result), len(result.calls)) == (0, ["slice", "neg"], 2), stderr


def test_a_passing_case_writes_nothing(tmp_path, capsys):
    path = saved(tmp_path, build(lambda ops, x: ops.abs(x), recipe([4])))
    status, stdout, stderr = minimize(capsys, path, tmp_path / "out.json")
    assert (status, stdout) == (2, "") and "--target" in stderr and not (tmp_path / "out.json").exists()


@pytest.mark.parametrize("text", ["{}", "no fusion here", None])
def test_bad_input_is_named(tmp_path, capsys, text):
    path = tmp_path / ("in.json" if text == "{}" else "in.txt")
    if text is not None:
        path.write_text(text)
    status, _, stderr = minimize(capsys, path, tmp_path / "out.json")
    assert status == 2 and path.name in stderr and not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(("fault", "kind"), [("crash", "crash"), ("hang", "hang"), ("values", "wrong-result")])
def test_failures_without_a_cause_are_minimized(tmp_path, fault, kind):
    case = build(lambda ops, x: ops.abs(ops.neg(ops.slice(x, [1], [70]))), recipe([90]))
    process = start(saved(tmp_path, case), tmp_path / "out.json", fault, "--timeout", "1" if fault == "hang" else "60")
    stdout, stderr = process.communicate()
    entry = read_entry(tmp_path / "out.json")
    assert process.returncode == 0, stderr
    assert (entry.kind, ops(entry.case), largest_input(entry.case)) == (kind, ["slice", "neg"], 1)
    assert "slice" in json.loads(stdout)["signature"]


def test_ctrl_c_keeps_the_best_so_far(tmp_path):
    process = start(saved(tmp_path), tmp_path / "out.json", "slow")
    next(line for line in process.stderr if line.startswith("attempt"))
    process.send_signal(signal.SIGINT)
    result = json.loads(process.communicate()[0])
    assert process.returncode == 0 and not result["finished"]
    assert len(ops(read_entry(tmp_path / "out.json").case)) == result["ops"] < result["ops_before"]


def test_a_time_budget_still_writes_an_entry(tmp_path, capsys):
    status, stdout, stderr = minimize(capsys, saved(tmp_path), tmp_path / "out.json", "--time", "0.000001s")
    assert status == 0 and not json.loads(stdout)["finished"] and "stopped early" in stderr
    assert read_entry(tmp_path / "out.json").status == "failing"
