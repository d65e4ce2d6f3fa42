"""Scans, scatters, random ops, products, attention and sorting: torch is inside the bounds, and little else is."""

import pytest
import torch

import oracles
from oracles import eager, reference
from oracles.bounds import placement, reductions
from oracles.bounds.interval import Bounds
from tests.oracles.support import ALL_DTYPES, FLOAT8S, define, mixed, outside, surround


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def everything(ops, x, index):
    dtype, turned = x.dtype().torch, ops.permute(x, [1, 0])
    results = [ops.cumsum(x, 1), ops.cumprod(x, 0, 2), ops.scatter(x, index, x, 1)]
    results.append(ops.index_put_accumulate(x, ops.select(index, 0, 1), x))
    crowded = ops.remainder(index, 2)
    results += [ops.scatter_add(x, crowded, x, 1), ops.scatter_prod(x, crowded, x, 1)]
    if not dtype.is_complex:
        results += [ops.scatter_max(x, crowded, x, 1), ops.scatter_min(x, index, x, 0)]
        results += [ops.cummax(x, 1), ops.cummin(x, 0), *ops.topk(x, 3, sorted=True), ops.argsort(x, 0, True, True)]
    if (dtype.is_floating_point or dtype.is_complex) and dtype not in FLOAT8S:
        results += [ops.matmul(x, turned), ops.linear(x, x, ops.select(x, 0, 1))]
    if dtype.is_floating_point and dtype not in FLOAT8S:
        made = ops.sdpfa_fwd(x, x, x, is_causal=True)
        results += [*made[:2], *ops.sdpfa_bwd(x, x, x, x, *made[:2], None, True, *made[2:])]
    return results


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_torch_is_inside(dtype, device, generator):
    index = torch.rand(12, 9, generator=generator).argsort(1)[:, :4]
    for x in (mixed(dtype, 108, generator), (torch.randn(108, generator=generator) * 2).to(dtype)):
        inputs = [x.view(12, 9).to(device), index.to(device)]
        fd = define(everything, *inputs)
        verdict = oracles.check(fd, inputs, reference.evaluate(fd.program, inputs))
        assert verdict.ok, str(verdict)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_a_small_error_in_any_result_is_caught(dtype, generator):
    index = torch.rand(12, 9, generator=generator).argsort(1)[:, :4]
    inputs = [torch.randn(12, 9, dtype=dtype, generator=generator), index]
    fd = define(everything, *inputs)
    expectation, right = oracles.expect(fd, inputs), reference.evaluate(fd.program, inputs)
    for at, output in enumerate(right):
        wrong = output.roll(1) if output.dtype is torch.int64 else output * 1.001
        assert not expectation.judge([*right[:at], wrong, *right[at + 1 :]]).ok, at


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
def test_scans_and_sorts_hold_any_operand_inside_theirs(dtype, generator):
    terms = mixed(dtype, 20_000, generator).view(-1, 5)
    for operand in (Bounds.of(terms), surround(terms, generator)):
        for op in ("sum", "prod", "max", "min"):
            bounds = reductions.reduce(op, operand, reductions.Prefixes([1]))
            last = eager.reduce(op, terms.flip(1), (1,))  # in another order
            assert not outside(eager.scan(op, terms, 1), bounds).any(), op
            assert not outside(last.expand(terms.shape), bounds)[:, -1].any(), op
        for descending in (False, True):
            manners = {
                (5, descending, True, True): terms.sort(stable=True, descending=descending),
                (3, descending, False, True): terms.topk(3, largest=descending),
                (3, descending, False, False): [each.flip(1) for each in terms.topk(3, largest=descending)],
            }
            for manner, results in manners.items():
                for result, bounds in zip(results, placement.sort(operand, *manner), strict=True):
                    assert not outside(result, bounds).any(), manner


def test_random_values_are_held_to_their_range_and_moments(generator):
    fd = define(lambda ops: [ops.uniform(2.0, 4.0, [5000]), ops.normal(1.0, 3.0, [5000])])
    flat, bell = torch.rand(5000, generator=generator) * 2 + 2, torch.randn(5000, generator=generator) * 3 + 1
    assert oracles.check(fd, [], [flat, bell]).ok
    for wrong in ([flat + 0.01, bell], [flat * 0 + 3, bell], [flat.sqrt() * 2, bell], [flat, bell * 1.3]):
        assert oracles.check(fd, [], wrong).symptom == "values"
    assert "16 bits" in str(oracles.check(fd, [], [flat, bell.half().float()]))
