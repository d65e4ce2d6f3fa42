"""Every change that is made to Inductor other than by its settings. docs/targets.md has what they save."""

import os
import shlex
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

from torch._inductor import codecache, cpp_builder

_KEEP, _END_KEEP = "-Wl,--push-state,--no-as-needed", "-Wl,--pop-state"  # or an empty library would be dropped


def share_headers(shared_folder: Path) -> None:
    """Precompiled headers follow the temporary folder, which is new for each worker."""
    headers = shared_folder / "precompiled_headers"
    codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = str(headers), str(headers / "locks")


def silence_warnings() -> None:
    """Torch's own headers give so many for each kernel that they bury an error."""
    cpp_builder._get_warning_all_cflag = lambda warning_all=True: ["w"]


def make_stand_in(folder: Path) -> Path | None:
    """An empty library with the name of torch's; None if the linker lacks a flag that this needs."""
    stand_in = folder / "libtorch_cpu.so"
    command = [cpp_builder.get_cpp_compiler(), "-shared", "-x", "c++", os.devnull, "-o", str(stand_in)]
    linked = subprocess.run([*command, f"-Wl,-soname,{stand_in.name}", _KEEP, _END_KEEP], capture_output=True)
    return stand_in if linked.returncode == 0 else None


def linking_against(stand_in: Path) -> AbstractContextManager[object]:
    """The linker would read all of torch's symbols for each kernel. The loader needs only the library's name."""
    run, flags = cpp_builder.run_compile_cmd, f" {_KEEP} {shlex.quote(str(stand_in))} {_END_KEEP} "
    return patch.object(
        cpp_builder, "run_compile_cmd", lambda line, cwd: run(line.replace(" -ltorch_cpu ", flags), cwd)
    )
