"""Ops against eager. Each test holds many, since a region's cost is one run of the compiler."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from fuser.backend import Backend
from fuser.backend.decompositions import decompositions
from tests.backend.helpers import compare, compare_with_gradients

EXACT = {"rtol": 0, "atol": 0}


def whole(*shape, device, dtype=torch.float32):
    return torch.randint(-8, 9, shape, device=device).to(dtype)


def test_promotion_is_torchs(device):
    def function(half, brain, integer, byte, flag, single):
        zero_d = single.double().sum()
        return (
            [half + half, half * 0.5, -brain, half + brain, brain * zero_d, integer * zero_d, integer + half],
            [integer * 0.5, integer / 4, byte + 200, byte - integer, byte * flag, flag + flag, flag + 1, flag * 0.5],
            [brain.sum(0), flag.sum(), byte.sum(1), integer.amax(0), half.mean(0), half.sum(dtype=torch.float32)],
            [flag.cumsum(1), byte.cumsum(0, dtype=torch.int32), brain.cumsum(1), integer.cumprod(0)],
            [torch.where(flag, half, 1.0), torch.where(flag, byte, single), integer.clamp(0.5), half.maximum(byte)],
            [torch.cat([byte, half]), half > integer, integer <= 0.5, torch.sub(half, byte, alpha=2), ~flag, ~byte],
        )

    dtypes = [torch.half, torch.bfloat16, torch.int32, torch.uint8, torch.bool, torch.float32]
    inputs = [whole(4, 6, device=device, dtype=torch.int64).to(dtype) for dtype in dtypes]
    assert not compare(function, inputs, **EXACT).left


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_each_op_rounds_as_in_eager(dtype, device):
    def function(x, y):
        return (x + 4096) - 4096, x * y + y, x * 0.1, x == 0.1, x.float() * 0.5, (x * y).float(), x.fmod(0.3), x % 0.3

    x, y = torch.randn(2, 64, device=device).to(dtype)
    x[0] = 0.1
    assert not compare(function, [x, y], **EXACT).left


def test_a_power_rounds_its_number_as_in_eager(device):
    x = torch.arange(50.0, 90.0, device=device).bfloat16()
    assert not compare(lambda x: (1.01**x, x**2.3), [x], rtol=2**-7, atol=0).left


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_scaling_into_float8(dtype, device):
    def function(x, stored):
        scaled = (x * (256 / x.abs().amax())).to(dtype)
        return scaled.view(torch.uint8), scaled.t().contiguous().view(torch.uint8), stored.bfloat16() + scaled.half()

    x = torch.randn(4, 16, device=device).clamp(-1, 1)
    assert not compare(function, [x, x.to(dtype)], **EXACT).left


def test_special_values(device):
    def function(x, y):
        return (
            [x**0.5, x**-0.5, x**-1, x**-2, x**1, x**0, x**3, 2**x, x.sign(), x.relu(), x.round(), x % y, x.fmod(y)],
            [x.clamp(-1, 1), x.minimum(y), x.nan_to_num(), x.isfinite(), x.logical_xor(y), x.lerp(y, 0.75)],
            [(x * y).argmax(1), (x + y).argmin(), (x - y).max(0), x.any(), (x * y).all(1)],
        )

    x = torch.tensor([0.0, -0.0, 2.5, 2.5, -1.5, torch.inf, -torch.inf, torch.nan], device=device)
    assert not compare(function, [x, x[:5, None].clone()]).left


def test_integer_division(device):
    def function(x, y):
        return x // y, x.div(y, rounding_mode="trunc"), x % y, x.fmod(y), x // -3, 7 % y, x << 2, x >> 1

    x, y = torch.arange(-7, 8, device=device), torch.tensor([[-3], [-1], [2], [7]], device=device)
    assert not compare(function, [x, y], **EXACT).left


def test_results_have_eagers_strides(device):
    def function(last, turned, gaps, spread):
        return (
            [last + 1, last.contiguous(), last.sum(2), torch.cat([last, last], 1), torch.ones_like(last) + last],
            [turned * gaps, gaps * turned, turned.half(), (turned + 1).t(), torch.zeros_like(turned), gaps.clone()],
            [spread + 1, spread.contiguous(), turned[:1].expand(3, 6).clone(), (turned[:1] * 2).expand(3, 6)],
        )

    last = whole(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    turned, gaps = whole(6, 4, device=device).t(), whole(9, 13, device=device)[1::2, 1::2]
    assert not compare(function, [last, turned, gaps, whole(6, device=device).expand(4, 6)], **EXACT).left


def movement(x, index):
    first, second = x.split([1, x.shape[1] - 1], 1)
    patched = x.clone()
    patched[1:-1, -2] = 7
    patched[:, 1::3] = x[:, 1::3] * 2
    results = (
        [x[-3:, :-1], x[2:1], x[-99:99:2, -1], x.t().reshape(-1), x[None, :, None].squeeze(), second - first, patched],
        [functional.pad(x, (2, -1, 0, 1), value=3), x.repeat(2, 1, 2), torch.stack([x, -x], 1), x.tril(1)],
        [x[index], x[:, index], x[index, index.t()], x[:, None, :][index, :, index[0]], x.gather(1, index.abs())],
        [functional.embedding(index.abs(), x), torch.arange(1, 2 * x.shape[0], 2, device=x.device), x * x.shape[1]],
        [x.flip(0, 1), x.roll((2, -30), (0, 1))],
        [x.new_ones(x.shape[0] + 1), x.flatten()[x.shape[0] :], x.t().flatten()[-x.shape[0] :].amin()],
    )
    return [each + 1 for row in results for each in row], x[:, :1].expand(-1, 3).contiguous()


def host_constants(device):
    """A list used as an index becomes a tensor on the host, which beside a GPU is torch's to copy."""
    return {"aten.lift_fresh_copy.default"} if device == "cuda" else set()


