"""From a two-layer Llama with a miscompiled backward pass to a repro: `python -m tests.benchmarks.captured_model`.

It times `capture` and `minimize`. With `--minifier`, it gives the same bug to PyTorch's own minifier instead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from math import prod
from pathlib import Path

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from corpus.pytorch.source import function_text
from corpus.store import read_entry

ROOT = Path(__file__).parents[2]
MOST_OPS, MOST_ELEMENTS, MOST_SECONDS = 5, 64, 600
SCRIPT = "from tests.benchmarks.captured_model import train\ntrain()\n"


def miscompiled(graph, _):
    """The gradient of rsqrt is -0.5 * grad * result**3. This one squares the result."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.pow.Tensor_Scalar):
        if node.args[1] == 3:
            node.args = (node.args[0], 2)
    graph.recompile()
    return make_boxed_func(graph.forward)


backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph.forward), bw_compiler=miscompiled)


def wrong(graph, inputs):
    """The same backend for PyTorch's minifier, which can only compare modules."""
    compiled, module = backend(graph, inputs), torch.nn.Module()
    module.forward = lambda *arguments: compiled(*arguments)
    return module


def train(compiler=backend):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_key_value_heads=2, use_cache=False, **sizes))
    tokens = torch.randint(512, (2, 24))
    torch.compile(model, backend=compiler)(tokens, labels=tokens).loss.backward()


def python(folder, *arguments, check=True, **variables):
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True, check=check).stdout


def ours(folder):
    (folder / "train.py").write_text(SCRIPT)
    started = time.monotonic()
    (graph,) = json.loads(python(folder, "-m", "fuzz", "capture", "train.py", "--out", "graphs", "--json"))
    captured = time.monotonic() - started
    options = ("--out", "small.json", "--workers", "1", "--json")  # the minifier has one process too
    result = json.loads(python(folder, "-m", "fuzz", "minimize", graph["entry"], *options))
    seconds, case = time.monotonic() - started, read_entry(folder / "small.json").case
    elements = max(prod(getattr(recipe, "shape", ())) for recipe in case.calls[0])
    print(function_text(case.program))
    print(f"{graph['ops']} ops to {result['ops']} in {result['attempts']} attempts; largest input: {elements} elements")
    print(f"{seconds:.0f} s in all, of which capture took {captured:.0f} s")
    return result["ops"] <= MOST_OPS and elements <= MOST_ELEMENTS and seconds <= MOST_SECONDS


def theirs(folder):
    """As PyTorch's manual says: a run that writes a launcher, and then the launcher. It needs a registered backend."""
    register = "import torch, tests.benchmarks.captured_model as m\ntorch._dynamo.register_backend(m.wrong)\n"
    (folder / "train.py").write_text(register + "m.train('wrong')\n")
    started = time.monotonic()
    python(folder, "train.py", check=False, TORCHDYNAMO_REPRO_AFTER="dynamo", TORCHDYNAMO_REPRO_LEVEL="4")
    for launcher in list(folder.rglob("minifier_launcher.py")):
        launcher.write_text(register + launcher.read_text())
        python(folder, launcher, check=False)
    repros = [path.read_text() for path in folder.rglob("repro.py")]
    print(*repros or ["it wrote no repro.py"], f"{time.monotonic() - started:.0f} s in all", sep="\n")
    return bool(repros)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minifier", action="store_true")
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not (theirs if parser.parse_args().minifier else ours)(Path(temporary)))
