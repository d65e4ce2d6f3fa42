"""Device time of the fuser's kernels against a plain copy of the same bytes. Needs a GPU.

python -m tests.benchmarks.kernels [WORKLOAD...]

Each time is the median of 25 calls between CUDA events. Before each call, 256 MB are read to empty the L2 cache,
which also keeps the launch queue ahead of the device, so that host time is left out.
"""

import statistics
import time
from typing import Annotated

import torch
import typer

import oracles
from tests.benchmarks.workloads import WORKLOADS, build

REPEATS = 25


def device_microseconds(call):
    flush = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda").view(torch.float32)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    call()
    torch.cuda._sleep(20_000_000)
    for start, end in events:
        flush.sum()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1000


def host_microseconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(100):
        call()
    return (time.perf_counter() - start) * 1e4


def copy_microseconds(tensors):
    """A copy reads and writes each byte, so half of the tensors' bytes move as much as they do."""
    source = torch.randint(256, (sum(tensor.nbytes for tensor in tensors) // 2,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return device_microseconds(lambda: target.copy_(source))


def measure(name, check):
    fd, inputs = build(name, "cuda")
    start = time.perf_counter()
    outputs = fd.execute(inputs)
    first_call = time.perf_counter() - start
    if check and not (verdict := oracles.check(fd, inputs, outputs)).ok:
        raise SystemExit(f"{name}: {verdict}")
    copy, fused = copy_microseconds([*inputs, *outputs]), device_microseconds(lambda: fd.execute(inputs))
    host, launches = host_microseconds(lambda: fd.execute(inputs)), len(fd.explain(inputs).kernels)
    return f"| {name} | {launches} | {copy:.1f} | {fused:.1f} | {fused / copy:.2f} | {host:.0f} | {first_call:.2f} |"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads; all by default.")] = None,
    check: Annotated[bool, typer.Option(help="Hold each result to the oracle.")] = True,
):
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    if unknown := set(names or ()) - WORKLOADS.keys():
        raise SystemExit(f"Unknown workload {min(unknown)}; there are {', '.join(WORKLOADS)}.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| fusion | launches | copy, µs | fuser, µs | ratio | host, µs a call | first call, s |")
    print("|---|---|---|---|---|---|---|")
    for name in names or WORKLOADS:
        print(measure(name, check), flush=True)


if __name__ == "__main__":
    typer.run(main)
