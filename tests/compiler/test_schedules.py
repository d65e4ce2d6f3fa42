"""Every schedule gives the same answer, and the heuristics pick the intended ones."""

from itertools import cycle, islice

import pytest
import torch

from fuser import DataType, DeviceProfile, FusionDefinition, Options
from fuser.codegen.kernel import module_source
from fuser.runtime.nvrtc import compile_cubin
from fuser.schedule.review import Review
from tests.benchmarks.workloads import WORKLOADS
from tests.compiler.helpers import define, run_checked, whole_numbers

TINY = DeviceProfile(multiprocessors=4, max_block=64, row_registers=4, block_elements=64)
FORCED = [
    Options(),
    Options(profile=TINY),
    Options(reduction="inner", row_threads=1, vector=2),
    Options(reduction="inner", row_threads=16, persistent=True, block=64, reverse=True),
    Options(reduction="inner", row_threads=128, persistent=False, wide_index=True),
    Options(reduction="outer", row_threads=4, block=32, vector=4, persistent=True),
    Options(reduction="outer", row_threads=64, block=256, reverse=True),
    Options(reduction="outer", row_threads=2, block=256, vector=1),
    Options(splits=5, steps=4, block=32),
    Options(splits=3, unaligned=True, row_threads=64),
    Options(reduction="inner", unaligned=True, shared=True, row_threads=8, vector=8),
    Options(reduction="inner", cluster=4, row_threads=32, reverse=True),
    Options(reduction="outer", unaligned=True, row_threads=8, block=1024, vector=8),
]


def centre(ops, x):
    top = ops.max(x, [1], keepdim=True)
    shifted = ops.sub(x, top)
    return ops.pad(ops.add(shifted, ops.sum(shifted, [1], keepdim=True)), [3, -1]), top, ops.sum(x, [0])


@pytest.mark.parametrize("options", FORCED, ids=range(len(FORCED)))
@pytest.mark.parametrize("shape", [(12, 264), (7, 67)])
def test_forced_schedules_agree(device, options, shape):
    x = whole_numbers(*shape, device=device, low=-30, high=-1)
    padded, top, columns = define(centre, x).execute([x], options=options)
    shifted = x - x.amax(1, keepdim=True)
    assert torch.equal(padded, torch.nn.functional.pad(shifted + shifted.sum(1, keepdim=True), [3, -1]))
    assert torch.equal(top, x.amax(1, keepdim=True)) and torch.equal(columns, x.sum(0))


def test_forcing_reaches_every_kind_of_reduction():
    x = whole_numbers(12, 264)
    reached = set().union(*(define(centre, x).explain([x], options=options).features for options in FORCED))
    kinds = {f"schedule:{kind}{how}" for kind in ("inner", "outer") for how in ("", "-persistent")}
    assert reached >= kinds | {"reduce:in-thread", "reduce:in-warp", "reduce:across-warps", "index:64-bit"}
    assert reached >= {"reduce:across-blocks", "reduce:one-at-a-time", "load:to-shared"}


@pytest.mark.parametrize("body", [centre, lambda ops, x: ops.add(x, ops.reshape(ops.permute(x, [1, 0]), [24, 72]))])
def test_every_candidate_is_another_schedule_with_the_same_result(device, body, monkeypatch):
    x, ranked, kernels = whole_numbers(24, 72, device=device), Review.ranked, set()
    for rank in range(5):
        monkeypatch.setattr(Review, "ranked", lambda *known, rank=rank: islice(cycle(ranked(*known)), rank, None))
        fd = define(body, x)
        kernels.add(fd.explain([x]).kernels[-1].definition)
        run_checked(fd, [x])
    assert len(kernels) >= 4


def workload_plan(name, options=None):
    with FusionDefinition() as fd:
        declared = WORKLOADS[name](fd, DataType)
    return fd.explain(
        [torch.empty(shape, dtype=getattr(DataType, dtype).torch) for shape, dtype, _ in declared], options=options
    )


@pytest.mark.parametrize("name", ["rmsnorm", "softmax", "layernorm", "swiglu_split", "bias_gelu"])
def test_one_launch_with_whole_vectors(name):
    (kernel,) = workload_plan(name).kernels
    assert {feature for feature in kernel.features if feature.startswith("load:")} == {"load:16-byte-vector"}
    assert "store:vector" in kernel.features


