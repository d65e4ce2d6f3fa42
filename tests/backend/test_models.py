"""Whole training steps against eager."""

import re

import pytest
import torch

from fuser.backend import Backend
from tests.backend.models import group_norm_block, llama, scaled_mlp

# Not pointwise, shape or reduction ops. Anything else that is left to torch counts against the backend.
TORCHS_OWN = re.compile(r"aten\.(mm|bmm|addmm|convolution|_scaled_dot_product)")


def step(model, function, inputs):
    loss = function(*inputs)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("make", [llama, group_norm_block, scaled_mlp])
def test_loss_and_gradients_match_eager(make, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, inputs = make()
    model, inputs = model.to(device), [each.to(device) for each in inputs]
    backend = Backend()
    compiled = torch.compile(model, backend=backend)
    torch.testing.assert_close(step(model, compiled, inputs), step(model, model, inputs), rtol=1e-4, atol=1e-6)

    coverage = backend.coverage
    missed = sum(times for op, times in coverage.left.items() if not TORCHS_OWN.match(op))
    assert coverage.graphs >= 2
    assert coverage.fused.total() >= 0.9 * (coverage.fused.total() + missed), coverage
