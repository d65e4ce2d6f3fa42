"""What the fuser makes of an entry. Nothing is compiled or run, so neither a GPU nor a compiler is needed."""

from collections.abc import Iterator
from dataclasses import replace

from corpus.case import Call, TensorRecipe, Values
from corpus.entry import Entry
from corpus.recipes import make_inputs
from fuser import FusionDefinition
from fuser.schedule.plan import Plan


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
        plan = fd.explain(make_inputs(_unfilled(call), "cpu", case.program), device="cpu", options=case.options)
        yield f"{marker}Call {number}\n" if len(case.calls) > 1 else "", plan


def _unfilled(call: Call) -> Call:
    """A plan depends on layouts alone, and zeros are the quickest to make."""
    zeros = Values(kind="constant", low=0, high=0)
    return tuple(replace(recipe, values=zeros) if isinstance(recipe, TensorRecipe) else recipe for recipe in call)
