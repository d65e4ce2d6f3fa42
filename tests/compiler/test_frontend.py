"""nvFuser's dialects and typing rules, and programs as text."""

import copy
import inspect
import itertools
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fuser import DataType, Fusion, FusionDefinition, FusionError, compute_tensor_descriptor
from fuser.ir import OPS, Kind, verify
from fuser.ir.arguments import argument_types
from tests.compiler.helpers import define

SAME_CALLS = [
    (lambda ops, x: ops.sum(x, dims=[1], keepdim=True), lambda ops, x: ops.sum(x, axes=[1], keep_dim=True)),
    (lambda ops, x: ops.sum(x, dims=[1]), lambda ops, x: ops.sum(x, 1, False, DataType.Null)),
    (lambda ops, x: ops.reshape(x, [6]), lambda ops, x: ops.reshape(x, [2, 1, 3], [6])),
    (lambda ops, x: ops.reshape(x, [6]), lambda ops, x: ops.view(x, original_shape=[2, 1, 3], new_shape=[6])),
    (lambda ops, x: ops.squeeze(x, [1]), lambda ops, x: ops.squeeze(x, [2, 1, 3], 1)),
    (lambda ops, x: ops.squeeze(x, [1], True), lambda ops, x: ops.squeeze(x, [1], 1)),
    (lambda ops, x: ops.bitwise_left_shift(1, ops.bitwise_or(2, x > 0)), lambda ops, x: 1 << (2 | (x > 0))),
    (lambda ops, x: ops.sum(x, dtype=DataType.Double), lambda ops, x: ops.sum(x, DataType.Double)),
    (lambda ops, x: ops.sum(ops.permute(x, [2, 1, 0]), [0]), lambda ops, x: x.permute([2, 1, 0]).sum(axes=[0])),
    (lambda ops, x: ops.where(ops.eq(x, 0), ops.ne(x, 1.5), True), lambda ops, x: ops.where(x == 0, x != 1.5, True)),
    (lambda ops, x: ops.cat([x, x], dim=0), lambda ops, x: ops.cat([x, x], manual_padding=0)),
    (lambda ops, x: ops.broadcast(x, [True, *[False] * 3]), lambda ops, x: ops.broadcast(x, [1, 0, 0, 0])),
    (lambda ops, x: ops.reshape(x, [1, *x.shape(), 1]), lambda ops, x: ops.reshape(x, [1] + (x.shape() + [1]))),  # noqa: RUF005
    (
        lambda ops, x: ops.sdpfa_fwd(x, x, x, dropout_p=0.5, scale=2.0),
        lambda ops, x: ops.sdpfa_fwd(x, x, x, None, None, 0.5, scale=2.0),
    ),
    (lambda ops, x: ops.stride_order(x, [2, 1, 0]), lambda ops, x: ops.stride_order(x, [])),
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


def test_add_input_sets_the_order_of_the_inputs():
    fusion = Fusion()
    with FusionDefinition(fusion) as fd:
        x, never_added, y = (fd.define_tensor(1) for _ in range(3))
        fd.add_input(y)
        fd.add_input(x)
        fd.add_input(fd.define_scalar(2.0))  # no input, so it has no place
        fd.add_output((x - y) * never_added)
    assert fusion.execute([torch.ones(1), torch.full([1], 5.0), torch.zeros(1)])[0].item() == -5


def test_negative_entries_of_a_stride_order_count_from_the_rank():
    def program(order):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.stride_order(fd.define_tensor([2, 3, 4], stride_order=order), order), order)
        return fd.program

    assert program([-1, -3, 1]) == program([2, 0, 1])
    with pytest.raises(FusionError, match="expected a permutation"):
        program([-4, 0, 1])


def test_a_host_scalar_is_declared_by_position_in_either_form():
    with FusionDefinition() as fd:
        fd.define_tensor([], [], DataType.Int, True, [])
        fd.define_tensor([], [], DataType.Int, False, True)
    assert [spec.is_cpu for spec in fd.program.inputs] == [True, True]


def test_a_subclass_is_defined_once_when_threads_race_to_run_it():
    calls, start = [], threading.Barrier(3)

    class Slow(FusionDefinition):
        def definition(self):
            calls.append(x := self.define_tensor([-1]))
            time.sleep(0.02)  # lets the others run
            self.add_output(x * 3.0)

    def run(fd):
        start.wait()
        return fd.execute([torch.ones(2)])[0].tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [Slow()] * 3)) == [[3, 3]] * 3
    assert len(calls) == 1


def test_ops_have_signatures():
    assert str(inspect.signature(FusionDefinition().ops.pad)) == "(arg, pad_widths, value=None)"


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


