"""Each op of the table on the fuser, against the oracle at awkward values and against torch's own op."""

from contextlib import suppress

import pytest
import torch
from torch.nn import functional

from fuser import BadIndexError, DataType, FusionDefinition, FusionError, Options, synchronize
from fuser.ir import OPS, Takes
from tests.compiler.helpers import define, run_checked, whole_numbers
from tests.oracles.support import COMPLEXES, FLOAT8S, awkward_pairs, mixed


def every_pointwise_op(ops, x, y):
    results = []
    for op in OPS.values():
        with suppress(FusionError):  # not for this dtype
            if op.pointwise:
                operands = [(x, y)[at % 2] if param.takes is Takes.OPERAND else 2 for at, param in enumerate(op.params)]
                results.append(getattr(ops, op.name)(*operands))
    return results


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.float32, torch.float64, *FLOAT8S, *COMPLEXES], ids=str
)
def test_every_pointwise_op_at_awkward_values(dtype, device):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.cat([column, mixed(dtype, 1000, generator)]).to(device) for column in awkward_pairs(dtype)]
    assert len(run_checked(define(every_pointwise_op, *inputs), inputs)) > 35


def test_narrow_integers_promote_and_wrap_as_in_torch(device):
    x, y = whole_numbers(9, low=100, high=127, device=device).char(), whole_numbers(9, low=200, high=256).byte()
    y = y.to(device)
    fd = define(lambda ops, x, y: (x + x, x * y, y + 100, ops.sum(y), ops.max(x)), x, y)
    torch.testing.assert_close(fd.execute([x, y]), [x + x, x * y, y + 100, y.sum(), x.max()])


def test_triu_embedding_and_welford_match_torch(device):
    table, index = whole_numbers(7, 5, device=device), whole_numbers(2, 3, low=0, high=7, device=device).long()

    def body(ops, table, index):
        embedded = [ops.embedding_fwd(index, table), ops.embedding_fwd(index, table, 0, 9.0, 1.0, False, False)]
        return ops.triu(table), ops.triu(table, -2), *embedded, *ops.welford(table, [1])

    expected = [table.triu(), table.triu(-2), table[index], functional.embedding(index, table.clone(), 0, 9.0, 1.0)]
    expected += [table.mean(1), table.var(1) * 4, torch.full([7], 5, device=device)]
    torch.testing.assert_close(run_checked(define(body, table, index), [table, index]), expected)


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_every_float8_value_and_every_tie_between_two(dtype, device):
    narrow = torch.arange(256, device=device).byte().view(dtype)
    ties = narrow.float() / 2 + narrow.float().roll(1) / 2
    wide = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ties.new_tensor([470, 61440, -1e9])])
    fd = define(lambda ops, x, y: (ops.cast(x, DataType.Float), ops.cast(y, x.dtype())), narrow, wide)
    widened, rounded = fd.execute([narrow, wide])
    expected = (wide.clamp(-448, 448) if dtype is torch.float8_e4m3fn else wide).to(dtype)
    torch.testing.assert_close(
        [widened, rounded.float()], [narrow.float(), expected.float()], rtol=0, atol=0, equal_nan=True
    )


def test_complex_numbers_promote_and_reduce_as_in_torch(device):
    x = whole_numbers(3, 40, device=device)
    z = torch.complex(x, x.flip(1))

    def body(ops, x, z):
        return x * 2j, z * ops.cast(x, DataType.Double), ops.sum(z, [1]), *ops.var_mean(z, [1]), ops.prod(z, [0])

    expected = [x * 2j, z * x.double(), z.sum(1), *torch.var_mean(z, 1), z.prod(0)]
    torch.testing.assert_close(run_checked(define(body, x, z), [x, z]), expected)
    with pytest.raises(FusionError, match="call resolve_conj"):
        define(body, x, z).execute([x, z.conj()])
    with pytest.raises(FusionError, match="complex numbers have no order"):
        define(lambda ops, z: ops.max(z), z)


