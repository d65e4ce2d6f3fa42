"""Profiles timed entries: each kernel's time, on the entry's target and in eager. Needs a GPU.

python -m tests.benchmarks.slow_cases PATH... [--brief]

A path is an entry, a folder of entries or a campaign's folder. FUSER_DEBUG=1 adds the fuser's plans.
"""

from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer

from fuzz import sources
from fuzz.languages import language_of
from fuzz.targets import load_target
from oracles.timing import CONFIRMING_CALLS, time_calls
from tests.benchmarks.timing import kernel_times

_target = cache(partial(load_target, device="cuda"))


def profile(entry):
    """For eager and then the target: the time of a call, and its kernels' times."""
    language = language_of(entry.case)

    def inputs():  # anew for each call, which may write them
        return language.make_calls(entry.case, "cuda")[0]

    eager = language.eager(entry.case, "cuda")
    prepared = _target(entry.target).prepare(entry.case, [inputs()])
    timed = prepared.timed or (lambda given: partial(prepared.run, given))
    for ready in (lambda: partial(eager, *inputs()), lambda: timed(inputs())):
        ready()()  # compiles
        yield median(time_calls(ready, "cuda", CONFIRMING_CALLS)[0]), kernel_times(ready())


def main(
    paths: Annotated[list[Path], typer.Argument(help="Entries, folders of them, or campaigns.")],
    brief: Annotated[bool, typer.Option(help="One line for each entry.")] = False,
):
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    found = [source for path in paths for source in sources.load(path)]
    if errors := [source.error for source in found if source.error]:
        raise SystemExit("\n".join(errors))
    timed = [source for source in found if language_of(source.entry.case).is_timed(source.entry.case)]
    timed = [source for source in timed if source.entry.kind in (None, "slow")]  # a crash has no time
    if not timed:
        raise SystemExit("None of these entries is a timed one that runs; `fusefuzz run --speed` saves such entries.")
    for source in timed:
        (eager, eagers), (own, owns) = profile(source.entry)
        print(f"{source.name}: {own:,.0f} us against eager's {eager:,.0f} us: {own / eager:.2f} times", flush=True)
        for side, kernels in () if brief else (("eager", eagers), (source.entry.target, owns)):
            print(*(f"  {side} {time:9,.1f}  {name}" for name, time in kernels), sep="\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
