"""A run is red exactly when there is news; and the commands of the job around it."""

import json
import re
from dataclasses import replace
from itertools import product
from xml.etree import ElementTree

import pytest

from corpus.entry import Entry, Mark
from corpus.store import find_entries, read_entry, save_entry, shipped_corpus, write_entry
from fuzz.campaign.groups import grouped
from fuzz.campaign.known import finding_in
from fuzz.campaign.standing import standings_of
from fuzz.cli.run import _seeds
from fuzz.signatures import current_signature
from tests.campaign.helpers import FAULTY, ROOT, chain
from tests.test_tutorial import run as shell

LARGE_REMAINDER = ("remainder if large", "wrong")


@pytest.fixture
def night(fusefuzz, tmp_path, monkeypatch):
    """Runs a small campaign against these bugs, in a new folder with that name."""

    def run(name, bugs, ops, *options, cases=40):
        monkeypatch.setenv("BUGS", json.dumps(bugs))
        usual = ["--target", "tests.campaign.bugs", "--device", "cpu", "--workers", 1, "--seed", len(name), "--json"]
        usual += ["--dtypes", "float,int", "--min-ops", 3, "--max-ops", 5, "--max-elements", 16]
        return fusefuzz("run", *usual, "--ops", ops, "--cases", cases, "--out", tmp_path / name, *options)

    return run


def news_in(finished):
    return [each["group"] for each in finished.json["groups"] if each["news"]]


@pytest.mark.parametrize(
    ("old", "new", "ops", "named"),
    [
        (("remainder", "wrong"), ("relu", "wrong"), "remainder,relu", "(relu)"),
        (LARGE_REMAINDER, ("remainder>neg", "wrong"), "remainder,neg", "(neg, remainder)"),
        (LARGE_REMAINDER, ("remainder if Int", "wrong"), "remainder", "(remainder) #2"),
        (LARGE_REMAINDER, ("remainder", "wrong"), "remainder", "(remainder) #2"),
        (("pad>sum", "wrong"), ("pad>max", "wrong"), "pad,sum,max", "(pad, reduction) #2"),
        (("neg>neg", "chained no tile fits"), ("abs", "chained a load is lost"), "neg,abs", "a load is lost"),
    ],
)
def test_a_known_bug_hides_no_other_and_is_no_news_itself(night, tmp_path, old, new, ops, named):
    assert night("first", [old], ops).status == 1
    known = ["--known", tmp_path / "first" / "entries"]
    quiet = night("second", [old], ops, *known)
    assert (quiet.status, quiet.json["untested"]) == (0, 0) and quiet.json["known"]
    loud = night("the third", [old, new], ops, *known)
    assert loud.status == 1 and [name for name in news_in(loud) if name.endswith(named)]


def test_hits_are_tested_without_minimizing_too_and_a_few_are_kept(night, tmp_path, fusefuzz):
    night("first", [("neg", "wrong")], "neg,abs", cases=5)
    options = ["--known", tmp_path / "first", "--no-minimize"]
    quiet = night("second", [("neg", "wrong")], "neg,abs", *options, cases=12)
    [known] = quiet.json["known"]
    assert quiet.status == 0 and known["hits"] > len(known["samples"]) == 3
    assert fusefuzz("replay", *known["samples"], "--device", "cpu", "--workers", 1).status == 0
    assert night("the third", [("neg", "wrong"), ("abs", "wrong")], "neg,abs", *options, cases=12).status == 1


def test_a_known_failure_that_was_never_minimized_stands_for_no_other(night, tmp_path):
    night("first", [("neg", "wrong")], "neg", "--no-minimize", cases=2)
    later = night("second", [("abs", "wrong")], "abs", "--no-minimize", "--known", tmp_path / "first", cases=2)
    assert later.status == 1 and "is not minimized" in later.err


