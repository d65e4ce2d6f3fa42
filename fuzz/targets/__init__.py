"""The compilers that cases run on. To add one, subclass Target and return it from a module's `make_target`."""

import os
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from corpus.export.compiled import FUSER_BACKEND, INDUCTOR
from corpus.spelling import NVFUSER_MODULES
from fuzz.errors import MissingTargetError, Skip
from fuzz.targets import nvfuser
from fuzz.targets.base import Prepared, Target
from fuzz.targets.builtin import FuserTarget
from fuzz.targets.folders import shared_folder
from fuzz.targets.module import ModuleTarget, import_target

__all__ = ["Prepared", "Skip", "Target", "load_target", "preload"]


def preload(name: str) -> None:
    """Does in the fork server what each worker of this target would do again. Errors are left for a worker to meet."""
    if name != INDUCTOR:
        return
    with suppress(Exception):
        folder = shared_folder()
        # Loading Inductor asks CUDA about its devices, after which no forked process could use them.
        if not os.path.exists("/dev/nvidiactl") and not torch.cuda.device_count():
            from fuzz.targets.inductor import warm_up

            warm_up("cpu", folder)


def load_target(name: str, device: str) -> Target:
    """`device` is "cpu" or "cuda". Raises UnavailableError, which says what to install."""
    if name == "fuser":
        return FuserTarget(device)
    if name == INDUCTOR:
        from fuzz.targets.inductor import InductorTarget  # takes seconds

        return InductorTarget(device, shared_folder())
    if name == FUSER_BACKEND:
        from fuzz.targets.fuser_backend import FuserBackendTarget

        return FuserBackendTarget(device)
    if name in NVFUSER_MODULES:
        for candidate in NVFUSER_MODULES if name == "nvfuser" else [name]:
            if module := import_target(candidate):
                return nvfuser.NvFuserTarget(module, device)
        raise MissingTargetError(f"target {name!r} is not installed: {nvfuser.HOW_TO_INSTALL}")
    if module := import_target(name):
        return _made_by(module, device) if hasattr(module, "make_target") else ModuleTarget(module, device)
    if name.endswith(".py") or "/" in name:
        raise MissingTargetError(
            f"target {name!r}: expected a module's name, got a path; give {Path(name).stem!r}, with its folder as "
            "the current one or on PYTHONPATH"
        )
    raise MissingTargetError(
        f"target {name!r} is not installed: expected fuser, fuser-backend, nvfuser, inductor, or the name of a "
        "module that offers FusionDefinition and DataType (install it, or put it in the current folder or on "
        "PYTHONPATH)"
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
