import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from fuser.ir import DTYPES, OPS, DataType, Program
from fuzz.grammar import Limits, case_at, generate
from fuzz.languages.dice import Dice
from fuzz.languages.fusion.features import FAMILIES, TRIGGERS, features
from fuzz.languages.fusion.grammar.builder import Builder
from fuzz.languages.fusion.grammar.productions import PRODUCTIONS
from fuzz.languages.fusion.grammar.style import draw_style
from fuzz.steering import Steering
from tests.benchmarks.reach import near_copies
from tests.grammar.checks import check_case

HUGE = Limits(huge=True)


@pytest.fixture(scope="module")
def sample():
    return [case_at(0, index, HUGE) for index in range(600)]


def test_every_call_of_every_case_is_valid(sample):
    for case in sample:
        check_case(case, HUGE)


def test_every_family_trigger_form_rank_and_dtype_occurs(sample):
    seen = Counter(feature for case in sample for feature in features(case))
    forms = """clamped-slice computed-size inferred-size keepdim manual-normalization manual-padding negative-dim
    output-is-input output-stride-order output-twice pad-value reduce-all reduce-dtype scalar-op squeeze-expanded
    strided-slice"""
    wanted = [
        *FAMILIES,
        *TRIGGERS,
        *(f"form:{name}" for name in forms.split()),
        *(f"rank:{rank}" for rank in range(9)),
        *(f"dtype:{dtype.name}" for dtype in DTYPES),
        "op:size",
    ]
    assert [feature for feature in wanted if seen[feature] < 3] == []
    assert seen["form:dead-code"] < 0.03 * len(sample)
    assert 0.4 < sum(case.options is not None for case in sample) / len(sample) < 0.6


def test_other_shapes_pass_through_reshapes_slices_and_cats(sample):
    sample = [*sample, *(case_at(0, index, HUGE) for index in range(600, 1200))]  # they are too rare to count in fewer
    reshaped = [features(case) for case in sample if "input:call-other-shapes" in features(case)]
    assert len(reshaped) > len(sample) / 4
    assert sum({"op:reshape", "op:slice", "op:cat"} <= found for found in reshaped) >= len(sample) / 60


def test_near_copies_are_rare_and_would_be_noticed(sample):
    assert near_copies(sample[:300]) <= 15
    assert near_copies([sample[0], replace(sample[0], options=None, calls=())]) == 1


@pytest.mark.parametrize("name", [name for name in OPS if name != "size"])
def test_each_row_of_the_op_table_is_generated_alone(name):
    limits = Limits(ops={name}, max_ops=3, max_elements=64)
    for seed in range(3):
        check_case(generate(Random(seed), limits), limits)


def test_no_production_is_dead():
    def applies(production, seed):
        builder = Builder(Limits(), draw_style(Random(seed), Limits(), Steering()), Steering(), Dice(seed))
        return builder.attempt(production.build) is not None

    assert [each.feature for each in PRODUCTIONS if not any(applies(each, seed) for seed in range(60))] == []


def test_random_limits_are_kept():
    rng, kept = Random(0), 0
    for _ in range(150):
        most = rng.choice((1, 2, 5, 12))
        try:
            limits = Limits(
                ops=rng.sample(list(OPS), rng.choice((2, 8, 40, len(OPS)))),
                dtypes=rng.sample(DTYPES, rng.choice((1, 1, 2, 4))),
                min_ops=rng.choice((1, most)),
                max_ops=most,
                max_elements=rng.choice((1, 2, 7, 100, 40000)),
                options=False,
            )
        except ValueError:
            continue
        check_case(generate(rng, limits), limits)
        kept += 1
    assert kept > 100


def test_programs_reach_the_longest_length():
    limits = Limits(min_ops=100)
    check_case(generate(Random(0), limits), limits)


def test_cases_depend_on_their_arguments_alone():
    script = (
        "import hashlib; from fuzz.grammar import *; from fuzz.steering import Steering\n"
        "from fuzz.languages.fusion.features import features\n"
        "seeds = [case_at(1, 0), case_at(1, 1)]\n"
        "steering = Steering.from_counts({name: len(name) for name in features(seeds[0])})\n"
        "cases = [case_at(2, index, Limits(), steering, seeds) for index in range(80)]\n"
        "print(hashlib.sha256(repr(cases).encode()).hexdigest())"
    )
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, cwd=Path(__file__).parents[2]
        )
        for seed in ("1", "2")
    }
    assert len(digests) == 1
    assert case_at(2, 5) == case_at(2, 5) != case_at(3, 5)
    assert isinstance(case_at(-1, 10**20).program, Program)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ops": ["padd"]}, "got 'padd' .did you mean 'pad'"),
        ({"ops": "pad"}, "ops: expected a collection"),
        ({"ops": []}, "ops: expected a collection of at least one"),
        ({"dtypes": ["float128"]}, "dtypes: expected one of Bool, .* got 'float128'"),
        ({"dtypes": [DataType.UInt64]}, "dtypes: expected one of"),
        ({"max_ops": 0}, "max_ops: expected a positive integer"),
        ({"max_elements": 1.5}, "max_elements: expected a positive integer"),
        ({"min_ops": 5, "max_ops": 4}, "max_ops: expected at least min_ops"),
        ({"huge": 1}, "huge: expected True or False"),
        ({"ops": ["size"]}, "no program can be built"),
        ({"ops": ["gather", "lt"], "dtypes": ["Float"]}, "no program can be built"),
        ({"ops": ["add"], "dtypes": ["Half"]}, "16-bit arithmetic gives Float"),
    ],
)
def test_bad_limits_name_the_cause(fields, message):
    with pytest.raises(ValueError, match=message):
        Limits(**fields)


def test_limits_take_dtypes_by_name():
    assert Limits(dtypes=["half", "float32", "Int"]) == Limits(dtypes={DataType.Half, DataType.Float, DataType.Int})


def test_a_refused_op_is_never_generated():
    def refuses(node, types):
        return "no half sums" if node.op == "sum" and types[node.args[0]].dtype is DataType.Half else None

    limits = Limits(ops={"sum", "cast"}, dtypes={"Half", "Float"}, refuses=refuses)
    found = {feature for index in range(20) for feature in features(case_at(0, index, limits))}
    assert {"typed:sum:Float", "typed:cast:Half"} <= found and "typed:sum:Half" not in found
