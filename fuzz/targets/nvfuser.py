"""nvFuser: the module `nvfuser_direct`, or the older `nvfuser`."""

from dataclasses import replace
from itertools import count
from types import ModuleType

from fuser.ir import Node, Output, Program, Value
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
        """The direct bindings lay an output out by an op, not by an argument of `add_output`."""
        if self.module.__name__ != "nvfuser_direct":
            return program
        defined = [spec.value for spec in program.inputs] + [value for node in program.nodes for value in node.results]
        fresh = map(Value, count(max((value.id for value in defined), default=0) + 1))
        nodes, outputs = list(program.nodes), []
        for output in program.outputs:
            value = output.value
            if output.stride_order is not None:
                value = next(fresh)
                nodes.append(Node("stride_order", (output.value, output.stride_order), (value,)))
            outputs.append(Output(value, alias=output.alias))
        return replace(program, nodes=tuple(nodes), outputs=tuple(outputs))