@pytest.mark.parametrize("later", ["wrong", "plain register spill"])
def test_a_marked_failure_that_was_never_minimized_stands_for_no_other(night, fusefuzz, later):
    options = ["--no-minimize", "--min-ops", 2, "--max-ops", 2]
    [first] = night("one", [("neg", "wrong")], "neg", *options, cases=1).json["findings"]
    assert fusefuzz("mark", first["entry"], "--as", "reported").status == 0
    assert night("one", [], "neg", *options, cases=4).status == 0
    assert night("one", [("neg", later)], "neg", *options, cases=4).status == 1


def test_a_crash_that_names_its_cause_is_settled_without_minimizing(night, fusefuzz, tmp_path):
    bugs = [("neg", "uncaught no tile fits the loop nest")]
    [first] = night("first", bugs, "neg", "--no-minimize", cases=3).json["findings"]
    fusefuzz("mark", first["entry"], "--as", "reported")
    assert first["hits"] > 1 and night("first", [], "neg", "--no-minimize", cases=1).status == 0
    fusefuzz("merge", tmp_path / "first", "--out", tmp_path / "known")
    resumed = night("first", [], "neg", "--no-minimize", "--known", tmp_path / "known", cases=1)
    assert resumed.status == 0 and [each["signature"] for each in resumed.json["known"]] == [first["signature"]]


def test_a_finding_stays_known_under_the_number_that_a_merge_gave_it(night, fusefuzz, tmp_path):
    for op in ("neg", "abs"):
        assert night(op, [(op, "wrong")], op, "--no-minimize", cases=1).status == 1
    fusefuzz("merge", tmp_path / "neg", tmp_path / "abs", "--out", tmp_path / "known")
    for op, known in product(("neg", "abs"), ("known", "known", None)):
        assert night(op, [], op, "--no-minimize", "--known", tmp_path / (known or op), cases=1).status == 0


def cases_in(folder):
    return [read_entry(path).case for name in ("entries", "unminimized") for path in find_entries(folder / name)]


def test_no_failure_that_was_never_minimized_is_lost_or_buried(night, fusefuzz, tmp_path):
    hits = sum(
        each["hits"]
        for op in ("neg", "abs")
        for each in night(op, [(op, "wrong")], op, "--no-minimize", cases=3).json["findings"]
    )
    given = cases_in(tmp_path / "neg") + cases_in(tmp_path / "abs")
    for _ in range(2):
        merged = fusefuzz("merge", tmp_path / "neg", tmp_path / "abs", "--out", tmp_path / "all", "--json")
        kept = cases_in(tmp_path / "all")
        assert len(given) == len(kept) == hits > 2 and all(case in kept for case in given)
        assert [each["news"] for each in merged.json["groups"]] == [True, True]
        fusefuzz("mark", *find_entries(tmp_path / "all" / "entries"), "--as", "reported")
    fusefuzz("report", tmp_path / "all")
    assert "may be other bugs" in (tmp_path / "all" / "report.html").read_text()
    (tmp_path / "abs" / "unminimized" / "torn.json").write_text("{")
    refused = fusefuzz("merge", tmp_path / "abs", "--out", tmp_path / "other")
    assert refused.status == 2 and "torn.json" in refused.err and not (tmp_path / "other").exists()


@pytest.mark.parametrize("options", [[], ["--no-minimize"]])
def test_a_finding_is_not_taken_for_a_namesake_that_becomes_known_later(night, fusefuzz, tmp_path, options):
    cases = 1 if options else 15
    night("first", [("remainder", "wrong") if options else LARGE_REMAINDER], "remainder", *options, cases=cases)
    [own] = night("second", [("remainder", "wrong")], "remainder", *options, cases=cases).json["findings"]
    known = ["--known", tmp_path / "first"]
    night("the third", [], "remainder", *options, *known, cases=1)
    merged = fusefuzz("merge", tmp_path / "second", tmp_path / "the third", "--out", tmp_path / "all", "--json")
    resumed = night("second", [], "remainder", *options, *known, cases=1)
    assert news_in(resumed) == news_in(merged) == [f"{own['signature']} #2"] == [read_entry(own["entry"]).signature]


