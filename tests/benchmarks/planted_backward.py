"""A backend whose backward pass is wrong, and a script that trains a two-layer Llama with it for one step."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

aten = torch.ops.aten


def miscompiled(graph, _):
    """The gradient of rsqrt is -0.5 * grad * result**3. This one squares the result."""
    for node in graph.graph.find_nodes(op="call_function", target=aten.pow.Tensor_Scalar):
        if node.args[1] == 3:
            node.args = (node.args[0], 2)
    graph.recompile()
    return make_boxed_func(graph.forward)


backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph.forward), bw_compiler=miscompiled)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_key_value_heads=2, use_cache=False, **sizes))
    return model, torch.randint(512, (2, 24))


if __name__ == "__main__":
    model, tokens = llama()
    torch.compile(model, backend=backend)(tokens, labels=tokens).loss.backward()
