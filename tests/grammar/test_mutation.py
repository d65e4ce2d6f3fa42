from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from corpus.importer import import_report
from fuser.ir import Node, Value
from fuzz.grammar import Limits, case_at
from fuzz.languages.fusion.mutation import mutate
from tests.grammar.checks import check_case


def shared_ops(original, mutant):
    before, after = (Counter(node.op for node in case.program.nodes) for case in (original, mutant))
    return (before & after).total() / before.total()


@pytest.mark.parametrize(
    "limits",
    [
        Limits(),
        Limits(min_ops=4, max_ops=6, max_elements=50, options=False),
        Limits(ops={"add", "mul", "slice", "pad", "reshape", "sum", "gather", "cat"}, dtypes={"Double", "Int32"}),
    ],
)
def test_mutants_and_their_mutants_are_valid_and_keep_the_limits(limits):
    made = 0
    for index in range(100):
        case = case_at(1, index, Limits(huge=True))
        for generation in range(2):
            mutant = mutate(Random(2 * index + generation), case, limits)
            if mutant is not None:
                check_case(mutant, limits)
                assert mutant != case
                case, made = mutant, made + 1
    assert made > 140


def test_real_models_shrink_to_fit_and_keep_their_ops(reports):
    limits = Limits(max_elements=2**15)
    seeds = [each.entry.case for path in sorted(reports.iterdir()) for each in import_report(path.read_bytes())]
    assert len(seeds) >= 5
    for case in seeds:
        mutants = [mutate(Random(seed), case, limits) for seed in range(6)]
        for mutant in mutants:
            check_case(mutant, limits)
        assert sum(shared_ops(case, mutant) for mutant in mutants) / len(mutants) > 0.8


def test_an_invalid_case_has_no_mutant():
    case = case_at(0, 0)
    broken = replace(case.program, nodes=(Node("neg", (Value(999),), (Value(1000),)),))
    for invalid in (replace(case, program=broken), replace(case, calls=()), replace(case, calls=((None,),))):
        assert mutate(Random(0), invalid, Limits()) is None


def test_a_campaign_mutates_its_seeds_some_of_the_time():
    seeds = [case_at(9, 0, Limits(min_ops=10, max_ops=10))]
    mutants = [case for index in range(100) if (case := case_at(0, index, seeds=seeds)) != case_at(0, index)]
    assert 3 <= len(mutants) <= 20
    assert min(shared_ops(seeds[0], mutant) for mutant in mutants) >= 0.5
