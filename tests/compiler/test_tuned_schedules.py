"""The tuned schedules: each is chosen where it is meant to be, and is right at awkward sizes and layouts."""

import math
from dataclasses import replace

import pytest
import torch

from fuser import DataType, DeviceProfile, FusionDefinition, Options
from fuzz.languages.dice import Dice
from fuzz.languages.fusion.grammar.schedules import draw_options
from fuzz.steering import Steering
from tests.benchmarks.dynamic import DYNAMIC, variants, with_changing_extent
from tests.benchmarks.workloads import FAMILIES, build
from tests.compiler.helpers import assert_takes, define, run_checked, whole_numbers
from tests.compiler.test_schedules import workload_plan

SMALL = DeviceProfile(multiprocessors=1, max_block=64, row_registers=16, block_elements=256, shared_bytes=2048)


@pytest.mark.parametrize(
    ("name", "launches", "feature"),
    [
        ("transpose_add", 1, "schedule:tiled"),
        ("pad_cat", 1, "load:shifted"),
        ("layernorm_odd", 1, "reduce:edges"),
        ("softmax_wide", 1, "reduce:across-blocks"),
        ("cross_entropy", 2, "schedule:inner-persistent"),
        ("batchnorm", 1, "load:to-shared"),
        ("layernorm_backward", 2, "reduce:down-bands"),
        ("amax_scale", 3, "launch:backwards"),
    ],
)
def test_the_heuristics_choose(name, launches, feature):
    plan = workload_plan(name)
    assert len(plan.kernels) == launches and feature in plan.features


@pytest.mark.parametrize(
    ("name", "shape", "options", "feature"),
    [
        ("transpose_add", [24, 40], Options(tiled=True), "schedule:tiled"),
        ("transpose_add", [19, 35], Options(tiled=True, unaligned=True), "load:shifted"),
        ("pad_cat", [3, 61], Options(unaligned=True), "load:near-end"),
        ("bias_gelu", [5, 67], Options(unaligned=True), "store:part-of-vector"),
        ("sum_columns", [24, 67], Options(unaligned=True, splits=3), "load:shifted"),
        ("layernorm", [9, 515], Options(profile=SMALL), "reduce:edges"),
        ("softmax", [3, 3001], Options(profile=SMALL, cluster=4, shared=True), "load:to-shared"),
        ("layernorm_backward", [37, 72], Options(splits=5, row_threads=64), "reduce:down-bands"),
        ("rmsnorm_backward", [21, 1032], Options(profile=SMALL), "reduce:across-blocks"),
        ("softmax", [7, 760], Options(fitted=True, steps=1, block=256), "reduce:fitted"),
        ("layernorm", [5, 1101], Options(fitted=True, steps=2, unaligned=True), "reduce:fitted"),
        ("layernorm_backward", [37, 72], Options(splits=5, fitted=True, vector=1, steps=1), "reduce:fitted"),
        ("cross_entropy", [3, 200], Options(splits=3), "split:max-and-sum"),
        ("sum_columns", [600, 40], Options(profile=SMALL), "launch:overlapped"),
    ],
)
def test_agrees_with_the_oracle(device, name, shape, options, feature):
    fd, inputs = build(name, device, shape)
    assert_takes(feature, fd, inputs, options)
    run_checked(fd, inputs, options=options)


