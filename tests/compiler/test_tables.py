"""A table that must cover every op does."""

import pytest

from fuser.codegen.expressions import OWN_SPELLINGS, SPELLINGS
from fuser.ir import OPS
from fuser.lower.decompose import Decomposer
from fuser.lower.opcodes import Own


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_an_op_is_spelled_for_each_of_its_kinds_or_else_decomposed(op):
    if op.pointwise:
        assert all(SPELLINGS[op.name][kind] for kind in op.pointwise.kinds)
    else:
        assert op.name not in SPELLINGS and callable(getattr(Decomposer, f"_{op.name}"))


def test_nothing_else_is_spelled():
    assert SPELLINGS.keys() <= OPS.keys() and OWN_SPELLINGS.keys() == set(Own)