def test_a_duplicate_stays_with_its_original_when_resuming_renumbers_that(night, fusefuzz, tmp_path):
    bugs, ops = [("remainder", "wrong"), ("neg", "plain no such index")], "remainder,neg"
    night("first", [LARGE_REMAINDER], "remainder", cases=15)
    wrong, loud = (each["entry"] for each in night("second", bugs, ops, cases=25).json["findings"])
    fusefuzz("mark", loud, "--as", "duplicate", "--of", wrong)
    [group] = night("second", [], ops, "--known", tmp_path / "first", cases=1).json["groups"]
    assert group["news"] and group["group"].endswith("#2") and group["entries"] == [wrong, loud]


@pytest.mark.parametrize("others", [0, 4])
def test_a_mark_follows_its_case_when_that_is_minimized_later(night, fusefuzz, monkeypatch, others):
    with monkeypatch.context() as hurried:
        hurried.setattr("fuzz.campaign.findings.Findings.submit", lambda *_: None)
        hurried.setattr("fuzz.campaign.findings.Findings.busy", False)
        [early] = night("one", [("neg", "wrong")], "neg", cases=1).json["findings"]
        fusefuzz("mark", early["entry"], "--as", "reported", "--link", "https://example.invalid/1")
        if others:
            night("one", [("neg", "wrong")], "neg", cases=others)
    resumed = night("one", [("neg", "wrong")], "neg", cases=1)
    [late] = resumed.json["findings"]
    assert resumed.status == 0 and late["minimized"] and late["mark"]["link"] == "https://example.invalid/1"


def test_a_duplicate_stays_with_its_original_when_a_merge_renumbers_that(fusefuzz, tmp_path):
    save_entry(failing("neg", cures={}), tmp_path / "known")
    save_entry(original := failing("neg", "abs", cures={"no gaps": True}), tmp_path / "night")
    save_entry(failing("exp", cures={}, mark=Mark("duplicate", of=original.signature)), tmp_path / "night")
    groups = fusefuzz("merge", tmp_path / "night", "--out", tmp_path / "known", "--json").json["groups"]
    sizes = {each["group"]: len(each["entries"]) for each in groups}
    assert sizes == {original.signature: 1, f"{original.signature} #2": 2}


def test_another_face_of_a_known_cause_is_kept_and_is_no_news(night, tmp_path):
    night("first", [("neg if Int", "assert Index of a loop is unbound")], "neg")
    later = night("second", [("abs if Int", "assert Index of a tile is unbound")], "abs", "--known", tmp_path / "first")
    [finding] = later.json["findings"]
    assert later.status == 0 and finding["group"] == "internal-assert: Index of a loop is unbound"
    assert "both assert in lower.cpp:lower" in later.err


def test_shards_merged_give_the_findings_of_one_run(night, fusefuzz, tmp_path):
    bugs, ops = [("pad>sum", "wrong"), ("neg if Int", "plain no such index"), ("abs>abs", "wrong")], "pad,sum,neg,abs"
    options = ["--seed", 5, "--no-steering"]
    whole = night("whole", bugs, ops, *options, cases=140).json["findings"]
    for number in range(4):
        night(f"shard{number}", bugs, ops, *options, "--shard", f"{number}/4", cases=35)
    for _ in range(2):  # merging again changes nothing
        merged = fusefuzz("merge", *sorted(tmp_path.glob("shard?")), "--out", tmp_path / "all", "--json")
        ledger = json.loads((tmp_path / "all" / "campaign.json").read_text())
        assert merged.status == 0 and len(find_entries(tmp_path / "all" / "entries")) == len(whole) >= 3
        counted = [
            {(each["signature"], each["hits"], each["first_case"]) for each in listed}
            for listed in (whole, ledger["findings"])
        ]
        assert counted[0] == counted[1] and ledger["tally"]["cases"] == 140
    assert fusefuzz("report", tmp_path / "all").status == 0
    assert "cannot be resumed" in night("all", bugs, ops).err
    assert "with shard 0/4, not 1/4" in night("shard0", bugs, ops, *options, "--shard", "1/4").err


