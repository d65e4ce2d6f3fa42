from dataclasses import replace

import pytest

from corpus.case import Case, SameAs, TensorRecipe, Values
from fuser import DataType, FusionDefinition, Options
from fuzz.languages.fusion.features import FAMILIES, features


def recipe(shape=(4, 6), strides=(6, 1), dtype=DataType.Float, offset=0):
    return TensorRecipe(dtype=dtype, shape=shape, strides=strides, offset=offset, values=Values(kind="normal"))


def case_of(build, shape=(4, 6), calls=None):
    """`build(fd, ops, x)` gives the output, for one input."""
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape=list(shape), contiguity=False)
        fd.add_output(build(fd, fd.ops, x))
    return Case(fd.program, calls or ((recipe(),),))


def rows(ops, x, start=0):
    return ops.slice(x, [start, 0], [start + 2, 6])


def expanded(ops, x):
    return ops.broadcast_in_dim(x, [3, 4, 6], [1, 2])


def unit(ops, x):
    return ops.broadcast(x, [True, False, False])


def picks(ops, x):
    return ops.index_select(x, ops.iota(2), 1)


def fork(fd, ops, x, second):
    shared = unit(ops, x)
    fd.add_output(ops.expand(shared, [2, 4, 6]))
    return ops.expand(shared, [second, 4, 6])


def returned(fd, tensor, alias=None):
    fd.add_output(tensor, alias)
    return tensor


# For each family, a graph that is of it and a similar one that is not.
GRAPHS = {
    "scalar-io": (lambda fd, ops, x: ops.sum(x), lambda fd, ops, x: ops.sum(x, [0])),
    "norm-diamond": (
        lambda fd, ops, x: ops.sub(x, ops.max(ops.neg(x), [1], True)),
        lambda fd, ops, x: ops.sub(ops.sum(x, [1]), ops.max(x, [1])),
    ),
    "empty-extent": (lambda fd, ops, x: rows(ops, x, 4), lambda fd, ops, x: rows(ops, x, 3)),
    "reshape-permute": (
        lambda fd, ops, x: ops.reshape(ops.neg(ops.permute(x, [1, 0])), [24]),
        lambda fd, ops, x: ops.add(ops.permute(x, [1, 0]), ops.reshape(x, [6, 4])),
    ),
    "reshape-reduce": (lambda fd, ops, x: ops.sum(ops.reshape(x, [24])), lambda fd, ops, x: ops.sum(x)),
    "cast-chain": (lambda fd, ops, x: ops.cast(x, DataType.Half), lambda fd, ops, x: ops.cast(x, DataType.Double)),
    "reshape-resize": (lambda fd, ops, x: ops.reshape(rows(ops, x), [12]), lambda fd, ops, x: ops.reshape(x, [24])),
    "live-output": (lambda fd, ops, x: ops.abs(returned(fd, ops.neg(x))), lambda fd, ops, x: ops.abs(ops.neg(x))),
    "slice-fork": (lambda fd, ops, x: ops.cat([rows(ops, x), x]), lambda fd, ops, x: ops.cat([rows(ops, x)] * 2)),
    "factory-source": (lambda fd, ops, x: picks(ops, x), lambda fd, ops, x: ops.neg(x)),
    "unit-axis-chain": (lambda fd, ops, x: ops.sum(unit(ops, x), [1]), lambda fd, ops, x: unit(ops, ops.neg(x))),
    "inplace-update": (lambda fd, ops, x: returned(fd, ops.neg(x), x), lambda fd, ops, x: returned(fd, ops.neg(x))),
    "reduce-unit-axis": (
        lambda fd, ops, x: ops.sum(expanded(ops, x), [0]),
        lambda fd, ops, x: ops.sum(expanded(ops, x), [1]),
    ),
    "slice-rejoin": (
        lambda fd, ops, x: ops.add(rows(ops, x), rows(ops, x, 1)),
        lambda fd, ops, x: ops.add(*[rows(ops, x)] * 2),
    ),
    "multi-reduce": (
        lambda fd, ops, x: ops.add(ops.sum(x, [1], True), ops.sum(x, [0])),
        lambda fd, ops, x: ops.add(ops.sum(x, [1]), ops.max(x, [-1])),
    ),
    "gather-computed": (lambda fd, ops, x: picks(ops, x), lambda fd, ops, x: ops.neg(x)),
    "expand-reshape": (
        lambda fd, ops, x: ops.reshape(expanded(ops, x), [12, 6]),
        lambda fd, ops, x: ops.reshape(expanded(ops, x), [3, 24]),
    ),
    "bcast-fork": (lambda fd, ops, x: fork(fd, ops, x, 3), lambda fd, ops, x: fork(fd, ops, x, 2)),
    "slice-computed": (lambda fd, ops, x: rows(ops, ops.neg(x)), lambda fd, ops, x: ops.neg(rows(ops, x))),
    "pad-unit-axis": (
        lambda fd, ops, x: ops.pad(unit(ops, x), [0, 0, 0, 0, 1, 0]),
        lambda fd, ops, x: ops.pad(unit(ops, x), [1, 0, 0, 0, 0, 0]),
    ),
    "gather-unit-axis": (lambda fd, ops, x: picks(ops, unit(ops, x)), lambda fd, ops, x: picks(ops, x)),
    "pad-negative": (lambda fd, ops, x: ops.pad(x, [1, -1]), lambda fd, ops, x: ops.pad(x, [1, 0])),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_told_from_a_near_miss(family):
    hit, miss = GRAPHS[family.removeprefix("family:")]
    assert family in features(case_of(hit))
    assert family not in features(case_of(miss))


@pytest.mark.parametrize(
    ("recipes", "added"),
    [
        ([recipe(strides=(1, 4))], {"permuted", "vectorizable"}),
        ([recipe(strides=(7, 1))], {"gapped"}),
        ([recipe(strides=(0, 1))], {"expanded"}),
        ([recipe(strides=(2, 1))], {"overlapping"}),
        ([recipe(offset=3)], {"offset"}),
        ([recipe(strides=(2**30, 1))], {"gapped", "past-2^31"}),
        ([recipe(shape=(33, 6))], {"extent-above-warp"}),
        ([recipe(shape=(0, 6))], {"extent-0"}),
        ([recipe(shape=(1, 6))], {"extent-1", "symbolic-extent-1"}),
        ([recipe(shape=(13, 6))], {"extent-prime"}),
        ([recipe(), recipe(shape=(6, 6))], {"call-other-shapes"}),
        ([recipe(), recipe(strides=(8, 1))], {"call-other-strides", "gapped"}),
        ([recipe(), recipe(offset=1)], {"call-other-alignment", "offset"}),
        ([recipe(), recipe(offset=4)], {"call-other-values", "offset"}),
    ],
)
def test_input_triggers_are_read_from_the_recipes(recipes, added):
    plain = case_of(lambda fd, ops, x: ops.neg(x), shape=(-1, -1))
    new = features(replace(plain, calls=tuple((each,) for each in recipes))) - features(plain)
    assert {name.removeprefix("input:") for name in new if name.startswith("input:")} == added


def test_an_invalid_case_has_the_features_that_can_be_read():
    case = replace(case_of(lambda fd, ops, x: ops.neg(x)), options=Options(vector=2, persistent=False))
    for call in ((), (SameAs(3),), (recipe(shape=(4,), strides=(1,)),)):
        assert {"op:neg", "option:vector=2", "option:persistent=False"} <= features(replace(case, calls=(call,)))
