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
    "dist": lambda v: torch.dist(v, torch.ones_like(v), float("inf")),
    "cdist": lambda v: torch.cdist(v, v.new_ones(3, 32), float("inf")).sum() + v.softmax(1)[:, 0],
    "segments": lambda v: (
        torch.segment_reduce(v, "max", lengths=v.new_full([8], 8).long(), unsafe=True).sum() + v.softmax(1)[:, 0]
    ),
    "the largest few": lambda v: torch.where(v >= v.topk(12).values[:, -1:], v, 0),
}


def affine(x, w, b):
    return x * w + b


def operands(device):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device) for shape in ((64, 32), (32,), (32,))]


def recomputed(function, *given):
    return checkpoint(function, *given, use_reentrant=False)


PLACES = {
    "plain": lambda use, *given: use(affine(*given)),
    "the value is checkpointed": lambda use, *given: use(recomputed(affine, *given)),
    "two checkpoints": lambda use, *given: recomputed(torch.sin, recomputed(lambda *a: use(affine(*a)), *given)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", USES)
def test_a_gradient_finds_the_elements_that_the_forward_pass_chose(device, name, place):
    compare_with_gradients(lambda *given: PLACES[place](USES[name], *given), *operands(device), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "use, expected",
    [
        (lambda v: v.t().median(), True),
        (lambda v: (v @ v.t()).median(), False),
        (lambda v: torch.addmv(v[:, 0], v, v[0]), False),
        (torch.relu, False),
    ],
)
def test_only_a_region_whose_result_is_compared_rounds_all_its_products(use, expected):
    regions = []
    backend = Backend(on_region=regions.append)
    torch.compile(lambda *given: use(affine(*given)), backend=backend, fullgraph=True)(*operands("cpu"))
    assert [region.options.rounded_products for region in regions] == [expected]
