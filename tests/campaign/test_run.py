import json
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import typer

from corpus.entry import Entry
from corpus.store import find_entries, read_entry, save_entry
from fuzz.campaign import loop
from fuzz.campaign.findings import Findings
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Ledger, Record, Settings
from fuzz.cli.options import parse_duration
from tests.campaign.helpers import FAULTY, ROOT, SAMPLES, SMALL, chain, nothing_is_left, wait_until


def ops_in(finding):
    return [node.op for node in read_entry(finding["entry"]).case.program.nodes]


def test_the_fuser_passes_a_short_campaign(fusefuzz, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished = fusefuzz("run", "--cases", 8, "--seed", 5, "--max-ops", 6, "--device", device, "--json")
    assert (finished.status, finished.json["cases"], finished.json["findings"]) == (0, 8, [])
    assert Path(finished.json["out"]).parent == tmp_path / "campaigns"


def test_each_bug_is_one_minimal_finding_that_replays(run, plant, fusefuzz, out):
    plant("pad:wrong,sum:wrong,slice:internal")
    finished = run("--cases", 80, "--json")
    assert finished.status == 1 and finished.json["cases"] == 80
    findings = {finding["signature"]: finding for finding in finished.json["findings"]}
    assert ops_in(findings.pop("wrong-result: shape (pad)")) == ["pad"]
    assert ops_in(findings.pop("wrong-result: shape (reduction)")) == ["sum"]
    [asserted] = findings.values()
    assert (asserted["kind"], sorted(ops_in(asserted)), asserted["ops"]) == ("internal-assert", ["slice"], 1)
    assert sorted(finding["entry"] for finding in finished.json["findings"]) == list(
        map(str, find_entries(out / "entries"))
    )
    replayed = fusefuzz("replay", out, "--device", "cpu", "--json")
    assert replayed.status == 0
    assert {row["signature"] for row in replayed.json} == {each["signature"] for each in finished.json["findings"]}


def test_every_failing_case_is_a_hit_and_the_summary_ends_with_its_command(run, plant, fusefuzz):
    plant("*:internal")
    finished = run("--cases", 12)
    assert "12 hits, first at case 0" in finished.out and "[bold]nest[/bold]" in finished.out
    program, *arguments = shlex.split(finished.out.splitlines()[-1])
    assert program == "fusefuzz" and fusefuzz(*arguments, "--json").json[0]["outcome"] == "internal-assert"


def test_a_crash_is_minimized_too(run, plant):
    plant("pad:segfault")
    [finding] = run("--max-findings", 1, "--cases", 200, "--json").json["findings"]
    assert (finding["signature"], ops_in(finding)) == ("crash: SIGSEGV (pad)", ["pad"])


def test_a_hang_is_minimized_and_its_command_has_the_timeout(run, plant):
    plant("pad:hang")
    finished = run("--max-findings", 1, "--cases", 200, "--timeout", 1, "--max-ops", 2, "--max-elements", 4)
    assert "hang: no result in time (pad)" in finished.out and finished.out.endswith("--timeout 1\n")


def test_without_minimizing_it_stops_at_the_first_finding(run, plant, fusefuzz):
    plant("pad+sum:wrong")
    result = run("--max-findings", 1, "--no-minimize", "--cases", 500, "--workers", 1, "--json").json
    [finding] = result["findings"]
    assert (finding["signature"], finding["minimized"], result["minimize_attempts"]) == (
        "wrong-result: shape",
        False,
        0,
    )
    assert finding["first_case"] == result["cases"] - 1
    assert fusefuzz("replay", finding["entry"], "--device", "cpu").status == 0


def test_a_bug_in_a_cache_keeps_the_calls_that_it_needs(run, plant, fusefuzz):
    plant("pad:stale")
    findings = run("--cases", 25, "--workers", 1, "--json").json["findings"]
    [finding] = [each for each in findings if each["minimized"]]
    assert (ops_in(finding), len(read_entry(finding["entry"]).case.calls)) == (["pad"], 2)
    assert fusefuzz("replay", finding["entry"], "--device", "cpu").status == 0


def test_a_failure_that_needs_earlier_cases_says_so(run, plant):
    plant("*:worn")
    finished = run("--max-findings", 1, "--cases", 20, "--workers", 1, "--json")
    [finding] = finished.json["findings"]
    assert (finished.status, finding["signature"], finding["minimized"]) == (1, "wrong-result: shape", False)
    [note] = finding["notes"]
    assert "only after other cases" in note and note in finished.err


def test_resuming_minimizes_what_was_filed_in_haste(run, plant, fusefuzz, out, monkeypatch):
    plant("pad:wrong")
    with monkeypatch.context() as patch:
        patch.setattr(Findings, "submit", lambda *_: None)
        patch.setattr(Findings, "busy", False)
        [hasty] = run("--cases", 20, "--json").json["findings"]
    assert (hasty["signature"], hasty["minimized"]) == ("wrong-result: shape", False) and hasty["hits"] > 1
    [finding] = fusefuzz("run", "--out", out, "--cases", 1, "--ops", "neg", "--json").json["findings"]
    assert (finding["signature"], finding["hits"]) == ("wrong-result: shape (pad)", hasty["hits"])
    assert find_entries(out / "entries") == [Path(finding["entry"])] and not find_entries(out / "unminimized")


def test_a_case_that_outlasts_the_campaign_is_not_passed_over_in_silence(run, plant, monkeypatch):
    plant("*:hang")
    monkeypatch.setattr(loop, "_GRACE_SECONDS", 0)
    finished = run("--time", "0.5s", "--json")
    assert finished.json["unfinished"] == 2 and "2 cases still ran when time was up" in finished.err


def test_ops_that_the_dtypes_rule_out_are_named(run):
    finished = run("--cases", 1, "--dtypes", "bfloat16")
    assert finished.status == 0 and "2 ops for want of a dtype" in finished.err and ": add, neg" in finished.err
    assert "leaving out" not in run("--cases", 1, "--dtypes", "bfloat16,float").err


def test_entries_kept_in_a_campaigns_folder_are_replayed(run, fusefuzz, out):
    run("--cases", 1)
    mine = save_entry(Entry(chain("neg"), FAULTY), out / "reports")
    assert [row["entry"] for row in fusefuzz("replay", out, "--device", "cpu", "--json").json] == [str(mine)]


def test_the_cases_depend_on_neither_workers_nor_resuming(run, call_log, tmp_path):
    assert run("--cases", 150, "--workers", 1, "--out", tmp_path / "whole").status == 0
    whole = call_log()
    assert run("--cases", 90, "--workers", 3).status == 0
    resumed = run("--cases", 60, "--json").json
    assert (resumed["cases"], resumed["total_cases"]) == (60, 150)
    assert Counter(call[2] for call in call_log()[len(whole) :]) == Counter(call[2] for call in whole)
    assert (tmp_path / "whole" / "steering" / "2.json").exists()


def test_a_hang_does_not_hold_up_steering(run, plant, tmp_path, monkeypatch):
    (tmp_path / "stuck_once.py").write_text(
        f"import os, time\nfrom {FAULTY} import DataType, FusionDefinition as Base\n"
        "class FusionDefinition(Base):\n"
        "    def execute(self, inputs):\n"
        "        try:\n"
        "            os.mkdir('stuck')\n"
        "        except FileExistsError:\n"
        "            return super().execute(inputs)\n"
        "        while not os.path.exists('here/steering/2.json'):\n"
        "            time.sleep(0.05)\n"
        "        return super().execute(inputs)\n"
    )
    monkeypatch.chdir(tmp_path)
    result = run("--cases", 130, "--target", "stuck_once", "--out", "here", "--json").json
    assert (result["findings"], result["unconfirmed"]) == ([], [])


def test_skips_are_counted_and_running_nothing_is_an_error(run, plant):
    plant("*:exhaust")
    finished = run("--cases", 3, "--json")
    assert (finished.status, finished.json["skipped"]) == (2, {"out of memory": 3})
    assert "3 skipped: out of memory" in finished.err and "no case was run" in finished.err


def test_our_own_bug_is_loud_and_no_finding(run, plant):
    plant("*:break_oracle")
    finished = run("--cases", 3, "--json")
    [fault] = finished.json["faults"]
    assert (finished.status, finished.json["findings"], fault["hits"]) == (1, [], 3)
    assert "a bug in fusefuzz itself" in finished.err and "ZeroDivisionError" in read_entry(fault["entry"]).message


def test_a_crash_that_does_not_recur_is_kept_apart(run, plant, call_log):
    plant("*:segfault_once")
    finished = run("--cases", 3, "--workers", 1, "--json")
    [kept] = finished.json["unconfirmed"]
    assert (finished.status, finished.json["findings"], read_entry(kept["entry"]).kind) == (0, [], "crash")


def test_entries_given_as_corpus_are_mutated(fusefuzz, plant, tmp_path):
    plant("erf+atanh+cosh+log2:internal")
    save_entry(Entry(chain("erf", "atanh", "cosh", "log2", "neg", "abs")), tmp_path / "seeds")
    usual = ["--target", FAULTY, "--device", "cpu", "--seed", 1, "--no-minimize", "--max-findings", 1, "--cases", 100]
    finished = fusefuzz("run", *usual, "--max-elements", 256, "--corpus", tmp_path / "seeds", "--out", tmp_path / "out")
    assert finished.status == 1 and "is tangled" in finished.out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--ops", "sloce"], "did you mean slice"),
        (["--dtypes", "complex32"], "unknown name"),
        (["--min-ops", 9], "min_ops"),
        (["--corpus", "absent"], "no such file"),
        (["--target", "mine.py"], "give 'mine'"),
        (["--seed", 2**64], "2**64"),
        (["--time", "soon"], "duration"),
        (["--ray", ""], "expected HOST:PORT"),
    ],
)
def test_bad_usage_leaves_no_folder(run, out, arguments, said):
    finished = run("--cases", 1, *arguments)
    assert finished.status == 2 and said in finished.err and not out.exists()


