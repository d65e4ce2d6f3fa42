from random import Random

import pytest

from fuzz.grammar import Limits, case_at
from fuzz.languages.fusion.features import features
from fuzz.languages.fusion.features.optional import OPTIONAL
from fuzz.languages.fusion.mutation import mutate
from tests.grammar.checks import check_case
from tests.targets.helpers import case_of

SMALL = {"max_ops": 8, "max_elements": 256}


@pytest.fixture(scope="module")
def cases():
    return [(case := case_at(1, index, Limits(**SMALL)), features(case)) for index in range(200)]


@pytest.mark.parametrize(
    "left_out", [*({name} for name in OPTIONAL), set(OPTIONAL)], ids=lambda names: " ".join(sorted(names))
)
def test_cases_and_mutants_do_without_what_is_left_out(cases, left_out):
    limits = Limits(features=OPTIONAL.keys() - left_out, **SMALL)
    outside = [case for case, found in cases if found & left_out]
    assert outside and [case for case, _ in cases if limits.excludes(case)] == outside
    mutants = list(filter(None, (mutate(Random(index), outside[index % len(outside)], limits) for index in range(12))))
    assert len(mutants) >= 6
    for case in (*mutants, *(case_at(2, index, limits) for index in range(20))):
        assert not features(case) & left_out
        check_case(case, limits)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        (Limits(max_ops=1, max_elements=1), None),
        (Limits(ops={"gt"}), "neg"),
        (Limits(dtypes={"Float"}), "Bool"),
        (Limits(features=()), "axes declared -1"),
        (
            Limits(refuses=lambda node, types: "four rows" if types[node.operands[0]].shape[0] == 4 else None),
            "four rows",
        ),
    ],
)
def test_what_is_excluded_is_named(limits, reason):
    assert limits.excludes(case_of(lambda ops, x: ops.gt(ops.neg(x), 0.0))) == reason


@pytest.mark.parametrize("names", [{"permuted"}, "input:permuted", None])
def test_an_unknown_feature_is_refused(names):
    with pytest.raises(ValueError, match="features: expected a collection of any of input:symbolic"):
        Limits(features=names)
