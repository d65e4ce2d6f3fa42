"""Correct results lie inside the bounds."""

import itertools
from contextlib import suppress

import mpmath
import pytest
import torch

import oracles
from fuser import DataType, FusionError, Options
from fuser.ir import DTYPES as DATA_TYPES
from fuser.ir import OPS, Takes
from oracles import eager, reference
from oracles.bounds import reductions, rounding
from oracles.bounds.complexes import joined
from oracles.bounds.interval import Bounds, bits, plain
from oracles.promotion import Rule
from oracles.table import ON_COMPLEX, POINTWISE
from tests.oracles.support import (
    ALL_DTYPES,
    COMPLEXES,
    DTYPES,
    FLOATS,
    awkward,
    awkward_pairs,
    define,
    mixed,
    outside,
    surround,
)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def assert_inside(values, bounds, *operands):
    escaped = outside(values, bounds).nonzero()
    if len(escaped):
        at = tuple(escaped[0].tolist())
        given = [(each.low[at].tolist(), each.high[at].tolist()) for each in operands]
        allowed = bounds.low[at].item(), bounds.high[at].item(), bounds.nan_mask()[at].item()
        pytest.fail(f"{len(escaped)} escape in {values.dtype}: {values[at].item()} from {allowed}, given {given}")


@pytest.mark.parametrize("op", POINTWISE)
def test_torch_is_inside_for_every_dtype(op, device, generator):
    params = OPS[op].params
    checked = 0
    for dtype in ALL_DTYPES:
        tensors = [mixed(dtype, 4000, generator) for param in params if param.takes is Takes.OPERAND]
        for tensor, column in zip(tensors, awkward_pairs(dtype), strict=False):
            tensor[: len(column)] = column
        tensors = [tensor.to(device) for tensor in tensors]
        scalars = len(params) - len(tensors)
        for numbers in mixed(dtype, 6 * scalars, generator).view(-1, scalars).tolist() if scalars else [[]]:
            with suppress(FusionError):  # an integer op on floats
                fd = define(lambda ops, *args, numbers=numbers: getattr(ops, op)(*args, *numbers), *tensors)
                verdict = oracles.check(fd, tensors, reference.evaluate(fd.program, tensors))
                assert verdict.ok, f"{dtype} {numbers}: {verdict}"
                assert verdict.decided > 0.3, dtype
                checked += 1
    assert checked >= 3


@pytest.mark.parametrize("op", ON_COMPLEX)
def test_complex_bounds_hold_the_result_for_any_operands_inside_theirs(op, generator):
    function, enclosure = ON_COMPLEX[op]
    for dtype in COMPLEXES:
        members = [mixed(dtype, 2000, generator) for _ in OPS[op].params]
        boxes = [joined(surround(each.real, generator), surround(each.imag, generator)) for each in members]
        assert_inside(eager.plain(function(*members)), plain(enclosure(*boxes)))


@pytest.mark.parametrize("op", [op for op in POINTWISE if op != "complex"])
def test_bounds_hold_the_result_for_any_operands_inside_theirs(op, generator):
    row = POINTWISE[op]
    cases = [] if row.on_floats is None else [(dtype, row.on_floats) for dtype in (torch.float32, torch.float64)]
    if row.rule not in (Rule.FLOATING, Rule.KEEP_FLOATING):
        cases += [(dtype, row.on_integers) for dtype in (torch.int32, torch.int64)]
    for dtype, enclosure in cases:
        members = [mixed(dtype, 20_000, generator) for _ in OPS[op].params]
        if row.rule is Rule.LOGICAL:
            members = [each.bool().to(dtype) for each in members]
        for operands in ([surround(each, generator) for each in members], [Bounds.of(each) for each in members]):
            assert_inside(row.eager(*members), enclosure(*operands), *operands)


@pytest.mark.parametrize("skips_rounding", [False, True])
def test_casts_hold_the_result_for_any_operand_inside(generator, skips_rounding):
    for source, target in itertools.permutations(DTYPES, 2):
        members = mixed(source, 5000, generator)
        operand = Bounds.of(members) if source is torch.bool else surround(members, generator)
        assert_inside(eager.cast(members, target), rounding.cast(operand, target, skips_rounding), operand)


def true_erfcinv(y):
    if 0 < y < 1e-9:
        return mpmath.findroot(lambda x: mpmath.log(mpmath.erfc(x) / y), mpmath.sqrt(-mpmath.log(y)))
    return mpmath.erfinv(1 - mpmath.mpf(y)) if 0 <= y <= 2 else mpmath.nan


