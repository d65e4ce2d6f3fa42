"""`python -m fuser SCRIPT [ARGS]`: runs an unchanged nvFuser script, or with -m a module, on the fuser."""

import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType

import torch

from fuser import _startup, synchronize
from fuser.compat import install_as_nvfuser

_USAGE = """\
usage: python -m fuser SCRIPT [ARGS...]
       python -m fuser -m MODULE [ARGS...]

Runs a Python script, or a module such as pytest, so that `import nvfuser` and `import nvfuser_direct` give the fuser.
Exits with the script's own status; with 1 if it raises; with 2 if it cannot be read or is not Python;
with 130 on Ctrl-C."""


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    if arguments[:1] == ["-m"]:
        return _run_module(arguments[1:])
    if not arguments or arguments[0].startswith("-"):
        return _refuse(f"expected a script, got {arguments[0] if arguments else 'nothing'}\n{_USAGE}")
    path = arguments[0]
    try:
        code = compile(Path(path).read_bytes(), os.path.abspath(path), "exec", dont_inherit=True)
    except OSError as error:
        return _refuse(f"cannot read {path}: {error.strerror}")
    except (SyntaxError, ValueError) as error:
        return _refuse(
            f"{path} is not a Python script: {error}\n"
            "If it is a bug report with a script inside, `fusefuzz replay` runs it, and `fusefuzz show --as script` "
            "prints the script."
        )
    install_as_nvfuser()
    return _run(partial(_as_main, code), arguments)


def _refuse(message: str) -> int:
    print(f"python -m fuser: {message}", file=sys.stderr)
    return 2


def _run_module(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    if not all(part.isidentifier() for part in name.split(".")) or find_spec(name.partition(".")[0]) is None:
        return _refuse(f"-m: expected a module that can be imported, got {name or 'nothing'}")
    install_as_nvfuser()
    return _run(partial(runpy.run_module, name, run_name="__main__", alter_sys=True), arguments)


def _as_main(code: CodeType) -> None:
    """As `python SCRIPT` would. Unlike with runpy, the script is still `__main__` for its threads and exit handlers."""
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = code.co_filename
    sys.path.insert(0, str(Path(code.co_filename).resolve().parent))
    exec(code, vars(script))


def _run(start: Callable[[], object], arguments: list[str]) -> int:
    sys.argv = arguments
    try:
        try:
            _startup.finish()
            start()
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        synchronize()  # a GPU reports a bad index only after the call that met it
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if ("CUDA" in str(error) or "NVIDIA" in str(error)) and not torch.cuda.is_available():
            error.add_note("torch sees no GPU here. With CPU tensors, the fuser runs the same kernels on its emulator.")
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():  # from the script's own on
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
