import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from corpus.encoding import encode_entry
from corpus.entry import Entry
from corpus.store import read_entry, write_entry
from fuser.ir import Node, Value
from fuser.ir.script import repro_script
from tests.campaign.helpers import FAULTY, ROOT, chain

CRASH = "crash: SIGSEGV (neg)"


@pytest.fixture
def put(tmp_path):
    def write(name, case, **fields):
        path = tmp_path / "entries" / f"{name}.json"
        write_entry(Entry(case, **{"target": FAULTY} | fields), path)
        return path

    return write


@pytest.fixture
def replay(fusefuzz):
    return lambda *arguments: fusefuzz("replay", "--json", "--device", "cpu", "--workers", 1, *arguments)


def outcomes(finished):
    return finished.status, [(row["outcome"], row["signature"]) for row in finished.json]


def test_a_known_failure_is_expected_and_a_new_one_is_not(put, plant, replay):
    plant("neg:segfault")
    known, guard = put("a", chain("neg"), status="failing", signature=CRASH), put("b", chain("abs"))
    finished = replay(known.parent)
    assert outcomes(finished) == (0, [("crash", CRASH), ("pass", None)])
    assert [row["entry"] for row in finished.json] == [str(known), str(guard)]
    assert outcomes(replay(put("c", chain("neg")))) == (1, [("crash", CRASH)])


@pytest.mark.parametrize(
    ("faults", "status", "kind"), [("", "passing", None), ("neg:wrong", "failing", "wrong-result")]
)
def test_update_records_a_known_failure_that_changed(put, plant, replay, faults, status, kind):
    plant(faults)
    path = put("a", chain("neg"), status="failing", signature=CRASH, origin={"seed": 3})
    before = path.read_bytes()
    assert replay(path).status == 1 and path.read_bytes() == before
    assert replay(path, "--update").status == 0
    entry = read_entry(path)
    assert (entry.status, entry.kind, entry.origin, entry.case) == (status, kind, {"seed": 3}, chain("neg"))
    assert replay(path).status == 0


def test_on_another_target_a_known_failure_should_pass_and_is_never_updated(put, plant, replay):
    path = put("a", chain("neg"), target="elsewhere", status="failing", signature=CRASH)
    before = path.read_bytes()
    assert outcomes(replay(path, "--target", FAULTY)) == (0, [("pass", None)])
    plant("neg:segfault")
    finished = replay(path, "--target", FAULTY, "--update")
    assert finished.status == 1 and "not updating" in finished.err and path.read_bytes() == before


def test_repeat_runs_an_entry_again(put, call_log, replay):
    assert replay(put("a", chain("neg")), "--repeat", 3).json[0]["runs"] == len(call_log()) == 3


def test_an_entry_named_twice_runs_once(put, replay):
    path = put("a", chain("neg"))
    assert outcomes(replay(path, path.parent)) == (0, [("pass", None)])


def test_a_damaged_entry_is_named_and_the_rest_go_on(put, replay):
    folder = put("b", chain("abs")).parent
    (folder / "a.json").write_text('{"version": 99}')
    put("c", replace(chain("abs"), calls=((),)))
    finished = replay(folder)
    assert outcomes(finished) == (2, [("skipped", None), ("pass", None), ("skipped", None)])
    assert "a.json: written in a newer format" in finished.err and "expected a valid case" in finished.err


def test_a_missing_target_is_skipped_unless_it_was_asked_for(put, replay):
    absent, present = put("a", chain("neg"), target="absent"), put("b", chain("neg"))
    assert outcomes(replay(absent, present)) == (0, [("skipped", None), ("pass", None)])
    alone = replay(absent)
    assert alone.status == 2 and "no case was run" in alone.err
    asked = replay(present, "--target", "absent")
    assert asked.status == 2 and "not installed" in asked.err


def test_the_shipped_corpus_says_once_that_a_target_is_missing(put, fusefuzz, monkeypatch):
    paths = [put(op, chain(op), target="absent") for op in ("neg", "abs")]
    monkeypatch.setattr("fuzz.cli.replay.shipped_corpus", lambda: paths[0].parent)
    printed = fusefuzz("replay").out
    assert "skipped  2 entries" in printed and printed.count("not installed") == 1


