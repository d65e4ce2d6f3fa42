"""Times a Llama training step under eager, Inductor and the fuser.

    python -m tests.benchmarks.llama [--layers 4] [--batch 4] [--length 2048] [--profile] [--plans]

A step is the forward and backward pass of `transformers`' model in bfloat16, at the widths of Llama 3.2 1B.
Without a GPU, `--tiny` tries the script itself on a toy model.
"""

import argparse
import statistics
import time

import torch
from torch.nn import functional
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from fuser.backend import Backend
from tests.backend.models import LanguageModel

FULL = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def causal_attention(module, query, key, value, attention_mask, scaling=None, **_):
    """The library's own takes a mask when compiled and none in eager, and so a different attention kernel."""
    out = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None


def build(arguments, device):
    AttentionInterface.register("causal", causal_attention)
    config = LlamaConfig(
        **(TINY if arguments.tiny else FULL),
        vocab_size=arguments.vocabulary,
        num_hidden_layers=arguments.layers,
        use_cache=False,
        attn_implementation="causal",
    )
    torch.manual_seed(0)
    with torch.device(device):
        tokens = torch.randint(arguments.vocabulary, (arguments.batch, arguments.length))
        return LanguageModel(LlamaForCausalLM(config).to(torch.bfloat16)), tokens


def step(model, tokens):
    model.zero_grad()
    loss = model(tokens)
    loss.backward()
    return loss.detach()


def timed(model, tokens, steps):
    """Milliseconds a step: until the host has queued its work, and until the device has finished it."""
    wait = torch.cuda.synchronize if tokens.is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    step(model, tokens)
    queued = time.perf_counter() - start
    for _ in range(steps - 1):
        step(model, tokens)
    wait()
    return 1e3 * queued, 1e3 * (time.perf_counter() - start) / steps


def gradient_error(model, reference):
    """The greatest relative error, by norm, of any parameter's gradient."""
    pairs = zip(model.parameters(), reference, strict=True)
    return max(float((mine.grad.float() - theirs).norm() / theirs.norm()) for mine, theirs in pairs)


def profile(name, model, tokens):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        timed(model, tokens, 1)
    print(f"\n{name}: µs in a step, launches, kernel")
    for event in sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)[:30]:
        print(f"{event.self_device_time_total:9.0f} {event.count:4} {event.key[:100]}")


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("layers", 4), ("batch", 4), ("length", 2048), ("vocabulary", 32000), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--backends", nargs="+", choices=["inductor", "fuser"], default=["fuser", "inductor"])
    parser.add_argument("--profile", action="store_true", help="list the compiled steps' slowest kernels")
    parser.add_argument("--plans", action="store_true", help="print each region's plan")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    if arguments.tiny:
        vars(arguments).update(layers=1, batch=2, length=8, vocabulary=64, rounds=1)
    elif not torch.cuda.is_available():
        parser.error("this needs a GPU, or --tiny")
    return arguments


def main():
    arguments = parse()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokens = build(arguments, device)

    def print_plan(region):
        print(f"\n{region.name}: {region.definition.explain(region.inputs, device=device)}")

    fuser = Backend(on_region=print_plan if arguments.plans else None)
    models = {"eager": model} | {
        name: torch.compile(model, backend=fuser if name == "fuser" else name) for name in arguments.backends
    }
    print(torch.cuda.get_device_name() if tokens.is_cuda else "CPU", f"torch {torch.__version__}", vars(arguments))
    reference = None
    for name, each in models.items():
        start = time.perf_counter()
        loss = float(step(each, tokens))
        seconds = time.perf_counter() - start
        reference = reference or [parameter.grad.float() for parameter in model.parameters()]
        error = gradient_error(model, reference)
        print(f"{name:9} first step {seconds:5.1f} s, loss {loss:.4f}, gradients within {error:.1e} of eager's")
    del reference
    print(fuser.coverage)

    # In turns, so that a drift of the clock rate touches all alike.
    rounds = [{name: timed(each, tokens, 5) for name, each in models.items()} for _ in range(arguments.rounds)]
    for name, each in models.items():
        host, whole = (statistics.median(found[name][part] for found in rounds) for part in (0, 1))
        line = f"{name:9} {whole:7.2f} ms a step, {host:6.2f} ms to queue it"
        if tokens.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            step(each, tokens)
            line += f", peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
        print(line)
    for name in arguments.backends if arguments.profile and tokens.is_cuda else ():
        profile(name, models[name], tokens)


if __name__ == "__main__":
    main()
