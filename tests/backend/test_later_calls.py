"""What a graph does after its first call: the straight-line code, and CUDA graphs."""

import logging
import warnings
from functools import partial

import pytest
import torch
from torch._inductor import cudagraph_trees
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fuser
from fuser.backend import Backend, cuda_graphs
from fuser.runtime.executor import Executor
from tests.backend.models import llama

on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def heads(x, weight):
    y = (x.view(-1, 8)[2:] @ weight.t()).view(2, 3, 2, 4).transpose(1, 2).sin()
    return (y.reshape(4, 3, 4) @ y.reshape(4, 3, 4).mT).exp()


def operands(device, offset=0):
    memory = torch.randn(64 + offset, device=device)
    return [each.requires_grad_() for each in (memory[offset:].view(2, 4, 8), torch.randn(8, 8, device=device))]


def step(function, inputs):
    result = function(*inputs)
    return [result.clone(), *(each.clone() for each in torch.autograd.grad(result.sum(), inputs))]


@pytest.fixture
def lookups(monkeypatch):
    """Each call of a region that goes the long way."""
    seen, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *arguments: seen.append(arguments) or run(*arguments))
    return seen


def test_later_calls_look_for_no_plan_and_make_no_view_through_torch(device, lookups):
    compiled = torch.compile(heads, backend=Backend())
    step(compiled, operands(device))
    assert lookups
    lookups.clear()
    inputs = operands(device)
    assert_close(step(compiled, inputs), step(heads, inputs))
    assert not lookups
    with torch.no_grad():
        compiled(*inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            compiled(*inputs)
    assert {event.name for event in profiler.events()} & {"aten::mm", "aten::view", "aten::t"} == {"aten::mm"}


def test_a_write_to_an_input_whose_view_was_saved_is_noticed(device):
    compiled, inputs = torch.compile(heads, backend=Backend()), operands(device)
    step(compiled, inputs)
    for written in inputs:
        total = compiled(*inputs).sum()
        written.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            total.backward()


def test_an_input_may_move_off_a_boundary(device):
    def function(x, weight):
        return x.cos() * heads(x, weight).sum()

    compiled = torch.compile(function, backend=Backend())
    for offset in (0, 0, 1, 4, 3):
        inputs = operands(device, offset)
        assert_close(step(compiled, inputs), step(function, inputs), rtol=1e-4, atol=1e-3)


def test_saved_tensors_may_come_back_with_other_strides(device):
    def function(x, y):
        return (x.sin() @ y).cos()

    compiled = torch.compile(function, backend=Backend())
    inputs = [torch.randn(6, 6, device=device, requires_grad=True) for _ in range(2)]
    step(compiled, inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.t().contiguous(), torch.t):
        assert_close(step(compiled, inputs), step(function, inputs))


def test_an_op_may_change_how_it_lays_out_its_result(device):
    transposed = [False]

    @torch.library.custom_op(f"later_calls::moody_{device}", mutates_args=())
    def moody(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t() if transposed[0] else x.clone()

    moody.register_fake(torch.empty_like)
    compiled, x = torch.compile(lambda x: moody(x)[1:] + 1, backend=Backend()), torch.randn(5, 7, device=device)
    for transposed[0] in (False, False, True):
        assert_close(compiled(x), x[1:] + 1)


def test_a_parameter_with_a_static_address_may_change_its_layout(device):
    weight = torch.nn.Parameter(torch.zeros(3, 5, device=device))
    update = torch.compile(torch.optim.SGD([weight], lr=1.0).step, backend=Backend())
    weight.grad = torch.arange(15.0, device=device).view(3, 5)
    for turn in range(5):
        if turn == 4:
            weight.data = weight.data.t().contiguous().t()
        update()
    assert_close(weight.data, -5 * weight.grad)


def test_regions_that_share_a_definition_keep_their_own_launchers(device, monkeypatch):
    x, run = torch.randn(6, 6, device=device), Executor.run

    def beside_another_thread(executor, inputs, *rest):
        results = run(executor, inputs, *rest)
        run(executor, [each.t() for each in inputs], *rest)
        return results

    compiled = torch.compile(lambda x: x.cumsum(0), backend=Backend())
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "run", beside_another_thread)
        compiled(x)
    assert_close(compiled(x), x.cumsum(0))


def test_autocast_around_the_backward_pass_changes_nothing(device):
    compiled, inputs = torch.compile(heads, backend=Backend()), operands(device)
    expected = step(compiled, inputs)[1:]
    total = compiled(*inputs).sum()
    with torch.autocast(device, torch.float16):
        assert_close(list(torch.autograd.grad(total, inputs)), expected)


def test_torchs_ops_keep_their_tangents(device):
    compiled, (x, weight) = torch.compile(lambda x, weight: x @ weight.t(), backend=Backend()), torch.randn(2, 4, 4)
    with torch.autograd.forward_ad.dual_level():
        x, dual = x.to(device), torch.autograd.forward_ad.make_dual(weight.to(device), torch.eye(4, device=device))
        for _ in range(2):
            assert_close(torch.autograd.forward_ad.unpack_dual(compiled(x, dual)).tangent, x)


def test_two_leaves_never_share_a_gradient(device):
    compiled = torch.compile(lambda a, b: (a + b.view(2, 4)).sin().sum(), backend=Backend())
    for _ in range(2):
        a, b = (torch.zeros(shape, device=device, requires_grad=True) for shape in ((2, 4), (8,)))
        compiled(a, b).backward()
        a.grad.mul_(2)
        assert b.grad.tolist() == [1] * 8


def test_a_dispatch_mode_sees_the_views_of_a_backward_pass(device):
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op)
            return op(*args, **kwargs or {})

    compiled, inputs = torch.compile(heads, backend=Backend()), operands(device)
    step(compiled, inputs)
    total = compiled(*inputs).sum()
    with Watching():
        total.backward()
    assert torch.ops.aten.t.default in seen