@pytest.mark.parametrize(
    "body",
    [
        lambda ops, x: ops.reshape(ops.reshape(x, [-1]), x.shape()),
        lambda ops, x: ops.broadcast_in_dim(ops.sum(x, [1]), ops.shape(x), [0]),
        lambda ops, x: ops.expand(ops.sum(x, [1], True), x.shape()),
        lambda ops, x: ops.slice(ops.pad(x, [0, 1]), [0, 0], x.shape()),
        lambda ops, x: ops.full(x.shape(), 1, DataType.Float),
    ],
)
def test_a_tensors_shape_serves_as_an_argument(body):
    fd = define(body, torch.empty(2, 3), static=False)
    assert fd.explain([torch.empty(4, 5)]).results[0].sizes == (4, 5)


def test_comparisons_are_ops_except_between_two_tensors():
    with FusionDefinition() as fd:
        x, y, count = fd.define_tensor([2]), fd.define_tensor([2]), fd.define_scalar(DataType.Int)
        assert x != y and y in [x, y] and x not in [None] and {x: 1, count: 2}[count] == 2
        assert not fd.program.nodes
        compared = [count == 3, count != x.size(0), x == count]
        assert [node.op for node in fd.program.nodes] == ["eq", "size", "ne", "eq"]
        for each in (*compared, x > 0):
            with pytest.raises(FusionError, match="no value until the fusion runs"):
                bool(each)


@pytest.mark.parametrize("dtype", [DataType.Bool, DataType.Int32, DataType.Float])
def test_the_host_computes_scalars_as_kernels_do(dtype):
    numbers = {Kind.BOOL: [False, True], Kind.INT: [-3, -1, 0, 2, 21], Kind.FLOAT: [-1.0, 0.0, 4.0, float("nan")]}
    with FusionDefinition() as fd:
        pair = [fd.define_scalar(dtype), fd.define_scalar(dtype)]
        scalars = [
            getattr(fd.ops, op.name)(*(pair * 2)[: len(op.params)])
            for op in OPS.values()
            if op.pointwise and op.pointwise.host and (Kind.FLOAT in op.pointwise.kinds or dtype.kind is not Kind.FLOAT)
        ]
        fd.add_output(fd.ops.cat([fd.ops.full([1], scalar, DataType.Double) for scalar in scalars]))
    worked_out = set()
    for inputs in itertools.product(numbers[dtype.kind], repeat=2):
        types = verify(fd.program, argument_types(fd.program, inputs))
        (computed,) = fd.execute(inputs, device="cpu")
        for node, scalar, expected in zip(fd.program.nodes, scalars, computed.tolist(), strict=False):
            if (value := types[scalar.ref].value) is not None:
                assert float(value) == pytest.approx(expected, nan_ok=True), (node.op, inputs)
                worked_out.add(node.op)
    assert {"pow", "sqrt", "sign", "clamp"} <= worked_out


class Doubler(FusionDefinition):
    axis = 0

    def definition(self):
        x = self.define_tensor([-1])
        self.add_output(self.ops.sum(x, [self.axis], True) * 2.0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fd: pickle.loads(pickle.dumps(fd))])
def test_a_definition_can_be_copied_before_and_after_it_has_run(duplicate):
    x = torch.ones(3)
    for fd in (Doubler(), define(lambda ops, x: ops.sum(x, [0], True) * 2.0, x)):
        for _ in range(2):
            assert duplicate(fd).execute([x])[0].tolist() == fd.execute([x])[0].tolist() == [6]


def test_a_subclass_prints_before_it_has_run():
    assert "fd.ops.sum(T0" in repr(Doubler())
    assert "fd.ops.sum(T0" in Doubler().repro_script_for()


def test_a_failed_definition_leaves_nothing_behind():
    fd = Doubler()
    fd.axis = 5
    with pytest.raises(FusionError, match="got 5"):
        fd.execute([torch.ones(3)])
    fd.axis = 0
    assert fd.execute([torch.ones(3)])[0].tolist() == [6]

    with pytest.raises(FusionError, match="got 5"), FusionDefinition() as fd:
        fd.ops.sum(fd.define_tensor([2]), [5])
    with pytest.raises(FusionError, match="has been used"), fd:
        pass


def test_numpys_scalars_serve_as_inputs():
    with FusionDefinition() as fd:
        chosen = fd.ops.where(*map(fd.define_scalar, (DataType.Bool, DataType.Int, DataType.Float)))
        fd.add_output(fd.ops.full([], chosen, DataType.Float))
    results = [fd.execute([np.bool_(flag), np.int32(3), np.float32(0.5)])[0].item() for flag in (True, False)]
    assert results == [3, 0.5]


def test_vectors_take_their_entries_from_nested_inputs():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.full([*fd.define_vector(size=2), *fd.define_vector([4])], 0, DataType.Int))
    assert fd.explain([[2, 3]]).results[0].sizes == (2, 3, 4)
