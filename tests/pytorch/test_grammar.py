"""The torch grammar: valid, repeatable, within its limits, and wide."""

from collections import Counter
from random import Random

import pytest
import torch
from hypothesis import given, settings

from corpus.pytorch.case import TorchCase
from corpus.pytorch.operators import OPERATORS
from corpus.pytorch.validity import check_case
from fuzz.languages import Mix, case_at
from fuzz.languages.pytorch import TORCH
from fuzz.languages.pytorch.evaluation import evaluate
from fuzz.languages.pytorch.features import TRAITS, features
from fuzz.languages.pytorch.grammar import generate, mutate
from fuzz.languages.pytorch.grammar.productions import ROWS
from fuzz.languages.pytorch.limits import TorchLimits
from fuzz.strategies import cases


@pytest.fixture(scope="module")
def drawn():
    return [generate(Random(seed)) for seed in range(600)]


def test_every_operator_has_a_row():
    assert ROWS.keys() == OPERATORS.keys()


def test_a_few_hundred_cases_reach_300_operators_and_every_trait(drawn):
    seen = Counter(feature for case in drawn for feature in features(case))
    assert len({name.rstrip("_") for name in seen if name.startswith("op:")}) >= 300
    assert not [trait for trait in TRAITS if not seen[trait]]
    assert min(seen[f"trait:{name}"] for name in ("gradients", "write-to-input", "write-through-view")) > 100


def test_a_case_is_a_function_of_its_seed(drawn):
    assert repr([generate(Random(seed)) for seed in range(20)]) == repr(drawn[:20])


def test_mutants_are_valid_and_new(drawn):
    pairs = [(case, mutate(Random(0), case, TorchLimits())) for case in drawn[:60]]
    mutants = [mutant for case, mutant in pairs if mutant and mutant.program != case.program]
    assert len(mutants) > 45
    for mutant in mutants:
        check_case(mutant)
        evaluate(mutant)


def test_limits_hold():
    limits = TorchLimits(
        ops=["add", "add_", "getitem", "sum"], dtypes=["Half"], min_ops=2, max_ops=4, max_elements=20, gradients=False
    )
    for seed in range(30):
        case = generate(Random(seed), limits)
        assert 2 <= len(case.program.nodes) <= 4 and {node.op for node in case.program.nodes} <= limits.ops
        tensors = [each for values in evaluate(case) for each in values.values() if torch.is_tensor(each)]
        assert all(each.dtype is torch.half and each.numel() <= 20 and not each.requires_grad for each in tensors)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"ops": ["sofmax"]}, "did you mean 'softmax'"),
        ({"dtypes": ["ComplexFloat"]}, "dtypes:"),
        ({"min_ops": 99}, "min_ops"),
    ],
)
def test_impossible_limits_are_named(keywords, words):
    with pytest.raises(ValueError, match=words):
        TorchLimits(**keywords)


def test_settings_are_fixed_or_varied():
    limits = TorchLimits(max_ops=1, config={"threads": 2}, varied=[({"dynamic": True, "threads": 4}, 0.5)])
    found = {generate(Random(seed), limits).settings for seed in range(20)}
    assert found == {(("threads", 2),), (("dynamic", True), ("threads", 2))}


def test_languages_take_turns_and_leave_the_fusions_as_they_were():
    mix = Mix(fusion=None, torch=TORCH.limits())
    assert isinstance(case_at(5, 1, mix), TorchCase) and repr(case_at(5, 2, mix)) == repr(case_at(5, 2))


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(cases(language="torch", max_ops=3))
def test_the_hypothesis_strategy(case):
    assert len(case.program.nodes) <= 3 and len(evaluate(case)) == len(case.calls)
