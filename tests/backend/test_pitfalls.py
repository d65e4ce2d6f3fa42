"""Ordinary code that only resembles what torch traces wrongly is still fused."""

import pytest
import torch

from tests.backend.helpers import compare, compare_with_gradients


def cached_keys(cache, x):
    cache[:, :1] = x[:, :1].sin()
    return cache[:, None].expand(-1, 2, -1) * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.where((x > 0)[:, None].expand(-1, 2, -1) & (y > 0)[:, None], 1.0, 2.0),
        lambda x, y: (x.view(torch.int32) | 1) + (y.view(torch.int32) & 3),
        lambda x, y: (x.unfold(1, 2, 2) * 2).add_(1),
        lambda x, y: torch.nn.functional.dropout(x + y, 0.5, training=False) * 2,
        lambda x, y: torch.nn.functional.linear(x.expand(2, -1, -1), y, y[:, 0]).relu_(),
        cached_keys,
    ],
)
def test_a_view_that_is_only_read_leaves_the_graph_compiled(function):
    assert compare(function, [torch.randn(3, 4), torch.randn(3, 4)]).regions > 0


def test_a_graph_that_runs_eagerly_keeps_the_sign_of_a_base():
    def function(x):
        y = x * 2
        y.unfold(0, 1, 2).zero_()
        return y, (-2) ** x

    assert compare(function, [torch.arange(4.0)]).regions == 0


def test_alpha_survives_a_float_that_changes():
    calls = [[torch.ones(3), number] for number in (1.5, 0.25, 3.0)]
    compare(lambda x, f: (torch.rsub(x, f, alpha=-2), torch.sub(x, f, alpha=3)), *calls, dynamic=None)


def test_a_written_input_is_returned_in_its_own_place():
    def function(x, tracked, plain):
        result = x * tracked.exp()
        tracked.eq_(x)
        return result, torch.atleast_2d(plain).cumprod_(-1)

    def inputs():
        return torch.tensor(2.0, requires_grad=True), torch.full((1, 1), 5.0), torch.full((1, 1), 7.0)

    torch.testing.assert_close(torch.compile(function, backend="fuser")(*inputs()), function(*inputs()))


@pytest.mark.parametrize("windows", [lambda y: y.unfold(1, 2, 1), lambda y: y.as_strided([2, 5], [1, 1])])
def test_a_result_of_overlapping_windows_gets_its_whole_gradient(device, windows):
    assert compare_with_gradients(lambda x: windows(x * 2), torch.randn(2, 3, device=device)).regions


def test_a_write_through_windows_is_seen_behind_an_idle_dropout():
    def function(x):
        kept = torch.nn.functional.dropout(x, training=False)
        kept.unfold(-1, 1, 3).zero_()
        return kept

    torch.testing.assert_close(torch.compile(function, backend="fuser")(torch.ones(3)), torch.tensor([0.0, 1, 1]))


def test_a_view_as_its_own_dtype_takes_a_write_as_in_eager():
    def function(x, source):
        whole = (base := x * 2).view(x.dtype)
        part = whole[1:]
        whole.put_(torch.tensor([1]), source, True)
        return part, base

    x, source = torch.ones(3), torch.ones(1, requires_grad=True)
    results = [each(x, source) for each in (torch.compile(function, backend="fuser"), function)]
    torch.testing.assert_close(*results)
    assert [each.requires_grad for each in results[0]] == [each.requires_grad for each in results[1]]


@pytest.mark.parametrize("loss", [torch.nn.functional.huber_loss, torch.nn.functional.mse_loss])
def test_the_mean_loss_of_an_empty_batch_has_a_gradient(loss):
    compare_with_gradients(lambda x: loss(x, x * 2), torch.ones(0))


@pytest.mark.parametrize("view", [lambda y: y.diagonal(1), lambda y: y.unfold(1, 2, 2)])
def test_a_view_of_a_result_with_other_strides_than_traced_has_eagers(view):
    compare(lambda x, y: view(torch.special.xlog1py(x, y)), [torch.rand(4, 3).t(), torch.rand(3, 4)])


@pytest.mark.parametrize("write", [lambda whole, y: whole[1].copy_(y), lambda whole, y: whole.__setitem__(1, y)])
def test_a_gradient_that_is_written_through_detach_reaches_its_source(write):
    def function(x, y):
        base = x.detach() * 2
        part = (whole := base.detach())[1]
        write(whole, y)
        return part, base

    y = torch.ones(3, requires_grad=True)
    part, base = torch.compile(function, backend="fuser")(torch.ones(2, 3), y)
    assert not base.requires_grad
    assert torch.autograd.grad(part.sum(), y)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_running_product_minds_zeros(device, dim, dynamic):
    rows = [[2, 3, -1, 2, 4], [0, 3, 2, 1, 2], [2, -3, 0, 4, 2], [3, 0, 2, 0, 5], [1, 2, 2, 3, 0], [0, 0, 0, 0, 0]]
    x = torch.tensor(rows, dtype=torch.float32, device=device)
    compare_with_gradients(lambda x: x.cumprod(dim), x, dynamic=dynamic)


def test_a_running_product_of_one_factor_has_slope_one(device):
    compare_with_gradients(lambda x: x.cumprod(1), torch.tensor([[torch.inf], [torch.nan], [2.0]], device=device))


def test_the_gradient_of_a_running_product_takes_the_same_few_ops_at_any_length(device):
    def fused(length):
        torch.compiler.reset()
        coverage = compare_with_gradients(lambda x: x.cumprod(0), torch.rand(length, 3, device=device) / 5 + 0.9)
        assert not coverage.left
        return coverage.fused

    assert fused(40) == fused(80)
    assert not torch.ops.aten.cumprod_backward.default.py_kernels


def test_a_running_product_has_its_second_derivative_at_a_zero():
    def twice(x):
        return torch.func.grad(lambda x: torch.func.grad(lambda x: x.cumprod(0).sum())(x).square().sum())(x)

    compare(twice, [torch.tensor([2.0, 0.0, 3.0, 0.0, 5.0])])


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_fuses_outside_training(device, inplace):
    layer = torch.nn.RReLU(0.1, 0.4, inplace).eval()
    coverage = compare_with_gradients(lambda x: layer(x * 2) + 1, torch.randn(3, 4, device=device))
    assert not coverage.left


def test_rrelu_with_its_bounds_the_wrong_way_round_is_refused():
    with pytest.raises(RuntimeError, match=r"[Ll]ower bound"):
        torch.compile(lambda x: torch.nn.functional.rrelu(x, 0.4, 0.1), backend="fuser")(torch.randn(3))
