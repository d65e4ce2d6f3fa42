"""Makes Inductor's C++ builds cheaper, and leaves the kernels' source and machine code as they are.

All of it hooks into private parts of torch. Where a version lacks one, its builds are slower and no less right.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch._inductor import codecache, cpp_builder, cpu_vec_isa

_PREFIX = "torch/csrc/inductor/cpp_prefix.h"
# The binding code after each kernel includes Python.h. The macro keeps it from libstdc++'s <math.h>, whose overloads
# in the global namespace the kernel must not see.
_PREFIX_AND_PYTHON = f"""\
#include <{_PREFIX}>
#define PY_SSIZE_T_CLEAN
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <Python.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
"""
_KEEP, _END_KEEP = "-Wl,--push-state,--no-as-needed", "-Wl,--pop-state"  # or an empty library would be dropped

_own_prefix_header = getattr(codecache, "_get_cpp_prefix_header", None)
_own_command_line = cpp_builder.CppBuilder.get_command_line


def speed_up_builds(device: str, shared_folder: Path) -> None:
    """`shared_folder` outlives workers. On the CPU, raises what Inductor does if there is no compiler."""
    # By default these follow the temporary folder, which is new for each worker.
    headers = shared_folder / "precompiled_headers"
    codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = str(headers), str(headers / "locks")
    # Torch's own headers give hundreds of warnings a kernel, which cost time and bury an error.
    flags = ["w", "g0", *["fuse-ld=gold"] * bool(shutil.which("ld.gold"))]
    cpp_builder._get_warning_all_cflag = lambda warning_all=True: list(flags)
    if device != "cpu":  # few of its kernels are C++
        return
    if cpp_builder.is_clang():
        flags.append("fpch-instantiate-templates")  # once, and not again for each kernel, as GCC must
    cpu_vec_isa.pick_vec_isa()  # now, for if a hook broke its probes, vector code would quietly go untested
    with suppress(OSError, subprocess.CalledProcessError):
        _precompile_python_header(shared_folder / "fusefuzz" / "prefix.h")
        _link_against_stand_in(shared_folder / "fusefuzz" / "libtorch_cpu.so")


def _precompile_python_header(header: Path) -> None:
    def prefix_header(device: str) -> str | None:
        own = _own_prefix_header(device) if _own_prefix_header else None
        return str(header) if own == _PREFIX and header.exists() else own

    with _replacing(header) as new:
        new.write_text(_PREFIX_AND_PYTHON)
        os.utime(new, (1, 1))  # Clang refuses a precompiled header once the time of a source has changed
    codecache._get_cpp_prefix_header = prefix_header


def _link_against_stand_in(stand_in: Path) -> None:
    """The linker would read all of torch's symbols for each kernel. The loader needs only the library's name."""

    def command_line(self: cpp_builder.CppBuilder) -> str:
        line = _own_command_line(self)
        if not stand_in.exists():  # a cleaner of temporary files took it
            return line
        return line.replace(" -ltorch_cpu ", f" {_KEEP} {shlex.quote(str(stand_in))} {_END_KEEP} ")

    with _replacing(stand_in) as empty:
        command = [cpp_builder.get_cpp_compiler(), "-shared", "-x", "c++", os.devnull, "-o", str(empty)]
        # A linker that lacks these flags fails here, and not on a kernel.
        subprocess.run([*command, f"-Wl,-soname,{stand_in.name}", _KEEP, _END_KEEP], check=True, capture_output=True)
    cpp_builder.CppBuilder.get_command_line = command_line  # type: ignore[method-assign]


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` in one step, as other workers may be reading that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        new = Path(scratch, path.name)
        yield new
        new.replace(path)
