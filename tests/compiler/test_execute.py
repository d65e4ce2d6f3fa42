"""What a call computes and returns, against values that torch gives directly."""

import threading
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from fuser import DataType, FusionDefinition
from fuser.ir import DTYPES, Kind
from fuser.ir.arguments import span
from fuser.lower.library import for_blas
from tests.compiler.helpers import define, run_checked, whole_numbers

LAYOUTS = {
    "dense": lambda x: x[:6, :16].contiguous(),
    "transposed": lambda x: x[:16, :6].contiguous().t(),
    "gapped": lambda x: x[:6, :16],
    "strided": lambda x: x[:12:2, :32:2],
    "offset": lambda x: x.flatten()[3:99].view(6, 16),
    "expanded": lambda x: x[:1, :16].expand(6, 16),
    "overlapping": lambda x: x.as_strided((6, 16), (3, 1)),
}


def test_one_definition_takes_every_layout(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=DataType.Half)
        fd.add_output(fd.ops.neg(fd.ops.reshape(x, [-1])))
        fd.add_output(fd.ops.sum(x, [0], dtype=DataType.Float))
    for name, lay_out in LAYOUTS.items():
        x = lay_out(whole_numbers(40, 40, device=device, dtype=torch.half))
        negated, sums = fd.execute([x])
        assert torch.equal(negated, -x.flatten().float()), name
        assert torch.equal(sums, x.float().sum(0)), name


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 0, 2), (1, 1, 1), (2, 1, 3, 2, 1, 2, 2, 3)])
def test_ranks_and_degenerate_extents(device, shape):
    x = whole_numbers(*shape, device=device)
    backwards = list(reversed(range(len(shape))))
    fd = define(lambda ops, x: (ops.mul(ops.permute(x, backwards), 2), ops.sum(x), ops.max(x)), x)
    doubled, total, largest = fd.execute([x])
    assert torch.equal(doubled, x.permute(backwards) * 2)
    assert total.item() == x.sum().item()
    assert largest.item() == (x.max().item() if x.numel() else -float("inf"))


@pytest.mark.parametrize("source", DTYPES, ids=lambda dtype: dtype.name)
def test_casts_round_as_torch_does(device, source):
    x = (torch.rand(512, generator=torch.Generator().manual_seed(0)) * 600 - 300).to(device, source.torch)
    outputs = define(lambda ops, x: [ops.cast(x, dtype) for dtype in DTYPES], x).execute([x])
    for output, dtype in zip(outputs, DTYPES, strict=True):
        real = x.real.double()
        specified = (real >= dtype.lowest) & (real <= dtype.highest) | (source.kind < Kind.FLOAT)
        specified |= dtype is DataType.Bool
        assert output[specified].tolist() == x.real.to(dtype.torch)[specified].tolist()


@pytest.mark.parametrize("dtype", [DataType.Half, DataType.BFloat16], ids=lambda dtype: dtype.name)
def test_every_16_bit_value_and_every_tie_between_two(device, dtype):
    narrow = torch.arange(-(2**15), 2**15, device=device).short().view(dtype.torch)
    ties = (narrow.double() / 2 + narrow.roll(1).double() / 2).float()
    wide = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ties.new_tensor([65519.99, 65520, 3.4e38])]
    )
    fd = define(lambda ops, x, y: (ops.cast(x, DataType.Float), ops.cast(y, dtype)), narrow, wide)
    for output, expected in zip(fd.execute([narrow, wide]), (narrow.float(), wide.to(dtype.torch)), strict=True):
        torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


def test_integer_ops_never_trap(device):
    edges = torch.tensor([-(2**63), -64, -1, 0, 1, 64, 2**63 - 1], device=device)
    left, right = edges[:, None], edges[None, :]
    names = ["div", "mod", "remainder", "pow", "gcd", "bitwise_left_shift", "bitwise_right_shift"]
    fd = define(lambda ops, a, b: [getattr(ops, name)(a, b) for name in names], left, right)
    assert len(run_checked(fd, [left, right])) == len(names)


def test_scalars_reach_values_and_shapes(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], True)
        scale, width = fd.define_scalar(dtype=DataType.Double), fd.define_scalar(dtype=DataType.Int)
        rows = fd.ops.reshape(x, [fd.ops.div(x.size(0), width), width])
        fd.add_output(fd.ops.add(fd.ops.mul(rows, scale), x.size(0)))
    x = whole_numbers(12, device=device)
    for scale, width in [(0.5, 3), (2.0, 3), (2.0, 4), (3, 12)]:
        assert torch.equal(fd.execute([x, scale, width])[0], x.view(-1, width) * scale + 12)


