"""A network's images are channels-last between its convolutions, and nobody outside can tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fuser.backend import Backend, convolutions
from tests.backend.helpers import compare, compare_with_gradients, layout

CLOSE = {"atol": 1e-9, "rtol": 1e-9}


@pytest.fixture
def in_any_dtype(monkeypatch):
    """So that float64 can hold the results to eager's closely."""
    monkeypatch.setattr(convolutions, "_gains", lambda convolution: True)


@pytest.fixture
def operands(monkeypatch):
    """Whether each image that a region reads, or a convolution gets, is channels-last."""
    seen = {"regions": [], "convolutions": []}

    def note(kind, values):
        images = [each for each in values if isinstance(each, torch.Tensor) and each.ndim == 4]
        seen[kind] += [each.is_contiguous(memory_format=torch.channels_last) for each in images]

    class Watching(torch.fx.Interpreter):
        def call_function(self, target, args, keywords):
            if "convolution" in str(target):
                note("convolutions", args)
            return call(self, target, args, keywords)

    call = torch.fx.Interpreter.call_function
    monkeypatch.setattr("fuser.backend.mistraced._FirstCall.call_function", Watching.call_function)
    return seen, Backend(on_region=lambda region: note("regions", region.inputs))


class Network(nn.Module):
    def __init__(self, groups=1):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, groups=groups), nn.BatchNorm2d(4))
        self.last = nn.Conv2d(4, 5, 1, bias=False)

    def forward(self, x):
        x = self.stem(x)
        return self.last((x + self.block(x)).relu())


def images(device, *shapes):
    return [torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_network_trains_as_in_eager(device, in_any_dtype, operands, dynamic):
    seen, backend = operands
    eager = Network().to(device, torch.float64)
    mine, (x,) = copy.deepcopy(eager), images(device, (2, 3, 8, 10))
    results = [each(x) for each in (torch.compile(mine, backend=backend, dynamic=dynamic), eager)]
    for result in results:
        result.square().sum().backward()
    torch.testing.assert_close(*results, **CLOSE)
    assert layout(results[0]) == layout(results[1])
    torch.testing.assert_close(mine.state_dict(), eager.state_dict(), **CLOSE)
    for one, other in zip(mine.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad, **CLOSE)
    assert len(seen["convolutions"]) == 3 * 2 + 3 * 3
    assert all(seen["convolutions"])


def test_a_network_is_transposed_only_at_its_ends(device, operands):
    """Not in float64, whose results cuDNN makes contiguous whatever it is given."""
    seen, backend = operands
    model = torch.compile(Network().to(device, torch.bfloat16), backend=backend)
    model(torch.randn(2, 3, 8, 10, device=device, dtype=torch.bfloat16)).square().sum().backward()
    assert seen["regions"].count(False) == 4  # the input, two weights and the result's gradient


@pytest.mark.parametrize(
    ("dtype", "groups", "is_laid_out"),
    [
        (torch.bfloat16, 1, True),
        (torch.bfloat16, 4, True),
        (torch.bfloat16, 2, False),
        (torch.float32, 1, True),
        (torch.float32, 4, False),
        (torch.float64, 1, False),
    ],
)
def test_the_layout_changes_only_for_tensor_cores(device, operands, dtype, groups, is_laid_out):
    seen, backend = operands
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        model = Network(groups).to(device, dtype).eval()
        result = torch.compile(model, backend=backend)(torch.randn(2, 3, 8, 10, device=device, dtype=dtype))
    assert result.is_contiguous()
    assert all(seen["convolutions"]) == is_laid_out


BETWEEN = {
    "a view": lambda y: y.view(2, -1).softmax(1).view_as(y),
    "a slice and a cat": lambda y: torch.cat([y[:, 2:], y[:, :2].tanh()], 1),
    "a group norm": lambda y: F.group_norm(y, 2),
    "a resizing": lambda y: F.interpolate(y, scale_factor=2.0, mode="bilinear"),
    "an op of torch's": lambda y: y.sort(1).values,
    "strides that are spelled out": lambda y: y.as_strided((2, 4, 3, 3), (120, 30, 7, 2)),
    "a write through a view": lambda y: (y[:, 1].zero_(), y)[1],
    "a gate": lambda y: y * y.mean((2, 3), keepdim=True).sigmoid(),
    "a transpose": lambda y: y.transpose(2, 3) + 1,
    "a checkpoint": lambda y: checkpoint(F.gelu, y, use_reentrant=False),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_ops_between_convolutions_give_eagers_results(device, in_any_dtype, between):
    def function(x, first, second):
        y = between(F.conv2d(x, first))
        return y, F.conv_transpose2d(y, second, stride=2).tanh()

    inputs = images(device, (2, 3, 7, 8), (4, 3, 3, 3), (4, 2, 2, 2))
    compare(function, inputs, inputs, **CLOSE)
    compare_with_gradients(function, *inputs, **CLOSE)


@pytest.mark.parametrize("gradients", [False, True])
def test_aliases_writes_and_dropouts_are_as_in_eager(device, in_any_dtype, gradients):
    def function(x, weight, kept):
        y = F.conv2d(F.dropout(F.conv2d(x, weight, padding=1).relu()), weight, padding=1)
        kept.copy_(y.detach())
        return y, y.detach(), y[1:], y.clone()

    x, weight = images(device, (2, 3, 5, 6), (3, 3, 3, 3))
    found = []
    for each in (torch.compile(function, backend=Backend(), fullgraph=True), function):
        torch.manual_seed(0)
        kept, own = torch.zeros_like(x), weight.clone().requires_grad_(gradients)
        results = each(x, own, kept)
        found.append([*results, kept, *(torch.autograd.grad(results[0].sum(), own) if gradients else ())])
        start = results[0].untyped_storage().data_ptr()
        assert [result.untyped_storage().data_ptr() == start for result in results] == [True, True, True, False]
    torch.testing.assert_close(*found, check_stride=True, **CLOSE)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("head", [(1, 4, 1, 1), (4, 4, 5, 6)], ids=["one channel", "one pixel"])
def test_an_image_that_lies_both_ways_has_eagers_strides(device, head, dynamic, gradients):
    """torch's next op would turn its result channels-last, and a `view` of that would fail."""

    def function(x, first, second):
        y = F.conv2d(hidden := F.conv2d(x, first).relu(), second)
        larger = F.interpolate(y, scale_factor=3.0, mode="bilinear", antialias=True)
        return y, y.sigmoid(), larger, F.max_pool2d(hidden, (5, 6))

    shapes = (2, 3, 7, 8), (4, 3, 3, 3), head
    inputs = [each.float().requires_grad_(gradients) for each in images(device, *shapes)]
    mine = torch.compile(function, backend=Backend(), dynamic=dynamic, fullgraph=True)(*inputs)
    assert [each.stride() for each in mine] == [each.stride() for each in function(*inputs)]
