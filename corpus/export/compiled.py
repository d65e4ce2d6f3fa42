"""A case as torch.compile gets it. The targets run this source and repros print it, so the two cannot drift apart."""

import json
import keyword

from corpus.case import Case
from corpus.entry import EntryError
from corpus.export.torch_code import in_float64, torch_function
from corpus.export.torch_native import native_function
from fuser.ir import Program, TensorInput

INDUCTOR, FUSER_BACKEND = "inductor", "fuser-backend"
COMPILE = "compile:"
# The backends that have a target of their own.
_BACKENDS = {INDUCTOR: "inductor", FUSER_BACKEND: "fuser"}


def backend_of(target: str) -> str | None:
    """For a target that goes through torch.compile: a registered name, or MODULE:ATTRIBUTE."""
    return target.removeprefix(COMPILE) if target.startswith(COMPILE) else _BACKENDS.get(target)


def plain_target(target: str) -> str:
    """`compile:inductor` is `inductor`."""
    return next((name for name, backend in _BACKENDS.items() if backend == backend_of(target)), target)


def backend_text(backend: str) -> tuple[str, str]:
    """The import that a script needs, and the argument for `torch.compile`."""
    module, colon, attribute = backend.partition(":")
    if not colon:
        return "import fuser.backend" * (backend == "fuser"), json.dumps(backend)
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in f"{module}.{attribute}".split(".")):
        raise EntryError(f"target: expected {COMPILE}MODULE:ATTRIBUTE, got {COMPILE + backend!r:.80}")
    return f"import {module}", f"{module}.{attribute}"


def model_source(case: Case) -> str:
    """Defines `model(*inputs)`."""
    return native_function(case, "model")


def baseline_source(case: Case) -> str:
    """Defines `model_float64(*inputs)`."""
    return torch_function(in_float64(case), "model_float64")


def is_all_dynamic(program: Program) -> bool:
    """Whether to compile with `dynamic=True`: every axis is declared -1, those of size 1 aside."""
    return {size for spec in program.inputs if isinstance(spec, TensorInput) for size in spec.shape} - {1} == {-1}


def marked_axes(program: Program) -> dict[int, list[int]]:
    """For each input's position, the axes to mark as dynamic one by one."""
    axes = {
        position: [dim for dim, size in enumerate(spec.shape) if size == -1]
        for position, spec in enumerate(program.inputs)
        if isinstance(spec, TensorInput) and -1 in spec.shape
    }
    return {} if is_all_dynamic(program) else axes
