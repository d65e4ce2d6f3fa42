"""A second compile of a graph comes from the disk caches, and does what the first did."""

import copy
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch import config as aot_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fuser.backend import Backend
from fuser.backend.warm import Kept
from fuser.runtime import executor
from tests.backend.helpers import compare, compare_with_gradients


@pytest.fixture(autouse=True)
def caches(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with aot_config.patch(enable_autograd_cache=True):
        yield


def hits(run):
    torch.compiler.reset()
    counters.clear()
    run()
    return counters["aot_autograd"]["autograd_cache_hit"]


def layer(x, weight):
    return torch.nn.functional.layer_norm(x @ weight, [8]).t()[1:].softmax(-1)


def constants(x, weight):
    return (x * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8], device=x.device)) @ weight, x.sort().values


def off_diagonal(x, weight):
    return (x @ weight).fill_diagonal_(0)


def recomputed(x, weight):
    return checkpoint(layer, x, weight, use_reentrant=False)


def branches(x, weight):
    return torch.cond(x.sum() > 0, lambda x: (x @ weight).sin(), lambda x: (x @ weight).cos(), [x])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [layer, constants, off_diagonal])
def test_a_second_compile_neither_traces_nor_plans(device, function, dynamic, monkeypatch):
    inputs, coverages = (torch.randn(6, 8, device=device), torch.randn(8, 8, device=device)), []

    def run():
        coverages.append(compare_with_gradients(function, *inputs, dynamic=dynamic))

    assert hits(run) == 0
    monkeypatch.setattr(Backend, "_compile", None)
    monkeypatch.setattr(executor, "planner", None)
    assert hits(run) == 1
    assert coverages[0] == coverages[1] and coverages[0].graphs == 2


@pytest.mark.parametrize("function", [recomputed, branches])
def test_graphs_within_graphs_are_right_the_second_time(device, function):
    inputs = torch.randn(6, 8, device=device), torch.randn(8, 8, device=device)
    for _ in range(2):
        hits(lambda: compare_with_gradients(function, *inputs))


def test_a_loaded_graph_takes_other_sizes(device):
    calls = [(torch.randn(rows, 8, device=device), torch.randn(8, 8, device=device)) for rows in (6, 7, 40)]
    assert [hits(lambda: compare(layer, *calls, dynamic=True)) for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_loaded_model_trains_and_updates_its_buffers(device, mode):
    made = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5)).to(device)
    x = torch.randn(6, 8, device=device)

    def train(wrap):
        model = copy.deepcopy(made)
        run = wrap(model)
        torch.manual_seed(1)
        for _ in range(5):
            model.zero_grad()
            run(x).sin().sum().backward()
        return model.state_dict(), [each.grad.clone() for each in model.parameters()]

    def run():
        assert_close(train(lambda model: torch.compile(model, backend=Backend(), mode=mode)), train(lambda it: it))

    assert [hits(run), hits(run)] == [0, 1]


def test_another_backend_or_setting_gets_a_trace_of_its_own(device):
    x = torch.ones(64, device=device)

    def drop(x):
        return torch.nn.functional.dropout(x, 0.5)

    assert hits(lambda: torch.compile(drop, backend=Backend())(x)) == 0
    backend = Backend()
    assert hits(lambda: torch.compile(drop, backend=backend, options={"fused_draws": True})(x)) == 0
    assert not backend.coverage.left
    seen = []
    assert hits(lambda: torch.compile(layer, backend=Backend(on_region=seen.append))(x.view(8, 8), x.view(8, 8))) == 0
    assert seen


def test_inputs_that_lie_elsewhere_get_a_trace_of_their_own(device):
    def write(x, y):
        x.add_(1)
        return y * 2

    def run(apart, offset):
        def inputs():
            memory = torch.arange(12.0, device=device)
            return memory[:6], (memory.clone() if apart else memory)[offset : offset + 6]

        assert_close(torch.compile(write, backend=Backend())(*inputs()), write(*inputs()))

    assert [hits(lambda each=each: run(*each)) for each in [(True, 2), (False, 2), (True, 3), (True, 2)]] == [
        0,
        0,
        0,
        1,
    ]


def test_a_custom_ops_formula_is_traced_each_time(device):
    @torch.library.custom_op("warm_test::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(torch.empty_like)
    for factor in (2, 3):
        same.register_autograd(lambda _, gradient, factor=factor: gradient * factor)
        assert hits(lambda: compare_with_gradients(lambda x: same(x).sin(), torch.randn(4, device=device))) == 0


def test_another_choice_of_attention_gets_a_trace_of_its_own(device):
    def run():
        compare(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x) + 1, [x], atol=1e-4, rtol=1e-4)

    x = torch.randn(1, 2, 8, 16, device=device)
    assert hits(run) == 0
    with sdpa_kernel(SDPBackend.MATH):
        assert [hits(run), hits(run)] == [0, 1]


def test_a_range_of_sizes_can_be_widened(device):
    def run(least):
        x = torch.randn(9, 9, device=device)
        torch._dynamo.mark_dynamic(x, 0, min=least, max=99)
        compare(lambda x: x @ x.t(), [x], dynamic=None)

    assert [hits(partial(run, least)) for least in (8, 3, 3)] == [0, 0, 1]


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, rate: x.mul(1 - rate).add(x, alpha=-rate),
        lambda x, rate: (x * rate).clamp(max=rate / 2),
        lambda x, rate: torch._foreach_add([x * rate], [x], alpha=rate)[0],
    ],
)
def test_a_float_that_tracing_fixes_is_not_kept_for_its_other_values(device, function, has_gradient):
    x = torch.ones(4, device=device, requires_grad=has_gradient)
    for rates in ((0.5, 0.4, 0.3), (0.1, 0.2)):
        hits(partial(compare, function, *((x, rate) for rate in rates), dynamic=None))


def test_a_float_that_stays_an_argument_is_kept(device):
    calls = [(torch.ones(4, device=device), rate) for rate in (0.5, 0.4, 0.3)]
    assert [hits(lambda: compare(lambda x, rate: x * rate, *calls, dynamic=None)) for _ in range(2)] == [0, 2]


def test_a_damaged_pass_is_traced_again(device, monkeypatch):
    def damaging(self):
        store(self)
        self._stored = self._stored[:-1] + bytes([self._stored[-1] ^ 1])

    store, run = Kept.prepare_for_serialization, partial(compare, torch.sin, [torch.randn(4, device=device)])
    monkeypatch.setattr(Kept, "prepare_for_serialization", damaging)
    hits(run)
    hits(run)
    assert counters["aot_autograd"]["autograd_cache_bypass"]


def test_nothing_is_kept_without_a_cache(device, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_SIZE", "0")
    compare(layer, (torch.randn(6, 8, device=device), torch.randn(8, 8, device=device)))
    assert not list(tmp_path.glob("aotautograd/*"))
