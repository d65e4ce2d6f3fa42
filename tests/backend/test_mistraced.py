"""Ops whose real results differ from what torch's rules for fake tensors say."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from fuser.backend import Backend, mistraced

# torch mends its own rules in time, so this op stands for them: it is traced as if it returned a plain float matrix.
RESULTS = {
    "as_traced": lambda x: x.clone(),
    "transposed": lambda x: x.t().clone(memory_format=torch.contiguous_format).t(),
    "gaps": lambda x: x.repeat(1, 2)[:, : x.shape[1]],
    "expanded": lambda x: x[:1].clone().expand_as(x),
    "dtype": lambda x: x.double(),
    "shape": lambda x: x[1:].clone(),
    "rank": lambda x: x.flatten().clone(),
    "negated": lambda x: torch._neg_view(x.clone()),
    "zeros": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}


@torch.library.custom_op("fuser_tests::mistraced", mutates_args=())
def mistraced_op(x: torch.Tensor, forward: str, backward: str) -> torch.Tensor:
    return RESULTS[forward](x)


mistraced_op.register_fake(lambda x, forward, backward: x.new_empty(x.shape))
mistraced_op.register_autograd(
    lambda context, gradient: (mistraced_op(gradient, context.backward, "as_traced"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "backward", inputs[2]),
)


def assert_like_eager(function, *calls, dynamic=False):
    """Each call is made twice, as the first of a graph runs in a way of its own."""
    outcomes = []
    for run in (torch.compile(function, backend=Backend(), fullgraph=True, dynamic=dynamic), function):
        torch.manual_seed(0)
        outcomes.append([(run(*inputs), inputs) for inputs in tree_map(torch.clone, 2 * calls)])
    assert_close(*outcomes)


def test_the_gradient_of_a_value_filled_in_at_several_indices(device):
    def function(x, value):
        return x.index_fill(0, (x[0] > 0).long(), value).sin()

    x, value = torch.eye(4, device=device), torch.ones((), device=device, requires_grad=True)
    runs = (torch.compile(function, backend=Backend()), function)
    assert_close(*(torch.autograd.grad(run(x, value).sum(), value) for run in runs))


def test_normal_of_half_mean_and_float_std(device):
    mean, std = torch.zeros(4, device=device).half(), torch.ones(4, device=device)
    assert_like_eager(lambda mean, std: torch.normal(mean, std) * 2, (mean, std))


def test_batch_norm_with_update_in_bfloat16(device):
    def function(*tensors):
        _, mean, *_ = torch.ops.aten._batch_norm_with_update(*tensors, 0.1, 1e-5)
        return mean * 2

    x, *others = (torch.rand(shape, device=device).bfloat16() for shape in [(4, 3), 3, 3, 3, 3])
    assert_like_eager(function, (x, *others))


@pytest.mark.parametrize("dynamic", [False, True])
def test_reshape_after_copysign_of_a_transposed_tensor(dynamic, device):
    calls = [(torch.randn(3, n, device=device).t(), torch.randn(n, 3, device=device)) for n in (4, 5)]
    assert_like_eager(lambda a, b: a.copysign(b).reshape(-1), *calls, dynamic=dynamic)


@pytest.mark.parametrize("result", RESULTS)
def test_results_draws_and_writes_are_eagers(result, device, caplog):
    def function(x):
        noise = torch.rand(3, device=device)
        y = mistraced_op(x.add_(1), result, "as_traced")
        return noise, y * 2, y.reshape(-1), y.float()

    assert_like_eager(function, (torch.randn(3, 4, device=device),))
    only_the_layout_differs = result in ("as_traced", "transposed", "gaps", "expanded")
    assert caplog.text.count("fuser_tests.mistraced.default returned") == (0 if only_the_layout_differs else 1)


def test_an_update_too_large_to_undo_is_named(device, monkeypatch):
    monkeypatch.setattr(mistraced, "_MOST_KEPT", 8)
    function = torch.compile(lambda x: mistraced_op(x.add_(1), "dtype", "as_traced") * 2, backend=Backend())
    with pytest.raises(RuntimeError, match="has updated large inputs"):
        function(torch.randn(3, 4, device=device))


@pytest.mark.parametrize(
    ("forward", "backward"),
    [("dtype", "as_traced"), ("transposed", "transposed"), *(("as_traced", each) for each in ("dtype", "negated"))],
)
def test_gradients_are_eagers(forward, backward, device):
    def function(x):
        return mistraced_op(x.sin().view(3, 4), forward, backward).square()

    x = torch.randn(12, device=device, requires_grad=True)
    compiled = torch.compile(function, backend=Backend(), fullgraph=True)
    for _ in range(2):
        assert_close(*((y := run(x), torch.autograd.grad(y.sum(), x)) for run in (compiled, function)))


def test_a_later_gradient_may_be_zeros_without_memory(device):
    x = torch.ones(4, device=device, requires_grad=True)
    compiled = torch.compile(lambda x: x.sin(), backend=Backend())
    assert_close(torch.autograd.grad(compiled(x).sum(), x)[0], x.cos())
    assert_close(torch.autograd.grad(compiled(x).sgn().sum(), x)[0], torch.zeros_like(x))


def test_only_the_first_call_is_watched(device, monkeypatch):
    checked = []
    monkeypatch.setattr(mistraced, "_is_of_kind", lambda real, traced: checked.append(real) or True)
    compiled, x = torch.compile(lambda x: x @ x, backend=Backend()), torch.ones(2, 2, device=device)
    for _ in range(3):
        compiled(x)
    assert len(checked) == 1


def test_pieces_of_a_result_keep_the_strides_that_eager_gave_it():
    def function(sizes, signs):
        return torch.copysign(sizes, signs).tensor_split(2, 1)

    inputs = [torch.randn(4, 4).t(), torch.ones(1, 1)]
    compiled = torch.compile(function, backend=Backend())
    for _ in range(2):
        torch.testing.assert_close(compiled(*inputs), function(*inputs), check_stride=True)
