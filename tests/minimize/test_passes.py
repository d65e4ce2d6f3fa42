"""How small each kind of fault shrinks."""

import math
from dataclasses import replace

import pytest

from corpus.case import Case, SameAs, ScalarRecipe
from fuser import DataType, Options
from fuser.ir import Const, Output
from oracles.failures import signature, wrong_result
from tests.minimize.faults import (
    build,
    call_types,
    edges,
    has_scalar_input,
    on_pattern,
    operand_shapes,
    operand_values,
    ops,
    recipe,
    shrink,
    tensors,
    when,
)

WRONG = wrong_result("values", "off")


def rotary(ops, x, angle):
    heads = ops.permute(ops.reshape(ops.cast(x, DataType.Float), [2, 12, 4, 16]), [0, 2, 1, 3])
    halves = ops.slice(heads, [0, 0, 0, 0], [2, 4, 12, 8]), ops.slice(heads, [0, 0, 0, 8], [2, 4, 12, 16])
    turned = ops.cat([ops.neg(halves[1]), halves[0]], dim=-1)
    wide = ops.broadcast_in_dim(ops.sin(angle), [2, 4, 12, 16], [2, 3])
    padded = ops.pad(ops.mul(turned, wide), [3, -1, 0, 2])
    return ops.sum(ops.reshape(padded, [8, 14 * 18]), [1]), ops.exp(angle)


ROTARY = build(rotary, recipe([2, 12, 64], DataType.BFloat16), recipe([12, 16]))


def largest_input(case):
    return max(math.prod(each.shape) for each in tensors(case))


@pytest.mark.parametrize("pattern", sorted(set(edges(ROTARY.program))), ids="-".join)
def test_a_pattern_shrinks_to_its_two_ops(pattern):
    result = shrink(ROTARY, on_pattern(*pattern))
    assert ops(result.case) == list(pattern)
    assert largest_input(result.case) <= 2
    assert {each.dtype for each in tensors(result.case)} == {DataType.Float}
    assert result.finished and not result.flaky


def test_extents_are_carried_through_every_op():
    result = shrink(ROTARY, when(lambda case: ops(case) == ops(ROTARY)))
    assert largest_input(result.case) == 2
    assert max(len(each.shape) for each in tensors(result.case)) == 1


def test_ops_between_the_culprits_are_bypassed():
    def exp_reaches_sum(case):
        reached = set()
        for node in case.program.nodes:
            if node.op == "exp" or reached & set(node.operands):
                reached.update(node.results)
        return any(node.op == "sum" and node.operands[0] in reached for node in case.program.nodes)

    case = build(lambda ops, x: ops.sum(ops.neg(ops.pad(ops.add(ops.exp(x), x), [1, 1])), [0]), recipe([9]))
    assert ops(shrink(case, when(exp_reaches_sum)).case) == ["exp", "sum"]


@pytest.mark.parametrize(
    ("is_bad", "least"),
    [(lambda size: size >= 1000, 1000), (lambda size: size % 8 == 0, 8), (lambda size: size % 5 == 0, 5)],
)
def test_a_fault_that_needs_a_size_keeps_the_least(is_bad, least):
    case = build(lambda ops, x: ops.sum(ops.exp(x), [1]), recipe([7, 5120]))
    result = shrink(case, when(lambda case: any(is_bad(shape[-1]) for shape in operand_shapes(case, "sum") if shape)))
    assert operand_shapes(result.case, "sum") == [(least,)]


def test_a_slice_and_a_pad_keep_the_margins_that_matter():
    def cropped_after_offset(case):
        args = {node.op: node.args for node in case.program.nodes}
        return {"slice", "pad"} <= set(args) and any(args["slice"][1]) and min(args["pad"][1]) < 0

    case = build(lambda ops, x: ops.pad(ops.slice(x, [0, 17], [9, 90], [1, 3]), [-5, 4, 2, 2]), recipe([9, 100]))
    result = shrink(case, when(cropped_after_offset))
    assert [each.shape for each in tensors(result.case)] == [(2,)]
    assert result.case.program.nodes[1].args[1] == (-1, 1)


def test_an_empty_axis_stays_only_if_it_matters():
    case = build(lambda ops, x: ops.neg(ops.abs(x)), recipe([3, 0, 5]))
    assert tensors(shrink(case, on_pattern("abs", "neg")).case)[0].shape == ()
    assert tensors(shrink(case, when(lambda case: 0 in tensors(case)[0].shape)).case)[0].shape == (0,)


def test_a_wide_cat_loses_operands():
    case = build(lambda ops, *xs: ops.reshape(ops.cat(xs, 0), [7, 4]), *[recipe([size]) for size in range(1, 8)])
    assert [each.shape for each in tensors(shrink(case, on_pattern("cat", "reshape")).case)] == [(1,), (1,)]


@pytest.mark.parametrize(("op", "shape"), [("gather", [4, 6]), ("take_along_axis", [1, 6]), ("index_select", [6])])
@pytest.mark.parametrize("producer", ["remainder", "clamp", "abs"])
def test_indices_follow_their_table(op, shape, producer):
    bounds = {"remainder": [50], "clamp": [0, 49], "abs": []}[producer]

    def body(ops, table, index):
        return getattr(ops, op)(ops.exp(table), getattr(ops, producer)(ops.neg(index), *bounds), 1)

    case = build(body, recipe([5, 50]), recipe(shape, DataType.Int, kind="integers", low=-49, high=49))
    result = shrink(case, on_pattern(producer, op))
    assert len(ops(result.case)) == 2 and largest_input(result.case) == 1


