"""Pooling, resizing and padding against eager, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from tests.backend.helpers import compare, compare_with_gradients

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])


def image(device, layout=torch.contiguous_format, shape=(2, 4, 9, 8)):
    return torch.randn(shape, device=device).contiguous(memory_format=layout)


@LAYOUTS
def test_max_pooling(device, layout):
    def function(x):
        return (
            F.max_pool2d(x, 2),
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool2d(x, (2, 3), (1, 3), (1, 0), (3, 2)),
            *F.adaptive_max_pool2d(x, (4, 5), return_indices=True),
            F.max_pool1d(x[0], 3, 2),
            F.max_pool3d(x[None], (2, 3, 2), 2, (0, 1, 1)),
        )

    assert not compare_with_gradients(function, image(device, layout)).left


def test_a_maximum_is_the_first_of_equals_or_the_last_nan_and_never_the_padding(device):
    x = torch.randint(-1, 2, (1, 3, 6, 6), device=device).float()
    x[0, 1] = -torch.inf
    x[0, 2, :2, :2] = torch.nan
    assert not compare_with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x).left


@LAYOUTS
def test_average_pooling(device, layout):
    def function(x):
        return (
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (3, 2), 1, 1, count_include_pad=False),
            F.avg_pool2d(x, 2, 3, divisor_override=3),
            F.avg_pool3d(x, (2, 3, 2), (1, 2, 2)),
            F.adaptive_avg_pool2d(x, (4, 11)),
            F.adaptive_avg_pool3d(x, (3, 3, 2)),
        )

    assert not compare_with_gradients(function, image(device, layout)).left


@LAYOUTS
def test_resizing(device, layout):
    def function(x):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, size=(13, 5)),
            F.interpolate(x, size=(4, 19), mode="nearest-exact"),
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, size=(5, 13), mode="bilinear", align_corners=True),
            F.interpolate(x, size=(11, 6), mode="bicubic"),
            F.interpolate(x[0], size=3, mode="linear"),
            F.interpolate(x[None], size=(5, 7, 9), mode="trilinear"),
        )

    assert not compare_with_gradients(function, image(device, layout), rtol=1e-4, atol=1e-4).left


def test_a_scale_factor_that_gives_no_whole_size_is_left_to_torch(device):
    coverage = compare_with_gradients(lambda x: F.interpolate(x, scale_factor=2.3), image(device, shape=(1, 2, 3, 3)))
    assert "aten.upsample_nearest2d.default" in coverage.left


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_infinity_spreads_as_in_eager_along_an_axis_that_keeps_its_size(device, mode):
    x = torch.ones(1, 2, 3, 3, device=device)
    x[0, 0, 1, 1] = -torch.inf
    compare_with_gradients(lambda x: F.interpolate(x, size=(3, 8), mode=mode), x)


def test_a_size_that_torch_works_out_by_branching(device):
    def function(x):
        pooled, _ = F.max_pool2d(F.interpolate(x, scale_factor=1.5), 2, [3, 2], 1, 2, return_indices=True)
        return F.instance_norm(pooled[None])

    compare(lambda x: function(x[None].sin()), [torch.randn(5, 7, device=device)], dynamic=True)


def test_resizing_an_empty_batch(device):
    compare(lambda x: F.interpolate(x, scale_factor=1.0), [torch.ones(0, 1, 1, device=device)])


def test_resizing_with_sizes_that_change(device):
    def function(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear"), F.max_pool2d(x, 2)

    compare_with_gradients(function, image(device), dynamic=True)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding(device, mode):
    def function(x):
        return F.pad(x, (1, 3, 2, 0), mode), F.pad(x[0], (7, 7), mode), F.pad(x, (0, 1, 1, 2, 3, 1), mode)

    assert not compare_with_gradients(function, image(device)).left


def test_pooling_saves_a_byte_for_each_winner(device):
    saved = []
    compiled = torch.compile(lambda x: F.max_pool2d(x, 3, 2, 1), backend="fuser")
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        result = compiled(image(device).requires_grad_())
    assert [(each.dtype, each.shape) for each in saved] == [(torch.uint8, result.shape)]