def test_reduce_overhead_says_why_it_records_nothing(caplog):
    with caplog.at_level(logging.WARNING, "fuser.backend"):
        compiled, inputs = torch.compile(heads, backend=Backend(), mode="reduce-overhead"), operands("cpu")
        assert_close(step(compiled, inputs), step(heads, inputs))
    assert "a forward graph runs without CUDA graphs, as it uses 0 GPUs" in caplog.text


@on_a_gpu
@pytest.mark.parametrize(
    "view, has_gradient, is_remade",
    [
        (lambda x: x.chunk(2)[0], True, False),
        (lambda x: torch.channel_shuffle(x, 1), False, False),
        (lambda x: x[:2], True, True),
    ],
)
def test_a_view_of_an_input_is_replayed_only_if_torch_makes_it_anew(device, caplog, view, has_gradient, is_remade):
    compiled = torch.compile(lambda x: (view(x), x.sin()), backend=Backend(), mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.ones(4, 2, 3, device=device, requires_grad=has_gradient)
        assert compiled(x)[0].data_ptr() == x.data_ptr()
    assert ("would not make anew" not in caplog.text) == is_remade


@pytest.fixture
def replayed(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    yield graphs
    cuda_graphs.forget_recordings()


@on_a_gpu
def test_both_passes_are_replayed_and_see_new_values(device, replayed):
    model, (tokens,) = llama()
    compiled = torch.compile(model.to(device), backend=Backend(), mode="reduce-overhead")
    for turn in range(6):
        replayed.clear()
        given = tokens.roll(turn).to(device)
        found, expected = (step(lambda *_, run=run: run(given), list(model.parameters())) for run in (compiled, model))  # noqa: B023
        assert_close(found, expected, rtol=1e-4, atol=1e-6)
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), expected[1:], alpha=0.1)
    assert len(replayed) == 2


