from math import prod
from random import Random
from statistics import median

import pytest
from hypothesis import find, given, settings

from corpus.case import TensorRecipe
from fuzz.grammar import Limits
from fuzz.strategies import cases
from tests.grammar.checks import check_case

LIMITS = Limits(max_ops=12, max_elements=500)


@settings(max_examples=60)
@given(cases(max_ops=12, max_elements=500))
def test_the_strategy_gives_valid_cases(case):
    check_case(case, LIMITS)


def test_bad_limits_are_refused_at_once():
    with pytest.raises(ValueError, match="ops: expected the name of an op"):
        cases(ops={"nothing"})


def test_a_case_shrinks_to_little_more_than_its_cause():
    def pads(case):
        return any(node.op == "pad" for node in case.program.nodes)

    def largest(case):
        return max((prod(recipe.shape) for recipe in case.calls[0] if isinstance(recipe, TensorRecipe)), default=0)

    # One search can stop at a local minimum, and Hypothesis's draws change with whatever else has been imported.
    found = [find(cases(max_ops=20), pads, random=Random(seed)) for seed in range(9)]
    assert median(len(case.program.nodes) for case in found) <= 2
    assert median(map(largest, found)) <= 24
    assert sum(len(case.calls) == 1 and case.options is None for case in found) >= 6
