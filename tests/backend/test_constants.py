"""What a graph computes on the host from literals is worked out once. Without a GPU, the meta device stands for one."""

from functools import partial

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fuser.backend import Backend
from fuser.backend.constants import fold_constants, is_constant, send_constants
from fuser.backend.passes import split_passes
from tests.backend.helpers import compare_with_gradients


def scaled(x):
    return x / torch.sqrt(torch.tensor(3.0) * 3).to(x.dtype)


def masked(x):
    return torch.where(x > 0, torch.tensor(0.5).to(x.device), x.sin()) * torch.arange(4.0).flip(0).to(x.device)


def picked(x):
    return x[torch.tensor([2, 0]) + 1].exp()


def placed(x):
    return torch.where(x > 0, torch.tensor(0.5, device=x.device), x * torch.tensor([1.0, 2, 3, 4], device=x.device))


def folded(function):
    module = make_fx(function, tracing_mode="fake")(torch.empty(4, 4, device="meta"))
    fold_constants(module)
    send_constants(module)
    on_host = [node for node in module.graph.nodes if node.op == "call_function" and node.meta["val"].is_cpu]
    return module, on_host


@pytest.mark.parametrize("function", [scaled, masked, picked])
def test_no_work_stays_on_the_host(function):
    assert not folded(function)[1]


def test_a_number_is_worked_out_and_stays_on_the_host():
    module, _ = folded(scaled)
    [node] = module.graph.find_nodes(op="get_attr")
    assert_close(getattr(module, node.target), torch.tensor(3.0))


@pytest.mark.parametrize("made", [lambda: torch.rand(()), lambda: torch.empty(()), lambda: torch.arange(4).sum() // 0])
def test_draws_and_errors_happen_in_each_call(made):
    assert folded(lambda x: x * made())[1]


@pytest.mark.parametrize("function", [masked, picked])
def test_a_constant_is_sent_only_once_the_passes_are_split_and_is_never_saved(function):
    passes = []

    def note(module, _):
        assert all(each.is_cpu for each in module.buffers())  # or torch could not keep the pass in its cache
        send_constants(module)
        passes.append(module.graph)
        module.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(module)

    backend = aot_autograd(fw_compiler=note, partition_fn=partial(split_passes, unfinished=False))
    torch.compile(function, backend=backend)(torch.empty(4, 4, device="meta", requires_grad=True)).sum().backward()
    assert [any(map(is_constant, graph.nodes)) for graph in passes] == [True, True]
    values = [node.meta.get("val") for graph in passes for node in graph.nodes]
    assert not any(each.is_cpu for each in values if isinstance(each, torch.Tensor))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [scaled, masked, picked, placed])
def test_literals_give_eagers_results_and_are_no_obstacle_to_cuda_graphs(function, caplog):
    x = torch.randn(4, 4, device="cuda")
    assert not compare_with_gradients(function, x).left
    torch.compiler.reset()
    compiled = torch.compile(function, backend=Backend(), mode="reduce-overhead")
    for _ in range(5):
        x = torch.randn(4, 4, device="cuda", requires_grad=True)
        mine, eager = (torch.autograd.grad(run(x).square().sum(), x) for run in (compiled, function))
        assert_close(mine, eager)
    assert "without CUDA graphs" not in caplog.text
