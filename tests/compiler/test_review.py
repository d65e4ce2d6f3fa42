"""Work that a plan would waste: cache lines touched for a few bytes, and values worked out to be dropped."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fuser import DeviceProfile, FusionDefinition, Options, pipeline, tuning
from fuser.schedule import review
from fuser.schedule.traffic import traffic_of
from tests.compiler.helpers import define, run_checked, whole_numbers
from tests.compiler.test_stores import updating

# Small tensors are large to this device.
TINY = Options(profile=DeviceProfile(multiprocessors=1, block_elements=512, cache_bytes=1024))


@pytest.fixture
def launched(monkeypatch):
    """Collects the launches that are planned."""
    launches, write = [], pipeline.write_kernel
    monkeypatch.setattr(pipeline, "write_kernel", lambda step, wide: launches.append(step) or write(step, wide))
    return launches


@pytest.fixture
def estimate(launched):
    """The traffic of a definition's one segment, by the schedule that the options force."""

    def estimate(body, x, **forced):
        define(body, x).explain([x], options=Options(**forced))
        ((loops,),) = launched.pop().strands
        return traffic_of(loops, DeviceProfile())

    return estimate


def test_an_estimate_counts_each_line_that_an_instruction_touches(estimate):
    x, lines = torch.empty(256, 512), 256 * 512 * 4 // 128
    dense = estimate(lambda ops, x: ops.neg(x), x, vector=4)
    assert (dense.memory, dense.lines, dense.is_wasteful) == (2 * x.nbytes, lines * (10 + 66), False)
    turned = estimate(lambda ops, x: ops.neg(x), x.t(), vector=1, tiled=False)
    assert (turned.memory, turned.lines, turned.is_wasteful) == (2 * x.nbytes, lines * (32 * 10 + 66), True)


@pytest.mark.parametrize("shape", [(256, 512), (255, 513)])
def test_an_estimate_follows_the_threads_of_each_kind_of_schedule(estimate, shape):
    x = torch.empty(shape)
    for dim, along, across in ((1, "inner", "outer"), (0, "outer", "inner")):
        good, bad = (
            estimate(lambda ops, x, dim=dim: ops.sum(x, [dim]), x, reduction=kind, vector=1, row_threads=threads)
            for kind, threads in ((along, 32 if along == "inner" else 1), (across, 32 if across == "inner" else 1))
        )
        assert (good.is_wasteful, bad.is_wasteful) == (False, True)
        assert bad.lines > 8 * good.lines


def test_an_estimate_counts_the_multiprocessors_that_have_no_block(estimate):
    x = torch.empty(32, 2**16)
    forced = {"vector": 4, "cluster": 1, "splits": 1, "row_threads": 1024}
    cost = estimate(lambda ops, x: ops.sum(x, [1]), x, **forced)
    assert cost.total - 132 * 65536 > cost.memory * 132 / 32


def plain_and_permuted(x):
    with FusionDefinition() as fd:
        doubled = fd.ops.mul(fd.from_pytorch(x, static_sizes=True), 2)
        fd.add_output(doubled)
        fd.add_output(fd.ops.neg(doubled), stride_order=[1, 2, 0, 3])
    return fd


def short_rows_reduced_and_stored(x):
    def body(ops, x):
        largest = ops.max(ops.slice(x, [0, 0], [x.size(0), 4]), [1], True)
        return ops.sub(x, largest), ops.add(x, largest)

    return define(body, x)


def scan_of_pairs(x):
    return define(lambda ops, x: ops.cumsum(x, 1), x)


@pytest.mark.parametrize(
    "make, shape",
    [(plain_and_permuted, (64, 40, 7, 7)), (short_rows_reduced_and_stored, (8191, 7)), (scan_of_pairs, (1024, 64, 2))],
)
def test_a_wasteful_segment_is_planned_again(device, monkeypatch, launched, make, shape):
    x = whole_numbers(*shape, device=device)

    def lines():
        launched.clear()
        run_checked(make(x), [x], options=TINY)
        parts = (loops for launch in launched for strand in launch.strands for loops in strand)
        return sum(traffic_of(loops, TINY.profile).lines for loops in parts)

    run_checked(make(x), [x], options=replace(TINY, autotune=True))
    reviewed = lines()
    monkeypatch.setattr(tuning, "WASTEFUL", float("inf"))
    assert reviewed < lines() / 2


def reviews(fd, x, options=TINY):
    return {feature for feature in fd.explain([x], options=options).features if feature.startswith("review:")}


