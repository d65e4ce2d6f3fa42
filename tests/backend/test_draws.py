"""Random ops run as often as in eager, and in its order."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fuser.backend import Backend


def assert_draws_like_eager(function, device, training=True):
    outcomes = []
    for run in (torch.compile(function, backend=Backend(), fullgraph=True), function):
        torch.manual_seed(0)
        x = torch.linspace(0.1, 0.9, 16, device=device).requires_grad_(training)
        y = run(x)
        between = torch.rand(3, device=device)
        outcomes.append((y, between, torch.autograd.grad(y.sum(), x) if training else (), torch.rand(3, device=device)))
    assert_close(*outcomes)


DRAWS = [
    lambda x: torch.rand(16, device=x.device),
    lambda x: torch.randperm(16, device=x.device),
    lambda x: torch.randn_like(x),
    lambda x: torch.randint_like(x, 9),
    lambda x: torch.bernoulli(x),
    lambda x: torch.multinomial(x, 16, replacement=True),
    lambda x: torch.poisson(x),
    lambda x: torch.normal(x, 1.0),
    lambda x: torch.empty_like(x).uniform_(),
    lambda x: torch.empty_like(x).exponential_(),
    lambda x: functional.dropout(x, 0.5),
]


@pytest.mark.parametrize("training", [False, True])
def test_an_unused_draw_still_advances_the_generator(training, device):
    def function(x):
        for draw in DRAWS:
            draw(x.detach())
        return (x * torch.rand_like(x)).sin()

    assert_draws_like_eager(function, device, training)


def test_equal_draws_are_not_merged(device):
    def function(x):
        given = x.detach()
        return x * torch.stack([draw(given) - draw(given) for draw in DRAWS]).sum(0)

    assert_draws_like_eager(function, device)


@pytest.mark.parametrize("training", [False, True])
def test_a_draw_under_a_checkpoint_is_repeated_with_the_same_numbers(training, device):
    def block(x):
        torch.rand_like(x)
        return functional.dropout(x.sin(), 0.5).cos()

    assert_draws_like_eager(lambda x: checkpoint(block, x, use_reentrant=False), device, training)


def test_a_draw_is_not_made_afresh_to_save_memory(device):
    with torch._functorch.config.patch(activation_memory_budget=0):
        assert_draws_like_eager(lambda x: functional.dropout(x.sin(), 0.5).cos() * torch.rand_like(x), device)


def test_draws_of_the_backward_pass_stay_there_and_in_order(device):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            _, shift, scale = (torch.rand(16, device=device) for _ in range(3))
            return gradient * scale + shift

    assert_draws_like_eager(lambda x: Noisy.apply(x), device)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_dropouts_result_is_worked_out_again_and_not_saved(device, dynamic):
    def function(x, y):
        return torch.nn.functional.dropout(x.sin(), 0.25) * y

    def run(function):
        torch.manual_seed(0)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            result = function(x, y)
        return saved, [result, *torch.autograd.grad(result.sum(), [x, y])]

    x, y = (torch.randn(6, 8, device=device, requires_grad=True) for _ in range(2))
    saved, results = run(torch.compile(function, backend=Backend(), dynamic=dynamic))
    torch.testing.assert_close(results, run(function)[1])
    assert {each.data_ptr() for each in saved if each.is_floating_point()} == {x.data_ptr(), y.data_ptr()}


def _written_after_a_break(x, weight):
    y = functional.dropout(x @ weight)
    z = functional.layer_norm(x + y, [8])
    torch._dynamo.graph_break()
    return y.relu_() + z.sin()


@pytest.mark.parametrize("function", [_written_after_a_break, lambda x, weight: functional.dropout(x) * weight])
def test_a_dropouts_operand_or_result_may_be_written_before_the_backward_pass(device, function):
    def gradients(function):
        torch.manual_seed(0)
        leaves = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
        x = leaves[0] * 1
        result = function(x, leaves[1])
        if function.__name__ == "<lambda>":
            x.add_(1)
        return torch.autograd.grad(result.sum(), leaves)

    torch.testing.assert_close(gradients(torch.compile(function, backend=Backend())), gradients(function))
