"""nvFuser: the module `nvfuser_direct`, or the older `nvfuser`."""

from types import ModuleType

from corpus.layouts import with_layout_ops
from fuser.ir import Program
from fuzz.errors import MissingTargetError
from fuzz.targets.module import ModuleTarget

MODULES = ("nvfuser_direct", "nvfuser")
HOW_TO_INSTALL = (
    "install the wheel that matches your torch and CUDA, such as nvfuser-cu130-torch210 "
    "(https://github.com/NVIDIA/Fuser#installation)"
)


class NvFuserTarget(ModuleTarget):
    def __init__(self, module: ModuleType, device: str) -> None:
        # A stand-in of the same name has no native extension, and may well run on the CPU.
        if device != "cuda" and any(hasattr(module, extension) for extension in ("_C_DIRECT", "_C")):
            raise MissingTargetError(f"target {module.__name__!r} runs only on a CUDA device, and the device is cpu")
        super().__init__(module, device)

    def spell(self, program: Program) -> Program:
        return with_layout_ops(program) if self.module.__name__ == "nvfuser_direct" else program