def off_boundary(tensor, lead):
    storage = tensor.new_empty(tensor.numel() + lead)
    return storage[lead:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("seed", range(len(FAMILIES)))
def test_workloads_at_random_sizes_and_schedules(device, seed):
    dice, name = Dice(seed), list(FAMILIES)[seed % len(FAMILIES)]
    shape = [dice.choice([2, 7, 16, 33, 70]), dice.choice([6, 50, 64, 130, 258, 1000, 1026])]
    shape[1] += name != "swiglu_split" and dice.chance(0.4)
    shape += [3, dice.choice([4, 5])] * (name == "batchnorm")
    torch.manual_seed(seed)
    fd, inputs = build(name, device, shape, dice.choice(["BFloat16", "Float"]))
    options = draw_options(dice, Steering())
    run_checked(fd, inputs, options=options)
    run_checked(fd, [off_boundary(each, dice.choice([1, 2, 3, 5])) for each in inputs], options=options)


def log_sum_exp(ops, x):
    top = ops.max(x, [1], keepdim=True)
    return top, ops.sum(ops.exp(ops.sub(x, top)), [1])


def test_a_row_too_long_to_hold_is_read_once_for_its_max_and_sum(device):
    x = whole_numbers(6, 8200, device=device)
    x[1, :5000] = x[2] = -math.inf
    x[3, 77], x[4, 8199], x[5] = math.inf, math.nan, x[5] * 1e30
    fd, options = define(log_sum_exp, x), Options(profile=SMALL)
    first, second = fd.explain([x], options=options).kernels
    assert first.schedule.persistent and all(buffer.position is None for buffer in second.reads)
    _, sums = run_checked(fd, [x], options=options)
    assert sums.isnan().tolist() == [False, False, True, True, True, False]


@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_variance_takes_one_pass_and_survives_a_large_mean(device, dim):
    x = whole_numbers(*[(2100, 8), (3, 8200)][dim], device=device) + 30000
    fd, options = define(lambda ops, x: ops.var_mean(x, [dim], 1), x), Options(profile=SMALL)
    first, second = fd.explain([x], options=options).kernels
    assert first.reads[0].position == 0 and all(buffer.position is None for buffer in second.reads)
    variance, _ = run_checked(fd, [x], options=options)
    torch.testing.assert_close(variance, x.double().var(dim).float(), rtol=1e-3, atol=0)


def test_a_sum_of_exponentials_around_another_rows_max_is_left_alone():
    x = whole_numbers(64, 64)
    fd = define(lambda ops, x: ops.sum(ops.exp(ops.sub(x, ops.max(x, [1]))), [1]), x)
    run_checked(fd, [x], options=Options(splits=4))


def test_independent_outputs_share_a_launch(device):
    x, y = whole_numbers(700, device=device), whole_numbers(90, 40, device=device)
    fd = define(lambda ops, x, y: (ops.neg(x), ops.sum(y, [0]), ops.max(y, [1]), ops.abs(y)), x, y)
    assert "launch:side-by-side" in fd.explain([x, y]).features and len(fd.explain([x, y]).kernels) == 1
    run_checked(fd, [x, y])


def test_a_costly_table_is_computed_once():
    angles, x = torch.empty(2048, 64), torch.empty(32, 2048, 64)
    first, second = define(lambda ops, angles, x: ops.mul(x, ops.cos(angles)), angles, x).explain([angles, x]).kernels
    assert "cosf" in first.source and "cosf" not in second.source


def test_columns_are_divided_by_norms_whose_roots_are_taken_once():
    x = torch.empty(8192, 4096)
    plan = define(lambda ops, x: ops.div(x, ops.sqrt(ops.sum(ops.mul(x, x), [0], keepdim=True))), x).explain([x])
    assert ["sqrtf" in kernel.source for kernel in plan.kernels] == [False, True, False]


@pytest.mark.parametrize(("name", "axis"), [("softmax", 0), ("softmax", 1), ("column sums", 1)])
def test_a_changing_extent_compiles_few_kernels(name, axis):
    assert variants(DYNAMIC[name], axis, Dice(0).sample(range(1, 16385), 24)) <= 8


def test_rows_of_many_lengths_are_held_in_registers_by_one_kernel(device):
    x, options = whole_numbers(5, 8, device=device), Options(profile=DeviceProfile(multiprocessors=1))
    fd = define(DYNAMIC["softmax"], x, static=False)
    fd.explain([x], options=options)
    kernels = []
    for width in (264, 520, 1032, 2048, 4088):
        x = whole_numbers(5, width, device=device)
        kernels += fd.explain([x], options=options).kernels
        run_checked(fd, [x], options=options)
    assert len({kernel.definition for kernel in kernels}) == 1 and "reduce:fitted" in kernels[0].features
    assert [kernel.schedule.row_threads for kernel in kernels] == [32, 64, 96, 128, 256]


@pytest.mark.parametrize("name", ["softmax", "layernorm"])
@pytest.mark.parametrize("widths", [(17, 23, 100, 255), (24, 64, 256), (257, 1001, 2050)])
def test_changing_rows_of_one_range_share_a_kernel(device, name, widths):
    options, texts = Options(profile=DeviceProfile(multiprocessors=1), unaligned=True), set()
    with FusionDefinition() as fd:
        FAMILIES[name]([11, 9], fd, DataType, "BFloat16", changing=9)
    fd.explain(build(name, device, [11, 9])[1], options=options)
    for width in widths:
        inputs = build(name, device, [11, width])[1]
        plan = fd.explain(inputs, options=options)
        assert "reduce:fitted" in plan.features and ("loop:skips-turns" in plan.features) == (name == "layernorm")
        texts.add(plan.kernels[0].definition)
        run_checked(fd, inputs, options=options)
    assert len(texts) == 1


@pytest.mark.parametrize("threads", [1, 8, 64])
@pytest.mark.parametrize("width", [9, 17, 23, 42])
def test_an_odd_rows_edges_are_each_taken_once(device, width, threads):
    x, weight = whole_numbers(9, width, device=device), whole_numbers(width, device=device)
    fd = define(lambda ops, x, weight: ops.add(ops.mul(x, weight), ops.sum(x, [1], True)), x, weight)
    options = Options(vector=8, unaligned=True, reduction="inner", row_threads=threads)
    assert ("reduce:edges" in fd.explain([x, weight], options=options).features) == (width > 16)
    assert torch.equal(fd.execute([x, weight], options=options)[0], x * weight + x.sum(1, keepdim=True))


def test_a_misaligned_buffer_as_long_as_narrow_indices_allow(device):
    x = torch.empty(2**31, dtype=torch.int8, device=device)[3:]  # the host never gives it more than a page
    x[:64] = torch.arange(1, 65)
    fd, options = define(lambda ops, x: ops.neg(ops.slice(x, [0], [64])), x), Options(vector=8, unaligned=True)
    assert {"index:32-bit", "load:near-end"} <= fd.explain([x], options=options).features
    assert torch.equal(fd.execute([x], options=options)[0], -x[:64])


@pytest.mark.parametrize(("filler", "by_load"), [(-math.inf, True), (-0.0, True), (0.1, False), (1e30, False)])
def test_a_load_gives_the_padding_only_if_its_dtype_can_hold_it(device, filler, by_load):
    def body(ops, x):
        return ops.pad(ops.pad(ops.cast(x, DataType.Float), [8, 0], filler), [8, 8], 2.0)

    x, options = whole_numbers(3, 16, device=device).half(), Options(vector=8)
    fd, pad = define(body, x), torch.nn.functional.pad
    assert ("splat" in fd.explain([x], options=options).kernels[0].definition) == by_load
    expected = pad(pad(x.float(), [8, 0], value=filler), [8, 8], value=2.0)
    assert torch.equal(fd.execute([x], options=options)[0].view(torch.int32), expected.view(torch.int32))


def test_odd_rows_keep_their_vectors_when_their_number_changes():
    fd = with_changing_extent("layernorm_odd", 0, "cpu")
    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in ([16381, 4099], [4099], [4099])]
    assert "store:vector" in fd.explain(inputs).features