@pytest.mark.parametrize("text", ["4/4", "1", "0/0", "-1/2", "a/b", "1/99999"])
def test_a_bad_shard_is_refused(fusefuzz, text, tmp_path):
    finished = fusefuzz("run", f"--shard={text}", "--out", tmp_path / "night")
    assert finished.status == 2 and "expected I/N" in finished.err


def labelled_causes():
    rows = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8").splitlines()
    return {name: row for row in rows if row.startswith("|") for name in re.findall(r"nvfuser/([\w-]+\.json)", row)}


def test_merge_groups_the_shipped_nvfuser_entries_by_cause(fusefuzz, tmp_path):
    entries, causes = find_entries(shipped_corpus() / "nvfuser"), labelled_causes()
    groups = fusefuzz("merge", shipped_corpus() / "nvfuser", "--out", tmp_path, "--json").json["groups"]
    names = [[path.rpartition("/")[2] for path in group["entries"]] for group in groups]
    assert sorted(name for group in names for name in group) == [path.name for path in entries]
    assert len(groups) <= len(entries) / 2
    assert sum(causes[name] == causes[group[0]] for group in names for name in group) >= 0.9 * len(entries)


def test_a_finding_with_no_ops_of_its_own_tells_a_wrong_output_from_a_wrong_write():
    names = ["add-of-overwritten-input.json", "triu-of-overwritten-input.json", "scan-into-its-input.json"]
    groups = grouped(finding_in(read_entry(shipped_corpus() / "nvfuser" / name), name) for name in names)
    assert sorted([each.entry for each in group.findings] for group in groups) == [names[:2], names[2:]]


def test_few_labelled_causes_would_be_taken_for_the_others():
    causes = labelled_causes()
    findings = [finding_in(read_entry(shipped_corpus() / "nvfuser" / name), name) for name in causes]
    hidden = []
    for row in set(causes.values()):
        own, others = ([each for each in findings if (causes[each.entry] == row) is inside] for inside in (True, False))
        hidden += [] if any(each.is_news for each in standings_of(own, others)) else [own[0].entry]
    assert len(hidden) <= len(set(causes.values())) / 15, hidden


def test_a_finding_with_no_ops_of_its_own_explains_none_that_lacks_them(night, tmp_path):
    old, dtypes = ("cast if Half", "wrong"), ["--dtypes", "half"]
    night("first", [old], "cast,tanh", *dtypes, cases=15)
    options = [*dtypes, "--known", tmp_path / "first", "--max-findings", 1]
    assert news_in(night("second", [old, ("pad if Half", "wrong")], "cast,pad", *options)) == [
        "wrong-result: values (pad)"
    ]


def test_an_untested_failure_is_tested_on_resuming(night, tmp_path, monkeypatch):
    night("first", [("neg", "wrong")], "neg", cases=3)
    options = ["--known", tmp_path / "first", "--no-minimize"]
    with monkeypatch.context() as hurried:
        hurried.setattr("fuzz.campaign.findings.Findings.submit", lambda *_: None)
        hurried.setattr("fuzz.campaign.findings.Findings.busy", False)
        cut_short = night("second", [("neg", "wrong")], "neg", *options, cases=3).json
    resumed = night("second", [("neg", "wrong")], "neg", *options, cases=1).json
    assert cut_short["untested"] > 0 and not cut_short["known"]
    assert resumed["untested"] == 0 and resumed["known"][0]["hits"] >= cut_short["untested"]


def test_merging_into_a_folder_overwrites_nothing_and_brings_decisions(fusefuzz, tmp_path):
    bare, reported = "wrong-result: values", Mark("reported")
    for folder, entries in {
        "known/entries": [
            Entry(chain("neg"), FAULTY),
            failing("abs", signature=bare),
            failing("exp", mark=Mark("new")),
        ],
        "night": [failing("neg"), failing("sin", signature=bare, mark=reported), failing("exp", mark=reported)],
    }.items():
        for number, entry in enumerate(entries):
            write_entry(entry, tmp_path / folder / f"{number}.json")
    assert fusefuzz("merge", tmp_path / "night", "--out", tmp_path / "known").status == 0
    kept = map(read_entry, find_entries(tmp_path / "known" / "entries"))
    assert {(each.case.program.nodes[0].op, each.status, each.mark) for each in kept} == {
        ("neg", "passing", None),
        ("neg", "failing", None),
        ("abs", "failing", None),
        ("sin", "failing", reported),
        ("exp", "failing", reported),
    }


