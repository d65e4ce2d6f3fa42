"""Holds the backend to eager on tiny models of many architectures from `transformers`, forward and backward.

    python -m tests.benchmarks.architectures [MODEL_TYPE...]

Each takes two steps at one size and a third at another, which makes its shapes dynamic. They run in float64: in a
narrower type, a tie in a router or a batch norm over a few values hides a fault behind honest rounding.
"""

import copy
import logging
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from multiprocessing import get_context
from typing import Annotated

import torch
import transformers
import typer

from fuser.backend import Backend
from tests.benchmarks.layers import refuse_unknown

USUAL = """
    bart bitnet bloom codegen convbert ctrl deberta-v2 diffllama doge falcon fnet gemma3_text gptj ibert jetmoe led lfm2
    llama4_text longformer longt5 mamba mamba2 mobilebert modernbert mpnet mpt nystromformer opt phi3 recurrent_gemma
    roformer squeezebert switch_transformers xlnet
    beit bit convnextv2 dinov2 focalnet poolformer pvt regnet resnet segformer swiftformer swin
    wav2vec2 wavlm
""".split()  # noqa: SIM905
_HEADS = {
    "MaskedLM": "text",
    "Seq2SeqLM": "text",
    "CausalLM": "text",
    "ImageClassification": "image",
    "AudioClassification": "audio",
}
# Architectures have many names for the same sizes.
_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size image_size",
    48: "intermediate_size d_ff ffn_dim d_inner n_inner encoder_ffn_dim decoder_ffn_dim",
    1: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers bos_token_id",
    2: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts_per_tok eos_token_id",
    4: "num_experts num_local_experts state_size chunk_size",
    8: "rotary_dim patch_size attention_window",
    16: "head_dim d_kv d_head moe_intermediate_size",
    131: "vocab_size",
}
_OWN_SIZES = {"mamba2": {"num_heads": 4, "n_groups": 1}}
_CALLS = [(2, 16), (2, 16), (3, 24)]  # the batch, and the length
_FARTHEST = 1e-4  # models cast some norms and softmaxes to float32 themselves


def _head_of(name):
    config = transformers.CONFIG_MAPPING[name]
    for head, kind in _HEADS.items():
        if config in (auto := getattr(transformers, f"AutoModelFor{head}"))._model_mapping:
            return auto, kind
    raise ValueError(f"{name} has no head among {', '.join(_HEADS)}")


def _tiny_config(name, kind):
    usual = transformers.AutoConfig.for_model(name).to_dict()
    if kind == "image" and "depths" in usual:  # the widths of its stages depend on each other
        chosen = {"depths": [1] * len(usual["depths"]), "image_size": 64, "window_size": 2}
    else:
        chosen = {key: size for size, keys in _SIZES.items() for key in keys.split() if isinstance(usual.get(key), int)}
    if kind == "audio":  # NumPy would draw its masks
        chosen |= {"conv_dim": [16] * len(usual["conv_dim"]), "mask_time_prob": 0.0, "layerdrop": 0.0}
    chosen |= {"use_cache": False, "pad_token_id": 0, "decoder_start_token_id": 0}
    return transformers.AutoConfig.for_model(name, **chosen | _OWN_SIZES.get(name, {}))


def _inputs(kind, config, batch, length):
    if kind == "text":
        tokens, labels = torch.randint(3, 100, (2, batch, length))
        mask = torch.arange(length) < length - 3 * (torch.arange(batch)[:, None] == 0)
        return {"input_ids": tokens.clone(), "attention_mask": mask.long(), "labels": labels.clone()}
    if kind == "audio":
        return {"input_values": torch.randn(batch, 200 * length), "labels": torch.randint(2, (batch,))}
    images = torch.randn(batch, 3, config.image_size, config.image_size)
    return {"pixel_values": images, "labels": torch.randint(2, (batch,))}


def _step(model, run, inputs):
    """The results, all gradients as one vector, and the buffers."""
    torch.manual_seed(1)
    out = run(**inputs)
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(out.loss, trained, materialize_grads=True)
    return [out.loss, out.logits, torch.cat([each.flatten() for each in gradients]), *model.buffers()]


def _distance(eager, mine):
    mine, eager = (each.detach().double() for each in (mine, eager))
    apart = torch.where(mine == eager, 0, mine - eager).norm() / eager.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
    return apart.nan_to_num(torch.inf, torch.inf).item()


def check(device, name):
    """How far it is from eager, what was left to torch, and the backend's warnings."""
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    torch._logging.set_logs(dynamo=logging.ERROR)
    logging.getLogger("fuser.backend").addHandler(heard := BufferingHandler(100))
    auto, kind = _head_of(name)
    with torch.device(device):
        model = auto.from_config(config := _tiny_config(name, kind)).double().train()
        calls = [_inputs(kind, config, *sizes) for sizes in _CALLS]
    twin, backend = copy.deepcopy(model), Backend()
    compiled = torch.compile(model, backend=backend)
    distance = max(max(map(_distance, _step(twin, twin, each), _step(model, compiled, each))) for each in calls)
    return distance, backend.coverage.fused.total(), backend.coverage.left, [each.getMessage() for each in heard.buffer]


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Model types; by default a varied few dozen.")] = None,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    jobs: Annotated[int, typer.Option(min=1)] = os.cpu_count() or 1,
):
    names, failed, fused, left = names or USUAL, [], 0, Counter()
    refuse_unknown("model type", names, transformers.CONFIG_MAPPING.keys())
    with ProcessPoolExecutor(jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, future in [(name, pool.submit(check, device, name)) for name in names]:
            if error := future.exception():
                print(f"{name}: {type(error).__name__}: {error!s:.300}", flush=True)
                failed.append(name)
                continue
            distance, its_fused, its_left, warnings = future.result()
            print(f"{name}: {distance:.0e} from eager", *warnings, sep="; ", flush=True)
            failed += [name] * (distance > _FARTHEST)
            fused, left = fused + its_fused, left + its_left
    print(f"\n{len(names) - len(failed)} of {len(names)} match eager. {fused:,} nodes were fused, and left to torch:")
    print(", ".join(f"{times} {op}" for op, times in left.most_common()))
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    typer.run(main)