@on_a_gpu
def test_a_static_cache_is_written_and_draws_differ_in_each_replay(device, replayed):
    def decode(cache, place, x):
        cache.index_copy_(0, place, x.exp())
        return cache.sum(0), torch.nn.functional.dropout(x)

    cache, x, masks = torch.zeros(6, 64, device=device), torch.rand(6, 64, device=device) + 1, set()
    torch._dynamo.mark_static_address(cache)
    compiled = torch.compile(decode, backend=Backend(), mode="reduce-overhead")
    for row in range(6):
        total, dropped = compiled(cache, torch.tensor([row], device=device), x[row : row + 1].clone())
        assert_close(total, x[: row + 1].exp().sum(0))
        masks.add(tuple(dropped.bool().flatten().tolist()))
    assert len(masks) == 6 and len(replayed) >= 3
    with pytest.raises(fuser.BadIndexError):
        compiled(cache, torch.tensor([9], device=device), x[:1].clone())
        torch.cuda.synchronize()
        compiled(cache, torch.tensor([0], device=device), x[:1].clone())


@on_a_gpu
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("write", [lambda x, y: x.diagonal().add_(y[0]), lambda x, y: x.addmm_(y, y)])
def test_writes_through_a_view_or_by_torch_reach_the_input_in_each_call(device, replayed, write, is_static):
    def function(x, y):
        write(x, y)
        return y + 1

    x, y = torch.zeros(8, 8, device=device), torch.ones(8, 8, device=device)
    if is_static:
        torch._dynamo.mark_static_address(x)
    compiled, twin = torch.compile(function, backend=Backend(), mode="reduce-overhead"), x.clone()
    for _ in range(6):
        assert_close([compiled(x, y), x], [function(twin, y), twin])
    assert bool(replayed) == is_static


@on_a_gpu
def test_a_written_input_may_move_off_a_boundary(device, replayed):
    rows = torch.zeros(9, 3, device=device)
    compiled = torch.compile(lambda row: row.add_(1).sum(), backend=Backend(), mode="reduce-overhead")
    for at in (0, 4, 8, 1, 2, 3, 5, 6, 7):
        compiled(rows[at])
    assert rows.unique().tolist() == [1]


@on_a_gpu
def test_a_graph_that_waits_for_the_gpu_runs_as_usual(device, replayed, caplog):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2

    compiled = torch.compile(function, backend=Backend(), mode="reduce-overhead")
    for sign in (1, -1, 1, -1, 1):
        x = torch.full((4,), sign, device=device).float()
        assert_close(compiled(x), (x.sin() if sign > 0 else x.cos()) * 2)
    assert not replayed and "cond waits for the GPU" in caplog.text


@on_a_gpu
@pytest.mark.parametrize(
    "function, passes",
    [
        (lambda x: x.trace().exp(), 1),
        (lambda x: x.sin().masked_scatter(x > 0, x.exp()), 1),
        (lambda x: x.index_fill(0, (x[0] > 0).long(), x.detach().sum()).sin(), 0),
    ],
)
def test_a_pass_with_a_kernel_of_torchs_that_waits_runs_as_usual(device, replayed, caplog, function, passes):
    compiled = torch.compile(function, backend=Backend(), mode="reduce-overhead")
    for _ in range(5):
        replayed.clear()
        inputs = [torch.randn(4, 4, device=device, requires_grad=True)]
        assert_close(step(compiled, inputs), step(function, inputs))
    assert len(replayed) == passes and "waits for the GPU" in caplog.text


