"""The compilers that cases run on. To add one, subclass Target and give it a name in `load_target`."""

from pathlib import Path

from corpus.spelling import NVFUSER_MODULES
from fuzz.errors import MissingTargetError
from fuzz.targets import nvfuser
from fuzz.targets.base import Prepared, Skip, Target
from fuzz.targets.builtin import FuserTarget
from fuzz.targets.module import ModuleTarget, import_target

__all__ = ["Prepared", "Skip", "Target", "load_target"]


def load_target(name: str, device: str) -> Target:
    """`device` is "cpu" or "cuda". Raises UnavailableError, which says what to install."""
    if name == "fuser":
        return FuserTarget(device)
    if name == "inductor":
        raise MissingTargetError(
            "target 'inductor' is not offered in this release: use fuser, nvfuser, or a module that offers "
            "FusionDefinition and DataType"
        )
    if name in NVFUSER_MODULES:
        for candidate in NVFUSER_MODULES if name == "nvfuser" else [name]:
            if module := import_target(candidate):
                return nvfuser.NvFuserTarget(module, device)
        raise MissingTargetError(f"target {name!r} is not installed: {nvfuser.HOW_TO_INSTALL}")
    if module := import_target(name):
        return ModuleTarget(module, device)
    if name.endswith(".py") or "/" in name:
        raise MissingTargetError(
            f"target {name!r}: expected a module's name, got a path; give {Path(name).stem!r}, with its folder as "
            "the current one or on PYTHONPATH"
        )
    raise MissingTargetError(
        f"target {name!r} is not installed: expected fuser, nvfuser, or the name of a module that offers "
        "FusionDefinition and DataType (install it, or put it in the current folder or on PYTHONPATH)"
    )