def test_a_plan_says_what_its_review_changed():
    pairs, planes = torch.empty(1024, 64, 2), torch.empty(64, 40, 7, 7)
    assert reviews(scan_of_pairs(pairs), pairs) == {"review:schedule"}
    assert "review:regrouped" in reviews(plain_and_permuted(planes), planes)


def test_forced_kinds_and_changing_sizes_get_no_review():
    x = torch.empty(1024, 64, 2)
    fd = define(lambda ops, x: ops.cumsum(x, 1), x, static=False)
    assert not reviews(fd, x, replace(TINY, persistent=False))
    assert reviews(fd, x)
    assert not reviews(fd, torch.empty(1000, 64, 2))


def test_a_plan_makes_few_estimates_of_alternatives(monkeypatch):
    x, made = torch.empty(1024, 64, 2), []
    monkeypatch.setattr(review, "traffic_of", lambda *given: made.append(given) or traffic_of(*given))
    monkeypatch.setattr(tuning, "REVIEW_EFFORT", 40)
    assert reviews(define(lambda ops, x: [ops.cumsum(ops.add(x, n), 1) for n in range(30)], x), x)
    assert len(made) < 30 + 20


def test_results_in_one_order_share_their_loads(device):
    x = whole_numbers(256, 512, device=device)
    plan = define(lambda ops, x: [ops.neg(x), ops.abs(x), ops.sum(x, [1])], x).explain([x], options=TINY)
    assert [len(kernel.schedules) for kernel in plan.kernels] == [1]
    assert not any(feature.startswith("review:") for feature in plan.features)


def launches(body, *inputs):
    fd = define(body, *inputs)
    run_checked(fd, inputs, options=TINY)
    return len(fd.explain(inputs, options=TINY).kernels)


def test_a_costly_piece_is_not_worked_out_under_its_padding(device):
    x = whole_numbers(64, 32, device=device) / 9
    assert launches(lambda ops, x: ops.pad(ops.sin(x), [0, 0, 0, 512]), x) == 2
    assert launches(lambda ops, x: ops.pad(ops.sin(x), [0, 0, 1, 1]), x) == 1
    assert launches(lambda ops, x: ops.pad(ops.neg(x), [0, 0, 0, 512]), x) == 1
    assert launches(lambda ops, x: ops.pad(ops.acos(x), [0, 0, 0, 64]), x.to(torch.complex64)) == 2


def test_a_costly_value_is_not_worked_out_for_each_slice(device):
    def differences(op, ops, x):
        values = getattr(ops, op)(x)
        return ops.sub(ops.slice(values, [1], [4096]), ops.slice(values, [0], [4095]))

    x = whole_numbers(4096, device=device).to(torch.complex64)
    assert [launches(partial(differences, op), x) for op in ("acosh", "neg")] == [2, 1]
    assert launches(partial(differences, "exp"), x.real.contiguous()) == 1


def test_a_draw_is_not_made_for_the_rest_of_a_cat():
    def body(ops, x):
        return ops.cat([ops.randn_like(x, rng_seed=1, rng_offset=0), x], 1)

    x = torch.empty(64, 64)
    assert len(define(body, x).explain([x], options=TINY).kernels) == 2


@pytest.mark.parametrize("rows, width, expected", [(500, 1, 2), (50, 1, 1), (50, 64, 1)])
def test_scattered_reads_of_a_large_table_are_made_once(device, rows, width, expected):
    def body(ops, x, at):
        return (taken := ops.index_select(x, at, 0)), ops.pad(taken, [0, 0, 1, 1])

    at = whole_numbers(2000, device=device, low=0, high=rows).long()
    assert launches(body, whole_numbers(rows, width, device=device), at) == expected


def test_a_gather_along_rows_is_transposed_in_tiles(device):
    inputs = [whole_numbers(96, 80, device=device), whole_numbers(72, device=device, low=0, high=80).long()]
    fd = define(lambda ops, x, at: ops.neg(ops.permute(ops.index_select(x, at, 1), [1, 0])), *inputs)
    run_checked(fd, inputs, options=TINY)
    assert "schedule:tiled" in fd.explain(inputs, options=TINY).features


def test_a_tile_that_is_mostly_loads_runs_their_way():
    def wide(planes):
        x = torch.empty(planes, 16, 255, 255)
        plan = define(lambda ops, x: ops.set(ops.permute(ops.sum(x, [0]), [0, 2, 1])), x).explain([x])
        return plan.kernels[0].schedules[0].threads_wide

    assert (wide(1), wide(8)) == (32, 8)


