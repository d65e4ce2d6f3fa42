"""Makes nvFuser's import names give the fuser, in one process."""

import sys
from types import ModuleType

_PACKAGES = ("nvfuser", "nvfuser_direct")
# nvFuser's extension modules, from which older scripts import the same names as from the packages.
_EXTENSIONS = ("nvfuser._C", "nvfuser_direct._C_DIRECT", "torch._C._nvfuser")


def install_as_nvfuser() -> None:
    """Makes `import nvfuser` and `import nvfuser_direct` give the fuser, in this process only.

    Nothing is written to disk. Raises RuntimeError if the real nvFuser has been imported already.
    """
    fuser = sys.modules["fuser"]
    for package in _PACKAGES:
        if (loaded := sys.modules.get(package)) not in (None, fuser):
            raise RuntimeError(
                f"install_as_nvfuser: expected a call before the first `import {package}`, got one after {loaded!r} "
                "was imported; the two libraries' objects do not mix"
            )
    submodules = {name: module for name in fuser.__all__ if isinstance(module := getattr(fuser, name), ModuleType)}
    for package in _PACKAGES:
        sys.modules[package] = fuser
        sys.modules.update({f"{package}.{name}": module for name, module in submodules.items()})
    for extension in _EXTENSIONS:
        parent, _, name = extension.rpartition(".")
        sys.modules[extension] = fuser
        setattr(sys.modules[parent], name, fuser)