def test_symbolic_sizes_become_literal():
    def body(ops, x, width):
        return ops.pad(ops.reshape(x, [ops.mul(ops.size(x, 0), ops.size(x, 1))]), [width, 0])

    result = shrink(build(body, recipe([6, 10]), ScalarRecipe(3), static=False), on_pattern("reshape", "pad"))
    assert ops(result.case) == ["reshape", "pad"] and not has_scalar_input(result.case)
    assert result.case.program.inputs[0].shape == ()


def test_a_fault_that_needs_a_second_size_keeps_two_calls():
    calls = [(recipe([30, 9]),), (recipe([40, 9]),), (recipe([30, 9]),)]
    case = build(lambda ops, x: ops.sum(ops.exp(x), [0]), *calls[0], static=False, more_calls=calls[1:])
    result = shrink(case, when(lambda case: "sum" in ops(case) and len({each.shape for each in tensors(case)}) > 1))
    assert sorted(each.shape for each in tensors(result.case)) == [(1,), (2,)]


def test_layouts_keep_only_what_matters():
    case = build(lambda ops, x, y: ops.add(x, y), recipe([8, 12], strides=[1, 11], offset=37), recipe([8, 12]))
    (misaligned,) = tensors(shrink(case, when(lambda case: any(each.offset % 2 for each in tensors(case)))).case)
    assert (misaligned.shape, misaligned.offset) == ((), 1)

    def transposed(case):
        return any(min(t.shape, default=0) > 1 and t.strides[0] < t.strides[-1] for t in tensors(case))

    (kept,) = tensors(shrink(case, when(transposed)).case)
    assert (kept.shape, kept.strides, kept.offset) == ((2, 2), (1, 2), 0)


def test_a_shared_input_stays_shared_only_if_it_matters():
    case = build(lambda ops, x, y: ops.neg(ops.add(x, y)), recipe([8, 3]), recipe([8, 3]))
    case = replace(case, calls=((case.calls[0][0], SameAs(0)),))
    assert shrink(case, when(lambda case: SameAs(0) in case.calls[0])).case.calls[0][0].shape == ()
    assert SameAs(0) not in shrink(case, on_pattern("add", "neg")).case.calls[0]


def test_an_alias_shrinks_with_its_target():
    case = build(lambda ops, x, y: ops.exp(ops.neg(x)), recipe([8, 3]), recipe([8, 3], strides=[5, 1]))
    program = case.program
    case = replace(
        case, program=replace(program, outputs=(Output(program.outputs[0].value, None, program.inputs[1].value),))
    )
    result = shrink(case, when(lambda case: any(output.alias for output in case.program.outputs)))
    assert ops(result.case) == [] and largest_input(result.case) == 1


def test_options_dtypes_and_constants_keep_only_what_matters():
    options = Options(vector=4, block=64, wide_index=True)
    case = build(lambda ops, x: ops.mul(ops.neg(x), 0.37), recipe([8], DataType.Half), options=options)

    def fails(case):
        forced = case.options and case.options.vector == 4
        return forced and ("neg", "mul") in edges(case.program) and tensors(case)[0].dtype is DataType.Half

    result = shrink(case, when(fails)).case
    assert result.options == Options(vector=4)
    assert result.program.nodes[1].args[1] == Const.of(1.0)


@pytest.mark.parametrize(
    "is_bad",
    [lambda x: x.isnan(), lambda x: x > 100, lambda x: x.isneginf(), lambda x: x == 0],
    ids=["nan", "large", "-inf", "zero"],
)
def test_a_fault_that_needs_a_value_loses_the_ops_that_made_it(is_bad):
    def body(ops, x):
        return ops.abs(ops.tanh(ops.mul(ops.log(ops.round(ops.mul(x, 2.0))), 500.0)))

    result = shrink(
        build(body, recipe([16, 16])), when(lambda c: any(is_bad(x).any() for x in operand_values(c, "tanh")))
    )
    assert ops(result.case) == ["tanh"] and largest_input(result.case) == 1


def test_dead_ops_and_unused_inputs_stay_if_they_matter():
    case = build(lambda ops, x, y, z: (ops.erf(ops.neg(x)), ops.exp(x))[1], *[recipe([4])] * 3)
    assert ops(shrink(case, when(lambda case: "erf" in ops(case))).case) == ["erf"]
    assert len(shrink(case, when(lambda case: len(case.program.inputs) > 1)).case.program.inputs) == 2


def test_a_layout_bug_gets_one_signature_whatever_the_arithmetic():
    def fails(case):
        return bool(ops(case)) and any(each.offset for each in tensors(case))

    cases = [build(lambda ops, x, op=op: getattr(ops, op)(x), recipe([8], offset=1)) for op in ("erf", "abs", "neg")]
    assert len({signature(WRONG, shrink(case, when(fails, WRONG)).case.program) for case in cases}) == 1


def test_a_wrong_op_is_not_swapped_for_another_wrong_op():
    case = build(lambda ops, x: ops.erf(ops.exp(x)), recipe([8]))
    assert ops(shrink(case, when(lambda case: {"erf", "neg"} & set(ops(case)), WRONG)).case) == ["erf"]


def test_a_program_without_inputs_shrinks():
    case = build(lambda ops: ops.add(ops.iota(40), ops.full([3, 40], 2, DataType.Int)))
    result = shrink(Case(case.program, ((),)), on_pattern("iota", "add")).case
    assert ops(result) == ["iota", "add"]
    assert call_types(result)[result.program.outputs[0].value].shape == (1,)
