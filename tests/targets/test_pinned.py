"""The findings that ship are others' bugs, which come and go with their versions."""

from dataclasses import replace

import pytest

from corpus.entry import Entry
from fuzz.pool import Pool
from fuzz.replay import replay_on
from tests.targets.helpers import case_of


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
    assert results[1].outcome.skipped == f"recorded with torch 1.0; with {pool.environment['torch']} it passes"
