"""Bugs that keep coming back: matching them, taking them as known, and steering away from them."""

import json
from random import Random

import pytest

from corpus.case import Case, TensorRecipe
from corpus.entry import Entry
from corpus.layouts import dense_strides
from corpus.store import find_entries, save_entry
from fuser import DataType, FusionDefinition
from fuser.ir.layout import row_major
from fuzz.campaign import findings, ledger
from fuzz.campaign.avoidance import Rule, Sample, learn
from fuzz.languages import kin, op_names, outline_of
from fuzz.languages.fusion.shrinking.sampling import constant
from fuzz.minimize import Minimizer
from fuzz.minimize.patterns import pattern_of, without
from fuzz.workers.worker import DISK_FULL
from tests.campaign.helpers import FAULTY, chain


def outline(*ops):
    return outline_of(chain(*ops))


def contains(whole, part):
    return whole.contains(part, kin())


def test_containing_follows_the_flow_of_data():
    whole = outline("exp", "neg", "abs", "neg")
    assert contains(whole, outline("exp", "abs")) and contains(whole, outline("neg", "neg"))
    assert not contains(whole, outline("abs", "exp")) and not contains(whole, outline("abs", "abs"))


def test_a_pattern_is_cut_out_wherever_it_is():
    pattern = pattern_of(chain("exp", "neg"), None)
    rest = without(chain("exp", "neg", "neg", "exp", "abs", "neg"), pattern)[0]
    assert op_names(rest) == ["exp", "neg", "exp", "abs"]


def test_a_condition_of_the_minimal_case_must_hold_too():
    empty = outline_of(chain("neg", size=0))
    assert contains(empty, outline("neg")) and not contains(outline("abs", "neg"), empty)


def summed(dtype=DataType.Float, shape=(4,), beside=DataType.Float):
    """The outline of a sum, beside an op on another input."""
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.define_tensor(shape=list(shape), contiguity=True, dtype=dtype)))
        fd.add_output(fd.ops.set(fd.define_tensor(shape=list(shape), contiguity=True, dtype=beside)))
    strides = dense_strides(shape, row_major(len(shape)))
    call = (TensorRecipe(dtype=each, shape=shape, strides=strides, values=constant(1)) for each in (dtype, beside))
    return outline_of(Case(fd.program, (tuple(call),)))


def test_an_op_must_meet_the_dtype_and_the_rank_that_minimizing_left():
    assert not contains(summed(), summed(DataType.ComplexFloat))
    assert not contains(summed(beside=DataType.Bool), summed(DataType.Bool))
    assert contains(summed(DataType.Int32), summed(DataType.Int))
    assert contains(summed(shape=(2, 2, 2)), summed(shape=(2, 2))) and not contains(summed(), summed(shape=(2, 2)))


def test_a_cast_must_give_the_dtype_that_minimizing_left():
    def cast_to(dtype):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.cast(fd.define_tensor(shape=[-1], contiguity=True, dtype=DataType.Float), dtype))
        return outline_of(Case(fd.program, chain().calls))

    for dtype in (DataType.Bool, DataType.Float8_e5m2, DataType.ComplexFloat):
        assert not contains(cast_to(DataType.Half), cast_to(dtype))


def test_an_op_stands_for_its_kin_once_others_have_failed_in_its_place():
    pattern = pattern_of(chain("exp", "sum"), {"another op than exp": False, "another op than sum": True})
    assert contains(outline("abs", "sum"), pattern)
    assert not contains(outline("sum", "abs"), pattern) and not contains(outline("exp", "max"), pattern)
    assert not contains(outline("abs", "sum"), pattern_of(chain("exp", "sum"), None))


def test_a_bug_with_a_narrow_constant_is_not_presumed_of_every_use_of_its_op():
    def minus(dtype):
        with FusionDefinition() as fd:
            tensor = fd.define_tensor(shape=[-1], contiguity=True, dtype=DataType.Float)
            fd.add_output(fd.ops.sub(tensor, fd.define_scalar(1.3, dtype=dtype)))
        return outline_of(Case(fd.program, chain().calls))

    assert contains(minus(DataType.BFloat16), minus(DataType.Half))
    assert not contains(minus(DataType.Double), minus(DataType.Half))


def test_known_findings_are_counted_and_only_news_fails(run, plant, fusefuzz, tmp_path, out):
    plant("pad:wrong,slice:internal")
    last_night = run("--cases", 40, "--out", tmp_path / "last night", "--json").json

    quiet = run("--cases", 40, "--known", tmp_path / "last night" / "entries", "--json")
    assert (quiet.status, quiet.json["findings"]) == (0, [])
    assert "No new findings" in quiet.err and not find_entries(out / "entries")
    assert {(each["signature"], each["hits"], each["entry"]) for each in quiet.json["known"]} == {
        (each["signature"], each["hits"], each["entry"]) for each in last_night["findings"]
    }

    plant("pad:wrong,slice:internal,sum:wrong")
    loud = fusefuzz("run", "--out", out, "--cases", 150, "--device", "cpu", "--json")  # it remembers --known
    assert (loud.status, [each["signature"] for each in loud.json["findings"]]) == (
        1,
        ["wrong-result: shape (reduction)"],
    )
    assert sum(each["hits"] for each in loud.json["known"]) > sum(each["hits"] for each in quiet.json["known"])

    kept = find_entries(out / "entries")
    assert run("--cases", 5, "--known", out, "--known", tmp_path / "last night").status == 0
    assert find_entries(out / "entries") == kept