def test_scans_match_torch(device):
    x = whole_numbers(3, 700, device=device)

    def body(ops, x):
        signs, extremes = ops.cast(ops.sign(x), DataType.Int8), [ops.cummax(x, 1), ops.cummin(x, 0, -2)]
        return ops.cumsum(x, -1), ops.cumsum(x, 0, init=5), ops.cumprod(signs, 0), *extremes

    expected = [x.cumsum(-1), x.cumsum(0) + 5, x.sign().long().cumprod(0), x.cummax(1)[0], x.cummin(0)[0].clamp(max=-2)]
    torch.testing.assert_close(run_checked(define(body, x), [x]), expected, rtol=0, atol=0)


def test_scatters_match_torch_and_report_a_bad_index(device):
    x, src = whole_numbers(5, 4, device=device), whole_numbers(3, 4, low=10, high=99, device=device)
    index, rows = whole_numbers(5, 4, device=device).argsort(0)[:3, :2], torch.tensor([4, 0, 2], device=device)

    def body(ops, x, src, index, rows):
        whole_rows = [ops.scatter(x, rows, src, 0), ops.index_put_accumulate(x, rows / 3, src)]
        return ops.scatter(x, index, src, 0), ops.scatter(x, index, -1.5, 0), *whole_rows

    inputs = [x, src, index, rows]
    expected = [x.scatter(0, index, src), x.scatter(0, index, -1.5), x.index_copy(0, rows, src)]
    fd = define(body, *inputs)
    torch.testing.assert_close(run_checked(fd, inputs), [*expected, x.index_add(0, rows // 3, src)])
    for op in ("scatter", "index_put_accumulate"):
        fd = define(lambda ops, *args, op=op: getattr(ops, op)(*args, *[0] * (op == "scatter")), x, rows, src)
        with pytest.raises(BadIndexError, match=rf"{op}\(.*expected an index from 0 to 4, got 5"):
            fd.execute([x, rows + 1, src])
            synchronize()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_random_ops_follow_torchs_generator_unless_given_a_key(dtype, device):
    x = torch.zeros(1, dtype=dtype, device=device).expand(4000)

    def body(ops, x):
        key = {"rng_seed": 7, "rng_offset": 4, "dtype": x.dtype()}
        drawn = [ops.rand_like(x), ops.rand_like(x), ops.randn_like(x), ops.normal(3.0, 0.5, [4000], x.dtype())]
        return *drawn, ops.uniform(-2.0, 6.0, x.shape(), **key)

    fd = define(body, x)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        first, second = run_checked(fd, [x]), run_checked(fd, [x])
        torch.manual_seed(1)
        torch.testing.assert_close(fd.execute([x], options=Options(vector=1, block=32)), first, rtol=0, atol=0)
    assert first[0].max() < 1 and first[-1].max() < 6 and torch.equal(first[-1], second[-1])
    correlations = torch.stack([*first, *second[:-1], first[0].roll(1)]).double().corrcoef()
    assert correlations.fill_diagonal_(0).abs().max() < 0.08


@pytest.mark.parametrize("shape", [(8192, 4), (32768 // 7, 7)])
def test_normal_values_that_share_a_block_are_independent(device, shape):
    x = torch.empty(shape, device=device)
    fd = define(lambda ops, x: ops.randn_like(x), x)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        drawn = run_checked(fd, [x])[0].flatten()[:32760].double().view(-1, 4).T
    moments = torch.stack([(drawn**power).mean(1) for power in (1, 2, 4)], 1)
    torch.testing.assert_close(moments, drawn.new_tensor([0, 1, 3]).expand(4, 3), atol=0.05, rtol=0.1)
    assert torch.cat([drawn, drawn**2]).corrcoef().fill_diagonal_(0).abs().max() < 0.08
    assert "philox_word" in fd.explain([x]).kernels[0].source


def test_torch_segments_match_torch(device):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator).to(device) for shape in ((2, 2, 6, 8), (3, 8), (3,)))

    def body(ops, x, weight, bias):
        products = [ops.matmul(x + 1, ops.permute(weight, [1, 0])), ops.relu(ops.linear(x, weight, bias))]
        older, newer = ops.sdpfa_fwd(x, x, -x, None, True, 0.5), ops.sdpfa_fwd(x, x, x, None, ops.ne(ops.iota(6), 2))
        return *products, *older[:2], newer[0], *ops.topk(x, 3, sorted=True), ops.argsort(x, 2, descending=True)

    logits = (x @ x.mT * 0.5).masked_fill(torch.ones(6, 6, device=device).triu(1).bool(), -torch.inf)
    masked = functional.scaled_dot_product_attention(x, x, x, (torch.arange(6, device=device) != 2).expand(6, 6))
    expected = [(x + 1) @ weight.T, functional.linear(x, weight, bias).relu(), logits.softmax(-1) @ -x]
    expected += [logits.logsumexp(-1), masked, *x.topk(3), x.argsort(2, descending=True)]
    torch.testing.assert_close(run_checked(define(body, x, weight, bias), [x, weight, bias]), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(2, 3, 37, 8), (2, 3, 37, 5), (2, 3, 4, 16), (37, 8)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_gives_its_normalizer_in_the_same_call(device, dtype, shape, causal):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    fd = define(lambda ops, x: ops.sdpfa_fwd(x, x, x, None, causal, 0.25)[:2], x)
    future = torch.ones(shape[-2], shape[-2], device=device).triu(1).bool() & causal
    logits = (x.float() @ x.float().mT * 0.25).masked_fill(future, -torch.inf)
    expected = [(logits.softmax(-1) @ x.float()).to(dtype), logits.logsumexp(-1)]
    torch.testing.assert_close(run_checked(fd, [x]), expected, atol=4 * torch.finfo(dtype).eps + 1e-5, rtol=0)
    assert len(fd.explain([x]).steps) == 1


def test_a_query_with_no_key_left_gets_zeros(device):
    inputs = [torch.ones(3, 4, device=device), torch.tensor([[True], [False], [True]], device=device)]
    fd = define(lambda ops, x, kept: ops.sdpfa_fwd(x, x, x, mask=kept)[:1], *inputs)
    assert fd.execute(inputs)[0][:, 0].tolist() == pytest.approx([1, 0, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize("descending", [False, True])
def test_a_short_argsort_is_stable_and_needs_no_torch(device, dtype, descending):
    x = torch.tensor([0.0, -0.0, 2, -1, 2, torch.nan, 0, -torch.inf, torch.nan] * 12).view(3, 6, 6)
    x = (x if dtype.is_floating_point else x.nan_to_num(7, neginf=-9)).to(dtype)
    fd = define(lambda ops, x: [ops.argsort(x, dim, descending, True) for dim in range(3)], x.to(device))
    expected = [x.double().argsort(stable=True, dim=dim, descending=descending).to(device) for dim in range(3)]
    torch.testing.assert_close(run_checked(fd, [x.to(device)]), expected)
    plan = fd.explain([x.to(device)])
    assert len(plan.steps) == len(plan.kernels)


def test_an_axis_of_one_does_not_keep_matmul_from_folding_its_batch(device, monkeypatch):
    seen, matmul = [], torch.matmul
    monkeypatch.setattr(torch, "matmul", lambda x, weight: seen.append(x.stride()) or matmul(x, weight))
    inputs = [torch.ones(4, 1, 8, device=device), torch.ones(8, 8, device=device)]
    define(lambda ops, x, weight: [ops.matmul(ops.neg(x), weight)], *inputs).execute(inputs)
    assert seen == [(8, 8, 1)]


def test_a_clamped_integer_equals_its_bound_only_from_there_up(device):
    x = torch.arange(-2, 6, device=device, dtype=torch.int32)
    fd = define(lambda ops, x: [(held := ops.clamp(x, 0, 3)), ops.eq(held, 3)], x)
    assert run_checked(fd, [x])[1].tolist() == [False] * 5 + [True] * 3


REFUSED = {
    r"arg2: expected size 3 at axis 0": lambda ops, x, i: ops.matmul(x, x),
    r"arg1: expected floats of 16 bits or more": lambda ops, x, i: ops.matmul(i, i),
    r"bias: expected Float\[2\]": lambda ops, x, i: ops.linear(x, x, x),
    r"mask: expected a Bool that broadcasts to \[2, 2\]": lambda ops, x, i: ops.sdpfa_fwd(x, x, x, mask=x > 0),
    r"dropout_p: expected at least 0 and less than 1": lambda ops, x, i: ops.sdpfa_fwd(x, x, x, dropout_p=1.5),
    r"k: expected .* at most the size of axis 1": lambda ops, x, i: ops.topk(x, 4),
    r"src: expected sizes of at least \[4, 3\]": lambda ops, x, i: ops.scatter(x, i, x, 0),
    r"value: expected Float\[4, 3\]": lambda ops, x, i: ops.index_put_accumulate(x, i, x),
    r"expected both rng_seed and rng_offset": lambda ops, x, i: ops.rand_like(x, rng_seed=1),
    r"expected a floating-point dtype, got Int": lambda ops, x, i: ops.randn_like(i),
    r"arg: expected a tensor of rank 2 or more": lambda ops, x, i: ops.triu(i),
    r"input: expected dtype Int or Int32": lambda ops, x, i: ops.embedding_fwd(x, x),
    r"expected real operands": lambda ops, x, i: ops.floor(x * 1j),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_call_names_its_cause(message):
    with pytest.raises(FusionError, match=message):
        define(REFUSED[message], torch.zeros(2, 3), torch.zeros(4, dtype=torch.int64))


def test_complex_scalars_and_host_tensors_reach_kernels(device):
    with FusionDefinition() as fd:
        x, scalar = fd.define_tensor([2]), fd.define_scalar(DataType.ComplexFloat)
        fd.add_output(x * scalar + fd.define_tensor([], dtype=DataType.ComplexDouble, is_cpu=True))
    inputs = [torch.tensor([1.0, 2.0], device=device), 3 - 1j, torch.tensor(5j, dtype=torch.complex128)]
    assert run_checked(fd, inputs)[0].tolist() == [3 + 4j, 6 + 3j]


def test_the_bias_of_linear_broadcasts(device):
    x, weight, bias = (whole_numbers(*shape, device=device) for shape in ((2, 3, 4), (5, 4), (1,)))
    fd = define(lambda ops, x, w, b: [ops.linear(x, w, each) for each in (b, ops.reshape(b, []))], x, weight, bias)
    torch.testing.assert_close(run_checked(fd, [x, weight, bias]), [x @ weight.T + bias] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("length", [3, 64, 65])  # the last is torch's
def test_a_nan_sorts_last_whatever_its_sign(device, dtype, length):
    x = torch.tensor([float("nan"), *range(length, 1, -1)], dtype=dtype)
    x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])[0] = -1
    assert x[0].isnan() and x[0].signbit()
    x = x.to(device)
    order, top, _ = run_checked(define(lambda ops, x: (ops.argsort(x, 0), *ops.topk(x, 1)), x), [x])
    assert order.tolist() == [*reversed(range(length))] and top.isnan().all()
    assert not top.signbit().any()  # torch on the CPU sorts either kind last, so this shows what a GPU is given


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("count", [35, 36, 70])
def test_most_of_a_row_is_taken_by_one_sort(device, monkeypatch, count, largest):
    x, calls, topk = torch.randperm(3 * 70 * 5).view(3, 70, 5).float().to(device), [], torch.Tensor.topk
    expected = x.topk(count, 1, largest)
    monkeypatch.setattr(torch.Tensor, "topk", lambda *given: calls.append(1) or topk(*given))
    found = define(lambda ops, x: ops.topk(x, count, 1, largest), x).execute([x])
    assert all(torch.equal(mine, theirs) and mine.is_contiguous() for mine, theirs in zip(found, expected, strict=True))
    assert bool(calls) == (count == 35)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype, length, count", [(torch.float64, 8, 8), (torch.int64, 64, 33), (torch.half, 40, 11)])
def test_a_topk_of_much_of_a_short_row_is_generated(device, dtype, length, count, largest):
    x = torch.randperm(3 * length * 5).view(3, length, 5).to(device, dtype)
    fd = define(lambda ops, x: ops.topk(ops.neg(x), count, 1, largest), x)
    assert all(map(torch.equal, fd.execute([x]), (-x).topk(count, 1, largest)))
    assert "by torch" not in str(fd.explain([x]))


def test_an_output_outlives_the_last_step_that_reads_it(device):
    def body(ops, x):
        total = ops.cumsum(x, 1)
        return total, ops.matmul(ops.add(ops.matmul(total, x), total), x)

    x = torch.arange(36.0, device=device).view(6, 6) % 5
    total, product = define(body, x).execute([x])
    assert torch.equal(total, x.cumsum(1)) and torch.equal(product, (total @ x + total) @ x)
