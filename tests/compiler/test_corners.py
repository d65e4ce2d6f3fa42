"""Values and shapes at which the obvious formula is wrong."""

import cProfile
import pstats
from itertools import product
from math import inf

import pytest
import torch
from torch.testing import assert_close

import oracles
from fuser import FusionDefinition, FusionError, Options
from tests.compiler.helpers import define, run_checked
from tests.compiler.test_tuned_schedules import SMALL


@pytest.mark.parametrize("options", [None, Options(profile=SMALL, splits=3), Options(reduction="outer", row_threads=1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
def test_a_constant_row_has_its_exact_mean_and_no_variance(device, dtype, options):
    levels = torch.tensor([1000.1, -0.3, 1e30, 3e38, 1e-40, 7], dtype=torch.float64).to(device, dtype)
    levels = levels * (1 - 1j) if dtype.is_complex else levels
    x = levels[:, None].repeat(1, 771)
    x[-1, 400] += 771
    variance, mean = run_checked(define(lambda ops, x: ops.var_mean(x, [1], 1), x), [x], options=options)
    assert torch.equal(mean[:-1], levels[:-1]) and not variance[:-1].any()
    assert_close(variance[-1].item(), 771.0, rtol=0.02, atol=0)


def test_an_infinite_row_is_not_constant(device):
    x = torch.tensor([[torch.inf] * 3, [1, torch.nan, 1]], device=device)
    assert define(lambda ops, x: ops.var(x, [1], 0), x).execute([x])[0].isnan().all()


def test_the_oracle_rejects_a_constant_row_with_a_variance():
    x = torch.full((768,), 1000.1)
    fd = define(lambda ops, x: ops.var_mean(x, [0], 0), x)
    assert oracles.check(fd, [x], [torch.tensor(0.0), x[0]]).ok
    assert not oracles.check(fd, [x], [torch.tensor(4e-9), x[0]]).ok
    assert not oracles.check(fd, [x], [torch.tensor(0.0), x[0].nextafter(x[0] + 1)]).ok


ON_0D = {
    "argsort": (lambda ops, x, at: ops.argsort(x, 0), lambda x, at: x.argsort(0)),
    "topk": (lambda ops, x, at: ops.topk(x, 1, -1), lambda x, at: tuple(x.topk(1))),
    "cumsum": (lambda ops, x, at: ops.cumsum(x, -1), lambda x, at: x.cumsum(-1)),
    "cummax": (lambda ops, x, at: ops.cummax(x, 0, 5.0), lambda x, at: x.cummax(0).values.clamp(min=5)),
    "squeeze": (lambda ops, x, at: ops.squeeze(x, [0]), lambda x, at: x.squeeze(0)),
    "squeeze of no axes": (lambda ops, x, at: ops.squeeze(x, []), lambda x, at: x.squeeze(())),
    "gather": (lambda ops, x, at: ops.gather(x, at, 0), lambda x, at: x.gather(0, at)),
    "gather many": (
        lambda ops, x, at: ops.gather(x, ops.broadcast_in_dim(at, [3], []), 0),
        lambda x, at: x.gather(0, at.expand(3)),
    ),
    "gather one": (
        lambda ops, x, at: ops.gather(ops.broadcast_in_dim(x, [3], []), at, 0),
        lambda x, at: x.expand(3).gather(0, at),
    ),
    "index_select": (lambda ops, x, at: ops.index_select(x, at, 0), lambda x, at: x.index_select(0, at)),
    "scatter": (lambda ops, x, at: ops.scatter(x, at, -x, 0), lambda x, at: x.scatter(0, at, -x)),
}


@pytest.mark.parametrize("name", ON_0D)
def test_a_0d_tensor_passes_for_a_line_of_one(device, name):
    ours, torchs = ON_0D[name]
    inputs = [torch.tensor([3.0], device=device), torch.tensor([0], device=device)]
    fd = define(lambda ops, *both: ours(ops, *(ops.reshape(each, []) for each in both)), *inputs)
    expected = torchs(*(each[0] for each in inputs))
    assert_close(run_checked(fd, inputs), expected if isinstance(expected, tuple) else (expected,))


@pytest.mark.parametrize("call", [lambda ops, x: ops.argsort(x, 1), lambda ops, x: ops.topk(x, 2)])
def test_a_0d_tensor_has_no_more_than_that(call):
    with pytest.raises(FusionError):
        define(call, torch.tensor(1.0))


@pytest.mark.parametrize("position", range(4))
def test_batch_norm_refuses_a_number_for_a_tensor(position):
    with pytest.raises(FusionError, match="expected a tensor, got float"), FusionDefinition() as fd:
        tensors = [1.0 if at == position else fd.define_tensor([3]) for at in range(4)]
        fd.ops.batch_norm(fd.define_tensor([4, 3]), *tensors, 0.1, 1e-5, True)


def test_planning_is_linear_in_rounds_of_reshape_and_permute():
    def calls(rounds):
        def body(ops, x):
            for _ in range(rounds):
                x = ops.permute(ops.reshape(x, [5, 7]), [1, 0])
            return x

        profile = cProfile.Profile()
        profile.runcall(define(body, torch.ones(7, 5)).explain, [torch.ones(7, 5)])
        return pstats.Stats(profile).total_calls

    calls(2)  # loads what planning needs
    assert calls(14) < 2.2 * calls(7)  # first, as exponential growth would never finish the next
    assert calls(40) < 2.2 * calls(20) and calls(400) < 2.2 * calls(200)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_functions_have_torchs_limits_at_infinity(device, dtype):
    names = "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp log sqrt sigmoid reciprocal".split()  # noqa: SIM905
    parts = [sign * size for size in (0.0, 0.5, 2.0, 4.0, inf) for sign in (1, -1)]
    points = [complex(*pair) for pair in product(parts, parts) if inf in map(abs, pair)]
    z = torch.tensor(points, dtype=dtype, device=device)
    outputs = run_checked(define(lambda ops, z: [getattr(ops, name)(z) for name in names], z), [z])
    for name, output in zip(names, outputs, strict=True):
        expected = getattr(torch, name)(z)
        agreed = ~expected.isnan()  # torch's CPU and CUDA kernels differ on the rest
        pair = (torch.view_as_real(each[agreed]) for each in (output, expected))
        assert_close(*pair, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize(
    "family", ["exp sinh cosh sin cos tan tanh", "sqrt rsqrt log log2 log10", "asin acos atanh acosh"]
)
def test_complex_floats_keep_their_digits_at_any_size(device, family):
    generator, names = torch.Generator().manual_seed(0), family.split()
    unit = torch.randn(4096, dtype=torch.complex64, generator=generator)
    scaled = [unit * size for size in (1e-42, 1e-9, 1e-3, 1, 30, 1e9, 1e30)]
    z = torch.cat([*scaled, 1 + unit * 1e-5, 89 + 0.8j + unit * 0.01])  # the last have sizes that only just fit
    outputs = define(lambda ops, z: [getattr(ops, name)(z) for name in names], z.to(device)).execute([z.to(device)])
    for name, output in zip(names, outputs, strict=True):
        exact = getattr(torch, name)(z.cdouble())
        fits = exact.cfloat().isfinite() & (exact.abs() > 1e-37)
        error = ((output.cpu() - exact).abs() / exact.abs())[fits].max() / torch.finfo().eps
        assert error < 8, name


@pytest.mark.parametrize("name", ["log", "acosh", "tanh", "cos"])
def test_each_part_of_a_complex_float_keeps_its_digits_and_its_sign(device, name):
    points = {"log": 0.6 + 0.8j, "acosh": 1 + 1.4e-45j, "tanh": complex(-0.0, 0), "cos": 1000j}
    z = torch.tensor([points[name]])
    (output,) = define(lambda ops, z: getattr(ops, name)(z), z.to(device)).execute([z.to(device)])
    mine, exact = map(torch.view_as_real, (output.cpu(), getattr(torch, name)(z.cdouble()).cfloat()))
    assert_close(mine, exact, rtol=1e-6, atol=0)
    assert torch.equal(mine.signbit(), exact.signbit())


@pytest.mark.parametrize(("name", "point"), [("rsqrt", complex(2, inf)), ("sigmoid", complex(-inf, 1))])
def test_a_limit_that_only_torchs_cuda_kernel_has(device, name, point):
    z = torch.tensor([point], device=device)
    assert define(lambda ops, z: getattr(ops, name)(z), z).execute([z])[0].item() == 0


@pytest.mark.parametrize("dim", [0, 1])
def test_telling_constant_rows_apart_costs_a_long_variance_no_second_reading(dim):
    x = torch.empty(*[(2**20, 64), (64, 2**21 + 5)][dim])
    first, second = define(lambda ops, x: ops.var_mean(x, [dim], 0), x).explain([x]).kernels
    assert len(first.schedules) == 1 and all(buffer.position is None for buffer in second.reads)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int64, torch.bool])
def test_a_short_row_of_any_width_is_sorted_without_torch(device, dtype, descending):
    values = [1.0, 0.0, -0.0, torch.nan, 2.0**-30 + 1, -torch.inf, -torch.nan, torch.inf, 0.0]
    x = torch.tensor(values if dtype.is_floating_point else [2**40, 0, -3, 2**40 + 1, 0, -(2**63)], dtype=torch.float64)
    x = torch.stack([x, x.flip(0)]).to(dtype)
    fd = define(lambda ops, x: ops.argsort(x, 1, descending, True), given := x.to(device))
    plan = fd.explain([given])
    assert len(plan.steps) == len(plan.kernels)
    assert fd.execute([given])[0].tolist() == x.argsort(dim=1, descending=descending, stable=True).tolist()
