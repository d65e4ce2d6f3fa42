"""A table that must cover every op does."""

from dataclasses import replace
from random import Random

import pytest

from corpus.export.torch_code import PRINTERS, torch_function
from corpus.importer.indices import index_ranges
from fuser import FusionDefinition
from fuser.codegen.expressions import OWN_SPELLINGS, SPELLINGS
from fuser.ir import OPS, Axis, DataType, Family, Kind, Takes, TensorType, verify
from fuser.lower.decompose import Decomposer
from fuser.lower.opcodes import Own
from fuzz.languages.fusion.features import features
from fuzz.languages.fusion.grammar import Limits, generate, ranges
from fuzz.languages.fusion.grammar.productions import PRODUCTIONS
from oracles import movement
from oracles.composites import COMPOSITES
from oracles.interpreter import Interpreter
from oracles.table import ON_COMPLEX, POINTWISE

ROWS = {name: op.pointwise for name, op in OPS.items() if op.pointwise}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_an_op_is_spelled_for_each_of_its_kinds_or_else_decomposed(op):
    if op.pointwise:
        assert all(SPELLINGS[op.name][kind] for kind in op.pointwise.kinds)
    else:
        assert op.name not in SPELLINGS and callable(getattr(Decomposer, f"_{op.name}"))


def test_nothing_else_is_spelled():
    assert SPELLINGS.keys() <= OPS.keys() and OWN_SPELLINGS.keys() == set(Own)


def test_the_oracle_knows_each_op_once():
    methods = {name.removeprefix("_op_") for name in dir(Interpreter) if name.startswith("_op_")}
    assert sorted([*POINTWISE, *movement.VIEWS, *COMPOSITES, *methods]) == sorted(OPS)


def test_the_oracle_bounds_a_pointwise_op_for_each_of_its_kinds():
    assert POINTWISE.keys() == ROWS.keys()
    assert ON_COMPLEX.keys() == {name for name, row in ROWS.items() if Kind.COMPLEX in row.kinds}
    assert [name for name, row in ROWS.items() if Kind.FLOAT in row.kinds and not POINTWISE[name].on_floats] == []


def test_each_op_that_is_not_pointwise_has_a_printer():
    others = {name for name, op in OPS.items() if op.family is not Family.POINTWISE}
    assert PRINTERS.keys() == others - {"cast", "set", "size"}  # which may give scalars, and `Printer` prints itself


def test_each_op_has_a_production():
    assert {production.op for production in PRODUCTIONS} - {None} == OPS.keys() - {"size"}


@pytest.mark.parametrize("name", [name for name in OPS if name != "size"])
def test_an_op_is_generated_counted_and_printed(name):
    case = generate(Random(0), Limits(ops={name}, max_ops=1, max_elements=16))
    assert f"op:{name}" in features(case)
    assert compile(torch_function(case, "fusion"), name, "exec")


@pytest.mark.parametrize("family", [Family.PAD, Family.SCAN, Family.REDUCTION, Family.MATMUL], ids=str)
def test_an_op_that_computes_gets_no_range_by_default(family):
    found = TensorType(DataType.Float, (Axis(2),))
    with pytest.raises(NotImplementedError, match="novel: the grammar has no rule"):
        ranges.estimate(replace(OPS["sum"], name="novel", family=family), [ranges.Range(0, 1), 0], [2], [found])


@pytest.mark.parametrize(("name", "traced"), [("cat", True), ("matmul", False)])
def test_index_bounds_are_traced_only_through_ops_that_move_elements(name, traced):
    with FusionDefinition() as fd:
        table, source = fd.define_tensor([5, 2]), fd.define_tensor([2, 2])
        made = fd.ops.cat([source, source]) if name == "cat" else fd.ops.matmul(source, source)
        fd.add_output(fd.ops.gather(table, fd.ops.cast(made, DataType.Int), dim=0))
    assert index_ranges(fd.program, verify(fd.program))[fd.program.inputs[1].value] == (0, 4, "gather", traced)


def test_each_integer_parameter_says_what_it_counts():
    counting = (Takes.INT, Takes.INTS, Takes.BOOLS, Takes.EXTENTS)
    assert not [
        (op.name, each.name) for op in OPS.values() for each in op.params if each.takes in counting and not each.counts
    ]
