"""Scatters and updates of inputs: each way of carrying them out, against torch."""

import pytest
import torch

import fuser
from fuser import DataType, FusionDefinition, Options
from fuser.tuning import RUN_PIECE
from tests.compiler.helpers import define, run_checked, whole_numbers

ATOMIC, SORTED = Options(atomic_sums=True, inline=False, vector=4), Options(inline=False, vector=4)
REDUCING = {"scatter_add": "sum", "scatter_prod": "prod", "scatter_max": "amax", "scatter_min": "amin"}


def updating(body, *inputs):
    """A definition that writes what `body` gives, by position, to its inputs."""
    with FusionDefinition() as fd:
        handles = [fd.from_pytorch(each, static_sizes=True) for each in inputs]
        for position, value in body(fd.ops, *handles).items():
            fd.add_output(value, *([] if position is None else [handles[position]]))
    return fd


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.int8])
@pytest.mark.parametrize("options", [ATOMIC, SORTED])
def test_scatters_combine_every_value(device, dtype, options):
    x, values = (whole_numbers(rows, 8, device=device, dtype=dtype, low=-1, high=2) for rows in (5, 70))
    rows, full = torch.arange(70, device=device) // 16, whole_numbers(70, 8, device=device, low=0, high=5).long()
    forms = [(op, index) for op in REDUCING for index in (0, 1)]
    fd = define(
        lambda ops, x, v, *both: [getattr(ops, op)(x, both[at], v, 0) for op, at in forms], x, values, rows, full
    )
    for (op, at), result in zip(forms, fd.execute([x, values, rows, full], options=options), strict=True):
        index = full if at else rows[:, None].expand(-1, 8)
        assert torch.equal(result, x.double().scatter_reduce(0, index, values.double(), REDUCING[op]).to(dtype)), op


@pytest.mark.parametrize(
    "options, features",
    [(ATOMIC, {"store:atomic-vector"}), (SORTED, {"scatter:sorted"}), (None, {"scatter:sorted"})],
)
def test_sixteen_bit_sums_are_rounded_once(device, options, features):
    x, rows = torch.zeros(2, 4, device=device).bfloat16(), torch.zeros(512, dtype=torch.int64, device=device)
    inputs = [x, rows, torch.ones(512, 4, device=device).bfloat16()]
    fd = define(lambda ops, *given: ops.index_put_accumulate(*given), *inputs)
    assert fd.execute(inputs, options=options)[0][:, 0].tolist() == [512, 0]
    assert features <= fd.explain(inputs, options=options).features


@pytest.mark.parametrize("piece", [2, 5, RUN_PIECE])
@pytest.mark.parametrize(("op", "dim"), [("scatter_add", 0), ("scatter_add", 1), ("scatter_prod", 1)])
def test_runs_of_equal_positions_start_and_end_anywhere_in_their_pieces(device, piece, op, dim):
    torch.manual_seed(0)
    options = Options(inline=False, profile=fuser.DeviceProfile(block_elements=piece))
    lengths = torch.tensor([piece, 1, piece - 1, 0, piece**2 + 1, 2 * piece - 1, 3, piece + 1])
    with FusionDefinition() as fd:
        x, at, v = (fd.define_tensor([-1, -1], dtype=each) for each in (DataType.Float, DataType.Int, DataType.Float))
        fd.add_output(getattr(fd.ops, op)(x, at, v, dim))
    for counts in (lengths, lengths.flip(0) + 1, lengths + 2):  # the later calls have symbolic sizes
        ordered = torch.arange(8).repeat_interleave(counts)
        at = torch.stack([each[torch.randperm(len(ordered))] for each in (ordered, 7 - ordered)], 1 - dim)
        # Factors of 2 and 1/2 are exact in any order, and each one that is lost or repeated shows.
        values = whole_numbers(*at.shape, low=1, high=9) if op == "scatter_add" else 2 ** torch.randn(at.shape).sign()
        x = whole_numbers(2, 8, low=1, high=9).movedim(1, dim)
        inputs = [each.to(device) for each in (x, at, values)]
        assert torch.equal(
            fd.execute(inputs, options=options)[0].cpu(), x.scatter_reduce(dim, at, values, REDUCING[op])
        )
        assert "scatter:runs-in-pieces" in fd.explain(inputs, options=options).features