def test_a_definition_without_tensor_inputs_runs_where_asked(device):
    with FusionDefinition() as fd:
        offset = fd.define_tensor([], dtype=DataType.Int, is_cpu=True)
        fd.add_output(fd.ops.add(fd.ops.iota(4, 1, 2), offset))
    (output,) = fd.execute([torch.tensor(10)], device=device)
    assert (output.device.type, output.tolist()) == (device, [11, 13, 15, 17])


def test_views_broadcasts_and_duplicates_cost_no_memory(device):
    x = whole_numbers(4, 6, device=device)

    def body(ops, x):
        spread = ops.cast(ops.broadcast_in_dim(x, [4, 5, 6], [0, 2]), DataType.Double)
        return ops.permute(ops.slice(x, [1, 2], [3, 6]), [1, 0]), spread, spread

    view, spread, again = define(body, x).execute([x])
    assert torch.equal(view, x[1:3, 2:].t()) and view.data_ptr() == x[1, 2:].data_ptr()
    assert torch.equal(spread, x[:, None].expand(4, 5, 6).double()) and spread.stride(1) == 0
    assert again.data_ptr() == spread.data_ptr()


def test_requested_stride_orders(device):
    x = whole_numbers(2, 3, 4, 5, device=device)
    with FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        fd.add_output(handle, [3, 0, 2, 1])
        fd.add_output(fd.ops.stride_order(handle, [0, 1, 2, 3]))
    first, second = fd.execute([x])
    assert (first.stride(), second.stride()) == ((60, 1, 15, 3), (1, 2, 6, 24))
    assert torch.equal(first, x) and torch.equal(second, x)


def test_an_update_in_place_comes_after_every_read(device):
    x = whole_numbers(40, 40, device=device)
    before = x.clone()
    with FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        fd.add_output(fd.ops.permute(handle, [1, 0]), alias_input=handle)
        fd.add_output(fd.ops.set(handle))
        fd.add_output(handle)
    old, new = fd.execute([x])
    assert torch.equal(x, before.t()) and torch.equal(old, before)
    assert torch.equal(new, x) and new.data_ptr() == x.data_ptr()


def test_a_changing_extent_becomes_an_argument(device):
    def body(ops, x):
        return ops.sum(ops.cat([ops.exp(x), ops.pad(x, [0, 0, 1, 0])], 0), [1])

    fd = define(body, torch.empty(3, 64), static=False)
    sources = set()
    for rows in range(33, 64):
        x = whole_numbers(rows, 64, device=device) / 8
        run_checked(fd, [x])
        sources.add(tuple(kernel.source for kernel in fd.explain([x]).kernels))
    assert len(sources) <= 6


def test_gradients_are_not_recorded_and_that_is_said_once():
    x = torch.ones(4, requires_grad=True)
    fd = define(lambda ops, x: (ops.neg(x), x), x, static=False)
    with pytest.warns(UserWarning, match="records none") as caught:
        assert not any(output.requires_grad for output in fd.execute([x]))
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fd.execute([torch.ones(5, requires_grad=True)])


def test_a_dropped_tangent_is_said():
    x = torch.ones(4)
    fd = define(lambda ops, x: ops.neg(x), x, static=False)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        with warnings.catch_warnings(action="error"):
            fd.execute([x])
        with pytest.warns(UserWarning, match="forward-mode tangent"):
            fd.execute([dual])


