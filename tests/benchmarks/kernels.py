"""The fuser against nvFuser, Inductor, eager and a plain copy, on the same definitions. Needs a GPU.

python -m tests.benchmarks.kernels [FUSION...] [--sweep] [--peers fuser,nvfuser] [--out DIR]

Times are in microseconds, by the methods in timing.py. A star marks a result that the oracle rejects. First calls are
made with every disk cache empty, after one trivial fusion has started each compiler up.
"""

import json
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Annotated

import torch
import typer

import oracles
from tests import reports
from tests.benchmarks import kernel_tables
from tests.benchmarks.peers import PEERS, SKIP_ROUNDING, is_installed
from tests.benchmarks.timing import copy_microseconds, device_microseconds, host_microseconds
from tests.benchmarks.workloads import WORKLOADS, build

# The oracle needs tens of times the memory of what it judges.
_SMALL_BYTES, _LARGE_JUDGED_AT_ONCE = 2**26, 3

_SWEPT_PEERS = ("fuser", "nvfuser", "inductor")
_NORMS = ("softmax", "rmsnorm", "layernorm")
SWEEP = {
    f"{family} {dtype} {rows}x{width}": (family, [rows, width], dtype)
    for family, dtype, rows, width in product(
        (*_NORMS, *(f"{name}_backward" for name in _NORMS), "sum_rows", "sum_columns"),
        ("BFloat16", "Float"),
        (16, 1024, 8192, 65536),
        (64, 127, 768, 2048, 4099, 16384, 50257, 131072),
    )
    if rows * width <= 2**27
}


def _fusion(name):
    if name in reports.NAMES:
        return reports.load(name, "cuda")
    family, *sizes = SWEEP.get(name, [name])
    return build(family, "cuda", *sizes)


def _agreeing(program, inputs, outputs):
    """The peers whose outputs the oracle accepts."""
    expectation = oracles.expect(program, inputs)
    agreeing = {peer for peer, results in outputs.items() if expectation.judge(results).ok}
    if excusable := (outputs.keys() - agreeing) & SKIP_ROUNDING:
        expectation = oracles.expect(program, inputs, skips_rounding=True)
        agreeing |= {peer for peer in excusable if expectation.judge(outputs[peer]).ok}
    return agreeing


def _compile(name, peers, judging):
    """The row so far, and each peer's function."""
    fd, inputs = _fusion(name)
    row = {"name": name, "report": name in reports.NAMES, "launches": len(fd.explain(inputs).kernels), "peers": {}}
    functions, outputs = {}, {}
    for peer in (peer for peer in peers if name not in SWEEP or peer in _SWEPT_PEERS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        try:
            function = PEERS[peer](fd.program, inputs)
            outputs[peer] = list(function(inputs))
            torch.cuda.synchronize()
        except Exception as error:
            row["peers"][peer] = {"error": str(error)[:300]}
            continue
        row["peers"][peer], functions[peer] = {"first": time.perf_counter() - start}, function
        row["bytes"] = sum(tensor.nbytes for tensor in (*inputs, *outputs[peer]))
    large = row["bytes"] > _SMALL_BYTES
    with judging if large else nullcontext():
        agreeing = _agreeing(fd.program, inputs, outputs)
        torch.cuda.empty_cache()
    for peer in outputs:
        row["peers"][peer]["agrees"] = peer in agreeing
    return row, functions


def _time(row, functions):
    _, inputs = _fusion(row["name"])
    row["copy"] = copy_microseconds(row["bytes"])
    calls = {peer: partial(function, inputs) for peer, function in functions.items()}
    for peer, call in calls.items():
        row["peers"][peer]["device"] = device_microseconds(call, f"{row['name']}, {peer}")
    compared = [peer for peer in ("fuser", "nvfuser") if peer in calls and row["name"] not in SWEEP]
    for peer, microseconds in zip(compared, host_microseconds([calls[peer] for peer in compared]), strict=True):
        row["peers"][peer]["host"] = microseconds


def _measure(names, peers, judging, compiled, timing):
    """Workers take names from a queue and compile at once. Then they time in turn, while the others wait."""
    try:
        fd, inputs = build("sum_rows", "cuda", [8, 8])
        for peer in peers:
            PEERS[peer](fd.program, inputs)(inputs)
        found = [_compile(name, peers, judging) for name in iter(names.get, None)]
        torch.cuda.empty_cache()
        compiled.wait()
    except BaseException:
        compiled.abort()
        raise
    with timing:
        for row, functions in found:
            _time(row, functions)
            typer.echo(json.dumps(row), err=True)
        torch.cuda.empty_cache()
    return [row for row, _ in found]


def measure(names, peers, jobs):
    context = get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as caches,
        context.Manager() as manager,
        ProcessPoolExecutor(jobs, context) as pool,
    ):
        os.environ |= {"FUSER_CACHE_SIZE": "0", "CUDA_CACHE_DISABLE": "1", "TORCHINDUCTOR_CACHE_DIR": caches}
        if jobs > 1:
            os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        queue = manager.Queue()
        # Shuffled, so that few large ones meet in memory; the slowest to compile come in the first half.
        draw = Random(0).random
        for name in [*sorted(names, key=lambda name: draw() * (1 if name in SWEEP else 0.5)), *[None] * jobs]:
            queue.put(name)
        turns = (manager.Semaphore(_LARGE_JUDGED_AT_ONCE), manager.Barrier(jobs), manager.Lock())
        shares = [pool.submit(_measure, queue, peers, *turns) for _ in range(jobs)]
        return sorted((row for share in shares for row in share.result()), key=lambda row: names.index(row["name"]))


