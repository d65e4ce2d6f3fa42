"""Each family of ops has rules that let its sizes shrink."""

from math import prod
from random import Random

import pytest

from fuser.ir import TensorType
from fuzz.grammar import Limits, generate
from tests.minimize.faults import call_types, ops, shrink, when

NAMES = "triu embedding_fwd welford cumsum scatter index_put_accumulate uniform matmul linear sdpfa_fwd sdpfa_bwd topk"


@pytest.mark.parametrize("name", NAMES.split())
def test_a_failure_that_needs_only_the_op_keeps_one_element(name):
    case = generate(Random(1), Limits(ops={name}, max_ops=1, max_elements=2000))
    least = shrink(case, when(lambda case: name in ops(case)), max_attempts=150).case
    before, after = (
        max(prod(found.shape) for found in call_types(each, 0).values() if isinstance(found, TensorType))
        for each in (case, least)
    )
    assert before > after == 1
