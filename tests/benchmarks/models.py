"""The fuser's backend against eager and Inductor, on whole models. Needs a GPU, `transformers` and `timm`.

python -m tests.benchmarks.models [MODEL...] [--backends ...] [--no-warm] [--kernels] [--out FILE]

Each model and backend has a process of its own. Those compile side by side, first with empty caches and then again
with full ones, and are then timed in turn. A step's time is wall time in ms: the median of five rounds of three steps.
"""

import json
import os
import tempfile
import time
from functools import partial
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated

import torch
import typer

from tests.benchmarks.layers import BACKENDS as OF_LAYERS
from tests.benchmarks.layers import refuse_unknown
from tests.benchmarks.timing import kernel_times
from tests.benchmarks.torch_models import CONTIGUOUS_MODELS, MODELS

BACKENDS = {name: OF_LAYERS[name] for name in ("eager", "inductor", "fuser")}
BACKENDS |= {f"{name}+graphs": partial(OF_LAYERS[name], mode="reduce-overhead") for name in ("inductor", "fuser")}
_ALL_MODELS = MODELS | CONTIGUOUS_MODELS
_PEERS = [("fuser", "eager"), ("fuser", "inductor"), ("fuser+graphs", "inductor+graphs")]
_WARM_UP, _ROUNDS, _STEPS = 5, 5, 3


def _seconds(call, steps):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def _run(name, backend, caches, kernels, turns, results):
    """Without `turns`, it only compiles."""
    folder = os.path.join(caches, name, backend)
    os.environ |= {"FUSER_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    torch.set_num_threads(1)
    found, call = {}, None
    try:
        torch.manual_seed(0)
        step = _ALL_MODELS[name](BACKENDS[backend])
        found["first"] = _seconds(lambda: found.update(result=step()[0].float().abs().mean().item()), 1)
        torch.cuda.reset_peak_memory_stats()
        _seconds(step, _WARM_UP)  # CUDA graphs are recorded here, so the peak has their memory too
        found["memory"], call = torch.cuda.max_memory_allocated() / 2**30, step
        if kernels:
            kernel_times(lambda: None)  # the profiler is slow to start
    except Exception as error:
        found["error"] = f"{type(error).__name__}: {error}"[-2000:]
    if turns:
        compiled, timing = turns
        compiled.wait()
        with timing:
            if call:
                found["step"] = 1000 * median(_seconds(call, _STEPS) for _ in range(_ROUNDS))
                found["kernels"] = kernel_times(call) if kernels else []
    results[name, backend] = found


def _in_batches(pairs, jobs, caches, kernels):
    context = get_context("fork")  # with the libraries loaded, and no GPU in use yet
    with context.Manager() as manager:
        results = manager.dict()
        for batch in (pairs[start : start + jobs] for start in range(0, len(pairs), jobs)):
            turns = (context.Barrier(len(batch)), context.Lock())
            workers = [context.Process(target=_run, args=(*pair, caches, kernels, turns, results)) for pair in batch]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            typer.echo(json.dumps([[*pair, results.get(pair)] for pair in batch]), err=True)
        return {pair: results.get(pair, {"error": "its process died"}) for pair in pairs}


def _compile_all(pairs, jobs, caches):
    """The slowest backend first, so that no core waits long for the last."""
    context = get_context("fork")
    with context.Manager() as manager, context.Pool(jobs, maxtasksperchild=1) as pool:
        results = manager.dict()
        ordered = sorted(pairs, key=lambda pair: pair[1].startswith("fuser"))
        pool.starmap(_run, [(*pair, caches, False, None, results) for pair in ordered], chunksize=1)
        typer.echo(json.dumps([[*pair, found] for pair, found in results.items()]), err=True)
        return dict(results)


def measure(names, backends, jobs, warm, kernels):
    for library in ("timm", "transformers.modeling_utils", "torch._inductor.compile_fx"):
        import_module(library)
    pairs = list(product(names, backends))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:  # a compiler may still be writing
        compiled = [pair for pair in pairs if warm and pair[1] != "eager"]
        cold = _compile_all(compiled, jobs, caches)
        found = _in_batches(pairs, jobs, caches, kernels)
    rows = {name: {backend: found[name, backend] for backend in backends} for name in names}
    for pair, each in found.items():
        if "first" in each:
            each["warm" if warm else "cold"] = each.pop("first")
        if "first" in cold.get(pair, {}):
            each["cold"] = cold[pair]["first"]
    return rows


def table(rows, backends, key, heading):
    lines = [[heading, *backends], ["---"] * (len(backends) + 1)]
    for name, row in rows.items():
        lines.append([name, *(f"{row[each][key]:.2f}" if key in row[each] else "" for each in backends)])
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"
    for mine, peer in _PEERS:
        both = [row for row in rows.values() if key in row.get(mine, {}) and key in row.get(peer, {})]
        if ratios := [row[peer][key] / row[mine][key] for row in both]:
            text += f"\n{peer} over {mine}: geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}."
    return text


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Models; by default the usual twelve.")] = None,
    backends: Annotated[str, typer.Option(help=f"Some of {', '.join(BACKENDS)}.")] = ",".join(BACKENDS),
    jobs: Annotated[int, typer.Option(min=1, help="Processes at once, each with its model on the GPU.")] = 15,
    warm: Annotated[bool, typer.Option(help="Compile a second time, from the caches.")] = True,
    kernels: Annotated[bool, typer.Option(help="Also each kernel's time, in the raw figures.")] = False,
    out: Annotated[Path | None, typer.Option(help="A file for the raw figures, as JSON.")] = None,
):
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # any other check would keep forked processes off the GPU
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    chosen = backends.split(",")
    refuse_unknown("model", names or (), _ALL_MODELS)
    refuse_unknown("backend", chosen, BACKENDS)
    rows = measure(names or list(MODELS), chosen, jobs, warm, kernels)
    if out:
        out.write_text(json.dumps(rows), encoding="utf-8")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    headings = {"step": "a step, ms", "memory": "peak, GiB", "cold": "first call, s", "result": "first loss"}
    for key, heading in (headings | {"warm": "from the caches, s"} if warm else headings).items():
        print(f"\n{table(rows, chosen, key, heading)}")
    if errors := [
        f"{name}, {key}: {each['error']}" for name in rows for key, each in rows[name].items() if "error" in each
    ]:
        raise SystemExit("\n".join(errors))


if __name__ == "__main__":
    typer.run(main)
