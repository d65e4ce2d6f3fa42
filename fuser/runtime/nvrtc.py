"""Compiles CUDA C++ to machine code through CuPy's binding of NVRTC. This needs no GPU."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

from fuser.codegen.kernel import HEADERS, header_text
from fuser.errors import InternalError, ToolchainError
from fuser.runtime.disk_cache import cached
from fuser.runtime.host_compiler import first_error


def _cuda_major() -> str:
    return (torch.version.cuda or "13").split(".")[0]


def _imported(module: str, name: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ToolchainError(
            f"CUDA tensors need {name}, which failed to import ({error}). Install it with `pip install {package}`, "
            f"or install fusefuzz with its extra `cuda{_cuda_major()}`."
        ) from None


def import_cupy() -> Any:
    return _imported("cupy", "CuPy", f"cupy-cuda{_cuda_major()}x")


def import_driver() -> Any:
    """torch's own CUDA builds bring it along."""
    return _imported("cuda.bindings.driver", "cuda-bindings", f"cuda-bindings~={_cuda_major()}.0")


def compile_cubin(source: str, architecture: int) -> bytes:
    """`architecture` is the compute capability without its dot: 90 for an H100.

    For one that NVRTC does not know, this is the PTX of the nearest one below, which the driver compiles as it loads.
    """
    nvrtc = import_cupy().cuda.nvrtc
    try:
        supported = nvrtc.getSupportedArchs()
    except (OSError, RuntimeError) as error:
        package = "nvidia-cuda-nvrtc" + "-cu12" * (_cuda_major() == "12")
        raise ToolchainError(f"CuPy cannot load NVRTC ({error}). Install it: `pip install {package}`.") from None
    if architecture < min(supported):
        raise ToolchainError(
            f"This NVRTC compiles for sm_{min(supported)} and later, and the GPU is sm_{architecture}. "
            "Install torch and CuPy for an earlier CUDA version."
        )
    known = max(each for each in supported if each <= architecture)
    native = known == architecture
    flags = ["--std=c++17", f"--gpu-architecture={'sm' if native else 'compute'}_{known}", "-w"]
    if nvrtc.getVersion() >= (12, 4):
        flags.append("--minimal")  # skips declaring textures and the device runtime
    inputs = ("nvrtc", _release(nvrtc), *flags, source, *map(header_text, HEADERS))
    return cached(inputs, lambda: _compile(nvrtc, source, flags, nvrtc.getCUBIN if native else nvrtc.getPTX))


@cache
def _release(nvrtc: Any) -> str:
    """NVRTC's own call gives no patch version, but the comment that opens any PTX does, and the build's number."""
    return _compile(nvrtc, "", [], nvrtc.getPTX).decode()


def _compile(nvrtc: Any, source: str, flags: list[str], result: Callable[[int], bytes]) -> bytes:
    headers = [header_text(name).encode() for name in HEADERS]
    program = nvrtc.createProgram(source, "fusion.cu", headers, [name.encode() for name in HEADERS])
    try:
        nvrtc.compileProgram(program, flags)
        return bytes(result(program)) + b"\0"  # CuPy drops the last byte, as if it ended a string
    except nvrtc.NVRTCError:
        raise InternalError(f"NVRTC refused a kernel: {first_error(nvrtc.getProgramLog(program))}", "compile") from None
    finally:
        nvrtc.destroyProgram(program)