def failing(*ops, signature=None, **more):
    return Entry(chain(*ops), FAULTY, "failing", signature or f"wrong-result: shape ({ops[0]})", "wrong-result", **more)


def test_merge_keeps_marks_and_other_bugs_and_loses_nothing(fusefuzz, tmp_path):
    reported = Mark("reported", "https://example.invalid/1")
    save_entry(failing("neg", cures={}), tmp_path / "a")
    save_entry(failing("neg", "neg", cures={}, mark=reported), tmp_path / "b")
    save_entry(failing("neg", "abs", cures={"no gaps": True}), tmp_path / "b")
    save_entry(Entry(chain("exp")), tmp_path / "b")
    result = fusefuzz("merge", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "all", "--json").json
    kept = [read_entry(path) for group in result["groups"] for path in group["entries"]]
    assert sorted((each.signature, each.mark) for each in kept) == [
        ("wrong-result: shape (neg)", reported),
        ("wrong-result: shape (neg) #2", None),
    ]
    assert (result["duplicates"], len(result["not_failing"])) == (1, 1)
    (tmp_path / "b" / "torn.json").write_text("{")
    refused = fusefuzz("merge", tmp_path / "b", "--out", tmp_path / "other")
    assert refused.status == 2 and "torn.json" in refused.err and not (tmp_path / "other").exists()