def test_rows_are_not_held_where_their_registers_would_spill():
    x = torch.empty(256, 128256, dtype=torch.int32)
    plan = define(lambda ops, x: ops.cat([ops.min(x, [1], True), x, x], 1), x).explain([x])
    assert [schedule.persistent for kernel in plan.kernels for schedule in kernel.schedules] == [False]


def test_a_table_is_stored_if_its_many_readers_would_move_more(device):
    x, y = (whole_numbers(rows, 3, device=device, dtype=torch.float64)[:500] for rows in (500, 501))
    many, few = (whole_numbers(count, device=device, low=0, high=500).long() for count in (2000, 20))

    def compared(ops, x, y, at):
        return ops.index_select(ops.ne(x, y), at, 0)

    assert (launches(compared, x, y, many), launches(compared, x, y, few)) == (2, 1)
    assert launches(lambda ops, x, at: ops.index_select(ops.neg(x), at, 0), x, many) == 1


def test_a_large_short_sum_is_not_left_to_the_few_blocks_of_a_total():
    def kinds(x, dims):
        plan = define(lambda ops, x: ops.sum(ops.sum(x, [0]), dims), x).explain([x])
        return [(each.kind, kernel.grid > 132) for kernel in plan.kernels for each in kernel.schedules]

    x = torch.empty(16, 512, 1024)
    assert kinds(x, [0, 1]) == [("outer", True), ("inner", False)]
    assert kinds(x, [1]) == [("inner", True)]


def test_reductions_of_the_same_scattered_loads_make_them_once():
    def body(ops, x, y):
        pairs = ops.add(ops.reshape(x, [2**23, 2]), y)
        return ops.var_mean(ops.reshape(pairs, [16, 2**18, 4]), [0, 1], 0)

    inputs = [torch.empty(2**20, 16).t(), torch.empty(2**23, 2, dtype=torch.half)]
    kernels = define(body, *inputs).explain(inputs).kernels
    assert [len(kernel.schedules) for kernel in kernels if any(each.position == 0 for each in kernel.reads)] == [1]


def test_autotuning_reviews_a_plan_once(device, monkeypatch):
    x, made = whole_numbers(1024, 64, 2, device=device), []
    monkeypatch.setattr(pipeline, "Review", lambda *given: made.append(given) or review.Review(*given))
    plan = scan_of_pairs(x).explain([x], options=replace(TINY, autotune=True))
    assert len(made) == 1 and (plan.candidates or "schedule:tuned" in plan.features)


def test_stores_with_gaps_go_one_to_a_thread(device):
    x = whole_numbers(16384, device=device)[::2]
    fd = updating(lambda ops, x: {0: ops.neg(x)}, x)
    run_checked(fd, [x], options=TINY)
    assert [each.vector for kernel in fd.explain([x], options=TINY).kernels for each in kernel.schedules] == [1]


def test_rows_that_would_fill_all_registers_are_read_again():
    inputs = [torch.empty(128, 2**18), torch.empty(128, 2**18)]
    plan = define(lambda ops, x, y: ops.mul(ops.add(x, y), ops.sum(ops.mul(x, y), [1], True)), *inputs).explain(inputs)
    assert [schedule.persistent for kernel in plan.kernels for schedule in kernel.schedules] == [False]


@pytest.mark.parametrize("order, kinds", [([2, 1, 0], ["outer"]), ([0, 1, 2], ["outer", "tiled"])])
def test_a_scan_leaves_transposing_to_a_later_kernel(device, order, kinds):
    x = whole_numbers(40, 20, 64, device=device)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cumsum(fd.from_pytorch(x, static_sizes=True), 1), stride_order=order)
    run_checked(fd, [x], options=TINY)
    assert [each.kind for kernel in fd.explain([x], options=TINY).kernels for each in kernel.schedules] == kinds


def test_results_in_three_orders_are_not_scattered(launched):
    x = torch.empty(255, 4, 5, 6576, dtype=torch.complex128)
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x, static_sizes=True)
        left, right = (fd.ops.slice(given, [0, 0, 0, at], [255, 4, 5, at + 3288]) for at in (0, 3288))
        fd.add_output(difference := fd.ops.sub(right, left), stride_order=[1, 2, 0, 3])
        fd.add_output(left, stride_order=[2, 0, 3, 1])
        fd.add_output(difference, stride_order=[3, 0, 1, 2])
    fd.explain([x])
    costs = [traffic_of(loops, DeviceProfile()) for launch in launched for strand in launch.strands for loops in strand]
    assert costs and all(each.lines < each.memory for each in costs)