def test_durations():
    assert list(map(parse_duration, ["90", "90s", "1.5m", "8h", "1h30m"])) == [90, 90, 90, 28800, 5400]
    for text in ["", "0", "-1", "nan", "1h30", "5 parsecs", "1.2.3"]:
        with pytest.raises(typer.BadParameter):
            parse_duration(text)


def test_a_folder_holds_one_campaign(run, out):
    assert run("--time", "0.3s").status == 0
    for arguments, said in [(["--seed", 2], "with seed 1, not 2"), (["--target", "fuser"], "leave out --target")]:
        finished = run("--cases", 1, *arguments)
        assert finished.status == 2 and said in finished.err
    with Folder(out):
        assert "another campaign is running" in run("--cases", 1).err
    for text, said in [('{"version": 2}', "newer format"), ('{"version": 1, "settings": 3}', "is damaged")]:
        (out / "campaign.json").write_text(text)
        finished = run("--cases", 1)
        assert finished.status == 2 and said in finished.err and (out / "campaign.json").read_text() == text


def test_a_new_campaign_overwrites_no_strangers_journal(run, out):
    out.mkdir()
    (out / "journal.jsonl").write_text("dear diary")
    finished = run("--cases", 1)
    assert finished.status == 2 and "would overwrite" in finished.err
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("journal.jsonl", "dear diary")]


