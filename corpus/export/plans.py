"""What the fuser makes of an entry. Nothing is compiled or run, so neither a GPU nor a compiler is needed."""

from collections.abc import Iterator

import torch

from corpus.case import Call, SameAs, TensorRecipe
from corpus.entry import Entry, EntryError
from corpus.recipes import check_call, storage_size
from fuser import FusionDefinition
from fuser.plan import Plan


def as_plan(entry: Entry) -> str:
    """The launches of each call."""
    return "\n\n".join(f"{label}{plan}" for label, plan in _plans(entry, "")) + "\n"


def as_cuda(entry: Entry) -> str:
    """The source of each distinct kernel, in launch order."""
    parts: list[str] = []
    seen: set[str] = set()
    for label, plan in _plans(entry, "// "):
        sources = [kernel.source for kernel in plan.kernels if kernel.source not in seen]
        seen.update(sources)
        nothing = "// The same kernels as before." if plan.kernels else "// No kernel is launched."
        parts.append(label + ("\n".join(sources).rstrip() or nothing))
    return "\n\n".join(parts) + "\n"


def _plans(entry: Entry, marker: str) -> Iterator[tuple[str, Plan]]:
    case = entry.case
    fd = FusionDefinition.from_program(case.program)
    for number, call in enumerate(case.calls, 1):
        plan = fd.explain(_unfilled(call), device="cpu", options=case.options)
        yield f"{marker}Call {number}\n" if len(case.calls) > 1 else "", plan


def _unfilled(call: Call) -> list[object]:
    """A plan depends on layouts alone, and memory that is never touched costs nothing."""
    check_call(call)
    arguments: list[object] = []
    for recipe in call:
        if not isinstance(recipe, TensorRecipe):
            arguments.append(arguments[recipe.position] if isinstance(recipe, SameAs) else recipe.value)
            continue
        try:
            storage = torch.empty(storage_size(recipe), dtype=recipe.dtype.torch, device="cpu")
        except RuntimeError:
            raise EntryError(f"input {len(arguments)} is too large for this machine's memory") from None
        arguments.append(storage.as_strided(recipe.shape, recipe.strides, recipe.offset))
    return arguments