def test_no_thread_folds_a_long_run_alone(device):
    """One accumulator would stop at 2^24, where adding 1 changes nothing."""
    values = torch.ones(2**15, device=device)
    values[0] = 2**24
    inputs = [torch.zeros(2, device=device), torch.zeros(2**15, dtype=torch.int64, device=device), values]
    (total,) = define(lambda ops, *given: ops.index_put_accumulate(*given), *inputs).execute(inputs)
    assert total[0].item() == pytest.approx(2**24 + 2**15, abs=RUN_PIECE)


def test_sixteen_bit_sums_into_an_input_need_no_sort(device):
    x, rows = whole_numbers(3, 6, device=device).bfloat16()[:, 1:5], torch.zeros(512, dtype=torch.int64, device=device)
    inputs, expected = [x, rows, torch.ones(512, 4, device=device).bfloat16()], x.float()
    expected[0] += 512
    fd = updating(lambda ops, *given: {0: ops.index_put_accumulate(*given)}, *inputs)
    fd.execute(inputs, options=ATOMIC)
    assert torch.equal(x, expected.bfloat16())
    assert "scatter:sorted" not in fd.explain(inputs, options=ATOMIC).features


@pytest.mark.parametrize("in_place", [False, True])
def test_narrow_integers_add_by_the_hardwares_atomics_and_wrap(device, in_place):
    x, values = (torch.ones(size, device=device, dtype=torch.int8) for size in (3, 300))
    inputs = [x, torch.zeros(300, device=device, dtype=torch.int64), values]
    fd = updating(lambda ops, *given: {0 if in_place else None: ops.scatter_add(*given, 0)}, *inputs)
    assert "store:compare-and-swap" not in fd.explain(inputs).features
    assert (fd.execute(inputs) or [x])[0].tolist() == [45, 1, 1]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("op, total", [("scatter_add", 1 + 35j), ("scatter_prod", -1j)])
def test_complex_scatters_use_atomics_where_there_are_any(device, dtype, op, total):
    x, values = torch.ones(2, 3, device=device, dtype=dtype), torch.full((70, 3), 1j, device=device, dtype=dtype)
    inputs = [x, torch.arange(70, device=device) % 2, values]
    fd = define(lambda ops, *given: getattr(ops, op)(*given, 0), *inputs)
    assert fd.execute(inputs, options=ATOMIC)[0].flatten().tolist() == [total] * 6
    too_wide = (op, dtype) == ("scatter_prod", torch.complex128)
    assert ("scatter:sorted" in fd.explain(inputs, options=ATOMIC).features) == too_wide


@pytest.mark.parametrize("options", [ATOMIC, SORTED, Options(inline=True)])
@pytest.mark.parametrize("op", ["scatter", "scatter_add"])
def test_a_bad_position_is_reported(device, op, options):
    inputs = [torch.zeros(2, 4, device=device), torch.tensor([[1, 7], [2, 3]], device=device)]
    with pytest.raises(fuser.BadIndexError, match="got 7"):
        define(lambda ops, x, at: getattr(ops, op)(x, at, 1.0, 1), *inputs).execute(inputs, options=options)
        fuser.synchronize()


def test_a_lone_bad_position_is_reported_last_and_writes_nowhere(device):
    inputs = [torch.zeros(4, 512, device=device), torch.tensor([9], device=device), torch.ones(1, 512, device=device)]
    fd = updating(lambda ops, cache, at, row: {0: ops.scatter(cache, at, row, 0)}, *inputs)
    assert "index:reported-last" in fd.explain(inputs).features
    with pytest.raises(fuser.BadIndexError, match="got 9"):
        fd.execute(inputs)
        fuser.synchronize()
    assert not inputs[0].any()


