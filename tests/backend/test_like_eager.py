"""Where torch's decompositions and rules for fake tensors part from eager's kernels, the backend follows eager."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from fuser.backend import Backend, probe
from tests.backend.helpers import compare, compare_with_gradients, layout

aten = torch.ops.aten


def channels_last(*shape, device):
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


def test_a_constant_row_has_its_own_mean_and_no_variance(device):
    def function(x, ones):
        images = x.view(3, 4, 8, 24)
        moments = [torch.var_mean(x, 1), torch.std_mean(x, 1), torch.var_mean(x, correction=0.5)]
        zeros = [
            *(spread for spread, _ in moments),
            x.var(1),
            x.std(),
            functional.layer_norm(x, (768,)),
            functional.group_norm(images, 2, ones, ones) - 1,
            functional.batch_norm(images, None, None, ones, training=True),
            functional.instance_norm(images),
        ]
        return zeros, [mean for _, mean in moments]

    x, backend = torch.full((3, 768), 1000.1, device=device), Backend()
    zeros, means = torch.compile(function, backend=backend)(x, torch.ones(4, device=device))
    assert [each.abs().max().item() for each in zeros] == [0] * len(zeros)
    assert all((mean == x[0, 0]).all() for mean in means)
    assert not backend.coverage.left


def test_a_norm_takes_its_mean_and_variance_from_one_op(device):
    regions = []
    x = torch.randn(3, 8, device=device)
    torch.compile(lambda: functional.layer_norm(x, (8,)), backend=Backend(on_region=regions.append))()
    [ops] = [[node.op for node in region.definition.program.nodes] for region in regions]
    assert ops.count("var_mean") == 1 and "sum" not in ops


def test_variance_takes_any_correction(device):
    def function(x):
        return [(*torch.var_mean(x, 1, correction=each), x.std(0, correction=each)) for each in (-1, 0, 1.5, 2)]

    assert not compare(function, [torch.randn(5, 7, device=device)]).left


def test_losses_of_mixed_dtypes_have_eagers_dtype(device):
    def function(x, y):
        losses = functional.huber_loss, functional.mse_loss, functional.binary_cross_entropy_with_logits
        return [loss(a, b, reduction=each) for loss in losses for a, b in ((x, y), (y, x)) for each in ("none", "sum")]

    x, y = torch.rand(2, 4, device=device)
    assert not compare(function, [x.bfloat16(), y], rtol=0.02, atol=0.02).left


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_statistics_of_norms_have_eagers_dtype(dtype, device):
    def function(x, weight, same):
        return (
            torch.native_layer_norm(x, (4,), same, same, 1e-5),
            torch.native_group_norm(x, same, same, 6, 4, 4, 2, 1e-5),
            torch.native_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5),
        )

    x, weight = torch.randn(6, 4, 4, device=device).bfloat16(), torch.ones(4, device=device, dtype=dtype)
    same = weight.bfloat16() if device == "cuda" else weight  # there, only batch norm takes mixed dtypes
    assert not compare(function, [x, weight, same], rtol=0.02, atol=0.02).left


def test_gradients_of_norms_come_from_unrounded_statistics(device):
    def function(x, upstream, weights):
        norms = [functional.batch_norm(x, None, None, weights[0], training=True)]
        norms.append(functional.instance_norm(x, weight=weights[1]))
        if device == "cpu":
            norms += [functional.layer_norm(x, (4,), weights[2]), functional.group_norm(x, 2, weights[3])]
        return sum((each * upstream).float().sum() for each in norms)

    x, upstream = (torch.randn(16, 4, 4, device=device) + 30).bfloat16(), torch.rand(16, 4, 4, device=device).bfloat16()
    weights = torch.ones(4, 4, device=device, requires_grad=True)
    mine = torch.autograd.grad(torch.compile(function, backend=Backend())(x, upstream, weights), weights)
    exact = torch.autograd.grad(function(x.float(), upstream.float(), weights), weights)
    assert_close(mine, exact, rtol=0.01, atol=0.01)


def relaid(x, turned):
    return (
        [x.roll(1, 2), x.roll((1, 2), (0, 1)), functional.logsigmoid(x), functional.glu(x, 1), x.flip(2), x.tril()],
        [functional.pixel_shuffle(x, 2), functional.group_norm(x, 2), functional.pad(x, (1, -1)), x.softmax(1)],
        [turned.roll(1, 0), functional.logsigmoid(turned), functional.mse_loss(turned, x[0, 0], reduction="none")],
        functional.logsigmoid(x).flatten(1),  # a view only of eager's layout
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_are_those_of_eagers_kernels(dynamic, device):
    shapes = [(2, 8, 3, 5), (3, 8, 6, 7)][: 1 + dynamic]
    calls = [[channels_last(*shape, device=device), torch.randn(shape[:1:-1], device=device).t()] for shape in shapes]
    coverage = compare(relaid, *calls, dynamic=dynamic)
    assert coverage.graphs == 1 and not coverage.left


def test_an_op_in_place_keeps_the_strides(device):
    def function(x):
        return (x * 2).masked_fill_(x > 0, 0), (x * 2).tril_(), (x * 2).cumsum_(1), x.tril()

    assert not compare(function, [channels_last(2, 3, 4, 5, device=device)]).left


def test_a_relaid_result_has_gradients_and_can_be_written_to(device):
    def function(x):
        return functional.logsigmoid(x.roll(1, 2))

    x = channels_last(2, 3, 4, 5, device=device).requires_grad_()
    results = [run(x).mul_(2) for run in (torch.compile(function, backend=Backend()), function)]
    mine, eager = (torch.autograd.grad(each.square().sum(), x)[0] for each in results)
    assert_close(mine, eager)
    assert layout(mine) == layout(eager)


REFUSED = {
    "softmax of integers": (lambda x: x.softmax(0), torch.int64),
    "gelu of integers": (functional.gelu, torch.int32),
    "ceil of booleans": (torch.ceil, torch.bool),
    "masked_fill that overflows": (lambda x: x.masked_fill(x > 0, -1e9), torch.half),
    "constant that overflows": (lambda x: x.masked_fill(x > 0, torch.tensor(-1e9)), torch.half),
    "tensor that overflows": (lambda x: x.masked_fill(x > 0, x.float().sum() * 1e9), torch.half),
    "unused result": (lambda x: (x.softmax(0), x + 1)[1], torch.int64),
    "range of booleans": (lambda x: torch.arange(4, dtype=x.dtype, device=x.device), torch.bool),
    "full_like that overflows": (lambda x: torch.full_like(x, 300) + x, torch.int8),
    "alpha that overflows": (lambda x: x.add(x, alpha=1e39), torch.float32),
    "integer to a negative power": (lambda x: x**-1, torch.int64),
    "pad that crops past the end": (lambda x: functional.pad(x, (-5, 3)), torch.float32),
    "loss of mixed dtypes": (lambda x: functional.binary_cross_entropy(x, x.double()), torch.float32),
    "norm of mixed dtypes": (lambda x: functional.layer_norm(x, (4,), x.double()), torch.float32),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_refused(name, device):
    function, dtype = REFUSED[name]
    x = torch.ones(4, dtype=dtype, device=device)
    with pytest.raises(RuntimeError) as eager:
        function(x)
    with pytest.raises(eager.type) as mine:
        torch.compile(function, backend=Backend())(x)
    assert str(eager.value) in str(mine.value)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: functional.pad(x, (-5, 4)), 8, 4),
        (lambda x: functional.pad(x, (0, -5)), 8, 4),
        (lambda x: functional.pad(x, (-3, -2)), 8, 4),
        (lambda x: x.long() ** (x.shape[0] - 5), 8, 4),
        (lambda x: x.to(torch.int8).masked_fill(x > 0, x.shape[0]), 8, 300),
    ],
    ids=["pad", "crop", "two crops", "power", "masked_fill"],
)
def test_a_later_size_that_eager_refuses_is_refused(function, good, bad, device):
    compiled = torch.compile(function, backend=Backend(), dynamic=True)
    assert_close(compiled(torch.ones(good, device=device)), function(torch.ones(good, device=device)))
    for run in (function, compiled):
        with pytest.raises(RuntimeError):
            run(torch.ones(bad, device=device))


def test_the_gradient_of_padding_to_whole_blocks_is_fused(device):
    def function(x):
        return functional.pad(x, (0, -x.shape[1] % 4)).view(len(x), -1, 4).softmax(-1)

    assert not compare_with_gradients(function, torch.randn(3, 13, device=device), dynamic=True).left


def test_a_filler_that_fits_is_fused(device):
    def function(x):
        return x.masked_fill(x > 0, torch.tensor(-1e4)), x.float().masked_fill(x > 0, x.amin())

    assert compare(function, [torch.randn(4, device=device).half()]).fused["aten.where.self"] == 2


def test_a_piece_of_an_op_is_not_refused(device):
    """Eager's kernel lets this number overflow, and the `where` that stands for it would not."""
    x = torch.tensor([1, torch.inf], device=device).half()
    assert not compare(lambda x: x.nan_to_num(posinf=1e9), [x]).left