@pytest.mark.parametrize(("name", "architecture"), list(zip(WORKLOADS, cycle([75, 80, 90]))))
def test_workloads_compile_for_real_gpus(name, architecture):
    pytest.importorskip("cupy")
    assert compile_cubin(module_source(workload_plan(name).kernels), architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize(("shape", "rows"), [((5, 6, 3), 6), ((7, 9, 12), 252)])
def test_a_loop_over_a_small_quotient_and_remainder_does_not_crash_nvrtc(shape, rows):
    pytest.importorskip("cupy")

    def body(ops, x):
        flat = ops.reshape(ops.permute(x, [2, 0, 1]), [rows, -1])
        return flat, ops.max(flat, [1])

    x = torch.empty(shape)
    plan = define(body, x).explain([x], options=Options(persistent=False))
    assert compile_cubin(module_source(plan.kernels), 90).startswith(b"\x7fELF")


def test_a_short_piece_of_overlapping_rows_does_not_crash_nvrtc():
    pytest.importorskip("cupy")
    x = torch.empty(16).as_strided((4, 3, 6), (1, 1, 1))
    plan = define(lambda ops, x: ops.sum(x, [0]), x).explain([x], options=Options(persistent=False, splits=3))
    assert compile_cubin(module_source(plan.kernels), 90).startswith(b"\x7fELF")


def test_vectors_need_proven_alignment():
    storage = torch.zeros(1024)
    fd = define(lambda ops, x: ops.neg(x), storage[:512])
    assert "load:16-byte-vector" in fd.explain([storage[4:516]]).features
    assert "load:16-byte-vector" not in fd.explain([storage[1:513]]).features


def test_a_reshaped_normalization_is_one_kernel():
    def group_norm(ops, x):
        groups = ops.reshape(x, [2, 4, 3, 8])
        return ops.reshape(ops.sub(groups, ops.sum(groups, [2, 3], keepdim=True)), [2, 12, 8])

    x = whole_numbers(2, 12, 8)
    fd = define(group_norm, x)
    run_checked(fd, [x])
    assert len(fd.explain([x]).kernels) == 1


def test_a_reduction_read_by_another_row_goes_through_memory():
    x = whole_numbers(8, 8)
    fd = define(lambda ops, x: ops.add(ops.permute(x, [1, 0]), ops.add(ops.sum(x, [1]), ops.sum(x, [1], True))), x)
    assert torch.equal(fd.execute([x])[0], x.t() + x.sum(1) + x.sum(1, True))
    (kernel,) = fd.explain([x]).kernels  # small enough for both to run in one block
    assert len(kernel.schedules) == 2 and "launch:in-turn" in kernel.features


def test_segment_set_ends_a_kernel():
    x = torch.ones(8)
    assert len(define(lambda ops, x: ops.neg(ops.segment_set(ops.neg(x))), x).explain([x]).kernels) == 2


def test_segment_set_of_an_input_costs_no_launch_and_is_a_new_tensor(device):
    x = whole_numbers(8, device=device)
    fd = define(lambda ops, x: [same := ops.segment_set(x), ops.neg(same)], x)
    assert len(fd.explain([x]).kernels) == 1
    assert run_checked(fd, [x])[0].data_ptr() != x.data_ptr()


def diamonds(depth):
    def body(ops, x):
        for _ in range(depth):
            x = ops.maximum(ops.cat([ops.slice(x, [1], [64]), ops.slice(x, [0], [1])]), ops.neg(ops.pad(x, [2, -2])))
        return x

    return body


def test_stacked_diamonds_grow_linearly():
    x = whole_numbers(64)
    run_checked(define(diamonds(20), x), [x])
    small, large = (
        sum(len(each.definition) for each in define(diamonds(n), x).explain([x]).kernels) for n in (20, 200)
    )
    assert large < 12 * small


def test_a_very_deep_program(device):
    def body(ops, x):
        for step in range(1500):
            x = ops.add(ops.permute(x, [1, 0]) if step % 100 == 0 else x, 1)
        return x

    x = whole_numbers(5, 5, device=device)
    assert torch.equal(define(body, x).execute([x])[0], x.t() + 1500)


def test_more_inputs_than_a_kernel_has_arguments(device):
    pieces = list(whole_numbers(600, 2, device=device))
    fd = define(lambda ops, *pieces: ops.cat(list(pieces)), *pieces)
    assert torch.equal(fd.execute(pieces)[0], torch.cat(pieces))
    assert max(len(kernel.parameters) for kernel in fd.explain(pieces).kernels) <= 4096 // 8
