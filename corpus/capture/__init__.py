"""Saves the graphs that torch.compile is given as torch entries, with their writes, gradients and real values."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten, tree_unflatten

from corpus.capture.saving import Captured, save_graph
from corpus.capture.tensors import copies
from corpus.export.compiled import INDUCTOR
from fuser import FusionError

__all__ = ["capture"]


def capture(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    out: Path | str,
    *,
    grad: bool = False,
    dynamic: bool = False,
    target: str = INDUCTOR,
) -> list[Path]:
    """Calls `function` once, in eager and on copies of `inputs`, and saves each of its graphs into the folder `out`.

    With `grad`, an entry takes the gradients of the tensors that require them; if none does, of those that can.
    It warns of each graph that cannot be saved, and raises FusionError if none can.
    """
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs: expected a tuple of the function's arguments, got a {type(inputs).__name__}")
    Path(out).mkdir(parents=True, exist_ok=True)  # so that a bad path fails now, and not inside the compiler
    graphs: list[Captured] = []

    def backend(graph: GraphModule, examples: list[Any]) -> Callable[..., Any]:
        source = getattr(function, "__name__", type(function).__name__)
        graphs.append(
            save_graph(graph, examples, Path(out), source, target, {"dynamic": True} if dynamic else {}, grad)
        )
        return graph.forward

    leaves, structure = tree_flatten(tuple(inputs))
    torch.compiler.reset()  # a function that was compiled too often would run without the backend
    try:
        with torch.set_grad_enabled(grad or torch.is_grad_enabled()):
            torch.compile(function, backend=backend, dynamic=dynamic)(*tree_unflatten(copies(leaves), structure))
    finally:
        torch.compiler.reset()
    refusals = [note for each in graphs if each.entry is None for note in each.notes]
    if not (paths := list(dict.fromkeys(each.entry for each in graphs if each.entry))):
        raise FusionError("; ".join(refusals) or "expected a function in which torch.compile finds a graph, got none")
    for note in refusals:
        warnings.warn(note, stacklevel=2)
    return paths