@pytest.mark.parametrize("training", [False, True])
def test_binary_cross_entropy_checks_its_values(training):
    """On a GPU the check is a device-side assert, as eager's is, and no test could follow it."""
    backend, half = Backend(), torch.full((3,), 0.5)
    compiled = torch.compile(lambda x, y: functional.binary_cross_entropy(x, y), backend=backend)
    x = half.clone().requires_grad_(training)
    assert_close(compiled(x, half), functional.binary_cross_entropy(x, half))
    if training:
        compiled(x, half).backward()
    assert backend.coverage.left == {"aten._assert_async.msg": 1} and backend.coverage.regions == 1 + training
    for scale, target in ((1, 2), (1, -1), (3, 1), (torch.nan, 1)):
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            compiled((half * scale).requires_grad_(training), torch.full((3,), float(target)))


def test_the_slope_of_hardsigmoid_is_eagers_in_float64(device):
    x = torch.linspace(-4, 4, 9, dtype=torch.float64, device=device, requires_grad=True)
    functions = (functional.hardsigmoid, torch.compile(lambda x: functional.hardsigmoid(x), backend=Backend()))
    eager, mine = (torch.autograd.grad(function(x).sum(), x)[0] for function in functions)
    assert mine.equal(eager)


def test_eager_is_asked_once_and_on_small_tensors(monkeypatch):
    def function(x):
        for _ in range(5):
            x = functional.group_norm(x, 32).softmax(1)
        return x

    made, original = [], probe._made
    monkeypatch.setattr(probe, "_made", lambda *args: made.append(original(*args)) or made[-1])
    probe._run.cache_clear()
    state = torch.get_rng_state()
    torch.compile(function, backend=Backend())(torch.empty(64, 320, 256, 256, device="meta"))
    tensors = [each for each in made if isinstance(each, torch.Tensor)]
    assert len(tensors) == 2 and max(map(torch.numel, tensors)) < 1000
    assert torch.get_rng_state().equal(state)


