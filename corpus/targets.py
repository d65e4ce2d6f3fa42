"""The names of the targets that go through torch.compile."""

import json
import keyword

from corpus.entry import EntryError
from corpus.spelling import NVFUSER_MODULES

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


def same_target(first: str, second: str) -> bool:
    return plain_target(first) == plain_target(second) or {first, second} <= set(NVFUSER_MODULES)


def backend_text(backend: str) -> tuple[str, str]:
    """The import that a script needs, and the argument for `torch.compile`."""
    module, colon, attribute = backend.partition(":")
    if not colon:
        return "import fuser.backend" * (backend == "fuser"), json.dumps(backend)
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in f"{module}.{attribute}".split(".")):
        raise EntryError(f"target: expected {COMPILE}MODULE:ATTRIBUTE, got {COMPILE + backend!r:.80}")
    return f"import {module}", f"{module}.{attribute}"
