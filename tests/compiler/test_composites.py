"""The calls that stand for several ops, and `tensor[...]`, against torch."""

import pytest
import torch

from fuser import ArgumentTypeError, DataType, FusionDefinition, FusionError, Options
from tests.compiler.helpers import define, run_checked, whole_numbers

CALLS = [
    ("mean", ()),
    ("mean", ([0, -1], True)),
    ("mean", (1,)),
    ("softmax", (-1,)),
    ("log_softmax", (0,)),
    ("argmax", ()),
    ("argmax", (1, True)),
    ("argmin", (-1,)),
    ("flip", ([0, -1],)),
    ("flip", ([],)),
]


class Spelled:
    def __getitem__(self, index):
        return index


at = Spelled()
INDICES = [
    at[1],
    at[-1, :, -2],
    at[1:-1, ..., None, ::2],
    at[None, -100:2, 3:1],
    at[..., -3:],
    at[:, -1:-3, :-100],
    at[...],
    at[0, 0, 0, None],
    at[100:, 1::3],
]


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_composites_are_torchs(device, dtype, static):
    x = whole_numbers(3, 4, 37, device=device, dtype=dtype)
    x[1, 2, 5] = x[1, 2, 9] = torch.nan
    fd = define(lambda ops, x: [getattr(ops, name)(x, *rest) for name, rest in CALLS], x, static=static)
    expected = [getattr(torch, name)(x.double(), *rest) for name, rest in CALLS]
    expected = [each.to(dtype) if each.is_floating_point() else each for each in expected]
    torch.testing.assert_close(fd.execute([x]), expected, equal_nan=True)


def test_composites_of_a_lone_number(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape=[], dtype=DataType.Float)
        for result in (fd.ops.mean(x), fd.ops.softmax(x, 0), fd.ops.argmax(x), fd.ops.flip(x, [0])):
            fd.add_output(result)
    assert [each.tolist() for each in fd.execute([torch.tensor(3.0, device=device)])] == [3, 1, 0, 3]


@pytest.mark.parametrize("static", [True, False])
def test_subscripts_are_torchs(device, static):
    x = whole_numbers(3, 4, 7, device=device)
    fd = define(lambda ops, x: [x[index] for index in INDICES], x, static=static)
    for given in [x] if static else [x, whole_numbers(5, 2, 2, device=device)]:
        torch.testing.assert_close(fd.execute([given]), [given[index] for index in INDICES])


def test_scalars_bound_a_slice(device):
    with FusionDefinition() as fd:
        x, start = fd.define_tensor(shape=[-1], dtype=DataType.Float), fd.define_scalar(dtype=DataType.Int)
        fd.add_output(x[start : x.size(0) - 1])
    x = whole_numbers(9, device=device)
    for start in (2, -4, 20):
        assert torch.equal(fd.execute([x, start])[0], x[start:8])


@pytest.mark.parametrize(
    "body, error, message",
    [
        (lambda ops, x: x[0, 0, 0], FusionError, "at most 2 integers"),
        (lambda ops, x: x[..., ...], FusionError, "at most one"),
        (lambda ops, x: x[-4], FusionError, "from -3 to 2 at axis 0, got -4"),
        (lambda ops, x: x[::-1], FusionError, "flip"),
        (lambda ops, x: x[x], ArgumentTypeError, "index_select"),
        (lambda ops, x: x[True], ArgumentTypeError, "got True"),
        (lambda ops, x: x[0.5:], ArgumentTypeError, "start_indices"),
        (lambda ops, x: list(x), TypeError, "not iterable"),
        (lambda ops, x: ops.mean(ops.cast(x, DataType.Int)), FusionError, "mean: arg: expected a floating"),
        (lambda ops, x: ops.softmax(x, 2), FusionError, "softmax: dims: expected an axis"),
        (lambda ops, x: ops.softmax(x, None), ArgumentTypeError, "softmax: expected integers"),
        (lambda ops, x: ops.argmax(x[:0], 0), FusionError, "argmax: arg: expected elements"),
        (lambda ops, x: ops.softmax(x), ArgumentTypeError, "softmax: dim: expected a value"),
        (lambda ops, x: ops.flip(3, [0]), ArgumentTypeError, "flip: arg: expected a tensor"),
    ],
)
def test_mistakes_are_named(body, error, message):
    with pytest.raises(error, match=message):
        define(body, torch.ones(3, 4))


@pytest.mark.parametrize("op", ["argmax", "argmin"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.uint8, torch.bool])
@pytest.mark.parametrize(
    "dim, options", [(0, None), (0, Options(splits=3)), (1, Options(splits=2)), (None, Options(splits=1))]
)
def test_a_position_found_in_one_pass_is_torchs(device, op, dtype, dim, options):
    x = whole_numbers(37, 12).to(dtype)
    if dtype.is_floating_point:
        x[:, :4] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf])
        x[5:, :2] *= -1
        x[[9, 20], 4], x[[3, 30], 5] = torch.nan, torch.tensor([-torch.nan, torch.nan], dtype=dtype)
    elif dtype is torch.int32:
        x[[7, 11], 0], x[[2, 36], 1] = -(2**31), 2**31 - 1
    fd = define(lambda ops, x: getattr(ops, op)(x, dim), given := x.to(device))
    assert torch.equal(fd.execute([given], options=options)[0].cpu(), getattr(x.double(), op)(dim))
    assert "reduce:keyed" in fd.explain([given], options=options).features


@pytest.mark.parametrize("op", ["argmax", "argmin"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize(
    "dims, width, static", [([0], 67, True), ([0], 67, False), ([0], 2, True), ([1], 67, True), ([0, 1], 67, True)]
)
def test_a_position_among_64_bit_values_is_found_in_one_pass(device, op, dtype, dims, width, static):
    x = whole_numbers(70, 67).to(dtype)
    if dtype.is_floating_point:
        x[:, :4] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf])
        x[5:, :2] *= -1
        x[[29, 60], 4], x[69, [30, 66]] = torch.nan, torch.nan
    else:
        x[:, 0], x[:, 1], x[[27, 69], 2], x[[2, 66], 3] = -(2**63), 2**63 - 1, -(2**63), 2**63 - 1
    x = x.view(-1, width)
    fd = define(lambda ops, x: getattr(ops, op)(x, dims), given := x.to(device), static=static)
    expected = getattr(x, op)(dims[0] if len(dims) == 1 else None)
    assert torch.equal(fd.execute([given], options=Options(splits=3))[0].cpu(), expected)
    assert "split:position" + "-in-runs" * (width == 2) in fd.explain([given], options=Options(splits=3)).features


@pytest.mark.parametrize("first, otherwise, keyed", [(0, 39, True), (0, 5, False), (-3, 40, False)])
def test_only_what_is_an_argmax_is_taken_for_one(device, first, otherwise, keyed):
    def body(ops, x):
        found = ops.logical_or(ops.eq(x, ops.max(x, [0], True)), ops.isnan(x))
        return ops.min(ops.where(found, ops.reshape(ops.iota(40, first), [40, 1]), otherwise), [0])

    fd = define(body, x := whole_numbers(40, 16, device=device))
    run_checked(fd, [x])
    assert ("reduce:keyed" in fd.explain([x]).features) == keyed