def test_a_negative_float_wraps_round_as_a_byte(device):
    compare(lambda x: x.to(torch.uint8) + 1, (torch.arange(-300.0, 300, 0.75, device=device),))


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3), (5, 7, 2, 3)])
@pytest.mark.parametrize(
    ("settings", "sums"),
    [({}, 0), ({"reduction": "none", "ignore_index": 2}, 0), ({"weight": True}, 1), ({"label_smoothing": 0.1}, 1)],
)
def test_a_cross_entropys_gradient_sums_no_row_if_it_has_one_hit(device, shape, settings, sums):
    scores = torch.randn(shape, device=device, requires_grad=True)
    labels = torch.arange(scores[:, 0].numel(), device=device).view_as(scores[:, 0]) % 7
    settings = settings | ({"weight": torch.rand(7, device=device)} if "weight" in settings else {})
    regions = []

    def loss(scores):
        return functional.cross_entropy(scores, labels, **settings)

    compiled = torch.compile(loss, backend=Backend(on_region=regions.append))
    assert_close(*(torch.autograd.grad(run(scores).sum(), scores) for run in (compiled, loss)))
    if len(shape) != 3:  # which torch reshapes between the two ops
        assert any("sum" in op for each in regions if "backward" in each.name for op in each.ops) == sums
