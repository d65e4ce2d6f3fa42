"""Shares a benchmark's cases among worker processes, and declares the options for that."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Annotated

import torch
import typer

Cases = Annotated[int, typer.Option(min=1, help="How many default cases.")]
Workers = Annotated[int, typer.Option(min=1, help="How many processes.")]
Seed = Annotated[int, typer.Option(help="The campaign's seed.")]


def map_cases(function, cases, workers):
    """Yields `function(index)` for each index, in order."""
    if workers == 1:
        torch.set_num_threads(1)
        yield from map(function, range(cases))
        return
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        yield from pool.map(function, range(cases), chunksize=25)
