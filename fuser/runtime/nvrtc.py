"""Compiles CUDA C++ to machine code through CuPy's binding of NVRTC. This needs no GPU."""

import logging
import struct
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from fuser.codegen.kernel import HEADERS, header_text
from fuser.errors import InternalError, ToolchainError
from fuser.runtime.disk_cache import cached, own_source
from fuser.runtime.host_compiler import first_error

_EXECUTABLE = 4  # among the flags of an ELF section
_LOAD_GLOBAL, _SIXTEEN_BYTES = 0x181, 6  # LDG's opcode, and a value of its width
_WIDE_PRODUCT_BY_CONSTANT = 0x825
_LOG = logging.getLogger("fuser")
_WHOLE_ADDRESSES = "-DFUSER_WHOLE_ADDRESSES"  # for device.cuh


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
    inputs = ("nvrtc", _release(nvrtc), own_source(), *flags, source, *map(header_text, HEADERS))

    def build() -> bytes:
        if not native:  # the driver assembles it, out of sight
            return _compile(nvrtc, source, [*flags, _WHOLE_ADDRESSES], nvrtc.getPTX)
        repairs = {_WHOLE_ADDRESSES: may_have_wrapped_offset}
        if architecture == 90:
            repairs["--ptxas-options=-O0"] = _may_be_misoptimized
        used = flags
        code = _compile(nvrtc, source, used, nvrtc.getCUBIN)
        for flag, is_needed in repairs.items():
            if is_needed(code):
                _LOG.info("compiling again with %s, as the machine code may hold a fault of the assembler", flag)
                used = [*used, flag]
                code = _compile(nvrtc, source, used, nvrtc.getCUBIN)
        return code

    return cached(inputs, build)


def _may_be_misoptimized(cubin: bytes) -> bool:
    return has_miscompiled_clamp(cubin) or may_have_negated_shift(cubin)


def has_miscompiled_clamp(cubin: bytes) -> bool:
    """CUDA 13.0 gets `max(min(x, n), 0) == n` wrong on sm_90, for 32-bit integers, unless it does not optimize at all.

    It makes one instruction of the two steps, VIMNMX.RELU, and takes the comparison from a predicate that this sets
    to something else. The pattern can come from any select, so it is sought in the machine code.
    """
    low, high = _halves(cubin)
    is_clamp = (low & 0x1FF == 0x48) & (high & 0x1100 == 0x1100)
    return bool((is_clamp & (high >> 17 & 0x3F != 0x3F)).any())  # all ones would name no predicate


def may_have_negated_shift(cubin: bytes) -> bool:
    """On sm_90, CUDA 13.0 may turn a 64-bit `x << 31` into a product with -2^31, unless it does not optimize at all.

    A sound product with 2^31 or -2^31 may use the same instruction, IMAD.WIDE with that constant.
    """
    low, _ = _halves(cubin)
    return bool(((low & 0xFFF == _WIDE_PRODUCT_BY_CONSTANT) & (low >> 32 == 2**31)).any())


def may_have_wrapped_offset(cubin: bytes) -> bool:
    """Where only a vector's later lanes are used, CUDA 13 loads just those, and adds their place to the load's offset.

    That has 24 bits with a sign, so from just under 2^23 it wraps round, and the load lands 16 MiB too early. A sound
    load of less than 16 bytes may have such an offset too.
    """
    low, high = _halves(cubin)
    opcode, width, offset = low & 0x1FF, high >> 9 & 7, low >> 40
    is_narrow_load = (opcode == _LOAD_GLOBAL) & (width < _SIXTEEN_BYTES)
    return bool((is_narrow_load & (offset // 16 == 2**23 // 16)).any())  # within 16 of its least


def _halves(cubin: bytes) -> Any:
    """The low and the high 64 bits of each instruction."""
    return np.frombuffer(_instructions(cubin), "<u8").reshape(-1, 2).T


def _instructions(cubin: bytes) -> bytes:
    """Its executable sections. The tables of an ELF file can look like any instruction."""
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + size * number) for number in range(count))
    return b"".join(cubin[start : start + length] for flags, start, length in sections if flags & _EXECUTABLE)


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
