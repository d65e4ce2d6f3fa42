"""Attention's gradients, against autograd's."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from fuser import DataType, FusionDefinition, FusionError, UnsupportedError
from fuser.lower.attention import _gains_by_fusing
from tests.compiler.helpers import define, run_checked

TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.004, torch.bfloat16: 0.03}


def operands(batch, queries, keys, width, dtype, device):
    """The output's gradient, a query, a key and a value, each with its heads inside its rows, as a model's are."""
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(rows, *batch, width, generator=generator) for rows in (queries, queries, keys, keys)]
    return [each.to(device, dtype).movedim(0, -2) for each in made]


def showing_the_mask(dtype, device):
    """With the identity for a value, the output is the weights that dropout left."""
    *others, value = operands((2, 3), 32, 32, 32, dtype, device)
    return [*others, torch.eye(32, dtype=dtype, device=device).expand(value.shape).contiguous()]


def assert_autograds(gradients, inputs, causal, scale, survivors=1):
    incoming, *leaves = (each.detach().double().requires_grad_() for each in inputs)
    query, key, value = leaves
    future = torch.ones(query.shape[-2], key.shape[-2], device=query.device).triu(1).bool() & causal
    weights = (query @ key.mT * scale).masked_fill(future, -torch.inf).softmax(-1)
    expected = torch.autograd.grad(weights * survivors @ value, leaves, incoming)
    errors = [float((got - right).norm() / right.norm()) for got, right in zip(gradients, expected, strict=True)]
    assert all(error < TOLERANCES[inputs[0].dtype] for error in errors), f"of query, key and value: {errors}"


def backward(dropout, causal, scale):
    return lambda ops, *given: ops.sdpfa_bwd(*given[:6], dropout, causal, *given[6:], scale)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("sizes", [((2, 3), 37, 37, 16), ((2, 3), 20, 45, 8), ((2, 3), 9, 7, 5), ((), 6, 11, 8)])
@pytest.mark.parametrize("causal", [False, True])
def test_gradients_are_autograds(device, dtype, sizes, causal):
    inputs = operands(*sizes, dtype, device)
    saved = define(lambda ops, *given: ops.sdpfa_fwd(*given, None, causal, 0.25), *inputs[1:]).execute(inputs[1:])
    assert [(each.dtype, each.item()) for each in saved[2:]] == [(torch.int64, 0)] * 2
    gradients = run_checked(define(backward(None, causal, 0.25), *inputs, *saved), [*inputs, *saved])
    assert_autograds(gradients, inputs, causal, 0.25)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_dropout_is_replayed_from_its_seed_and_offset(device, dtype, causal):
    inputs = showing_the_mask(dtype, device)
    forward = define(lambda ops, *given: ops.sdpfa_fwd(*given, 0.25, causal, 0.1), *inputs[1:])
    torch.manual_seed(1)
    with sdpa_kernel(SDPBackend.MATH):  # which has ended by the time of a backward pass
        saved, later = run_checked(forward, inputs[1:]), forward.execute(inputs[1:])
    torch.manual_seed(1)
    assert torch.equal(forward.execute(inputs[1:])[0], saved[0]) and not torch.equal(later[0], saved[0])
    kept = saved[0] != 0
    assert kept.sum().item() / (6 * 32 * (16.5 if causal else 32)) == pytest.approx(0.75, abs=0.04)
    gradients = run_checked(define(backward(0.25, causal, 0.1), *inputs, *saved), [*inputs, *saved])
    assert_autograds(gradients, inputs, causal, 0.1, kept / 0.75)


def test_both_passes_in_one_fusion(device):
    def body(ops, incoming, *factors):
        saved = ops.sdpfa_fwd(*factors, dropout_p=0.5)
        return saved[0], *backward(0.5, None, None)(ops, incoming, *factors, *saved)

    inputs = showing_the_mask(torch.bfloat16, device)
    output, *gradients = run_checked(define(body, *inputs), inputs)
    assert_autograds(gradients, inputs, False, 32**-0.5, (output != 0) * 2)


@pytest.mark.parametrize("form", ["as Thunder declares it", "as nvFuser holds it"])
def test_the_state_may_be_declared_unsigned(device, form):
    inputs = showing_the_mask(torch.bfloat16, device)
    *saved, seed, offset = define(lambda ops, *given: ops.sdpfa_fwd(*given, 0.5), *inputs[1:]).execute(inputs[1:])
    pair = "nvFuser" in form
    state = [each.view(torch.uint64) for each in (torch.stack([seed, offset]), offset * 0)] if pair else [seed, offset]
    with FusionDefinition() as fd:
        given = [fd.from_pytorch(each) for each in (*inputs, *saved)]
        given.append(fd.define_tensor(shape=[2], contiguity=(True,) * pair, dtype=DataType.UInt64, stride_order=()))
        given.append(fd.define_tensor(shape=[], contiguity=(), dtype=DataType.UInt64))
        for each in backward(0.5, False, None)(fd.ops, *given):
            fd.add_output(each)
    assert_autograds(fd.validate([*inputs, *saved, *state]), inputs, False, 32**-0.5, (saved[0] != 0) * 2)


@pytest.mark.gpu
def test_it_takes_the_state_of_torchs_flash_attention():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs flash attention")
    inputs = showing_the_mask(torch.bfloat16, "cuda")
    made = torch.ops.aten._scaled_dot_product_flash_attention(*inputs[1:], 0.5)
    given = [*inputs, *made[:2], *made[6:8]]
    gradients = define(backward(0.5, None, None), *given).execute(given)
    assert_autograds(gradients, inputs, False, 32**-0.5, (made[0] != 0) * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_gpu_never_holds_the_scores(dtype):
    def body(ops, incoming, *factors):
        return backward(None, True, None)(ops, incoming, *factors, *ops.sdpfa_fwd(*factors, is_causal=True))

    inputs = operands((1, 2), 4096, 4096, 16, dtype, "cuda")
    fd, before = define(body, *inputs), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gradients = fd.execute(inputs)
    assert torch.cuda.max_memory_allocated() - before < 2 * 4096 * 4096 * 4, "no fused kernel ran"
    assert_autograds(gradients, inputs, True, 0.25)


def test_without_queries_the_gradients_are_zeros():
    def body(ops, incoming, *factors):
        return backward(0.5, None, None)(ops, incoming, *factors, *ops.sdpfa_fwd(*factors, 0.5))

    inputs = operands((2,), 0, 3, 4, torch.float32, "cpu")
    gradients = run_checked(define(body, *inputs), inputs)
    torch.testing.assert_close(gradients, [torch.zeros(each.shape) for each in inputs[1:]])


REFUSED = {
    r"log_sumexp: expected Float\[4\], as sdpfa_fwd gives, got Float\[4, 8\]": lambda x, row: (x, x, x, x, x, x),
    r"grad_output: expected Float\[4, 8\]": lambda x, row: (row, x, x, x, x, row),
    r"philox_seed: expected what sdpfa_fwd gave, as dropout_p is 0.5": lambda x, row: (x, x, x, x, x, row, 0.5),
    r"philox_seed: expected Int\[\]": lambda x, row: (x, x, x, x, x, row, 0.5, None, row, row),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_the_forward_call_cannot_have_given_is_refused(message):
    with pytest.raises(FusionError, match=message):
        define(lambda ops, *given: ops.sdpfa_bwd(*REFUSED[message](*given)), torch.ones(4, 8), torch.ones(4))


@pytest.mark.parametrize("body", [lambda ops, x: ops.add(x, 1), lambda ops, x: x])
def test_nothing_else_takes_an_unsigned_input(body):
    with pytest.raises(UnsupportedError, match="got UInt64, which is only for sdpfa_bwd"):
        define(body, torch.zeros(2, dtype=torch.uint64))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads, width", [((512, 8), 8), ((2, 2), 2048)])
def test_very_many_tiny_heads_or_very_wide_ones_take_no_fused_kernel(device, causal, heads, width):
    inputs = operands(heads, 4, 4, width, torch.bfloat16, device)
    inputs[1] *= (8 / width) ** 0.5  # or the softmax would be saturated
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        saved = define(lambda ops, *given: ops.sdpfa_fwd(*given, None, causal, 0.25), *inputs[1:]).execute(inputs[1:])
        gradients = define(backward(None, causal, 0.25), *inputs, *saved).execute([*inputs, *saved])
        define(lambda ops, *given: ops.sdpfa_fwd(*given, None, causal, 0.25)[0], *inputs[1:]).execute(inputs[1:])
    called = {event.name for event in profiler.events()}
    assert "aten::bmm" in called and not any("scaled_dot_product" in name for name in called)
    assert_autograds(gradients, inputs, causal, 0.25)


@pytest.mark.parametrize("widths", [(65544, 65544), (8, 65544), (65544, 8)])
def test_a_head_may_be_wider_than_any_fused_kernel(device, widths):
    _, query, key, _ = operands((1, 1), 2, 3, widths[0], torch.float16, device)
    incoming, _, _, value = operands((1, 1), 2, 3, widths[1], torch.float16, device)
    inputs, scale = [incoming, query, key, value], widths[0] ** -0.5
    saved = define(lambda ops, *given: ops.sdpfa_fwd(*given), *inputs[1:]).execute(inputs[1:])
    gradients = define(backward(None, None, None), *inputs, *saved).execute([*inputs, *saved])
    assert_autograds(gradients, inputs, False, scale)


@pytest.mark.parametrize("width, fuses", [(65536, True), (65544, False)])
def test_no_fused_kernel_gets_such_a_head_however_many_rows_it_has(width, fuses):
    factor = torch.empty(1, 1, 70000, width, device="meta")
    assert _gains_by_fusing(factor, factor, factor) == fuses


@pytest.mark.parametrize("results", [1, 2])
def test_a_query_with_no_key_left_gets_zeros(device, results):
    inputs = operands((), 3, 4, 5, torch.float32, device)[1:]
    bias = torch.tensor([[0.0], [-torch.inf], [torch.nan]], device=device).expand(3, 4)
    fd = define(lambda ops, *given: ops.sdpfa_fwd(*given)[:results], *inputs, bias)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs)
    expected[1], expected[2] = 0, torch.nan
    torch.testing.assert_close(fd.execute([*inputs, bias])[0], expected, equal_nan=True)
