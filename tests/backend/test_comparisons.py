"""Gradients that go to the elements which equal a result of the forward pass."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fuser.backend import Backend
from fuser.codegen.expressions import SPELLINGS
from tests.backend.helpers import compare_with_gradients


@pytest.fixture(autouse=True)
def uneven_products(monkeypatch):
    """The emulator fuses nothing. Here a product that a GPU might fuse differs from a rounded one."""
    monkeypatch.setitem(SPELLINGS, "mul", SPELLINGS["mul"]._replace(floats="{0} * {1} * 1.000001f"))


def scattered(v):
    rows = (torch.arange(64, device=v.device) % 8)[:, None].expand_as(v)
    return v.new_zeros(8, 32).scatter_reduce(0, rows, v, "amax", include_self=False)


USES = {
    "amax": lambda v: v.amax(1),
    "scatter": scattered,
    "median": lambda v: v.median(),
    "norm": lambda v: torch.linalg.vector_norm(v, float("inf"), dim=1),
    "the largest few": lambda v: torch.where(v >= v.topk(12).values[:, -1:], v, 0),
}


def affine(x, w, b):
    return x * w + b


def operands(device):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device) for shape in ((64, 32), (32,), (32,))]


@pytest.mark.parametrize("checkpointed", ["nothing", "the value", "all"])
@pytest.mark.parametrize("name", USES)
def test_a_gradient_finds_the_elements_that_the_forward_pass_chose(device, name, checkpointed):
    def run(part, function, *given):
        return checkpoint(function, *given, use_reentrant=False) if part == checkpointed else function(*given)

    def function(*given):
        return run("all", lambda *given: USES[name](run("the value", affine, *given)), *given)

    compare_with_gradients(function, *operands(device), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("use", [torch.relu, lambda v: v.clamp(max=1)])
def test_a_value_that_is_held_against_a_constant_is_still_recomputed(use):
    given, saved = [each.requires_grad_() for each in operands("cpu")], []
    compiled = torch.compile(lambda *given: use(affine(*given)).sum(), backend=Backend(), fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled(*given)
    assert {each.data_ptr() for each in saved} == {each.data_ptr() for each in given}