def _publish(name, rows, out):
    if not rows:
        return
    title, peers = f"{torch.cuda.get_device_name()}, torch {torch.__version__}", list(rows[0]["peers"])
    text = f"{title}\n\n{kernel_tables.table(rows, peers)}\n{kernel_tables.summary(rows)}"
    if name == "sweep":
        text += f"\n{kernel_tables.by_family(rows)}"
    print(text)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        (out / f"{name}.md").write_text(text, encoding="utf-8")
        (out / f"{name}.json").write_text(json.dumps(rows), encoding="utf-8")
        if name != "sweep" and find_spec("matplotlib"):
            kernel_tables.chart(rows, peers, title, out / f"{name}.svg")


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Fusions; by default the workloads and reports.")] = None,
    sweep: Annotated[bool, typer.Option(help="Normalizations and sums over many sizes too.")] = False,
    sample: Annotated[int, typer.Option(help="Only that many rows, drawn with a fixed seed.")] = 0,
    peers: Annotated[str, typer.Option(help="Those that are not installed are skipped.")] = ",".join(PEERS),
    jobs: Annotated[int, typer.Option(min=1, help="Processes that compile at once. They slow first calls.")] = 1,
    out: Annotated[Path | None, typer.Option(help="A folder for the table, the chart and the raw figures.")] = None,
):
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    usual = [*WORKLOADS, *(reports.NAMES if reports.folder().is_dir() else ())]
    for kind, asked, known in (("fusion", names or (), [*usual, *SWEEP]), ("peer", peers.split(","), PEERS)):
        if unknown := set(asked) - set(known):
            raise SystemExit(f"Unknown {kind} {min(unknown)!r}; there are {', '.join(list(known)[:24])}.")
    names = names or [*usual, *(SWEEP if sweep else ())]
    if 0 < sample < len(names):
        names = sorted(Random(0).sample(names, sample), key=names.index)
    present = [peer for peer in peers.split(",") if is_installed(peer)]
    rows = measure(names, present, min(jobs, len(names)))

    swept = [row for row in rows if row["name"] in SWEEP]
    _publish("kernels", [row for row in rows if row not in swept], out)
    _publish("sweep", swept, out)
    if not all(row["peers"].get("fuser", {"agrees": True}).get("agrees") for row in rows):
        raise SystemExit("The fuser failed, or gave a wrong result.")


if __name__ == "__main__":
    typer.run(main)