def test_an_overlapped_kernel_waits_before_it_may_read_what_the_last_wrote():
    first, second = workload_plan("sum_columns").kernels
    assert not first.overlaps and second.overlaps and "{\n  await_last_kernel();" in second.definition
    (partial,) = (each for each in second.parameters if each.carries in first.writes)
    assert "restrict" not in partial.c_type


@pytest.mark.parametrize("options", [None, Options(vector=8, steps=8, tiled=True, fitted=True, shared=False)])
@pytest.mark.parametrize("kind", ["tiled", "pointwise", "inner"])
def test_a_long_expression_is_not_unrolled_for_many_elements(kind, options):
    def body(ops, x):
        y = ops.permute(x, [1, 0]) if kind == "tiled" else x
        for _ in range(16):
            y = ops.sin(y)
        return ops.sub(y, ops.max(y, [1], True)) if kind == "inner" else y

    x = torch.empty(4096, 4096, dtype=torch.bfloat16)
    options = options and replace(options, tiled=kind != "inner")
    (kernel,) = define(body, x).explain([x], options=options).kernels
    schedule = kernel.schedule
    unrolled = getattr(schedule, {"tiled": "thread_rows", "pointwise": "steps", "inner": "unroll"}[kind])
    assert schedule.kind == kind and schedule.vector * unrolled <= 2
    assert not schedule.persistent or schedule.shared


