"""Operands that disagree on layout, short axes, and positions that are arithmetic: right, and by the path meant."""

from dataclasses import replace

import pytest
import torch

from fuser import DataType, DeviceProfile, Options
from tests.compiler.helpers import define, run_checked, whole_numbers

# Small tensors are large to this device.
TINY = Options(profile=DeviceProfile(multiprocessors=1, block_elements=512))


def normalized(ops, x, dims):
    variance, mean = ops.var_mean(x, dims, 0, True)
    return ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1)))


def in_order(ops, x, dims):
    return ops.set(ops.permute(x, dims))


def smoothed(ops, x):
    shifted = ops.sub(x, ops.max(x, [1], True))
    return ops.sum(ops.sub(shifted, ops.log(ops.sum(ops.exp(shifted), [1], True))), [1])


def windows(ops, x):
    starts, taps = ops.broadcast(ops.iota(32, 0, 2), [False, True]), ops.iota(3)
    taken = ops.index_select(ops.pad(x, [1, 0]), ops.reshape(ops.add(starts, taps), [96]), 1)
    return ops.sum(ops.reshape(taken, [32, 32, 3]), [2])


def nearest(ops, x):
    apart = ops.sub(ops.broadcast(x, [False, True, False]), ops.mul(x, 2))
    return ops.min(ops.sum(ops.mul(apart, apart), [2]), [1])


def scanned(ops, x):
    return ops.mul(ops.cumsum(ops.neg(x), 1), x)


# The program, its input's shape and order in memory, the features that it must take, and its launches.
CASES = {
    "groups": (lambda ops, x: normalized(ops, x, [2, 3]), (2, 4, 6, 64), (0, 3, 1, 2), {"split:runs"}, 3),
    "odd planes": (lambda ops, x: ops.sum(x, [0, 2]), (40, 8, 49), None, {"split:runs"}, 2),
    "norm, transposed": (
        lambda ops, x: in_order(ops, normalized(ops, x, [1]), [1, 0]), (64, 48), None, {"reduce:in-tiles"}, 1,
    ),
    "torn sum": (
        lambda ops, x: ops.sum(ops.mul(x, ops.permute(x, [1, 0])), [1]), (32, 32), None, {"reduce:in-tiles"}, 1,
    ),
    "both orders": (
        lambda ops, x: [ops.neg(x), in_order(ops, x, [1, 0])], (64, 128), None, {"store:dealt-to-vectors"}, 1,
    ),
    "from pixels": (lambda ops, x: in_order(ops, x, [0, 2, 1]), (4, 1024, 3), None, {"load:picked"}, 1),
    "to pixels": (lambda ops, x: in_order(ops, x, [0, 2, 1]), (4, 3, 1024), None, {"schedule:pointwise"}, 1),
    "to bytes": (
        lambda ops, x: in_order(ops, ops.cast(x, DataType.Int8), [0, 2, 1]), (4, 3, 1024), None, {"schedule:tiled"}, 1,
    ),
    "short rows": (lambda ops, x: normalized(ops, x, [1]), (1001, 3), None, {"store:dealt-to-vectors"}, 1),
    "distances": (nearest, (64, 3), None, {"reduce:in-tiles"}, 1),
    "windows": (windows, (32, 64), None, {"load:picked", "schedule:pointwise"}, 1),
    "flip": (lambda ops, x: ops.index_select(x, ops.iota(64, 63, -1), 1), (16, 64), None, {"load:picked"}, 1),
    "smoothing": (smoothed, (2, 50001), None, {"split:log-softmax-sum"}, 2),
    "scaled": (
        lambda ops, x: ops.sum(ops.exp(ops.mul(ops.sub(x, ops.max(x, [1], True)), 0.5)), [1]),
        (2, 50001), None, {"split:max-and-sum"}, 2,
    ),
    "scan": (scanned, (16, 40), None, {"scan:in-warp"}, 1),
    "picks": (lambda ops, x: ops.topk(x, 3)[0], (16, 40), None, {"reduce:in-warp"}, 1),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_it_is_right_and_takes_its_path(device, name, dtype):
    body, shape, order, features, launches = CASES[name]
    x = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=dtype, device=device)
    x.copy_(whole_numbers(*shape))
    fd = define(lambda ops, x: body(ops, ops.cast(x, DataType.Float)), x)
    run_checked(fd, [x], options=TINY)
    plan = fd.explain([x], options=TINY)
    assert features <= plan.features and len(plan.steps) <= launches and "index:checked" not in plan.features, plan