def test_a_failure_that_stays_large_is_not_cut_down_an_op_at_a_time(run, plant, tmp_path, monkeypatch, out):
    def at_once(*arguments, **keywords):
        return Minimizer(*arguments, **keywords | {"max_attempts": 1})

    plant("*:wrong")
    monkeypatch.setattr(findings, "Minimizer", at_once)
    monkeypatch.setattr(findings, "without", lambda *_: pytest.fail("it was cut"))
    save_entry(Entry(chain(*["exp"] * 9), FAULTY, "failing", "wrong-result: shape", "wrong-result"), tmp_path / "known")
    finished = run("--cases", 3, "--min-ops", 8, "--workers", 1, "--known", tmp_path / "known", "--json")
    assert [(each["signature"], each["hits"]) for each in finished.json["findings"]] == [("wrong-result: shape #2", 3)]


def test_known_findings_of_another_target_hide_nothing(run, plant, tmp_path):
    plant("neg:wrong")
    known = Entry(chain("neg"), "nvfuser", "failing", "wrong-result: shape (neg)", "wrong-result")
    save_entry(known, tmp_path / "known")
    finished = run("--cases", 3, "--ops", "neg", "--known", tmp_path / "known", "--no-minimize")
    assert finished.status == 1 and "they are for nvfuser" in finished.err


def test_known_may_be_empty_but_not_missing(run, tmp_path, out):
    assert "no such file or folder" in run("--cases", 1, "--known", tmp_path / "known").err and not out.exists()
    (tmp_path / "known").mkdir()
    assert run("--cases", 1, "--known", tmp_path / "known").status == 0


def test_generation_steers_away_from_a_common_bug(run, plant, out, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_FIRST_EPOCH_CASES", 24)
    plant("neg:internal")
    arguments = ["--ops", "neg,abs", "--max-ops", 1, "--max-elements", 16, "--workers", 1, "--no-minimize", "--json"]
    [early] = run("--cases", 48, *arguments).json["findings"]
    [late] = run("--cases", 48, *arguments).json["findings"]
    assert early["hits"] > 12 and late["hits"] - early["hits"] < early["hits"] / 2
    rule = json.loads((out / "steering" / "3-avoid.json").read_text())[0]
    assert rule["features"] == ["op:neg"]
    [at_once] = run("--cases", 96, "--out", tmp_path / "at once", *arguments).json["findings"]
    assert at_once["hits"] == late["hits"]


def samples(symptom_of, number=600):
    rng = Random(0)
    drawn = ([letter for letter in "abcdefgh" if rng.random() < 0.3] for _ in range(number))
    return [Sample(index, features, symptom_of(set(features), rng)) for index, features in enumerate(drawn)]


def test_two_bugs_with_one_symptom_get_a_rule_each_and_noise_gets_none():
    def symptom_of(features, rng):
        return "wrong" if features >= set("ab") or features >= set("cd") else "flaky" if rng.random() < 0.05 else None

    assert sorted((rule.symptom, sorted(rule.features)) for rule in learn(samples(symptom_of), [])) == [
        ("wrong", ["a", "b"]),
        ("wrong", ["c", "d"]),
    ]


@pytest.mark.parametrize(("features", "kept"), [(["z"], True), (["a"], False)])
def test_a_rule_lasts_until_its_cases_pass(features, kept):
    rule = Rule("wrong", features, 0.9)
    assert learn(samples(lambda *_: None), [rule]) == [rule] * kept


def test_the_timeline_of_a_week_is_short_and_even():
    week = ledger.Ledger(settings=ledger.Settings(seed=1))
    for seconds in range(0, 7 * 86400, 7):
        week.tally.seconds = seconds
        week.mark_time()
    times = [moment.seconds for moment in week.timeline]
    assert 150 < len(times) < 400 and max(b - a for a, b in zip([0, *times], times, strict=False)) < times[-1] / 50


def test_reasons_to_skip_that_never_repeat_are_counted_together_but_a_full_disk_is_not():
    tally = ledger.Tally()
    for index, reason in enumerate([*map("no kernel for {}".format, range(1000)), "no kernel for 0", DISK_FULL]):
        tally.add(ledger.Record(index=index, skipped=reason))
    assert len(tally.skipped) == 102 and sum(tally.skipped.values()) == 1002
    assert (tally.skipped["no kernel for 0"], tally.skipped[DISK_FULL]) == (2, 1)
