"""Whole models as PyTorch users run them. They need `transformers` and `timm`.

`MODELS[name](wrap)` gives one step, as a call with no arguments that returns tensors to compare. `wrap` is
torch.compile with a backend, or the identity for eager.
"""

import torch

from tests.benchmarks.torch_layers import BF, DEVICE, FP, LAST, c, ids

WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}


def training(make, inputs, autocast=True):
    """float32 weights under bfloat16 autocast, each library's default dropout; forward and backward."""

    def build(wrap):
        with torch.device(DEVICE):
            model, given = make().train(), inputs()
        run = wrap(model)

        def call():
            model.zero_grad()
            with torch.autocast(DEVICE, BF, enabled=autocast):
                out = run(**given) if isinstance(given, dict) else run(given)
                loss = out.loss if isinstance(given, dict) else out.float().square().mean()
            loss.backward()
            return [loss]

        return call

    return build


def language(config, head, batch, length, **sizes):
    def make():
        import transformers

        return getattr(transformers, head)(getattr(transformers, config)(use_cache=False, **sizes))

    return training(make, lambda: {"input_ids": ids(30000, batch, length), "labels": ids(30000, batch, length)})


def vision(name, batch, last=True, autocast=True, **more):
    def make():
        import timm

        with torch.device("cpu"):
            return timm.create_model(name, **more).to(DEVICE, memory_format=LAST if last else torch.contiguous_format)

    return training(make, lambda: c(batch, 3, 224, 224, dtype=FP, last=last), autocast)


def decoding(wrap):
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=4, **WIDE | {"num_attention_heads": 16})
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(config).to(BF).eval()
    cache, run, token = transformers.StaticCache(config=config, max_cache_len=4096), wrap(model), ids(30000, 8, 1)
    with torch.no_grad():
        model(ids(30000, 8, 16), past_key_values=cache)

    def call():
        with torch.no_grad():
            return [run(token, past_key_values=cache).logits]

    return call


_DEBERTA = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072, "vocab_size": 32000}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
MODELS = {
    "bert": language("BertConfig", "BertForMaskedLM", 16, 512, num_hidden_layers=4),
    "gpt2": language("GPT2Config", "GPT2LMHeadModel", 4, 1024, n_layer=4),
    "t5": language("T5Config", "T5ForConditionalGeneration", 8, 512, num_layers=2, decoder_start_token_id=0),
    "deberta": language(
        "DebertaV2Config", "DebertaV2ForMaskedLM", 8, 512, num_hidden_layers=2, **_DEBERTA, **_RELATIVE
    ),
    "qwen3": language("Qwen3Config", "Qwen3ForCausalLM", 4, 2048, num_hidden_layers=3, **WIDE),
    "gemma2": language("Gemma2Config", "Gemma2ForCausalLM", 4, 2048, num_hidden_layers=2, head_dim=128, **WIDE),
    "llama_decode": decoding,
    "resnet18": vision("resnet18", 128),
    "mobilenet": vision("mobilenetv3_small_100", 128),
    "vit": vision("vit_base_patch16_224", 64, depth=4),
    "swin": vision("swin_tiny_patch4_window7_224", 32, depths=(2, 2, 2, 1)),
    "convnext": vision("convnext_tiny", 32, depths=(1, 1, 2, 1)),
}
# Not made channels-last by their user. They run only when named.
CONTIGUOUS_MODELS = {
    "resnet18_nchw": vision("resnet18", 128, last=False),
    "resnet18_nchw_float32": vision("resnet18", 128, last=False, autocast=False),
    "mobilenet_nchw": vision("mobilenetv3_small_100", 128, last=False),
}