_NAMESAKES = (
    "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh erf erfc exp expm1 log log10 log1p sqrt sigmoid"
)
TRUE_FUNCTIONS = {
    **{name: getattr(mpmath, name) for name in _NAMESAKES.split()},
    "erfinv": lambda x: mpmath.erfinv(x) if abs(x) <= 1 else mpmath.nan,
    "erfcinv": true_erfcinv,
    "lgamma": lambda x: mpmath.inf if x <= 0 and x == int(x) else mpmath.loggamma(x).real,
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "silu": lambda x: x * mpmath.sigmoid(x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("op", TRUE_FUNCTIONS)
def test_the_true_value_is_inside(op, dtype, generator):
    """The bounds come from torch's float64 kernels, so this holds those to arbitrary precision."""
    members = torch.cat([awkward(dtype), mixed(dtype, 150, generator)])
    members = members[members.isfinite() & (members != 0)]
    if op in ("erfc", "exp", "exp2", "expm1", "cosh", "sinh", "tanh", "sigmoid", "silu"):
        members = members[members.abs() < 1e4]
    with mpmath.workprec(120):
        truths = [TRUE_FUNCTIONS[op](member) for member in members.tolist()]
        values = torch.tensor([float("nan" if truth.imag else truth.real) for truth in truths], dtype=torch.float64)
    operand = Bounds.of(members)
    assert_inside(values.to(dtype), POINTWISE[op].on_floats(operand), operand)


# The CUDA C++ Programming Guide's maximum errors, in ULPs from the correctly rounded result: (Float, Double).
CUDA_ULPS = {
    **dict.fromkeys(["expm1", "log", "log1p", "log2"], (1, 1)),
    **dict.fromkeys(["cosh", "exp", "exp2", "log10", "rsqrt", "tanh"], (2, 1)),
    **dict.fromkeys(["acos", "asin", "atan", "cos", "erf", "sin"], (2, 2)),
    **dict.fromkeys(["atan2", "atanh", "sinh"], (3, 2)),
    **dict.fromkeys(["pow", "tan"], (4, 2)),
    "acosh": (4, 3),
    "asinh": (3, 3),
    "erfc": (4, 5),
    "erfinv": (2, 5),
    "erfcinv": (4, 6),
    "lgamma": (6, 4),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("op", CUDA_ULPS)
def test_cudas_documented_error_is_inside_and_a_far_larger_one_is_not(op, dtype, generator):
    members = [torch.rand(200, dtype=dtype, generator=generator) + (op == "acosh") for _ in OPS[op].params]
    function = {**TRUE_FUNCTIONS, "atan2": mpmath.atan2, "pow": mpmath.power}[op]
    with mpmath.workprec(120):
        truths = [float(function(*row)) for row in torch.stack(members, 1).tolist()]
    correct = bits(torch.tensor(truths, dtype=torch.float64).to(dtype))
    bounds = POINTWISE[op].on_floats(*map(Bounds.of, members))
    for side in (-1, 1):
        assert_inside((correct + side * CUDA_ULPS[op][dtype is torch.float64]).view(dtype), bounds)
        assert outside((correct + side * 40).view(dtype), bounds).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fused_multiply_add_is_inside(dtype, generator):
    first, second = (mixed(dtype, 1500, generator) for _ in range(2))
    third = torch.where(torch.arange(1500) % 2 == 0, -(first * second), mixed(dtype, 1500, generator))
    with mpmath.workprec(4400):
        rows = zip(first.tolist(), second.tolist(), third.tolist(), strict=True)
        fused = torch.tensor([float(mpmath.mpf(a) * b + c) for a, b, c in rows], dtype=torch.float64).to(dtype)
    fd = define(lambda ops, a, b, c: ops.add(ops.mul(a, b), c), first, second, third)
    assert (fused != first * second + third).sum() > 100
    for result in (fused, first * second + third):
        verdict = oracles.check(fd, [first, second, third], [result])
        assert verdict.ok, str(verdict)


def in_sequence(combine, terms):
    total = terms[:, :1]
    for column in terms.split(1, dim=1)[1:]:
        total = combine(total, column)
    return total


def welford(terms):
    mean, squares = torch.zeros_like(terms[:, :1]), torch.zeros_like(terms[:, :1])
    for count, column in enumerate(terms.split(1, dim=1), 1):
        step = column - mean
        mean = mean + step / count
        squares = squares + step * (column - mean)
    return squares, mean


def two_passes(terms):
    """But for a constant row, whose mean must be exact."""
    constant = (terms == terms[:, :1]).all(1, keepdim=True)
    mean = torch.where(constant, terms[:, :1], in_sequence(torch.add, terms) / terms.shape[1])
    return in_sequence(torch.add, (terms - mean).square()), mean


def rows_of(length, dtype, generator):
    """Rows that are awkward, random, far from zero, few-valued, periodic, nearly equal, and a giant among dwarfs."""
    count = 20_000 // length if length < 100 else 12
    noise = torch.randn(count, length, dtype=torch.float64, generator=generator)
    dwarfs = noise.abs() * torch.finfo(dtype).eps / 8
    dwarfs[:, 0] = 1
    periodic = [noise[:, torch.arange(length) % period].abs() for period in (1, 2, 5)]
    nearly_equal = periodic[0] * (1 + noise * torch.finfo(dtype).eps * length / 20)
    plain = (noise, noise + 1000, noise.round().abs() * 0.1, noise.round(), *periodic, nearly_equal, dwarfs)
    return torch.cat([mixed(dtype, count * length, generator).view(count, length), *(each.to(dtype) for each in plain)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [1, 2, 3, 7, 40, 3000])
def test_reductions_are_inside_in_any_order(length, dtype, generator):
    terms = rows_of(length, dtype, generator)
    combiners = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
    orders = [terms, terms.flip(1), terms.sort(1).values]
    for operand in (Bounds.of(terms), surround(terms, generator)):
        for op, combine in combiners.items():
            bounds = reductions.reduce(op, operand, (1,))
            assert_inside(eager.reduce(op, terms, (1,)), bounds)
            for ordered in orders:
                assert_inside(in_sequence(combine, ordered), bounds)
        for divisor in {length, length - 1, 0}:
            variance, mean = reductions.var_mean(operand, (1,), divisor)
            native = reference.Eager().var_mean(terms, (1,), divisor)
            by_hand = [(squares / divisor, middle) for squares, middle in (welford(terms), two_passes(terms))]
            for spread, middle in (native, *by_hand):
                assert_inside(spread, variance)
                assert_inside(middle, mean)


def test_one_thread_may_sum_a_repeated_pattern(device, generator):
    pattern = torch.rand(16, 3, generator=generator).to(device)

    def build(ops, x):
        return ops.sum(ops.reshape(ops.broadcast_in_dim(x, [16, 1500, 3], [0, 2]), [16, -1]), [1])

    define(build, pattern).validate([pattern], options=Options(row_threads=1))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
def test_integer_reductions_hold_any_terms_inside_theirs(op, dtype, generator):
    terms = mixed(dtype, 30_000, generator).view(-1, 3)
    assert_inside(eager.reduce(op, terms, (1,)), reductions.reduce(op, surround(terms, generator), (1,)))


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_torch_is_inside_for_the_structural_ops(dtype, device, generator):
    def build(ops, table, index):
        reductions = (ops.sum, ops.prod) if dtype.is_complex else (ops.sum, ops.prod, ops.max, ops.min)
        padded = [ops.pad(table, widths) for widths in ([0, 5], [5, 0])]
        results = [
            *(ops.cast(table, target) for target in DATA_TYPES),
            *(op(table, dims) for op in reductions for dims in (None, [0], [-1])),
            *(op(table, index, 1) for op in (ops.gather, ops.take_along_axis)),
            ops.index_select(table, ops.select(index, 1, 0), 0),
            ops.where(ops.gt(ops.real(table), 0), table, 0.1),
            ops.sum(table, [1], True, DataType.Half),
            ops.cat(padded, 1, True),
            ops.cat([table, ops.slice(table, [0, 1], [9, 4], [1, 2])], 1),
            ops.pad(ops.permute(table, [1, 0]), [-2, 1, 3, -7], 3),
            ops.squeeze(ops.broadcast_in_dim(ops.reshape(table, [-1]), [3, 30], [1]), [0], True),
            ops.expand(ops.broadcast(ops.segment_set(ops.set(table)), [False, True, False]), [-1, 2, -1]),
            ops.stride_order(table, [0, 1]),
            ops.triu(table, -1),
            ops.embedding_fwd(index, table),
            ops.full([ops.size(table, 0)], 2.7, table.dtype()),
        ]
        if dtype is not torch.bool and not dtype.is_complex:
            results.append(ops.iota(300, -7, 0.1 if dtype in FLOATS else 3, table.dtype()))
        if dtype.is_floating_point or dtype.is_complex:
            results += [ops.var(table, [0]), *ops.var_mean(table, [1], 0, True), *ops.welford(table, [1])]
        if dtype.is_floating_point:
            results.append(ops.embedding_fwd(index, table, max_norm=2.0))
        return results

    for _ in range(5):
        inputs = [mixed(dtype, 30, generator).view(6, 5), torch.randint(5, (6, 3), generator=generator)]
        inputs = [each.to(device) for each in inputs]
        fd = define(build, *inputs)
        verdict = oracles.expect(fd, inputs).judge(reference.evaluate(fd.program, inputs), inputs)
        assert verdict.ok, str(verdict)


def test_a_double_may_be_rounded_to_half_once_or_twice_and_no_further():
    step = 2.0**-10
    doubles = torch.tensor(
        [1 + step / 2 + 2.0**-40, -1 - 1.5 * step + 2.0**-40, 1 + step / 2, 1 + step / 4], dtype=float
    )
    result = rounding.cast(Bounds.of(doubles), torch.float16, False)
    assert result.low.tolist() == [1, -1 - 2 * step, 1, 1]
    assert result.high.tolist() == [1 + step, -1 - step, 1, 1]