def test_marks_decide_what_is_news(run, plant, fusefuzz, out, tmp_path):
    plant("pad:wrong,slice:internal")
    wrong, loud = (each["entry"] for each in run("--cases", 30, "--json").json["findings"])
    assert fusefuzz("mark", loud, "--as", "duplicate", "--of", wrong).status == 0
    again = run("--cases", 1, "--json")
    assert again.status == 1 and [each["entries"] for each in again.json["groups"]] == [[wrong, loud]]
    link = "https://example.invalid/7?a=<b>"
    assert fusefuzz("mark", wrong, "--as", "reported", "--link", link).status == 0
    assert run("--cases", 1).status == 0
    fusefuzz("report", out)
    assert 'href="https://example.invalid/7?a=&lt;b&gt;"' in (out / "report.html").read_text()
    known = run("--cases", 30, "--known", out, "--out", tmp_path / "next")
    assert known.status == 0 and f"reported: {link}" in known.out
    fusefuzz("mark", wrong, "--as", "new")
    assert run("--cases", 30, "--known", out, "--out", tmp_path / "last").status == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--as", "duplicate"], "--of: expected"),
        (["--as", "duplicate", "--of", "a.json"], "duplicate of itself"),
        (["--as", "reported", "--link", "javascript:alert(1)"], "starts with https://"),
        (["passing.json", "--as", "wontfix"], "expected a failing entry"),
        (["missing.json", "--as", "wontfix"], "No such file"),
    ],
)
def test_a_bad_mark_changes_nothing(fusefuzz, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    write_entry(failing("neg"), "a.json")
    write_entry(Entry(chain("neg")), "passing.json")
    finished = fusefuzz("mark", "a.json", *options)
    assert finished.status == 2 and cause in finished.err and read_entry("a.json").mark is None


def results_in(path):
    return sorted("".join(child.tag for child in case) for case in ElementTree.parse(path).iter("testcase"))


def test_junit_has_a_failure_for_each_new_group_and_surprise(run, plant, fusefuzz, out, tmp_path):
    plant("slice:internal")
    assert run("--cases", 20, "--junit", tmp_path / "run.xml").status == 1
    assert results_in(tmp_path / "run.xml") == ["", "failure"]
    save_entry(replace(failing("neg"), signature="wrong \x1b<&\uffff"), out / "entries")
    save_entry(Entry(chain("abs"), FAULTY), out / "entries")
    assert fusefuzz("replay", out, "--device", "cpu", "--workers", 1, "--junit", tmp_path / "replay.xml").status == 1
    assert results_in(tmp_path / "replay.xml") == ["", "failure", "skipped"]


@pytest.mark.parametrize(
    ("faults", "options", "status"),
    [("", [], 0), ("neg:wrong", [], 1), ("neg:internal", [], 125), ("", ["--target", "gone"], 125), ("", ["--x"], 125)],
)
def test_bisect_exits_as_git_expects(fusefuzz, plant, tmp_path, faults, options, status):
    plant(faults)
    path = save_entry(failing("neg", origin={"pinned": True}, environment={"torch": "1.0"}), tmp_path)
    assert fusefuzz("replay", path, "--bisect", "--device", "cpu", "--workers", 1, *options).status == status


def test_a_known_failure_that_now_leaves_nothing_to_compile_passes(fusefuzz, tmp_path):
    known = replace(failing("set"), target="compile:eager")
    paths = [save_entry(known, tmp_path), save_entry(Entry(known.case, known.target), tmp_path)]
    rows = fusefuzz("replay", *paths, "--device", "cpu", "--workers", 1, "--json").json
    assert [row["outcome"] for row in rows] == ["pass", "skipped"]


def test_the_default_seeds_hold_no_known_failure_of_the_target():
    known = [entry.case for path in shipped_corpus().glob("inductor-*.json") if (entry := read_entry(path))]
    assert known and all(
        case in _seeds(None, "fuser") and case not in _seeds(None, "compile:inductor") for case in known
    )


def test_an_entry_signed_by_a_wrapper_follows_its_cause():
    details = "torch._dynamo.exc.TorchRuntimeError: RuntimeError when making fake tensor call\n"
    details += "  Explanation: call_function f(*(), **{}): got RuntimeError('rshift: Expected an integral dtype')"
    old = "exception: TorchRuntimeError: RuntimeError when making fake tensor call"
    entry = Entry(chain("neg"), "inductor", "failing", old, "exception", details=details)
    assert current_signature(entry) == "exception: RuntimeError: rshift: Expected an integral dtype"


def test_the_recipe_in_the_docs_is_red_on_the_first_night_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", "neg:wrong")
    shard, join, triage = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "nightly.md").read_text(), re.DOTALL)[:3]
    settings = (
        f"TARGET='{FAULTY} --device cpu --workers 1 --ops neg,abs --max-ops 3 --max-elements 8' SHARDS=2 TIME=1s\n"
    )
    for night, expected in (("first", " # exits with 1"), ("second", "")):
        for number in range(2):
            shell(f"set -e; SEED={len(night)} SHARD={number} {settings}{shard.rstrip()}{expected}\n", tmp_path)
        shell(f"set -e\n{join}", tmp_path)
        assert (tmp_path / "night" / "report.html").exists() and (tmp_path / "shard-1" / "junit.xml").exists()
        if expected:
            shell(
                f"set -e; ENTRY=$(ls night/entries/*.json | head -1) URL=https://example.invalid/1\n{triage}", tmp_path
            )
        shell("rm -r night shard-*", tmp_path)
    assert [read_entry(path).mark.state for path in find_entries(tmp_path / "known" / "entries")] == ["reported"]


def test_one_bug_met_in_both_languages_is_one_group():
    fusion = finding_in(read_entry(shipped_corpus() / "inductor-remainder-by-infinity.json"), "fusion")
    program = replace(
        fusion, signature="wrong-result: nan [backend] (remainder)", symptom="wrong-result: nan [backend]"
    )
    traced = replace(program, signature=program.signature.replace("backend", "Dynamo"))
    tried = replace(program, outlines=[replace(program.outlines[0], cures={"another op than remainder": True})])
    is_news = [[each.is_news for each in standings_of([own], [fusion])] for own in (program, tried, traced)]
    assert is_news == [[False], [False], [True]]
