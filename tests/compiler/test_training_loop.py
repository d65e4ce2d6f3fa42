"""What a long-running program relies on: shared and bounded caches, streams, graphs and devices."""

import pytest
import torch

from fuser.backend import Backend
from fuser.runtime import executor
from tests.compiler.helpers import define, whole_numbers


def centred(ops, x):
    return ops.sub(x, ops.max(x, [1], True))


def test_equal_definitions_share_their_kernels(monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_SIZE", "0")
    x = whole_numbers(3, 1237)  # a width that no other test has compiled
    (first,) = define(centred, x).execute([x])
    monkeypatch.setenv("CXX", "false")
    assert torch.equal(define(centred, x).execute([x])[0], first)


def test_a_definition_keeps_only_its_recent_plans(monkeypatch):
    monkeypatch.setattr(executor, "_PLANS_KEPT", 2)
    calls = [[torch.empty(rows, 4)] for rows in (2, 3, 5)]
    fd = define(centred, *calls[0], static=False)
    plans = [fd.explain(call) for call in calls]
    assert fd.explain(calls[1]) is plans[1]
    assert fd.explain(calls[0]) is not plans[0]


@pytest.mark.gpu
def test_kernels_queue_on_the_current_stream():
    values = whole_numbers(64, 300, device="cuda")
    x = torch.zeros_like(values)
    fd = define(centred, x)
    fd.execute([x])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read x before the copy
        x.copy_(values)
        assert torch.equal(fd.execute([x])[0], values - values.amax(1, keepdim=True))


@pytest.mark.gpu
def test_a_captured_random_op_draws_afresh_at_each_replay():
    x = torch.zeros(1000, device="cuda")
    fd = define(lambda ops, x: ops.rand_like(x), x)
    fd.execute([x])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (drawn,) = fd.execute([x])
    graph.replay()
    first = drawn.clone()
    graph.replay()
    assert (drawn != first).sum() > 990


@pytest.mark.gpu
def test_a_compiled_model_is_captured_in_a_graph():
    model = torch.nn.Sequential(torch.nn.GELU(), torch.nn.LayerNorm(64)).cuda().requires_grad_(False)
    compiled, x = torch.compile(model, backend=Backend()), torch.zeros(8, 64, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    x.copy_(whole_numbers(8, 64))
    graph.replay()
    torch.testing.assert_close(y, model(x))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_its_tensors_device_and_leaves_the_current_one():
    fd = define(centred, torch.empty(8, 300))
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        x = whole_numbers(8, 300, device=device)
        assert torch.equal(fd.execute([x])[0], x - x.amax(1, keepdim=True))
        assert torch.cuda.current_device() == 0