def test_shape_and_index_ops(device):
    index = torch.tensor([[0, -1], [2, -3]], device=device)
    assert compare(movement, [whole(5, 7, device=device), index], **EXACT).left.keys() <= host_constants(device)


def test_one_graph_serves_all_sizes(device):
    index = torch.tensor([[0, -1], [2, -3]], device=device)
    calls = [[whole(*shape, device=device), index] for shape in ((7, 11), (9, 14))]
    coverage = compare(movement, *calls, dynamic=True, **EXACT)
    assert coverage.graphs == 1 and coverage.left.keys() <= host_constants(device)


def test_an_rms_norm_over_a_dynamic_size(device):
    def function(x, weight):
        return functional.rms_norm(x, x.shape[-1:], weight)

    assert not compare_with_gradients(
        function, *(torch.randn(size, device=device) for size in ((3, 6), 6)), dynamic=True
    ).left


def test_an_address_in_place_of_a_norms_size_is_read_off_the_operand():
    """As torch gives it on a GPU."""
    norm, x = decompositions()[torch.ops.aten._fused_rms_norm.default], torch.randn(3, 2, 6)
    traced = make_fx(lambda x: norm(x, [2, -6917529025186006816], None, 0.1)[0], tracing_mode="symbolic")(x)
    for each in (x, torch.randn(4, 2, 9)):
        torch.testing.assert_close(traced(each), functional.rms_norm(each, each.shape[1:], eps=0.1))


def test_gradients_with_dynamic_sizes(device):
    def function(x, scale, labels):
        hidden = functional.layer_norm(x, x.shape[-1:]) * scale
        return functional.cross_entropy(hidden.flatten(0, 1)[1:], labels.flatten()[1:], ignore_index=1) + x.var()

    backend = Backend()
    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    for shape in ((3, 4, 5), (2, 7, 9)):
        x, scale = (torch.randn(size, device=device, requires_grad=True) for size in (shape, shape[-1:]))
        labels = torch.randint(5, shape[:2], device=device)
        mine, eager = (torch.autograd.grad(run(x, scale, labels), [x, scale]) for run in (compiled, function))
        torch.testing.assert_close(mine, eager)
    assert backend.coverage.graphs == 2 and not backend.coverage.left


@pytest.mark.parametrize("bounds", [(4.0,), (0.5, 4), (0, 4.0), (0, 2, 0.5), (1, 1, 1.0), (0, 4)])
def test_a_range_is_of_floats_if_any_bound_is(device, bounds):
    compare(lambda x: (torch.arange(*bounds, device=device), x + 1), [whole(8, device=device)], **EXACT)


def test_an_op_on_numbers_alone_gives_a_tensor(device):
    compare(lambda x: (x.clone().add_(1, alpha=2.0), x * torch.mul(2, 3)), [whole(8, device=device)], **EXACT)


def test_a_norm_drops_an_axis_of_one_counted_from_the_end(device):
    compare(lambda x: torch.linalg.vector_norm(x, 1, [-1]), [whole(3, 1, device=device)], **EXACT)


def test_a_smooth_loss_passes_a_nan_back(device):
    x = torch.tensor([torch.nan, 3.0], device=device, requires_grad=True)
    torch.compile(lambda x: functional.smooth_l1_loss(x, torch.zeros_like(x)), backend=Backend())(x).backward()
    assert x.grad[0].isnan() and x.grad[1] == 0.5


def test_a_half_loss_is_summed_in_float(device):
    scores, labels = torch.full((80, 2), -1000.0, device=device).half(), torch.zeros(80, device=device).long()
    assert torch.compile(lambda: functional.nll_loss(scores, labels), backend=Backend())() == 1000


def test_what_does_not_translate_is_left_to_torch(device):
    def function(x, y):
        return (x * 1j).real + x.sort().values, x.div(y, rounding_mode="floor"), (x + 1).view(torch.int32) + 1

    coverage = compare(function, [whole(8, device=device), torch.full((8,), 0.1, device=device)], **EXACT)
    assert {"aten.mul.Tensor", "aten.sort.default", "aten.div.Tensor_mode"} <= coverage.left.keys()
    assert coverage.fused["aten.add.Tensor"] == 3


@pytest.mark.gpu
def test_host_tensors_beside_a_gpu_are_not_emulated():
    def function(x, host):
        return x * (host + 1), host.exp()

    coverage = compare(function, [torch.randn(8, device="cuda"), torch.tensor(2.0)])
    assert coverage.fused.keys() == {"aten.mul.Tensor"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_distances_cross_products_and_ranges_fuse(device, dynamic):
    def function(x, y):
        losses = functional.pairwise_distance(x, y, 1.0), functional.triplet_margin_loss(x, y, x * y)
        return *losses, torch.linalg.cross(x, y), *x.detach().aminmax(dim=0)

    inputs = torch.randn(2, 5, 3, device=device)
    assert not compare_with_gradients(function, *inputs, dynamic=dynamic).left


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("dim, lengths", [(0, (4, 1, 1)), (2, (1, 1, 5))])
def test_weight_norm_fuses(device, dim, lengths, dtype, tolerance):
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in ((4, 3, 5), lengths)]
    close = {"rtol": tolerance, "atol": tolerance}
    assert not compare_with_gradients(lambda v, g: torch._weight_norm(v, g, dim), *inputs, **close).left