def test_a_bad_position_is_reported_before_those_that_it_spoils(device):
    def body(ops, table, at, x):
        spoiled = ops.sub(ops.index_select(table, at, 0), 1)  # -1, once the bad row reads as zeros
        return ops.gather(x, spoiled, 1)

    inputs = [
        torch.ones(4, 512, device=device).long(),
        torch.tensor([9], device=device),
        torch.ones(1, 8, device=device),
    ]
    with pytest.raises(fuser.BadIndexError, match="got 9"):
        define(body, *inputs).execute(inputs)
        fuser.synchronize()


def test_an_update_from_its_own_elements_is_one_launch(device):
    def body(ops, p, m, g):
        moved = ops.add(m, g)
        return {0: ops.sub(p, moved), 1: moved}

    p, m, g = inputs = [whole_numbers(size, 9, device=device)[:5] for size in (5, 6, 7)]
    expected, fd = [p - m - g, m + g], updating(body, *inputs)
    assert len(fd.explain(inputs).kernels) == 1
    fd.execute(inputs)
    torch.testing.assert_close([p, m], expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_updates_that_read_other_elements_see_the_old_values(device, reverse):
    def body(ops, x, y):
        shifted = ops.cat([ops.slice(x, [1, 0], [40, 40]), ops.slice(y, [0, 0], [1, 40])], 0)
        return {0: shifted, 1: ops.permute(ops.add(x, y), [1, 0]), None: ops.sum(y, [0])}

    x, y = inputs = [whole_numbers(40, 40, device=device), whole_numbers(41, 40, device=device)[1:]]
    expected = [y.sum(0), torch.cat([x[1:], y[:1]]), (x + y).t()]
    results = updating(body, *inputs).execute(inputs, options=Options(reverse=reverse, block=32))
    torch.testing.assert_close([*results, x, y], expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_an_updated_statistic_is_spread_over_its_row_once(device, reverse):
    def body(ops, total, spread, x):
        new = ops.add(total, ops.sum(x, [1]))
        return {0: new, 1: ops.broadcast_in_dim(new, [16, 300], [0])}

    total, spread, x = inputs = [whole_numbers(*shape, device=device) for shape in ([16], [16, 300], [16, 300])]
    expected = total + x.sum(1)
    updating(body, *inputs).execute(inputs, options=Options(reverse=reverse))
    torch.testing.assert_close([total, spread], [expected, expected[:, None].expand(16, 300)])


def test_a_later_pass_sees_the_old_row(device):
    def body(ops, x, y):
        return {0: ops.add(x, 1), 1: ops.sub(x, ops.sum(x, [1], keepdim=True))}

    x, y = inputs = [whole_numbers(16, 300, device=device) for _ in range(2)]
    expected = [x + 1, x - x.sum(1, keepdim=True)]
    updating(body, *inputs).execute(inputs, options=Options(persistent=False))
    torch.testing.assert_close([x, y], expected)


@pytest.mark.parametrize("shape", [(1,), (4,), (1, 8), (5,), (300,)], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_positions_that_are_overwritten_are_checked_as_they_were(device, shape, reverse):
    def body(ops, at, table):
        return {0: ops.reshape(ops.index_select(table, ops.reshape(at, [-1]), 0), shape)}

    at = whole_numbers(*shape, device=device, dtype=torch.int64, low=0, high=3)
    table = torch.tensor([70, 80, 90], device=device)
    inputs = [at, table]
    expected, fd, options = table[at], updating(body, *inputs), Options(reverse=reverse, vector=4, block=128)
    fd.execute(inputs, options=options)
    fuser.synchronize()
    assert torch.equal(at, expected)
    with pytest.raises(fuser.BadIndexError, match=r"got [789]0"):
        fd.execute(inputs, options=options)
        fuser.synchronize()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_rows_position_is_checked_by_the_thread_that_overwrites_it(device, rows, reverse):
    def body(ops, at, table, x):
        return {0: ops.add(ops.index_select(table, at, 0), ops.sum(x, [1]))}

    at, table = torch.arange(rows, device=device) % 3, torch.tensor([70, 80, 90], device=device)
    x = whole_numbers(rows, 2000, device=device, dtype=torch.int64, low=0)
    inputs, expected = [at, table, x], table[at] + x.sum(1)
    updating(body, *inputs).execute(inputs, options=Options(reverse=reverse))
    fuser.synchronize()
    assert torch.equal(at, expected)


def test_autotuning_times_each_call_on_the_inputs_as_given(device):
    def body(ops, cache, at, x):
        return {0: ops.scatter_add(cache, at, x, 0), 1: ops.add(at, 16), None: ops.sum(x, [1])}

    inputs = [torch.zeros(32, 512, device=device), torch.arange(16, device=device), torch.ones(16, 512, device=device)]
    tiny = fuser.DeviceProfile(multiprocessors=1, block_elements=64)
    updating(body, *inputs).execute(inputs, options=Options(profile=tiny, autotune=True))
    fuser.synchronize()
    assert inputs[0].sum(1).tolist() == [512] * 16 + [0] * 16 and inputs[1][0] == 16


def test_inputs_that_come_to_overlap_get_another_plan(device):
    memory = whole_numbers(600, device=device)
    fd = updating(lambda ops, x, y: {0: ops.add(x, y)}, memory[:256], memory[:256])
    for start in (256, 4, 300, 0):
        x, y = memory[4:260] if start == 0 else memory[:256], memory[start : start + 256]
        expected = x + y
        fd.execute([x, y], options=Options(block=32))
        assert torch.equal(x, expected)


def test_autotuning_leaves_inputs_and_generators_alone_and_is_remembered(device, monkeypatch):
    def body(ops, x, y):
        return {0: ops.add(x, 1), None: ops.add(ops.sum(y, [1]), ops.sum(ops.rand_like(y), [1]))}

    tiny = fuser.DeviceProfile(multiprocessors=1, block_elements=64)
    x, y = inputs = [torch.zeros(2, device=device), whole_numbers(8, 256, device=device)]
    results = []
    for autotune in (False, True):
        torch.manual_seed(0)
        results += updating(body, *inputs).execute(inputs, options=Options(profile=tiny, autotune=autotune))
    torch.testing.assert_close(*results)
    assert x.tolist() == [2, 2]
    processor = fuser.runtime.devices.processor_for(y.device)
    monkeypatch.setattr(processor, "seconds", lambda *_: pytest.fail("it was timed again"))
    updating(body, *inputs).execute(inputs, options=Options(profile=tiny, autotune=True))


@pytest.mark.parametrize("budget, segments", [(0, 1), (10**9, 3)])
def test_autotuning_stops_when_it_has_compiled_enough(monkeypatch, budget, segments):
    inputs, timed = [torch.ones(size) for size in (4096, 16384, 8192)], []
    monkeypatch.setenv("FUSER_CACHE_SIZE", "0")
    monkeypatch.setattr(fuser.tuning, "TUNED_CHARACTERS", budget)
    monkeypatch.setattr(fuser.runtime.emulator.Emulator, "seconds", lambda _, plan, *calls: timed.append(plan) or 1)
    fd = define(lambda ops, *given: [ops.neg(each) for each in given], *inputs)
    plan = fd.explain(inputs, options=Options(profile=fuser.DeviceProfile(block_elements=8), autotune=True))
    offered = list(map(len, plan.candidates.values()))
    assert len(offered) == 3 and len(timed) == sum(offered[:segments])


def test_autotuning_takes_the_fastest_candidate(monkeypatch):
    x = whole_numbers(4096)
    monkeypatch.setattr(
        fuser.runtime.emulator.Emulator, "seconds", lambda _, plan, *calls: 2 - (plan.kernels[0].schedule.steps == 4)
    )
    options = Options(profile=fuser.DeviceProfile(block_elements=8), autotune=True)
    fd = define(lambda ops, x: ops.neg(x), x)
    assert fd.explain([x], options=options).kernels[0].schedule.steps == 4
    assert torch.equal(fd.execute([x], options=options)[0], -x)


def test_torch_can_take_a_scatter_that_became_an_expression(device):
    inputs = [whole_numbers(3, 3, device=device), torch.tensor([[1], [0], [2]], device=device)]
    fd = define(lambda ops, x, at: ops.matmul(ops.scatter_add(x, at, 2.0, 1), x), *inputs)
    run_checked(fd, inputs)


def test_a_small_target_of_many_atomics_has_copies(device):
    inputs = [torch.ones(4, device=device), torch.arange(2000, device=device) % 3]
    options = Options(atomic_sums=True, profile=fuser.DeviceProfile(block_elements=8))
    fd = define(lambda ops, x, at: ops.scatter_add(x, at, 1.0, 0), *inputs)
    assert fd.execute(inputs, options=options)[0].tolist() == [668, 668, 667, 1]
    assert "scatter:copies" in fd.explain(inputs, options=options).features


@pytest.mark.parametrize(("rows", "has_copies"), [(1, True), (64, False)])
def test_a_small_scatter_has_copies_only_for_a_crowd(device, rows, has_copies):
    inputs = [torch.zeros(rows, 8, device=device), torch.zeros(4096, 8, dtype=torch.int64, device=device)]
    fd, options = define(lambda ops, x, at: ops.scatter_add(x, at, 1.0, 0), *inputs), Options(atomic_sums=True)
    assert fd.execute(inputs, options=options)[0][0].tolist() == [4096] * 8
    assert ("scatter:copies" in fd.explain(inputs, options=options).features) == has_copies


@pytest.mark.parametrize("options", [ATOMIC, SORTED])
@pytest.mark.parametrize("rest", [lambda ops, y, *_: ops.neg(y), lambda ops, y, at, v: ops.scatter(y, at, v, 0)])
def test_one_part_of_an_input_takes_a_scatter_and_another_is_written(device, options, rest):
    def body(ops, x, at, v):
        first, second = ops.slice(x, [0, 0], [4, 8]), ops.slice(x, [4, 0], [8, 8])
        return {0: ops.cat([ops.scatter_add(first, at, v, 0), rest(ops, second, at, v)], 0)}

    inputs = [whole_numbers(8, 8, device=device), torch.tensor([3, 1], device=device), torch.ones(2, 8, device=device)]
    run_checked(updating(body, *inputs), inputs, options=options)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("corner", [(1, 0, 0), (0, 0, 1), (0, 1, 3)])
def test_a_write_that_starts_inside_a_vector_still_stores_vectors(device, corner, dtype, reverse):
    def raised(ops, x, dim=0):
        if dim == len(corner):
            return ops.cast(ops.add(x, 1), x.dtype())
        sizes, starts = list(x.type.shape), [0] * len(corner)
        kept = ops.slice(x, starts, [*sizes[:dim], corner[dim], *sizes[dim + 1 :]])
        rest = ops.slice(x, [*starts[:dim], corner[dim], *starts[dim + 1 :]], sizes)
        return ops.cat([kept, raised(ops, rest, dim + 1)], dim)

    x, options = whole_numbers(9, 7, 35, device=device, dtype=dtype), Options(unaligned=True, reverse=reverse)
    fd, expected = updating(lambda ops, x: {0: raised(ops, x)}, x), x.clone()
    expected[corner[0] :, corner[1] :, corner[2] :] += 1
    features = fd.explain([x], options=options).features
    fd.execute([x], options=options)
    assert torch.equal(x, expected)
    assert {"store:peeled", "store:vector"} <= features and "store:scalar" not in features


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64, torch.complex64])
def test_a_crowd_of_factors_loses_none(device, dtype):
    count = 2**15 if device == "cuda" else 2**8
    at, factors = torch.randint(5, (count,), device=device), torch.ones(count, device=device, dtype=dtype)
    if dtype in (torch.int32, torch.int64):
        factors += 2  # which wraps, and never comes to 0
    else:
        factors[torch.rand(count, device=device) < 0.5] = -1
        factors[:: count // 64] = 2
    inputs = [torch.full((2**16,), 3, device=device, dtype=dtype), at, factors]
    fd = define(lambda ops, *given: ops.scatter_prod(*given, 0), *inputs)
    assert "scatter:copies" not in fd.explain(inputs, options=ATOMIC).features
    expected = [(3 * factors[at == each].prod(dtype=dtype)).item() for each in range(5)]
    assert fd.execute(inputs, options=ATOMIC)[0][:5].tolist() == expected
