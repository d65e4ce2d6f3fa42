"""Each liberty admits what it names, which the default refuses, and no error of half a percent."""

from dataclasses import replace

import pytest
import torch

import oracles
from oracles import Numerics
from oracles.reference import evaluate
from tests.oracles.support import awkward_pairs, define

FLUSHES, REWRITES, LOOSE = Numerics(flushes_subnormals=True), Numerics(rewrites=True), Numerics(ulps={"erf": (40, 400)})
ALL = replace(LOOSE, skips_rounding=True, flushes_subnormals=True, rewrites=True)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def subnormal(x):
    return x * (torch.finfo(x.dtype).tiny / 16)


def some_ulps(x, single, double):
    return x * (1 + torch.finfo(x.dtype).eps * (double if x.dtype is torch.float64 else single))


# The liberty; the program; what a compiler makes of it; its input, from reals between 1 and 4.
TAKEN = {
    "flushed operand": (FLUSHES, lambda ops, x: ops.gt(x, 0.0), lambda x: x < 0, subnormal),
    "flushed result": (FLUSHES, lambda ops, x: ops.sub(x, ops.abs(x)), torch.zeros_like, lambda x: -subnormal(x)),
    "unflushed zero": (FLUSHES, lambda ops, x: ops.remainder(x, -5.0), lambda x: x, subnormal),
    "reciprocal": (REWRITES, lambda ops, x: ops.div(x, 3.0), lambda x: x * (1 / 3), None),
    "folded factors": (REWRITES, lambda ops, x: ops.mul(ops.mul(x, 0.3), 7.0), lambda x: x * 2.1, None),
    "cancelled terms": (REWRITES, lambda ops, x: ops.sub(ops.add(x, 100.0), 100.0), lambda x: x, None),
    "terms behind a view": (
        REWRITES,
        lambda ops, x: ops.add(ops.permute(ops.neg(ops.add(x, 100.0)), [1, 0]), 100.0),
        lambda x: -x.T,
        None,
    ),
    "whole terms that cancel": (
        REWRITES,
        lambda ops, x: ops.add(ops.add(x, 64.0), 0.1),
        lambda x: x + 64.1,
        lambda x: torch.full_like(x, -64),
    ),
    "elided overflow": (REWRITES, lambda ops, x: ops.log(ops.exp(x)), lambda x: x, lambda x: x**6),
    "elided underflow": (REWRITES, lambda ops, x: ops.log(ops.exp(x)), lambda x: x, lambda x: -(x**6)),
    "joined exponents": (
        REWRITES,
        lambda ops, x: ops.mul(ops.exp(x), ops.exp(ops.permute(x, [1, 0]))),
        lambda x: (x + x.T).exp(),
        lambda x: x * 10,
    ),
    "loose function": (LOOSE, lambda ops, x: ops.erf(x), lambda x: some_ulps(x.erf(), 39, 399), None),
}


def reals(dtype):
    return 1 + 3 * torch.rand(16, 16, dtype=dtype, generator=torch.Generator().manual_seed(0))


@each_dtype
@pytest.mark.parametrize("name", TAKEN)
def test_a_liberty_admits_what_the_default_refuses(name, dtype):
    numerics, build, compiled, shaped = TAKEN[name]
    x = shaped(reals(dtype)) if shaped else reals(dtype)
    fd = define(build, x)
    assert not oracles.check(fd, [x], [compiled(x)]).ok
    assert oracles.check(fd, [x], [compiled(x)], numerics=numerics).ok


@each_dtype
@pytest.mark.parametrize("name", [name for name in TAKEN if name != "flushed operand"])
def test_all_liberties_together_catch_half_a_percent(name, dtype):
    x = -reals(dtype)
    fd = define(TAKEN[name][1], x)
    (right,) = evaluate(fd.program, [x])
    assert oracles.check(fd, [x], [right], numerics=ALL).ok
    assert not oracles.check(fd, [x], [right * 1.005], numerics=ALL).ok


@pytest.mark.parametrize("unit", [1.0, 1j])
def test_sums_may_be_merged(unit):
    x = torch.tensor([[2.0**24, -(2.0**24)], [1, 1]]) * unit
    fd = define(lambda ops, x: ops.sum(ops.sum(x, [1]), [0]), x)
    by_columns = x.sum(0).sum(0)
    assert by_columns == unit and not oracles.check(fd, [x], [by_columns]).ok
    assert oracles.check(fd, [x], [by_columns], numerics=ALL).ok
    assert not oracles.check(fd, [y := reals(torch.float32)[:2, :2] * unit], [y.sum() * 1.005], numerics=REWRITES).ok


def test_complex_factors_may_be_folded():
    x = torch.complex(reals(torch.float32), reals(torch.float32).T.contiguous())
    fd, folded = define(lambda ops, x: ops.mul(ops.mul(x, 0.3 + 0.7j), 0.3 - 0.7j), x), x * 0.58
    assert oracles.check(fd, [x], [folded], numerics=ALL).ok
    assert not oracles.check(fd, [x], [folded * 1.005], numerics=ALL).ok


def test_whole_numbers_and_a_lone_addition_stay_exact():
    for x, build in [
        (reals(torch.float32).round(), lambda ops, x: ops.sum(ops.sum(ops.mul(ops.add(x, 2.0), x), [0]), [0])),
        (reals(torch.float32), lambda ops, x: ops.add(x, 0.1)),
    ]:
        fd = define(build, x)
        (right,) = evaluate(fd.program, [x])
        assert oracles.check(fd, [x], [right], numerics=ALL).ok
        assert not oracles.check(fd, [x], [right.nextafter(right + 1)], numerics=ALL).ok


def test_only_subnormals_of_32_bit_range_are_flushed():
    for x in (torch.full([4], torch.finfo(torch.float32).tiny), torch.full([4], 1e-6, dtype=torch.float16)):
        assert not oracles.check(define(lambda ops, x: ops.abs(x), x), [x], [x * 0], numerics=ALL).ok


@each_dtype
def test_ulps_are_for_one_op_and_no_more_than_stated(dtype):
    x = reals(dtype)
    for op, wrong in (("erf", some_ulps(x.erf(), 50, 420)), ("tanh", some_ulps(x.tanh(), 39, 399))):
        fd = define(lambda ops, x, op=op: getattr(ops, op)(x), x)
        assert not oracles.check(fd, [x], [wrong], numerics=LOOSE).ok


@each_dtype
@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "pow"])
def test_strict_results_stay_allowed_on_awkward_values(op, dtype):
    inputs = awkward_pairs(dtype)

    def build(ops, x, y):
        once = getattr(ops, op)(x, y)
        return [once, getattr(ops, op)(once, x), ops.reciprocal(once), ops.exp(once), ops.sqrt(once), ops.erf(once)]

    fd = define(build, *inputs)
    verdict = oracles.check(fd, inputs, evaluate(fd.program, inputs), numerics=ALL)
    assert verdict.ok, str(verdict)


@pytest.mark.parametrize("ulps", [{"sum": (1, 1)}, {"exp": 3}, {"exp": (-1, 1)}])
def test_bad_ulps_are_refused(ulps):
    with pytest.raises(ValueError, match="ulps: expected"):
        Numerics(ulps=ulps)
