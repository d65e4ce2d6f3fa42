"""The fuser's backend against eager and Inductor, on the layers that people write. Needs a GPU.

python -m tests.benchmarks.layers [LAYER...] [--set usual,variants,fresh] [--backends ...] [--kernels] [--out FILE]

Times are the device's, in microseconds, by the method in timing.py; forward and backward together where inputs require
gradients. A star marks results that are far from eager's, and from eager's in float32 too.
"""

import json
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import torch
import typer
from torch.utils._pytree import tree_leaves

import fuser.backend  # noqa: F401
from tests.benchmarks.timing import device_microseconds, kernel_times
from tests.benchmarks.torch_layers import LAYERS

BACKENDS = {
    "eager": lambda function: function,
    "inductor": partial(torch.compile, dynamic=False),
    "fuser": partial(torch.compile, backend="fuser", dynamic=False),
    "tuned": partial(torch.compile, backend="fuser", dynamic=False, mode="max-autotune"),
}
# By norm. Eager rounds to 16 bits where a compiler need not, and Inductor's dropout is another draw.
_FARTHEST = 0.03
_MODULES = {"usual": "torch_layers", "variants": "variant_layers", "fresh": "fresh_layers"}


def layer_sets():
    """The names of the layers, by set. Each module adds its own to `LAYERS`."""
    names = {}
    for name, module in _MODULES.items():
        layers = vars(import_module(f"tests.benchmarks.{module}"))
        names[name] = [layer for layer in LAYERS if layer in layers]
    return names


def _distance(mine, eager):
    mine, eager = mine.detach().float(), eager.detach().float()
    return ((mine - eager).norm() / eager.norm().clamp(min=1e-30)).nan_to_num(torch.inf).item()


def _in_float32(dtypes, function):
    """Eager on contiguous float32 copies, which is free of its own rounding, and of some bugs on channels-last."""

    def run(*inputs):
        results = function(*(each.float().contiguous() if each.is_floating_point() else each for each in inputs))
        return tuple(each.to(dtype) for each, dtype in zip(tree_leaves(results), dtypes, strict=False))

    return run


def _first_call(name, wrap):
    torch.manual_seed(0)
    call = LAYERS[name](wrap)
    start = time.perf_counter()
    results = call()
    torch.cuda.synchronize()
    return call, time.perf_counter() - start, [each.detach().clone() for each in results]


def _compile(name, backends):
    """The row so far, and each backend's call."""
    row, calls, expected = {"name": name}, {}, None
    for backend in dict.fromkeys(["eager", *backends]):
        try:
            call, first, results = _first_call(name, BACKENDS[backend])
            expected = expected or results
            distances = list(map(_distance, results, expected))
            if max(distances) > _FARTHEST:
                *_, exact = _first_call(name, partial(_in_float32, [each.dtype for each in expected]))
                distances = list(map(min, distances, map(_distance, results, exact)))
        except Exception as error:
            row[backend] = {"error": f"{type(error).__name__}: {error}"[:2000]}
            continue
        if backend in backends:
            row[backend], calls[backend] = {"first": first, "distance": max(distances)}, call
    torch.cuda.empty_cache()
    return row, calls


def _measure(names, backends, kernels, compiled, timing):
    """Workers take names from a queue and compile at once. Then they time in turn, while the others wait."""
    layer_sets()
    try:
        found = [_compile(name, backends) for name in iter(names.get, None)]
        if kernels:
            kernel_times(lambda: None)  # the profiler is slow to start
        compiled.wait()
    except BaseException:
        compiled.abort()
        raise
    with timing:
        for row, calls in found:
            for backend, call in calls.items():
                row[backend]["device"] = device_microseconds(call, f"{row['name']}, {backend}")
                if kernels and backend != "eager":
                    row[backend]["kernels"] = kernel_times(call)
            torch.cuda.empty_cache()
            typer.echo(json.dumps(row), err=True)
    return [row for row, _ in found]


def measure(names, backends, jobs, kernels):
    context = get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as caches,
        context.Manager() as manager,
        ProcessPoolExecutor(jobs, context) as pool,
    ):
        os.environ |= {"FUSER_CACHE_DIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches}
        os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        queue = manager.Queue()
        for name in [*names, *[None] * jobs]:
            queue.put(name)
        turns = (manager.Barrier(jobs), manager.Lock())
        shares = [pool.submit(_measure, queue, backends, kernels, *turns) for _ in range(jobs)]
        return sorted((row for share in shares for row in share.result()), key=lambda row: names.index(row["name"]))


def _is_right(result):
    return "error" not in result and result["distance"] <= _FARTHEST


def _speedup(row):
    """The fuser's speed over that of the better of its peers."""
    peers = [row[peer]["device"] for peer in ("eager", "inductor") if "device" in row.get(peer, {})]
    return min(peers) / row["fuser"]["device"] if peers and "device" in row.get("fuser", {}) else None


def _cell(result):
    return "fails" if "error" in result else f"{result['device']:.0f}{'' if _is_right(result) else '*'}"


def table(rows, backends):
    lines = [["layer", *backends, "speed"], ["---"] * (len(backends) + 2)]
    for row in rows:
        speedup = _speedup(row)
        lines.append([row["name"], *(_cell(row[each]) for each in backends), f"{speedup:.2f}" if speedup else ""])
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    if speedups := list(filter(None, map(_speedup, rows))):
        text += f"\n\nGeometric mean {geometric_mean(speedups):.2f}, worst row {min(speedups):.2f}."
    if both := [row for row in rows if all("first" in row.get(each, {}) for each in ("fuser", "inductor"))]:
        share = geometric_mean(row["fuser"]["first"] / row["inductor"]["first"] for row in both)
        text += f" A first call takes {share:.2f} of Inductor's time."
    return text


def refuse_unknown(kind, asked, valid):
    if unknown := set(asked) - set(valid):
        raise SystemExit(f"Unknown {kind} {min(unknown)!r}; there are {', '.join(valid)}.")


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Layers; by default those of --set.")] = None,
    sets: Annotated[str, typer.Option("--set", help=f"Some of {', '.join(_MODULES)}.")] = "usual",
    backends: Annotated[str, typer.Option(help=f"Some of {', '.join(BACKENDS)}.")] = "eager,inductor,fuser",
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile at once.")] = os.cpu_count() or 1,
    kernels: Annotated[bool, typer.Option(help="Also each kernel's time, in the raw figures.")] = False,
    out: Annotated[Path | None, typer.Option(help="A file for the raw figures, as JSON.")] = None,
):
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    known, chosen = layer_sets(), backends.split(",")
    refuse_unknown("layer", names or (), LAYERS)
    refuse_unknown("set", sets.split(","), known)
    refuse_unknown("backend", chosen, BACKENDS)
    names = names or [name for each in sets.split(",") for name in known[each]]
    rows = measure(names, chosen, min(jobs, len(names)), kernels)
    if out:
        out.write_text(json.dumps(rows), encoding="utf-8")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for members in known.values():
        if some := [row for row in rows if row["name"] in members]:
            print(f"\n{table(some, chosen)}")
    if not all(_is_right(row[each]) for row in rows for each in ("fuser", "tuned") if each in row):
        raise SystemExit("The fuser failed, or gave a wrong result.")


if __name__ == "__main__":
    typer.run(main)
