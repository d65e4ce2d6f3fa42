"""Lightning Thunder trains on the fuser. docs/thunder.md says what to install."""

import sys

import pytest
import torch
from torch.nn import functional

import fuser
from tests.compiler.test_attention import assert_autograds, showing_the_mask

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
# Thunder's own attention executor stands before nvFuser's by default, and would take the op.
FUSERS_ATTENTION = {"executors": ["nvfuser"], "nv_enable_sdpa": True}


@pytest.fixture(scope="module")
def thunder():
    """Thunder looks for nvFuser when it is first imported. Other modules' tests must not find one."""
    before = set(sys.modules)
    fuser.install_as_nvfuser()
    try:
        module = pytest.importorskip("thunder")
        assert module.nvfuser_executor is not None, "Thunder was imported before install_as_nvfuser, or sees no GPU"
        yield module
    finally:
        for name in set(sys.modules) - before:
            if name.startswith("nvfuser"):
                del sys.modules[name]


def causal_attention(module, query, key, value, attention_mask, scaling=None, **_):
    """The library's own makes a mask when it is traced, and Thunder gives nvFuser no attention that has one."""
    repeats = query.shape[1] // key.shape[1]
    key, value = (each[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for each in (key, value))
    output = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


def tiny_model(name, attention):
    transformers = pytest.importorskip("transformers")
    transformers.AttentionInterface.register("causal", causal_attention)
    sizes = {"vocab_size": 128, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    common = {**sizes, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False, "attn_implementation": attention}
    torch.manual_seed(0)
    if name == "llama":
        config = transformers.LlamaConfig(intermediate_size=96, num_key_value_heads=2, **common)
        return transformers.LlamaForCausalLM(config)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, **common)
    )
    model.loss_type = "ForCausalLM"  # or it logs that it assumes so, which breaks the graph
    return model


def step(function, model, tokens):
    """The loss, and each parameter's gradient."""
    model.zero_grad()
    loss = function(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.item(), {name: each.grad.double() for name, each in model.named_parameters()}


def fusions_in(traces):
    """The text of the definitions that ran."""
    called = (each for trace in traces for each in trace.python_ctx().values())
    definitions = [each.last_used for each in called if type(each).__name__ == "FusionDefinitionWrapper"]
    assert definitions and all(isinstance(each, fuser.FusionDefinition) for each in definitions), traces
    return "\n".join(map(repr, definitions))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("dtype", "attention", "options", "tolerance"),
    [(torch.float32, "sdpa", {}, 1e-3), (torch.bfloat16, "causal", FUSERS_ATTENTION, 0.06)],
    ids=["defaults", "nv_enable_sdpa"],
)
def test_a_model_trains_with_eagers_gradients(thunder, name, dtype, attention, options, tolerance):
    from thunder.dynamo import thunderfx

    torch._dynamo.reset()
    model = tiny_model(name, attention).to(DEVICE, dtype).train()
    compiled, optimizer = thunderfx(model, **options), torch.optim.SGD(model.parameters(), lr=0.1)
    tokens, losses = torch.randint(128, (2, 32), device=DEVICE), []
    for number in range(3):
        expected_loss, expected = step(model, model, tokens)
        loss, gradients = step(compiled, model, tokens)
        errors = {key: float((gradients[key] - right).norm() / right.norm()) for key, right in expected.items()}
        assert loss == pytest.approx(expected_loss, rel=tolerance / 10), f"the loss of step {number}"
        assert not {key: error for key, error in errors.items() if not error < tolerance}, f"step {number}: {errors}"
        optimizer.step()
        losses.append(loss)
    assert losses[-1] < losses[0]
    forward, backward = fusions_in(compiled.last_traces), fusions_in(compiled.last_backward_traces)
    assert ("sdpfa_fwd" in forward, "sdpfa_bwd" in backward) == (bool(options),) * 2, "whether the fuser ran attention"


def test_the_backward_pass_drops_what_the_forward_pass_dropped(thunder):
    def layer(query, key, value, other):
        attended = functional.scaled_dot_product_attention(query, key, value, dropout_p=0.25, is_causal=True)
        return attended, functional.dropout(other, 0.5)

    incoming, *factors = showing_the_mask(torch.bfloat16, DEVICE)
    leaves = [each.requires_grad_() for each in (*factors, torch.ones(1000, device=DEVICE))]
    compiled = thunder.jit(layer, **FUSERS_ATTENTION)
    attended, dropped = compiled(*leaves)
    *gradients, of_other = torch.autograd.grad([attended, dropped], leaves, [incoming, torch.ones_like(dropped)])
    assert "sdpfa_bwd" in fusions_in(thunder.last_backward_traces(compiled)[-1:])
    assert_autograds(gradients, [incoming, *factors], True, 32**-0.5, (attended != 0) / 0.75)
    assert torch.equal(of_other, dropped) and 400 < dropped.count_nonzero() < 600
