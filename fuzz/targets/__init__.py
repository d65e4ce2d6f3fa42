"""The compilers that cases run on. To add one, subclass Target and return it from a module's `make_target`."""

import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import cast

import torch

from corpus.case import Case
from corpus.layouts import call_types
from corpus.targets import COMPILE, FUSER_BACKEND, INDUCTOR, plain_target
from fuzz.errors import MissingTargetError, Skip
from fuzz.targets.authoring import operand_dtype, type_of
from fuzz.targets.base import Inputs, Prepared, Target, narrowed
from fuzz.targets.folders import shared_folder
from fuzz.targets.module import ModuleTarget, import_target

__all__ = [
    "Case", "Inputs", "MissingTargetError", "Prepared", "Skip", "Target", "call_types", "load_target", "narrowed",
    "operand_dtype", "preload", "type_of",
]  # fmt: skip

# What makes each from a device. It is imported only when it is asked for, since Dynamo takes seconds to load.
TARGETS = {
    "fuser": "fuzz.targets.builtin:FuserTarget",
    FUSER_BACKEND: "fuzz.targets.fuser_backend:FuserBackendTarget",
    INDUCTOR: "fuzz.targets.inductor:InductorTarget",
    "nvfuser": "fuzz.targets.nvfuser:load",
    "nvfuser_direct": "fuzz.targets.nvfuser:load_direct",
    "xla": "fuzz.targets.xla:XlaTarget",
}


def preload(name: str) -> None:
    """Does in the fork server what each worker of this target would do again. Errors are left for a worker to meet."""
    if name.startswith(COMPILE) and not _has_gpu():
        import_module("fuzz.targets.compiled")
    if plain_target(name) != INDUCTOR:
        return
    with suppress(Exception):
        folder = shared_folder()
        if not _has_gpu():
            from fuzz.targets.inductor import warm_up

            warm_up("cpu", folder)


def _has_gpu() -> bool:
    """Loading Inductor asks CUDA about its devices, after which no forked process could use them."""
    return os.path.exists("/dev/nvidiactl") or torch.cuda.device_count() > 0


def load_target(name: str, device: str) -> Target:
    """`device` is "cpu" or "cuda". Raises UnavailableError, which says what to install."""
    if (name := plain_target(name)) in TARGETS:
        return cast(Target, resolve_name(TARGETS[name])(device))
    if name.startswith(COMPILE):
        return cast(Target, resolve_name("fuzz.targets.compiled:load")(name.removeprefix(COMPILE), device))
    if module := import_target(name):
        return _made_by(module, device) if hasattr(module, "make_target") else ModuleTarget(module, device)
    if name.endswith(".py") or "/" in name:
        raise MissingTargetError(
            f"target {name!r}: expected a module's name, got a path; give {Path(name).stem!r}, with its folder as "
            "the current one or on PYTHONPATH"
        )
    raise MissingTargetError(
        f"target {name!r} is not installed: expected {', '.join(TARGETS)}, {COMPILE}BACKEND, or the name of a module "
        "that offers FusionDefinition and DataType (install it, "
        "or put it in the current folder or on PYTHONPATH)"
    )


def _made_by(module: ModuleType, device: str) -> Target:
    call = f"target {module.__name__!r}: make_target({device!r})"
    try:
        target = module.make_target(device)
    except Exception as error:
        raise MissingTargetError(f"{call} raised {type(error).__name__}: {error}") from None
    if not isinstance(target, Target):
        raise MissingTargetError(f"{call}: expected a fuzz.targets.Target, got {target!r:.80}")
    return target