def test_threads_share_a_definition(device):
    fd = define(lambda ops, x: ops.sum(x, [1]), torch.empty(2, 2), static=False)
    agreed = []

    def work(rows):
        x = whole_numbers(rows, 300, device=device)
        agreed.extend(torch.equal(fd.execute([x])[0], x.sum(1)) for _ in range(5))

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (3, 5, 7, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 20


@pytest.mark.gpu
def test_a_checked_gather_is_captured_in_a_graph_so_it_never_synchronizes():
    table, index = torch.arange(8.0, device="cuda"), torch.tensor([1, 2], device="cuda")
    fd = define(lambda ops, table, index: ops.gather(table, index, 0), table, index)
    fd.execute([table, index])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a side stream, and any synchronization in it is an error
        (output,) = fd.execute([table, index])
    index += 4
    graph.replay()
    assert output.tolist() == [5, 6]


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    x = torch.zeros(2**31 + 1024, dtype=torch.bool, device="cuda")
    x[-3] = True
    flipped, count = define(lambda ops, x: (ops.logical_not(x), ops.sum(x)), x).execute([x])
    assert count.item() == 1 and flipped[-4:].tolist() == [True, False, True, True]


@pytest.mark.parametrize("stride", [2**31 - 1, 2**31])
def test_a_product_of_rows_too_far_apart_for_cublas(device, stride):
    dense = whole_numbers(2, 8, device=device).bfloat16()
    # The host never gives it more than two pages.
    far = torch.empty_strided((2, 8), (stride, 1), dtype=dense.dtype, device=device).copy_(dense)

    def body(ops, far, columns, near):
        return ops.linear(far, near), ops.linear(near, far), ops.matmul(far, columns), ops.matmul(near, columns)

    inputs = [far, far.t(), dense]
    assert all(torch.equal(each, dense @ dense.t()) for each in define(body, *inputs).execute(inputs))


@pytest.mark.parametrize("op", ["linear", "matmul", "sdpfa_fwd"])
def test_cublas_gets_no_row_whose_ends_are_too_far_apart(device, op):
    class Reach(TorchDispatchMode):
        def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
            if func.__name__.partition(".")[0] in ("mm", "bmm", "addmm", "mv", "addmv", "dot"):
                spans.extend(span(each) for each in args if torch.is_tensor(each))
            return func(*args, **(kwargs or {}))

    row, near, spans = whole_numbers(1, 48, device=device), whole_numbers(2, 48, device=device), []
    far = torch.empty_strided((1, 48), (1, 2**31 // 47 + 1), dtype=row.dtype, device=device).copy_(row)
    others = {"linear": [near], "matmul": [near.t()], "sdpfa_fwd": [near, near]}[op]
    fd = define(lambda ops, *given: getattr(ops, op)(*given), far, *others)
    with Reach():
        result = fd.execute([far, *others])[0]
    assert spans and max(spans) < 2**31
    torch.testing.assert_close(result, fd.execute([row, *others])[0])


@pytest.mark.parametrize("columns", [1, 5, 64])
@pytest.mark.parametrize("sizes", [(2, 48), (33, 7), (64, 64)])
def test_cublas_takes_a_far_batch_of_dense_matrices(device, sizes, columns):
    dense = whole_numbers(5, *sizes, device=device).bfloat16()
    far = torch.empty_strided(dense.shape, (2**29 + 8, sizes[1], 1), dtype=dense.dtype, device=device).copy_(dense)
    other = whole_numbers(5, sizes[1], columns, device=device).bfloat16()
    fd = define(lambda ops, x, y, z: (ops.matmul(x, y), ops.matmul(x, z)), far, other, other[0])
    torch.testing.assert_close(fd.execute([far, other, other[0]]), [dense @ other, dense @ other[0]])


def test_only_far_matrices_with_gaps_are_copied_for_cublas():
    cache = torch.empty(64, 32, 16384, 128, device="meta")[:, :, :4096]
    assert for_blas(cache) is cache
    rows = torch.empty_strided((48, 1, 8), (2**26, 8, 1), device="meta")  # `linear` folds them into one matrix
    assert span(for_blas(rows)) == 48 * 8
    repeated = torch.empty_strided((2**26, 48), (0, 2**26), device="meta")
    assert (for_blas(repeated).shape, span(for_blas(repeated))) == (repeated.shape, 48)


def test_precompiled_calls_need_no_compiler(monkeypatch):
    calls = [[whole_numbers(rows, 1239)] for rows in (2, 3, 5)]  # a width that no other test has compiled
    fd = define(lambda ops, x: ops.sum(x, [1]), *calls[0], static=False)
    fd.precompile(*calls)
    monkeypatch.setenv("CXX", "false")
    assert all(torch.equal(fd.execute([x])[0], x.sum(1)) for (x,) in calls)


def test_set_makes_a_copy():
    x = torch.ones(4)
    (copy,) = define(lambda ops, x: ops.set(x), x).execute([x])
    assert torch.equal(copy, x) and copy.data_ptr() != x.data_ptr()


def test_autograd_notices_an_update_in_place():
    weight, saved = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * saved).sum()
    with FusionDefinition() as fd:
        x = fd.from_pytorch(saved)
        fd.add_output(-x, alias_input=x)
    fd.execute([saved])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