@pytest.fixture
def mock_trees(monkeypatch):
    """The modes of torch's watch for waits, as they are set, and the passes that are given to be recorded."""
    modes, recordings = [0], []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(cudagraph_trees, "get_manager", lambda *_, **__: None)
    monkeypatch.setattr(cudagraph_trees, "cudagraphify_impl", lambda run, *_, **__: recordings.append(run) or run)
    return modes, recordings


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize("view, recorded", [(lambda x: x.chunk(2)[0], 0), (lambda x: x[:2], 1), (torch.sin, 1)])
def test_a_first_call_shows_which_results_are_views_of_inputs(monkeypatch, mock_trees, view, recorded, is_tracked):
    def function(x, y):
        return y.mul_(2)[1:], view(x), y, x.cos()

    monkeypatch.setattr(cuda_graphs, "_obstacles", lambda *_: iter(()))
    monkeypatch.setattr(cuda_graphs, "_gpus", lambda _: {torch.device("cuda:0")})
    compiled = torch.compile(function, backend=Backend(), mode="reduce-overhead")
    compiled(torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=is_tracked) * 1)
    assert len(mock_trees[1]) == recorded


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("offset, replays", [(0, 2), (4, 0)])
def test_a_view_of_an_input_is_not_placed_as_in_the_inputs_copy(monkeypatch, mock_trees, offset, replays, dynamic):
    def function(x, y):
        return torch.broadcast_tensors(y, x)[1], y + 1

    def on_copies(run, arguments):
        calls.append(run)
        return run([each.clone() if torch.is_tensor(each) else each for each in arguments])

    calls, x, y = [], torch.arange(9.0)[offset], torch.arange(9.0)[4:6].view(2, 1, 1)
    monkeypatch.setattr(cuda_graphs, "_obstacles", lambda *_: iter(()))
    monkeypatch.setattr(cuda_graphs, "_gpus", lambda _: {torch.device("cuda:0")})
    trees = "torch._inductor.cudagraph_trees.cudagraphify_impl"
    monkeypatch.setattr(trees, lambda run, *_, **__: partial(on_copies, run))
    compiled = torch.compile(function, backend=Backend(), mode="reduce-overhead", dynamic=dynamic)
    for _ in range(3):
        assert_close(compiled(x, y), function(x, y))
    assert len(calls) == replays


@pytest.fixture
def mock_replays(monkeypatch, mock_trees):
    """Whether each pass that is replayed is a backward one. CPU tensors count as on a GPU."""
    passes = []

    def record(run, *_, is_backward, **__):
        return lambda arguments: passes.append(is_backward) or run(arguments)

    monkeypatch.setattr(cuda_graphs, "_work_on_the_host", lambda _: iter(()))
    monkeypatch.setattr(cuda_graphs, "_gpus", lambda _: {torch.device("cuda:0")})
    monkeypatch.setattr(cudagraph_trees, "cudagraphify_impl", record)
    return passes


@pytest.mark.parametrize("first, replays", [(lambda x: x[1:], 0), (torch.sin, 2)])
def test_no_replay_counts_from_the_start_of_an_inputs_copy(mock_replays, first, replays):
    def function(x):
        return first(x).as_strided((4,), (1,), 6) + 1

    compiled, x = torch.compile(function, backend=Backend(), mode="reduce-overhead"), torch.arange(64.0)[4:36]
    for _ in range(3):
        assert_close(compiled(x), function(x))
    assert len(mock_replays) == replays


@pytest.mark.parametrize("offset, passes", [(0, [False, True] * 2), (4, [])])
def test_a_backward_pass_is_not_replayed_after_a_forward_pass_that_was_not(mock_replays, caplog, offset, passes):
    compiled = torch.compile(lambda x, w: (x[1:], (x * w).sin()), backend=Backend(), mode="reduce-overhead")
    for _ in range(3):
        compiled(torch.arange(12.0)[offset : offset + 8], torch.ones(8, requires_grad=True))[1].sum().backward()
    assert mock_replays == passes
    assert caplog.text.count("past the beginning of its storage") == bool(offset)


@pytest.mark.parametrize("waits, recorded", [(None, 2), ("backward", 1), ("forward", 0)])
def test_a_backward_pass_is_recorded_only_after_its_forward_pass(monkeypatch, mock_trees, waits, recorded):
    modes, recordings = mock_trees
    monkeypatch.setattr(cuda_graphs, "_WAITED", "An output with one or more elements was resized")

    def compiled(kind, arguments):
        if kind == waits and modes[-1] == "warn":  # as a wait does, this warns from C++
            torch.ops.aten.neg.out(torch.ones(2), out=torch.ones(3))
        warnings.warn(f"another warning, {kind}", stacklevel=1)

    replays = cuda_graphs.Replays()
    recording = cuda_graphs.Recording(None, {torch.device("cuda:0")}, {"mutated_input_idxs": ()})
    passes = [replays.wrap(partial(compiled, kind), recording, kind) for kind in ("forward", "backward")]
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        for run in passes * 2:
            run([])
    assert len(recordings) == recorded and modes[-1] == 0
    assert [str(each.message) for each in shown] == ["another warning, forward", "another warning, backward"] * 2