@pytest.mark.parametrize("expanded", [False, True])
def test_blocks_do_not_all_copy_one_small_tensor_to_shared_memory(device, expanded):
    x = whole_numbers(1, 17, 1, 200, device=device, dtype=torch.float64)[..., 1:5].expand(30, 17, 16, 4)
    x = x if expanded else x.contiguous()
    fd = define(lambda ops, x: ops.var(x, [0, 1, 2, 3], 1), x)
    options = Options(reduction="inner", shared=True, splits=19, block=128, row_threads=128, vector=2)
    assert ("copy_to_shared" in fd.explain([x], options=options).kernels[0].definition) != expanded
    run_checked(fd, [x], options=options)


def test_a_kernels_name_says_what_it_does_and_is_its_own():
    first, second = (workload_plan(name).kernels[0].name for name in ("softmax", "softmax_wide"))
    assert first != second and first[:-4] == second[:-4] == "inner_max_sum_exp_"


def test_debug_levels(monkeypatch, capsys):
    x = torch.ones(4)
    for level, shown in enumerate([[], ["1 launch"], ["__global__"], ["fd.ops.neg"], ["= neg(p0)", "stage out0"]]):
        monkeypatch.setenv("FUSER_DEBUG", str(level))
        define(lambda ops, x: ops.neg(x), x).explain([x])
        printed = capsys.readouterr().err
        assert all(text in printed for text in shown) and bool(printed) == bool(level)


def test_the_listing_of_segments_shows_index_maps_and_changing_sizes(monkeypatch, capsys):
    fd = define(
        lambda ops, x: ops.sum(ops.reshape(ops.permute(x, [1, 0]), [2, -1]), [1]), torch.ones(3, 2), static=False
    )
    fd.explain([torch.ones(3, 2)])
    monkeypatch.setenv("FUSER_DEBUG", "4")
    fd.explain([torch.ones(5, 2)])
    printed = capsys.readouterr().err
    assert "p1: Float[2, <5>] = p0[i1, i0]" in printed and "by add over axes [1]\n  stage out0" in printed


@pytest.mark.parametrize(("shape", "dim"), [((1, 1003), 1), ((1003, 3), 0), ((2, 301, 3), 1)])
def test_a_long_scan_is_cut_into_pieces(device, shape, dim):
    x = whole_numbers(*shape, device=device)
    fd, options = define(lambda ops, x: ops.cumsum(x, dim), x), Options(profile=replace(SMALL, multiprocessors=2))
    assert sum(len(kernel.schedules) for kernel in fd.explain([x], options=options).kernels) == 3
    assert torch.equal(fd.execute([x], options=options)[0], x.cumsum(dim))