def test_a_sort_works_out_each_element_once(device):
    x = whole_numbers(6, 24, device=device)
    assert launches(lambda ops, x: ops.argsort(ops.neg(x), 1), x) == launches(lambda ops, x: ops.argsort(x, 1), x) + 1


@pytest.mark.parametrize("op, expected", [("fmod", 2), ("add", 1)])
def test_a_table_of_integer_remainders_is_stored(device, op, expected):
    x, row = (whole_numbers(*shape, device=device, low=1, high=9).long() for shape in ((64, 48), (48,)))
    assert launches(lambda ops, x, a, b: ops.add(x, getattr(ops, op)(a, b)), x, row, row + 1) == expected


def test_a_narrow_operand_does_not_leave_most_multiprocessors_idle(monkeypatch):
    monkeypatch.setattr(tuning, "WASTEFUL", float("inf"))

    def body(ops, x):
        values = ops.acosh(x)
        return ops.sub(values, ops.sum(values, [0], True))

    x = torch.empty(4092, 1025, dtype=torch.int8)
    assert [kernel.grid for kernel in define(body, x).explain([x]).kernels] == [129]


def test_a_total_of_costly_terms_is_spread_over_more_blocks():
    def grids(body, *inputs):
        return [kernel.grid for kernel in define(body, *inputs).explain(inputs).kernels]

    x, at = torch.empty(2**18), torch.empty(2**18, dtype=torch.int64)
    assert len(grids(lambda ops, x: ops.sum(ops.exp(x)), x)) == 1
    assert grids(lambda ops, x, at: ops.sum(ops.index_select(x, at, 0)), x, at) == [128, 1]
    narrow, wide = (torch.empty(2000, width, dtype=torch.complex64) for width in (64, 1024))
    assert [len(grids(lambda ops, x: ops.sum(ops.exp(x), [0]), x)) for x in (narrow, wide)] == [2, 1]


@pytest.mark.parametrize("length, kept, expected", [(512, 1, 2), (512, 0, 1), (32, 1, 1)])
def test_a_broadcast_value_is_stored_if_its_sources_would_leave_the_cache(device, length, kept, expected):
    shape = (8, length) if kept else (length, 8)

    def body(ops, x, a, b):
        return ops.add(x, ops.broadcast_in_dim(ops.mul(a, b), list(shape), [kept]))

    a, b = (whole_numbers(2 * length, device=device)[start::2] for start in (0, 1))
    assert launches(body, whole_numbers(*shape, device=device), a, b) == expected


def test_a_tile_serves_the_operand_that_a_cache_would_serve_least():
    near, far = torch.empty(32, 512, 1024).transpose(1, 2), torch.empty(1024, 512, 32).permute(2, 0, 1)
    for inputs in ([near, far], [far, near]):
        (kernel,) = define(lambda ops, x, y: ops.add(x, y), *inputs).explain(inputs).kernels
        assert kernel.schedules[0].width.value == 1024 * 512


def test_a_broadcast_value_is_not_stored_for_a_sum_over_its_repeats(device):
    def body(ops, x, a, b):
        return ops.sum(ops.mul(x, ops.broadcast_in_dim(ops.mul(a, b), [20, 512], [1])), [0])

    a, b = (whole_numbers(1024, device=device)[start::2] for start in (0, 1))
    assert launches(body, whole_numbers(20, 512, device=device), a, b) == 1


@pytest.mark.parametrize("picks, expected", [((200, 1, 9), 2), ((200, 1, 1), 1), ((4, 1, 9), 1)])
def test_a_gather_is_stored_if_another_would_read_its_operands_at_random(device, picks, expected):
    def body(ops, x, first, second):
        return ops.take_along_axis(ops.take_along_axis(x, first, 2), second, 0)

    first = whole_numbers(200, 4, 9, device=device, low=0, high=3).long()
    second = whole_numbers(*picks, device=device, low=0, high=200).long()
    assert launches(body, whole_numbers(200, 4, 3, device=device), first, second) == expected


