"""Faults injected into a running campaign. Signals to the manager are in test_run.py, lost nodes in test_cluster.py."""

import errno
import os
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from corpus.store import find_entries, read_entry
from fuzz.workers.pool import Pool
from tests.campaign.helpers import FAULTY, chain, nothing_is_left, wait_until

TINY = ["--cases", 12, "--max-ops", 1, "--max-elements", 4, "--ops", "neg,abs,exp", "--no-minimize", "--json"]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("segfault", "crash"),
        ("abort", "crash"),
        ("hang", "hang"),
        ("poison", "device-fault"),
        ("exhaust", None),
        ("killed", None),
        ("full_disk", None),
    ],
)
def test_a_workers_fault_costs_no_case_and_no_other_finding(run, plant, call_log, tmp_path, fault, kind):
    plant("abs:internal,neg:wrong")
    undisturbed = run(*TINY, "--out", tmp_path / "undisturbed").json
    hits = {finding["kind"]: finding["hits"] for finding in undisturbed["findings"]}
    before = len(call_log())

    plant(f"abs:internal,neg:helper,neg:{fault}")
    result = run(*TINY, "--timeout", 1 if fault == "hang" else 60, "--workers", 4).json
    struck = hits.pop("wrong-result")
    assert result["cases"] == 12 and result["unconfirmed"] == result["faults"] == []
    assert {finding["kind"]: finding["hits"] for finding in result["findings"]} == hits | (
        {kind: struck} if kind else {}
    )
    assert sum(result["skipped"].values()) == (0 if kind else struck)
    calls = call_log()[before:]
    if kind:  # each ran twice, the second time as a worker's only case
        helpers = [folder for _, folder, digest in calls if digest == "helper"]
        cases_run = Counter(folder for _, folder, digest in calls if digest != "helper")
        assert len(helpers) == 2 * struck and sum(cases_run[folder] == 1 for folder in helpers) >= struck
    wait_until(lambda: nothing_is_left(calls))


@pytest.mark.parametrize("writes", range(1, 9))
def test_a_full_disk_loses_no_saved_finding(run, plant, call_log, out, monkeypatch, writes):
    plant("abs:internal,neg:wrong")
    fsync, made, saved = os.fsync, count(), set()

    def filling(descriptor):
        if next(made) >= writes:
            saved.update(read_entry(path).signature for path in find_entries(out / "entries"))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    arguments = ["--max-ops", 2, "--max-elements", 4, "--ops", "abs,neg", "--workers", 1, "--json"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        stopped = run("--cases", 12, *arguments)
    assert stopped.status == 2 and "No space left on device" in stopped.err and "then resume" in stopped.err
    wait_until(lambda: nothing_is_left(call_log()))

    findings = run("--cases", 12, *arguments).json["findings"]
    assert saved <= {finding["signature"] for finding in findings} and [each["ops"] for each in findings] == [1, 1]
    assert find_entries(out / "entries") == sorted(Path(finding["entry"]) for finding in findings)


def test_failures_on_a_full_disk_do_not_pass_for_a_quiet_night(run, plant):
    plant("neg:full_disk")
    finished = run(*TINY)
    assert (finished.status, finished.json["findings"]) == (2, []) and "went unjudged" in finished.err


def test_a_worker_keeps_to_its_temporary_folder_even_if_it_cannot_write_there(tmp_path, monkeypatch):
    (tmp_path / "homeless.py").write_text(
        f"import os, tempfile\nfrom {FAULTY} import DataType, FusionDefinition\n"
        "os.rmdir(os.environ['TMPDIR'])\n"
        "__version__ = tempfile.gettempdir()\n"
    )
    monkeypatch.chdir(tmp_path)
    with Pool("homeless", "cpu", 1) as pool:
        assert Path(pool.environment["homeless"]).name.startswith("fusefuzz-")


def test_a_targets_disk_cache_goes_with_its_worker_before_it_is_large(plant, call_log, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", os.fspath(tmp_path / "the user's own"))
    plant("*:cache,*:impatient")
    with Pool(FAULTY, "cpu", 1) as pool:
        assert all(outcome.passed for outcome in pool.run([chain("neg")] * 10))
    assert 3 <= max(Counter(pid for pid, _, _ in call_log()).values()) <= 4
    assert nothing_is_left(call_log()) and not (tmp_path / "the user's own").exists()


def test_a_worker_that_leaks_is_replaced_before_it_is_large(plant, call_log):
    plant("*:leak,*:impatient")
    with Pool(FAULTY, "cpu", 1) as pool:
        assert all(outcome.passed for outcome in pool.run([chain("neg")] * 10))
    assert 2 <= max(Counter(pid for pid, _, _ in call_log()).values()) <= 5


def test_a_bug_in_the_minimizer_costs_neither_the_campaign_nor_the_finding(run, plant, monkeypatch):
    plant("abs:internal,neg:wrong")
    monkeypatch.setattr("fuzz.languages.fusion.shrinking.with_indices_in_range", lambda *_: 1 / 0)
    result = run(*TINY, "--minimize").json
    assert result["cases"] == 12 and [each["minimized"] for each in result["findings"]] == [False, False]
    [fault] = result["faults"]
    assert "ZeroDivisionError" in read_entry(fault["entry"]).message


def test_on_a_gpu_a_crash_is_minimized_with_fewer_workers_lost(run, plant, call_log, tmp_path, monkeypatch):
    def workers_used(folder):
        before = len(call_log())
        [finding] = run("--cases", 1, "--ops", "neg", "--workers", 1, "--out", folder, "--json").json["findings"]
        assert finding["minimized"] and finding["ops"] == 1
        return len({pid for pid, _, _ in call_log()[before:]})

    plant("neg:segfault")
    usual = workers_used(tmp_path / "cpu")
    monkeypatch.setattr(Pool, "starts_slowly", True)
    assert workers_used(tmp_path / "gpu") < usual - 2
