"""Saves the graphs that torch.compile is given as torch entries, with their writes, gradients and real values."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from corpus.capture.saving import Captured, save_graph
from corpus.capture.tensors import copies
from corpus.targets import INDUCTOR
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
    """Calls `function` in eager, on copies of `inputs`, and saves each of its graphs into the folder `out`.

    With `grad`, an entry takes the gradients of the tensors that require them; if no result has one, of the inputs.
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

    arguments = _copied(inputs)
    if grad and not _has_gradient(arguments):
        _ask_for_gradients(function, arguments)
    torch.compiler.reset()  # a function that was compiled too often would run without the backend
    try:
        with torch.set_grad_enabled(grad or torch.is_grad_enabled()):
            torch.compile(function, backend=backend, dynamic=dynamic)(*arguments)
    finally:
        torch.compiler.reset()
    refusals = [note for each in graphs if each.entry is None for note in each.notes]
    if not (paths := list(dict.fromkeys(each.entry for each in graphs if each.entry))):
        raise FusionError("; ".join(refusals) or "expected a function in which torch.compile finds a graph, got none")
    for note in refusals:
        warnings.warn(note, stacklevel=2)
    return paths


def _copied(inputs: Sequence[Any]) -> Any:
    leaves, structure = tree_flatten(tuple(inputs))
    return tree_unflatten(copies(leaves), structure)


def _has_gradient(values: Any) -> bool:
    return any(getattr(each, "requires_grad", False) for each in tree_leaves(values))


def _ask_for_gradients(function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Of each floating-point argument that a trial call leaves alone, unless its results have gradients anyway."""
    if isinstance(module := function, torch.nn.Module):
        if _has_gradient(list(module.parameters())):
            return
        buffers = {name: each.clone() for name, each in module.named_buffers()}
        function = lambda *given: torch.func.functional_call(module, buffers, given)  # noqa: E731
    trial = _copied(arguments)
    pairs = zip(tree_leaves(arguments), tree_leaves(trial), strict=True)
    floats = [(each, copy, copy._version) for each, copy in pairs if torch.is_tensor(each) and each.is_floating_point()]
    with torch.enable_grad():
        if _has_gradient(function(*trial)):
            return
    for each, copy, version in floats:
        each.requires_grad_(copy._version == version)