def test_an_invalid_entry_expects_a_clean_error(put, plant, replay):
    case = chain("neg")
    bad = replace(case, program=replace(case.program, nodes=(Node("permute", (Value(0), (1, 0)), (Value(1),)),)))
    for target in ("fuser", FAULTY):
        assert outcomes(replay(put("a", bad, status="invalid", target=target))) == (0, [("pass", None)])
    accepted = put("b", case, status="invalid")
    assert outcomes(replay(accepted)) == (1, [("wrong-result", "wrong-result: accepted (neg)")])
    plant("neg:internal")
    assert replay(accepted).json[0]["outcome"] == "internal-assert"


def test_a_report_replays_on_the_fuser_and_is_never_executed(tmp_path, replay):
    script = repro_script(chain("neg").program, None)
    report = tmp_path / "report.md"
    report.write_text(f"It fails:\n```python\nopen({str(tmp_path / 'ran')!r}, 'w')\n{script}```\n")
    finished = replay(report)
    assert outcomes(finished) == (0, [("pass", None)]) and finished.json[0]["target"] == "fuser"
    assert not (tmp_path / "ran").exists()


def test_an_issue_saved_as_json_is_a_report(tmp_path, replay):
    script = repro_script(chain("neg").program, None)
    (tmp_path / "issue.json").write_text(json.dumps({"title": "It fails", "body": f"```python\n{script}```"}))
    assert outcomes(replay(tmp_path / "issue.json")) == (0, [("pass", None)])


def test_nothing_to_replay_is_an_error(tmp_path, replay):
    (tmp_path / "prose.txt").write_text("It crashed.")
    for path, said in [("", "no entries"), ("absent.json", "No such file"), ("prose.txt", "no-program")]:
        finished = replay(tmp_path / path)
        assert finished.status == 2 and said in finished.err


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", "fuzz.pytest_plugin", "-rA", "--rootdir", folder, folder]
    return subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_pytest_plugin_runs_entries_apart(put, plant, tmp_path):
    plant("neg:segfault")
    put("crashes", chain("neg"), title="guards the sign")
    put("fixed", chain("abs"), status="failing", signature=CRASH)
    put("known", chain("neg"), status="failing", signature=CRASH)
    put("missing", chain("neg"), target="absent")
    put("passes", chain("abs")).with_name("torn.json").write_text('{"vers')
    (tmp_path / "package.json").write_text('{"version": 1, "target": "es5"}')
    output = run_pytest(tmp_path, "--fusefuzz-device", "cpu").stdout
    assert "3 failed, 1 passed, 1 skipped, 1 xfailed" in output
    assert CRASH in output and "guards the sign" in output and "torn.json: not valid JSON" in output


def test_the_pytest_plugin_collects_damaged_entries_wherever_entries_belong(tmp_path):
    whole = encode_entry(Entry(chain("neg")))
    collected = {
        "entries/WHOLE.JSON": whole,
        "entries/CUT.JSON": whole[:10],
        "mine/whole.json": whole,
        "mine/empty.json": b"",
        "night/entries/alone.json": b"[]",
        "copied/0123456789abcdef.json": whole[:10],
        "edited/typo.json": whole.replace(b'"passing"', b'"pasing"'),
    }
    ignored = {"mine/settings.json": b"{}", "night/campaign.json": b"{", "web/tsconfig.json": b"// a comment\n{}"}
    for name, data in (collected | ignored).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    listed = run_pytest(tmp_path, "--collect-only", "-q").stdout
    assert set(re.findall(r"(\S+)::replay", listed)) == set(collected)


def test_the_pytest_plugin_imports_no_torch_until_an_entry_runs(tmp_path):
    (tmp_path / "data.json").write_text("{}")
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert 'fuzz.pytest_plugin' in sys.modules and not {'torch', 'numpy', 'fuser'} & set(sys.modules)\n"
    )
    assert "1 passed" in run_pytest(tmp_path).stdout