def test_blocks_that_read_the_same_lines_start_together():
    def interleaves(length):
        x = torch.empty(length, 8, 2, 2).permute(3, 1, 0, 2)
        (kernel,) = define(lambda ops, x: ops.neg(x), x).explain([x]).kernels
        return kernel.schedule.stretches

    assert [interleaves(2**20), interleaves(2**14)] == [8, 1]


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_interleaved_blocks_reach_each_element_once(device, tiled, dynamic):
    options = Options(interleaved=True, tiled=tiled, block=32, steps=2)
    views = [whole_numbers(length, 5, 3, 2, device=device).permute(3, 1, 0, 2) for length in (331, 1000, 2)]
    for x in views:
        if x is views[0] or not dynamic:
            with FusionDefinition() as fd:
                fd.add_output(fd.ops.neg(fd.from_pytorch(x, static_sizes=not dynamic)))
        assert torch.equal(fd.execute([x], options=options)[0], -x)
        assert x is views[-1] or "launch:interleaved" in fd.explain([x], options=options).features


def test_a_small_result_does_not_choose_the_way_that_long_columns_are_read():
    def body(ops, x, y):
        return ops.maximum(ops.broadcast_in_dim(ops.sum(x, [0]), [6272, 2], [0]), y)

    inputs = [torch.empty(shape, dtype=torch.int64) for shape in ((2673, 6272), (6272, 2))]
    assert [kernel.schedule.kind for kernel in define(body, *inputs).explain(inputs).kernels] == ["outer"]


@pytest.mark.parametrize(
    "shape, use, expected",
    [
        ((35, 72), lambda ops, x: ops.sum(x, [1]), 2),
        ((35, 72), lambda ops, x: ops.neg(ops.permute(x, [1, 0])), 2),
        ((35, 72), lambda ops, x: ops.neg(ops.reshape(ops.neg(x), [-1])), 1),
        ((60, 2, 21), lambda ops, x: ops.sum(x, [2]), 1),
        ((35, 72), lambda ops, x: ops.neg(ops.slice(ops.permute(x, [1, 0]), [0, 0], [3, 35])), 1),
    ],
)
def test_a_reshape_that_tangles_its_memory_is_stored_before_it_is_reordered(device, shape, use, expected):
    x = whole_numbers(42, 60, device=device).t()
    assert launches(lambda ops, x: use(ops, ops.reshape(x, list(shape))), x) == expected


def test_a_reshape_of_repeated_elements_is_not_stored():
    x = torch.empty(2**20, 16)
    fd = define(lambda ops, x: ops.min(ops.broadcast_in_dim(x, [2**20, 16, 3], [0, 1])), x)
    assert [kernel.schedule.kind for kernel in fd.explain([x]).kernels] == ["inner", "inner"]


def test_a_flattened_batch_is_not_stored_when_its_sizes_change():
    batches = [torch.empty(n, side, side, c).permute(0, 3, 1, 2) for n, c, side in ((16, 128, 64), (24, 120, 56))]
    fd = define(lambda ops, x: ops.sum(ops.reshape(x, [x.size(0), -1]), [1]), batches[0], static=False)
    assert [len(fd.explain([x]).kernels) for x in batches] == [1, 1]


@pytest.mark.parametrize("side, stretches", [(1024, 8), (64, 1)])
def test_a_batch_shares_each_read_of_a_large_bias(side, stretches):
    inputs = [torch.empty(batch, 12, side, side) for batch in (8, 1)]
    (kernel,) = define(lambda ops, x, bias: ops.add(x, bias), *inputs).explain(inputs).kernels
    assert kernel.schedule.stretches == stretches


@pytest.mark.parametrize("first", ["log2", "sqrt"])
def test_a_thread_makes_few_complex_calls_in_a_row(first):
    x = torch.empty(1000, 4096, dtype=torch.complex64).t()
    (kernel,) = define(lambda ops, x: ops.atan(getattr(ops, first)(x)), x).explain([x]).kernels
    assert kernel.schedule.vector * kernel.schedule.thread_rows == 4


@pytest.mark.parametrize(
    "dtype, width, shape",
    [
        (torch.complex128, 2728, (8, 128)),
        (torch.complex128, 2729, (16, 256)),
        (torch.float32, 2728, (8, 128)),
        (torch.float32, 2724, (16, 256)),
        (torch.bfloat16, 2720, (8, 128)),
        (torch.bfloat16, 2724, (32, 256)),
        (torch.bfloat16, 28, (8, 128)),  # one tile takes whole rows
    ],
    ids=str,
)
def test_a_tile_is_wider_where_rows_start_inside_sectors(device, dtype, width, shape):
    x = whole_numbers(width, 512, device=device).to(dtype).t()
    fd = define(lambda ops, x: ops.cast(ops.neg(x), x.dtype()), x)
    (kernel,) = fd.explain([x], options=TINY).kernels
    assert (kernel.schedule.threads_wide, kernel.schedule.block) == shape
    assert torch.equal(fd.execute([x], options=TINY)[0], -x)