def test_positions_need_no_check_once_they_are_clamped_at_both_ends(device):
    inputs = [whole_numbers(6, device=device), torch.tensor([-3, 2, 9], device=device)]

    def taking(low, high):
        return define(lambda ops, x, at: ops.index_select(x, ops.minimum(ops.maximum(at, low), high), 0), *inputs)

    checked = ["index:checked" in taking(*ends).explain(inputs).features for ends in ((0, 5), (-1, 5), (0, 6))]
    assert checked == [False, True, True]
    run_checked(taking(0, 5), inputs)


def test_a_gather_by_iota_is_a_new_tensor(device):
    x = whole_numbers(6, device=device)
    (result,) = run_checked(define(lambda ops, x: ops.index_select(x, ops.iota(6), 0), x), [x])
    assert result.data_ptr() != x.data_ptr()


def test_a_small_table_lies_as_its_readers_run(device):
    def body(ops, angles, x):
        table = ops.cos(ops.permute(angles, [1, 0]))
        return ops.mul(x, ops.broadcast_in_dim(table, [64, 32, 16], [1, 2]))

    inputs = [whole_numbers(16, 32, device=device), whole_numbers(64, 32, 16, device=device)]
    fd = define(body, *inputs)
    run_checked(fd, inputs, options=TINY)
    _, reading = fd.explain(inputs, options=TINY).kernels
    assert {each for each in reading.features if each.startswith("load:")} == {"load:16-byte-vector"}


def test_a_row_of_two_vectors_of_halves(device):
    x = whole_numbers(256, 64, device=device, dtype=torch.half)

    def body(ops, x):
        part = ops.cast(ops.slice(x, [0, 16], [256, 32]), DataType.Double)
        return ops.add(part, ops.sum(part, [1], True))

    fd = define(body, x)
    whole_rows = replace(TINY, tiled=True)
    run_checked(fd, [x], options=whole_rows)
    assert "load_vector<16>" in fd.explain([x], options=whole_rows).kernels[0].definition


def planned_for_h100(body, *layouts):
    """Its plan for large inputs, each given as a shape, strides and a dtype. Their memory is never touched."""
    inputs = [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]
    return define(body, *inputs).explain(inputs, options=Options(atomic_sums=True))


@pytest.mark.parametrize(
    ("body", "layouts"),
    [
        (lambda ops, x: ops.max(ops.cumsum(x, 1), [0]), [((16384, 63), (1, 16384), torch.double)]),
        (
            lambda ops, x, y: ops.sum(ops.mul(x, y), [0]),
            [((65536, 2, 8), (8, 2, 0), torch.half), ((65536, 2, 8), (1, 0, 65536), torch.half)],
        ),
        (
            lambda ops, x: [in_order(ops, x, [0, 2, 1]), ops.sum(x, [2])],
            [((77, 3, 16384), (49152, 16384, 1), torch.int64)],
        ),
    ],
)
def test_long_rows_are_not_left_to_a_few_blocks(body, layouts):
    plan = planned_for_h100(body, *layouts)
    assert all(each.grid >= 32 for each in plan.kernels if max(read.nbytes for read in each.reads) > 2**19), plan


@pytest.mark.parametrize(
    ("body", "layout"),
    [
        (lambda ops, x: [ops.neg(x), ops.sum(x, [0]), ops.sum(x, [1])], ((64, 1 << 18), (1, 64), torch.float)),
        (lambda ops, x: ops.lt(x, ops.sum(x, [0], True)), ((512, 16384), (1, 512), torch.double)),
    ],
)
def test_a_transposed_store_beside_a_reduction_gets_tiles(body, layout):
    assert "reduce:in-tiles" in planned_for_h100(body, layout).features


@pytest.mark.parametrize(
    ("width", "index_shape", "dtype", "lanes"),
    [
        (64, (4096,), torch.float, 4),
        (77, (4096,), torch.float, 1),
        (64, (4096, 64), torch.float, 1),
        (64, (4096,), torch.int32, 1),
    ],
)
def test_atomics_to_neighbours_go_in_a_vector_or_by_adjacent_threads(width, index_shape, dtype, lanes):
    index = (index_shape, torch.empty(index_shape).stride(), torch.int64)
    rows = ((4096, width), (width, 1), dtype)
    plan = planned_for_h100(lambda ops, x, at, y: ops.scatter_add(x, at, y, 0), rows, index, rows)
    (schedule,) = plan.kernels[-1].schedules
    assert f"vector {lanes}" in str(schedule) and ("store:atomic-vector" in plan.features) == (lanes > 1), plan
