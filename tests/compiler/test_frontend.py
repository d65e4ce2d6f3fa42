"""nvFuser's dialects and typing rules, and programs as text."""

import pytest
import torch

from fuser import DataType, Fusion, FusionDefinition, FusionError, compute_tensor_descriptor
from tests.compiler.helpers import define

SAME_CALLS = [
    (lambda ops, x: ops.sum(x, dims=[1], keepdim=True), lambda ops, x: ops.sum(x, axes=[1], keep_dim=True)),
    (lambda ops, x: ops.sum(x, dims=[1]), lambda ops, x: ops.sum(x, 1, False, DataType.Null)),
    (lambda ops, x: ops.reshape(x, [6]), lambda ops, x: ops.reshape(x, [2, 1, 3], [6])),
    (lambda ops, x: ops.reshape(x, [6]), lambda ops, x: ops.view(x, original_shape=[2, 1, 3], new_shape=[6])),
    (lambda ops, x: ops.squeeze(x, [1]), lambda ops, x: ops.squeeze(x, [2, 1, 3], 1)),
    (lambda ops, x: ops.cat([x, x], dim=0), lambda ops, x: ops.cat([x, x], manual_padding=0)),
    (lambda ops, x: ops.div(ops.neg(x), ops.sub(2, x)), lambda ops, x: -x / (2 - x)),
    (
        lambda ops, x: ops.broadcast_in_dim(x, [2, 4, 3], [0, 1, 2]),
        lambda ops, x: ops.broadcast_in_dim(x, output_shape=[2, 4, 3], broadcast_dims=[0, 1, 2]),
    ),
]


@pytest.mark.parametrize(("today", "older"), SAME_CALLS)
def test_dialects_record_the_same_program(today, older):
    x = torch.empty(2, 1, 3)
    assert define(today, x).program == define(older, x).program


def test_the_oldest_dialect_and_subclasses_run():
    fusion = Fusion()
    with FusionDefinition(fusion) as fd:
        x = fd.define_tensor(1, DataType.Float)
        fd.add_input(x)
        fd.add_output(fd.Ops.mul(x, fd.define_constant(3.0)))

    class Triple(FusionDefinition):
        def definition(self):
            self.add_output(self.define_tensor(symbolic_sizes=[-1], contiguous=[True]) * 3.0)

    for runner in (fusion, Triple()):
        assert runner.execute([torch.ones(2)])[0].tolist() == [3, 3]


TYPINGS = [
    (lambda ops, half, count, point: ops.add(half, half), DataType.Float),
    (lambda ops, half, count, point: ops.abs(half), DataType.Half),
    (lambda ops, half, count, point: ops.sum(half), DataType.Half),
    (lambda ops, half, count, point: ops.where(ops.gt(half, 0), half, 0.5), DataType.Half),
    (lambda ops, half, count, point: ops.mul(count, 0.5), DataType.Double),
    (lambda ops, half, count, point: ops.mul(count, 2), DataType.Int32),
    (lambda ops, half, count, point: ops.exp(count), DataType.Float),
    (lambda ops, half, count, point: ops.div(count, count), DataType.Int32),
    (lambda ops, half, count, point: ops.sum(count), DataType.Int),
    (lambda ops, half, count, point: ops.mul(half, point), DataType.Float),
    (lambda ops, half, count, point: ops.mul(half, ops.sum(ops.cast(half, DataType.Double))), DataType.Double),
]


@pytest.mark.parametrize(("body", "dtype"), TYPINGS)
def test_nvfusers_typing(body, dtype):
    inputs = [torch.ones(4, dtype=torch.half), torch.ones(4, dtype=torch.int32), torch.tensor(1.0, dtype=torch.double)]
    assert [result.buffer.dtype for result in define(body, *inputs).explain(inputs).results] == [dtype]


@pytest.mark.parametrize(
    ("sizes", "strides", "descriptor"),
    [
        ((2, 3, 4, 5), (60, 1, 15, 3), ([True] * 4, [3, 0, 2, 1])),
        ((2, 3), (8, 1), ([False, True], [1, 0])),
        ((2, 5, 3), (3, 0, 1), ([True, None, True], [2, 1, 0])),
        ((2, 1, 3), (3, 3, 1), ([True, None, True], [2, 1, 0])),
    ],
)
def test_tensor_descriptors(sizes, strides, descriptor):
    assert compute_tensor_descriptor(sizes, strides) == descriptor


def test_a_printed_definition_defines_the_same_program():
    def body(ops, x):
        variance, mean = ops.var_mean(ops.pad(x, [1, x.size(0)], float("nan")), [0], correction=0)
        return ops.clamp(variance, -0.0, None), ops.mul(mean, 0.1 + 0.2)

    fd = define(body, torch.empty(4, 6).t(), static=False)
    names = {}
    exec(fd.repro_script_for(), names)
    assert names["fd"].program == fd.program
    assert repr(fd) in fd.repro_script_for()


def test_values_belong_to_one_open_definition():
    with FusionDefinition() as first:
        x = first.define_tensor([2])
    with pytest.raises(FusionError, match="after the block ended"):
        first.ops.neg(x)
    with pytest.raises(FusionError, match="from another"), FusionDefinition() as second:
        second.ops.neg(x)
