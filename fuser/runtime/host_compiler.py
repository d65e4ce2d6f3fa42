"""Builds shared libraries with the host's C++ compiler, for the emulator."""

import _ctypes
import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from fuser.codegen.kernel import HEADERS, INCLUDE, header_text
from fuser.errors import InternalError, ToolchainError
from fuser.runtime.disk_cache import cached

_LIBRARY_NUMBERS = count()
_INSTALL = (
    "CPU tensors run on the emulator, which needs g++ 11 or later, or clang++. Install one (`apt install g++`, "
    "`dnf install gcc-c++`), or set CXX to the compiler to use."
)


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return command
    raise ToolchainError(
        f"{f'CXX names {chosen[0]}, which is missing' if chosen else 'No C++ compiler found'}. {_INSTALL}"
    )


def first_error(log: str) -> str:
    """A compiler's first complaint, which names the failure, and then its whole log."""
    found = re.search(r"error[^:\n]*: (.*)", log)
    return f"{found[1]}\n{log}" if found else log


def _compile(command: list[str], source: str, generated: bool) -> bytes:
    with tempfile.TemporaryDirectory(prefix="fuser-") as folder:
        path = Path(folder) / "module.so"
        done = subprocess.run(
            [*command, f"-I{INCLUDE}", "-x", "c++", "-", "-o", str(path), *([] if generated else ["-lm"])],
            input=source,
            capture_output=True,
            text=True,
            env={**os.environ, "LC_ALL": "C"},
            check=False,
        )
        if done.returncode and generated and "<stdin>" in done.stderr:
            raise InternalError(f"the host compiler refused a kernel: {first_error(done.stderr)}", "compile")
        if done.returncode:
            raise ToolchainError(f"{command[0]} failed with status {done.returncode}. {_INSTALL}\n{done.stderr}")
        return path.read_bytes()


def build_library(source: str, flags: Sequence[str], generated: bool) -> ctypes.CDLL:
    """Compiles and loads `source`. An error in `generated` code is the fuser's fault; any other, the toolchain's."""
    command = [*_compiler(), "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", *flags]
    # A cache in a shared home folder may serve several kinds of machine.
    host = (platform.machine(), *platform.libc_ver(), str(os.stat(shutil.which(command[0]) or "").st_mtime))
    inputs = (*host, *command, source, *map(header_text, (*HEADERS, "emulated.h")))
    built = cached(inputs, lambda: _compile(command, source, generated))
    with tempfile.TemporaryDirectory(prefix="fuser-") as folder:
        # The loader knows libraries by path, so no path may come twice.
        path = Path(folder) / f"module{next(_LIBRARY_NUMBERS)}.so"
        path.write_bytes(built)
        try:
            # Kernels find the emulator's functions, and through it the math library, in the global scope.
            library = ctypes.CDLL(str(path), mode=ctypes.RTLD_LOCAL if generated else ctypes.RTLD_GLOBAL)
        except OSError as error:
            if "undefined symbol" in str(error):
                raise InternalError(f"a kernel failed to link: {error}", "compile") from None
            raise ToolchainError(
                f"Cannot load compiled code ({error}). Set TMPDIR to a folder that allows it."
            ) from None
    if generated:
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library
