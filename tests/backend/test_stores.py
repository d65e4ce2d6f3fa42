"""Scatters, writes in place and optimizers: eager's results, in few launches."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import Options
from fuser.backend import Backend
from tests.backend.helpers import compare, compare_with_gradients


def planned(function, *inputs):
    """The plans of a compiled call, and its coverage."""
    plans = []
    backend = Backend(on_region=lambda each: plans.append(each.definition.explain(each.inputs, options=each.options)))
    return torch.compile(function, backend=backend)(*inputs), plans, backend.coverage


def test_scatters_and_their_gradients(device):
    def function(x, y, rows, full):
        return (
            x.index_add(0, rows, y, alpha=2),
            x.index_put((rows - 5,), y, accumulate=True),
            x.index_put((rows, full[:, 0]), y[:, 0], accumulate=True),
            x.scatter_add(0, full, y),
            x.scatter_reduce(0, full, y, "amax"),
            x.scatter_reduce(0, full, y, "mean", include_self=False),
            x.t().index_copy(1, rows[:2], y[:2].t()),
            x.index_fill(0, rows - 5, 3),
            x.scatter(0, full, -1),
            F.embedding(full, x, padding_idx=1),
            x[rows] * x.gather(0, full),
        )

    x, y = torch.randn(5, 8, device=device), torch.randn(12, 8, device=device)
    rows, full = torch.arange(12, device=device) * 3 % 5, torch.randint(5, (12, 8), device=device)
    assert not compare_with_gradients(function, x, y, rows, full, rtol=1e-4, atol=1e-4).left


def test_a_number_written_under_a_mask(device):
    def function(x, mask):
        y = x.clone()
        y[:, mask] = 2
        return y

    coverage = compare(function, [torch.randn(3, 4, device=device), torch.randn(4, device=device) > 0])
    assert "aten.index_put.default" in coverage.fused


def test_sums_repeat_when_torch_is_told_to_be_deterministic(device):
    x, rows = torch.randn(4000, 8, device=device), torch.randint(3, (4000,), device=device)

    def add_up(x, rows):
        return x.new_zeros(3, 8).index_add(0, rows, x)

    # A GPU's threads take another order by themselves, and the emulator's when told to.
    backends = [Backend(options=Options(atomic_sums=True, reverse=reverse)) for reverse in (False, True)]
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.compile(add_up, backend=each)(x, rows) for each in backends)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)
    torch.testing.assert_close(first.double(), add_up(x.double(), rows), rtol=0, atol=1e-3)


def cache_by_index(cache, new, place):
    cache.index_copy_(1, place, new * 2)
    return cache[0] @ cache[1].t()


def cache_by_two_indices(cache, new, place):
    cache[torch.arange(2, device=cache.device), place.expand(2)] = new[:, 0] * 2
    return cache.sum(1)


def ring(cache, new, place):
    cache[:, -1:] = new * 2
    cache[:, :1] = new
    return cache[0] @ cache[1].t()


@pytest.mark.parametrize("function", [cache_by_index, cache_by_two_indices, ring])
def test_a_write_to_a_part_touches_only_that_part(device, function):
    cache, new = torch.randn(2, 64, 8, device=device), torch.randn(2, 1, 8, device=device)
    place, twin = torch.tensor([5], device=device), cache.clone()
    result, plans, coverage = planned(function, cache, new, place)
    torch.testing.assert_close([result, cache], [function(twin, new, place), twin])
    assert "aten.copy_.default" not in coverage.left
    written = [each for kernel in plans[0].kernels for each in kernel.writes]
    assert all(each.position is not None for each in written) and "update:in-place" not in plans[0].features


def added_to(x, *subscripts):
    x[subscripts] += 1


# Each write, and the elements of a 16 x 16 input that it changes.
THROUGH_VIEWS = {
    "step": (lambda x: x[1::2].fill_(3), 128),
    "inner step": (lambda x: x[:, 1::4].mul_(2), 64),
    "step, then block": (lambda x: x[1::2, 8:].add_(1), 64),
    "block, then step": (lambda x: x[12:, ::2].sin_(), 32),
    "rows of a step": (lambda x: x[::4].index_fill_(0, torch.arange(2, device=x.device), 5), 64),
    "augmented": (lambda x: added_to(x, slice(None, None, 2)), 128),
    "augmented, nested": (lambda x: added_to(x, slice(1, None, 2), slice(8, None)), 64),
    "twice": (lambda x: x[:, ::2].add_(1).mul_(2), 128),
    "cleared diagonal": (lambda x: x.diagonal().zero_(), 16),
    "diagonal": (lambda x: x.diagonal(-2).add_(1), 14),
    "fill_diagonal_": (lambda x: x.fill_diagonal_(7), 16),
    "as_strided": (lambda x: x.as_strided([3, 5], [1, 10]).neg_(), 15),
}


@pytest.mark.parametrize("name", THROUGH_VIEWS)
def test_a_write_through_a_view_with_gaps_touches_only_that_view(device, name):
    write, changed = THROUGH_VIEWS[name]

    def function(x):
        before = x @ x
        write(x)
        return before, x.sum(0), x @ x

    x = torch.randn(16, 16, device=device)
    twin = x.clone()
    results, plans, coverage = planned(function, x)
    torch.testing.assert_close([results, x], [function(twin), twin])
    assert set(coverage.left) == {"aten.mm.default"}
    assert [math.prod(each.sizes) for kernel in plans[0].kernels for each in kernel.writes] == [changed]


@pytest.mark.parametrize("first", [lambda x: x.mul_(2), lambda x: x[::2].fill_(1), lambda x: x.diagonal().zero_()])
def test_a_write_with_a_step_keeps_an_earlier_write(device, first):
    def function(x):
        first(x)
        x[1::3] = 5

    x = torch.randn(6, 6, device=device)
    twin = x.clone()
    planned(function, x)
    function(twin)
    torch.testing.assert_close(x, twin)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_with_a_step_may_read_the_rest_of_its_input(device, dynamic):
    def function(x, y):
        x[1::2] += x[:-1:2] * x.sum(0)
        y.diagonal().copy_(x[0])
        return x * y

    compiled = torch.compile(function, backend=Backend(), dynamic=dynamic)
    for size in (6, 6, 9):
        inputs = [torch.randn(size, size, device=device) for _ in range(2)]
        twins = copy.deepcopy(inputs)
        torch.testing.assert_close([compiled(*inputs), inputs], [function(*twins), twins])


@pytest.mark.parametrize("second", [lambda y, w: y[::2].zero_(), lambda y, w: y.copy_(w), lambda y, w: y.add_(1)])
def test_two_written_inputs_may_be_parts_of_one_buffer(device, second):
    def function(x, y, w):
        x[::2].sin_()
        second(y, w)
        return x @ y, x + y

    both, w = torch.randn(2, 4, 4, device=device), torch.randn(4, 4, device=device)
    twin = both.clone()
    torch.testing.assert_close([planned(function, *both, w)[0], both], [function(*twin, w), twin])


@pytest.mark.parametrize(
    ("write", "op"),
    [
        (lambda x, y: x.addmm_(y, y, beta=2), "addmm_.default"),
        (lambda x, y: x.put_(y.argmax(), y.amin()), "put_.default"),
        (lambda x, y: x.masked_scatter_(y > 0, y), "masked_scatter_.default"),
        (lambda x, y: x.hypot_(y), "hypot_.default"),
        (lambda x, y: x.hypot_(y.double()), "hypot.default"),
        (lambda x, y: x.copy_(x.addmm(x, y)), "addmm.default"),
        (lambda x, y: (x.hypot_(y), y.zero_()), "hypot.default"),
    ],
)
def test_an_op_of_torchs_writes_in_place_where_that_is_the_same(device, write, op):
    def function(x, y):
        before = x.sum(0)
        write(x, y)
        return before, x

    inputs = [torch.randn(4, 4, device=device) for _ in range(2)]
    twins = copy.deepcopy(inputs)
    results, _, coverage = planned(function, *inputs)
    torch.testing.assert_close([results, inputs], [function(*twins), twins])
    assert f"aten.{op}" in coverage.left, coverage


@pytest.mark.parametrize("part", [lambda x: x[1::2, 1::2], lambda x: x[2:], lambda x: x[:1, :2]])
def test_as_strided_reads_the_storage_of_a_written_input(device, part):
    def function(x):
        return x.add_(1).as_strided([3], [2]) * 2

    whole = torch.randn(8, 8, device=device)
    twin = whole.clone()
    torch.testing.assert_close([planned(function, part(whole))[0], whole], [function(part(twin)), twin])


@pytest.mark.parametrize("shape", [(2,), ()])
def test_a_source_that_does_not_fit_its_diagonal_is_refused(device, shape):
    compiled = torch.compile(lambda x, y: torch.diagonal_scatter(x, y), backend=Backend())
    with pytest.raises(RuntimeError, match="expected src to have a size equal to"):
        compiled(torch.ones(4, 4, device=device), torch.ones(shape, device=device))


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_write_under_a_function_transform(device, transform):
    compare(transform(lambda x: (x * x - 1).relu_().sum()), [torch.randn(3, 4, device=device)])


@pytest.mark.parametrize("write", [lambda x: x[:, 2:4].neg_(), lambda x: x.neg_(), lambda x: x[::2].neg_()])
def test_a_returned_view_of_a_written_input_costs_no_copy(device, write):
    def function(x):
        write(x)
        return x[1:, :4]

    x = torch.randn(8, 8, device=device)
    twin = x.clone()
    result, (plan,), _ = planned(function, x)
    torch.testing.assert_close([result, x], [function(twin), twin])
    assert result.data_ptr() == x[1].data_ptr()
    assert all(each.position is not None for kernel in plan.kernels for each in kernel.writes)


@pytest.mark.parametrize(("offset", "dims"), [(0, (0, 1)), (2, (2, 0)), (-1, (-1, 1)), (-3, (0, 2))])
def test_a_write_to_a_diagonal_of_an_intermediate_fuses(device, offset, dims):
    def function(x):
        y = x * 2
        y.diagonal(offset, *dims).fill_(-9)
        return y.softmax(-1)

    coverage = compare_with_gradients(function, torch.randn(5, 4, 6, device=device))
    assert coverage.fused["aten.diagonal_scatter.default"] and not coverage.left


@pytest.mark.parametrize(("shape", "wrap"), [((3, 3), False), ((9, 3), False), ((9, 3), True), ((3, 3, 3), False)])
def test_a_diagonal_is_filled_in_each_matrix_of_a_batch(device, shape, wrap):
    compiled = torch.compile(lambda x: x.fill_diagonal_(7, wrap=wrap), backend=Backend())
    batch = torch.randn(3, *shape, device=device)
    twin = batch.clone()
    for mine, eagers in zip(batch, twin, strict=True):
        assert compiled(mine) is mine
        eagers.fill_diagonal_(7, wrap=wrap)
    assert torch.equal(batch, twin)


def test_the_old_value_is_read_before_it_is_written(device):
    def function(x, y):
        before, product = x.float().sum(0), x @ y
        x[1:3] = y[:2]
        y.mul_(x.flip(0))
        return before, product + x, x @ y

    inputs = [torch.randn(4, 4, device=device) for _ in range(2)]
    twins = copy.deepcopy(inputs)
    torch.testing.assert_close([planned(function, *inputs)[0], inputs], [function(*twins), twins])


def test_running_statistics_cost_no_launch(device):
    x, mean, var = torch.randn(40, 8, device=device), torch.zeros(8, device=device), torch.ones(8, device=device)
    twins = [mean.clone(), var.clone()]
    result, (plan,), coverage = planned(lambda *given: F.batch_norm(*given, training=True), x, mean, var)
    torch.testing.assert_close([result, mean, var], [F.batch_norm(x, *twins, training=True), *twins])
    assert len(plan.kernels) == 1 and not coverage.left


def test_a_bad_index_writes_nowhere(device):
    cache = torch.zeros(4, 8, device=device)
    compiled = torch.compile(lambda cache, place: cache.index_fill_(0, place, 1), backend=Backend())
    with pytest.raises(fuser.BadIndexError, match="got 9"):
        compiled(cache, torch.tensor([2, 9], device=device))
        fuser.synchronize()
    assert cache.sum(1).tolist() == [0, 0, 8, 0]


@pytest.mark.parametrize("foreach", [True, False])
def test_an_optimizer_updates_many_tensors_in_few_launches(device, foreach):
    weights = [torch.randn(size, device=device, requires_grad=True) for size in (64, 7, 64, 33)]
    twins = copy.deepcopy(weights)

    def stepper(some):
        optimizer = torch.optim.AdamW(some, 0.1, foreach=foreach)
        for each in some:
            each.grad = each.detach().sin()
        optimizer.step()
        return optimizer.step

    _, plans, coverage = planned(stepper(weights))
    stepper(twins)()
    torch.testing.assert_close(weights, twins)
    assert sum(len(plan.kernels) for plan in plans) <= 2 and not coverage.left


def test_foreach_ops(device):
    def function(*some):
        norms = torch._foreach_norm(some)
        scaled = torch._foreach_addcdiv(some, some, torch._foreach_add(torch._foreach_abs(some), 1), [0.5, 2])
        return norms, torch._foreach_lerp(scaled, torch._foreach_maximum(some, 0), 0.25), torch._foreach_pow(2, some)

    assert not compare(function, [torch.randn(size, device=device) for size in (5, 40)]).left


def test_foreach_ops_keep_their_keywords(device):
    def function(*some):
        moved = torch._foreach_sub(some, torch._foreach_neg(some), alpha=0.25)
        torch._foreach_add_(moved, some, alpha=-2)
        torch._foreach_addcmul_(moved, some, some, value=0.5)
        return moved, torch._foreach_norm(moved, 1, dtype=torch.float64)

    assert not compare(function, [torch.arange(size, device=device).float() for size in (5, 40)]).left


def test_a_short_topk_and_its_gradient(device):
    def function(x):
        values, places = x.softmax(-1).topk(3)
        return values / values.sum(-1, keepdim=True), places, x.topk(2, 0, largest=False).values

    assert not compare_with_gradients(function, torch.randn(6, 40, device=device)).left


def test_fused_draws_keep_the_chance_and_the_gradient(device):
    backend, x = Backend(), torch.ones(64, 256, device=device, requires_grad=True)
    compiled = torch.compile(lambda x: F.dropout(x * 3, 0.25), backend=backend, options={"fused_draws": True})
    first, second = compiled(x), compiled(x)
    assert first.unique().tolist() == [0, 4] and not torch.equal(first, second)
    assert all(abs((part == 0).float().mean() - 0.25) < 0.03 for part in first.view(-1, 4).unbind(1))
    assert abs(((first[:, ::2] == 0) & (first[:, 1::2] == 0)).float().mean() - 1 / 16) < 0.015
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first) and not backend.coverage.left


def test_one_layer_of_a_stacked_cache_is_not_copied_to_be_read_or_returned(device):
    def function(cache, row):
        cache.index_copy_(0, torch.arange(2, 3, device=device), row.sin()[None])
        return cache[:3], cache @ row

    stack, row = torch.randn(3, 64, 8, device=device), torch.randn(8, device=device)
    twin = stack.clone()
    mine, plans, _ = planned(function, stack[1], row)
    torch.testing.assert_close([*mine, stack], [*function(twin[1], row), twin])
    assert mine[0].data_ptr() == stack[1].data_ptr()
    made = [each for plan in plans for kernel in plan.kernels for each in kernel.writes if each.position is None]
    assert all(each.nbytes < stack[1].nbytes for each in made)
