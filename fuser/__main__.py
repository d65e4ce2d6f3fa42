"""`python -m fuser SCRIPT [ARGS]`: runs an unchanged nvFuser script on the fuser."""

import os
import sys
import traceback
from pathlib import Path
from types import CodeType, ModuleType

import torch

from fuser import synchronize
from fuser.compat import install_as_nvfuser

_USAGE = """\
usage: python -m fuser SCRIPT [ARGS...]

Runs a Python script, with ARGS as its arguments, so that `import nvfuser` and `import nvfuser_direct` give the fuser.
Exits with the script's own status; with 1 if it raises; with 2 if it cannot be read or is not Python."""


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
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
    return _run(code, arguments)


def _refuse(message: str) -> int:
    print(f"python -m fuser: {message}", file=sys.stderr)
    return 2


def _run(code: CodeType, arguments: list[str]) -> int:
    """As `python SCRIPT` would. Unlike with runpy, the script is still `__main__` for its threads and exit handlers."""
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = code.co_filename
    sys.argv = arguments
    sys.path.insert(0, str(Path(code.co_filename).resolve().parent))
    try:
        try:
            exec(code, vars(script))
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise
        synchronize()  # a GPU reports a bad index only after the call that met it
    except Exception as error:
        if "CUDA" in str(error) or "NVIDIA" in str(error):
            _explain_missing_gpu(error)
        frames = error.__traceback__ and error.__traceback__.tb_next  # from the script's own on
        traceback.print_exception(error.with_traceback(frames))
        return 1
    return 0


def _explain_missing_gpu(error: Exception) -> None:
    if not torch.cuda.is_available():
        error.add_note("torch sees no GPU here. With CPU tensors, the fuser runs the same kernels on its emulator.")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