def test_resuming_says_that_a_missing_folder_was_given_earlier(run, tmp_path):
    (tmp_path / "known").mkdir()
    run("--cases", 1, "--known", tmp_path / "known")
    moved = (tmp_path / "known").rename(tmp_path / "moved")
    finished = run("--cases", 1)
    assert finished.status == 2 and "last ran with --known" in finished.err
    assert run("--cases", 1, "--known", moved).status == 0


def test_resuming_elsewhere_says_what_changed(run, out):
    run("--cases", 1)
    assert "last ran with" not in run("--cases", 1).err
    ledger = out / "campaign.json"
    ledger.write_text(ledger.read_text().replace('"device": "cpu"', '"device": "cuda"'))
    assert "last ran with device cuda, now cpu" in run("--cases", 1).err


def test_the_journal_is_counted_once_and_a_torn_line_is_redone(out):
    with Folder(out) as folder:
        ledger = Ledger(settings=Settings(seed=1))
        ledger.add(Record(index=0))
        folder.save(ledger)
        for index in (0, 3, 1):
            folder.append(Record(index=index, features=["a"]))
    with open(out / "journal.jsonl", "ab") as journal:
        journal.write(b'{"index": 2, "feat')
    with Folder(out) as folder, pytest.warns(UserWarning, match="journal.jsonl: line 4: not valid JSON"):
        ledger = folder.load()
    assert (ledger.tally.cases, ledger.features, ledger.unfinished, ledger.next_index) == (3, {"a": 2}, [2], 4)


def test_the_frozen_campaign_still_resumes(fusefuzz, plant, out):
    """The sample was left by `kill -9`. Never regenerate it: it stands for the folders that users have."""
    shutil.copytree(SAMPLES / "campaign-v1", out)
    plant("pad:wrong,neg+abs:internal")
    result = fusefuzz("run", "--out", out, "--cases", 1, "--device", "cpu", "--json").json
    assert (result["seed"], result["target"], result["total_cases"]) == (1, FAULTY, 136)
    assert [(each["kind"], each["ops"]) for each in result["findings"]] == [("wrong-result", 1), ("internal-assert", 2)]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_loses_nothing_and_leaves_nothing(stop, run, plant, call_log, out):
    plant("*:strand,*:slow,pad:internal")
    arguments = ["--target", FAULTY, "--seed", "1", "--workers", "2", "--out", out, "--no-minimize", "--json", *SMALL]
    command = [sys.executable, "-m", "fuzz", "run", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as manager:
        try:
            wait_until(lambda: manager.poll() is not None or (find_entries(out / "entries") and len(call_log()) > 20))
        finally:
            manager.send_signal(stop)
        stdout, stderr = manager.communicate()
    assert "running until Ctrl-C" in stderr
    if stop != signal.SIGKILL:
        assert manager.returncode == 1 and json.loads(stdout)["interrupted"]
        assert shlex.join(["fusefuzz", "run", "--out", str(out), "--device", "cpu", "--workers", "2"]) in stderr
    before, saved = call_log(), find_entries(out / "entries")
    wait_until(lambda: nothing_is_left(before))

    [finding] = run("--cases", 10, "--no-minimize", "--json").json["findings"]
    assert [Path(finding["entry"])] == saved and not finding["new"]
    redone = {call[2] for call in before} & {call[2] for call in call_log()[len(before) :]}
    assert len(redone) <= 4  # the calls of the two cases that were in flight
