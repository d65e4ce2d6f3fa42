"""Gradients, when a tensor is overwritten between the forward pass's reading of it and the backward pass."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fuser.backend import Backend


def assert_trains_like_eager(function, device, *, arguments=lambda state: [state], then=None, dynamic=False):
    """`function(x, *arguments(state))` is called twice, and `then(state)` once, before the backward pass."""
    outcomes = []
    for run in (torch.compile(function, backend=Backend(), dynamic=dynamic), function):
        x, start = (torch.arange(1.0, 13, device=device).view(3, 4).div(n).requires_grad_() for n in (7, 3))
        state = start.detach().clone()
        loss = sum(run(x, *arguments(state)).sum() for _ in range(2))
        if then:
            then(state)
        outcomes.append((loss, state, torch.autograd.grad(loss, x)))
    assert_close(*outcomes)


def add_without_grad(state):
    with torch.no_grad():
        state.add_(5)


def add_after_a_graph_break(state):
    torch._dynamo.graph_break()
    state.add_(5)


WRITES = {
    "whole": lambda state: state.add_(5),
    "slice": lambda state: state[1:, 2].zero_(),
    "view": lambda state: state.t().mul_(2),
    "data": lambda state: state.data.mul_(2),
    "foreach": lambda state: torch._foreach_add_([state], 5),
    "out": lambda state: torch.add(state, 5, out=state),
    "no_grad": add_without_grad,
    "graph_break": add_after_a_graph_break,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_running_average_is_used_as_it_was_before_its_update(write, device):
    def function(x, average):
        y = x / (average + 1)
        WRITES[write](average)
        return y

    assert_trains_like_eager(function, device)


READS = {
    "clone": lambda x, state: x * state.clone(),
    "row": lambda x, state: x * (state[1] + 1),
    "column": lambda x, state: x * (state[:, 1:2].expand(3, 4) + 1),
    "as_strided": lambda x, state: x[0] * (state[1].as_strided([4], [2], 3) + 1),
    "mask": lambda x, state: torch.where(state > 2, x, 0),
    "checkpoint": lambda x, state: checkpoint(lambda a, b: (a * b).sin(), x, state + 1, use_reentrant=False),
}


@pytest.mark.parametrize(("read", "dynamic"), [*((read, False) for read in READS), ("row", True)])
def test_an_input_is_used_as_it_was_before_a_write(read, dynamic, device):
    def function(x, state):
        y = READS[read](x, state)
        state.add_(5)
        return y

    assert_trains_like_eager(function, device, dynamic=dynamic)


@pytest.mark.parametrize("arguments", [lambda s: [s[0], s], lambda s: [s[0], s[1]]], ids=["overlapping", "apart"])
def test_a_write_to_another_input_in_the_same_memory(arguments, device):
    def function(x, read, written):
        y = x * (read + 1)
        written.add_(5)
        return y

    assert_trains_like_eager(function, device, arguments=arguments)


def test_a_view_of_an_input_that_overlaps_a_written_one(device, caplog):
    def function(read, written):
        written.add_(5)
        return read[1:]

    state = torch.arange(4.0, device=device)
    assert torch.compile(function, backend=Backend())(state[1:], state[:3]).tolist() == [7, 3]
    assert "a graph runs eagerly, as an input that is written overlaps another" in caplog.text


def test_a_write_that_autograd_records(device):
    def function(hidden):
        y = (hidden + 1).sin()
        hidden.add_(y)
        return y

    gradients = []
    for run in (torch.compile(function, backend=Backend()), function):
        x = torch.arange(4.0, device=device, requires_grad=True)
        hidden = x * 2
        gradients.append(torch.autograd.grad((run(hidden) * hidden).sum(), x))
    assert_close(*gradients)


def test_buffers_and_parameters_that_a_module_updates(device):
    class Normalizer(torch.nn.BatchNorm1d):
        def forward(self, x):
            y = x / (self.running_var + 1) * (self.weight + 1)
            with torch.no_grad():
                self.weight.mul_(0.5)
            return y * functional.batch_norm(x, self.running_mean, self.running_var, training=True)

    outcomes = []
    for wrap in (lambda module: torch.compile(module, backend=Backend()), lambda module: module):
        module, x = Normalizer(4, device=device), torch.arange(12.0, device=device).view(3, 4).requires_grad_()
        outcomes.append((torch.autograd.grad(wrap(module)(x).sum(), [x, module.weight]), module.state_dict()))
    assert_close(*outcomes)


def test_a_tensor_that_both_passes_write(device):
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(context, x, state):
            context.state = state
            return x * 2

        @staticmethod
        def backward(context, gradient):
            context.state.add_(1)
            return gradient * 2, None

    def function(x, state):
        y = x * (state + 1)
        state.mul_(2)
        return Counted.apply(y, state)

    outcomes = []
    for run in (torch.compile(function, backend=Backend(), fullgraph=True), function):
        x, state = torch.ones(4, device=device, requires_grad=True), torch.arange(4.0, device=device)
        outcomes.append((torch.autograd.grad(run(x, state).sum(), x), state))
    assert_close(*outcomes)


def test_a_result_that_is_written_after_a_graph_break(device):
    def function(x, state):
        y = x @ state.t()
        z = (y + 1).sin()
        torch._dynamo.graph_break()
        return y.mul_(2) + z

    assert_trains_like_eager(function, device)


def test_the_caller_may_write_to_what_was_cloned(device):
    assert_trains_like_eager(READS["clone"], device, then=WRITES["whole"])


def test_the_callers_write_to_what_is_recomputed_from_is_an_error(device):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        assert_trains_like_eager(lambda x, state: x * (state + 1), device, then=WRITES["whole"])


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: None):
        torch.compile(function, backend=Backend())(*inputs)
    return saved


def test_without_a_write_only_the_input_is_saved(device):
    x = torch.ones(3, 4, device=device, requires_grad=True)
    assert [each.data_ptr() for each in saved_by(lambda x: (x + 1).tanh().exp().sin(), x)] == [x.data_ptr()]


def test_only_the_part_of_a_buffer_that_is_needed_is_copied(device):
    def function(x, cache):
        y = x * (cache[1] + 1)
        cache[2] = 0
        return y

    x, cache = torch.ones(4, device=device, requires_grad=True), torch.ones(100, 4, device=device)
    torch._dynamo.mark_static_address(cache)
    assert [each.untyped_storage().nbytes() for each in saved_by(function, x, cache)] == [x.nbytes]
