"""The findings that ship are others' bugs, which come and go with their versions."""

from dataclasses import replace
from pathlib import Path

import pytest

from corpus.case import Case
from corpus.entry import Entry
from corpus.store import find_entries, read_entry, shipped_corpus
from fuzz.replay import replay_on
from fuzz.workers.pool import Pool
from tests.targets.helpers import case_of

FINDINGS = {
    path.name: entry for path in find_entries(shipped_corpus()) if (entry := read_entry(path)).status == "failing"
}


@pytest.fixture(scope="module")
def pool():
    with Pool("fuser", "cpu", 1) as pool:
        yield pool


def test_a_pinned_failure_that_passes_is_news_only_in_its_own_environment(pool):
    case = case_of(lambda ops, x: ops.neg(x))
    here = Entry(case, status="failing", signature="crash", origin={"pinned": True}, environment=pool.environment)
    elsewhere = replace(here, environment={**pool.environment, "torch": "1.0"})
    results = dict(replay_on(pool, [here, elsewhere, replace(elsewhere, origin={})]))
    assert [results[at].surprise is not None for at in range(3)] == [True, False, True]
    assert results[1].outcome.passed
    assert results[1].elsewhere == f"recorded with torch 1.0, and this is {pool.environment['torch']}"


def test_each_shipped_finding_is_pinned_and_listed():
    page = (Path(__file__).parents[2] / "docs" / "findings.md").read_text(encoding="utf-8")
    assert FINDINGS and all(f"/{name})" in page and entry.origin["pinned"] for name, entry in FINDINGS.items())


def test_shipped_findings_pass_on_the_fuser(pool):
    """A sample. `fusefuzz replay --target fuser` runs them all."""
    fusions = [entry for entry in FINDINGS.values() if isinstance(entry.case, Case) and entry.kind != "slow"]
    assert all(result.outcome.passed for _, result in replay_on(pool, fusions[::8]))


def test_shipped_torch_programs_recur():
    entries = [entry for entry in FINDINGS.values() if entry.target == "compile:aot_eager"]
    with Pool("compile:aot_eager", "cpu", 1) as pool:
        assert entries and [result.surprise for _, result in replay_on(pool, entries)] == [None] * len(entries)


WORKED_ROUND = """add-loses-alpha aliased-inputs-at-an-offset aliased-inputs-beside-gradients dropout-copies
    dtype-view-of-view split-of-dtype-view transposed-dtype-view view-of-written-offset-input write-through-expand
    write-through-unfold write-through-expand-of-bools write-to-row-of-expanded-input"""


def test_the_backend_works_round_faults_of_torchs_tracing():
    names = WORKED_ROUND.split()
    with Pool("fuser-backend", "cpu", 1) as pool:
        outcomes = pool.run(FINDINGS[f"{name}.json"].case for name in names)
    assert [name for name, outcome in zip(names, outcomes, strict=True) if not outcome.passed] == []


def test_shipped_findings_recur_on_inductor():
    """One wrong result and one compile error. In another environment they may pass."""
    entries = [FINDINGS[f"inductor-{name}.json"] for name in ("copy-of-own-transpose", "pad-of-bool-triu")]
    with Pool("inductor", "cpu", 1) as pool:
        for _, result in replay_on(pool, entries):
            assert result.surprise is None
            assert result.as_recorded or result.elsewhere
