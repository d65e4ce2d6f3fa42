"""`install_as_nvfuser` and `python -m fuser`."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from fuser.__main__ import main
from fuser.compat import install_as_nvfuser
from tests.compiler.test_reports import NAMES

ROOT = Path(__file__).parents[2]

SCRIPT = """
import pickle, sys, types
import torch
import fuser, neighbour, nvfuser, nvfuser._C
from nvfuser_direct import DataType, FusionDefinition
from torch._C._nvfuser import Fusion

assert nvfuser is nvfuser._C is fuser and Fusion is fuser.Fusion
for name in fuser.__all__:
    if isinstance(getattr(fuser, name), types.ModuleType):
        assert __import__(f"nvfuser_direct.{name}", fromlist=["*"]) is getattr(fuser, name)
from nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
EXAMPLE

class Mine: ...
pickle.dumps(Mine())

with FusionDefinition() as fd:
    fd.add_output(fd.ops.neg(fd.define_tensor([-1], dtype=DataType.Float)))
print(__name__, sys.argv[1:], fd.execute([torch.ones(2)])[0].tolist())
fd.execute([])
"""


def run(*arguments):
    command = [sys.executable, "-m", "fuser", *map(str, arguments)]
    return subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, capture_output=True, text=True)


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "neighbour.py").touch()
    page = (ROOT / "docs" / "nvfuser-scripts.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "script.py").write_text(SCRIPT.replace("EXAMPLE", example))
    done = run(tmp_path / "script.py", "--help", "a b")
    assert done.stdout == "__main__ ['--help', 'a b'] [-1.0, -1.0]\n", done.stderr
    assert done.returncode == 1
    assert "FusionError: inputs: expected 1" in done.stderr
    assert "__main__.py" not in done.stderr


def test_a_module_runs_with_its_arguments_and_keeps_its_exit_status(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("import sys, nvfuser; print(__name__, nvfuser.__name__, sys.argv[1:]); exit(7)")
    monkeypatch.chdir(tmp_path)
    done = run("-m", "mine", "-q")
    assert (done.stdout, done.returncode) == ("__main__ fuser ['-q']\n", 7), done.stderr


def test_a_script_keeps_its_exit_status(tmp_path, monkeypatch):
    monkeypatch.setattr("fuser.__main__.install_as_nvfuser", lambda: None)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, getattr(sys, name).copy())
    script = tmp_path / "script.py"
    script.write_text("import sys; sys.exit(int(sys.argv[1]))")
    assert main([str(script), "0"]) == 0
    with pytest.raises(SystemExit, match="7"):
        main([str(script), "7"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "expected a script, got nothing"),
        (["--fast"], "expected a script, got --fast"),
        (["-m"], "-m: expected a module that can be imported, got nothing"),
        (["-m", "absent"], "-m: expected a module that can be imported, got absent"),
        (["absent.py"], "cannot read absent.py: No such file"),
        (["."], "cannot read .: Is a directory"),
        (["report.txt"], "report.txt is not a Python script"),
        (["binary"], "binary is not a Python script"),
    ],
)
def test_bad_usage(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("report.txt").write_text("It fails for me, see below")
    Path("binary").write_bytes(b"\0\xff")
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_importing_the_fuser_shadows_nothing():
    spec = importlib.util.find_spec("nvfuser")
    assert spec is None or spec.name == "nvfuser"


def test_a_real_nvfuser_in_use_is_not_replaced(monkeypatch):
    real = ModuleType("nvfuser_direct")
    monkeypatch.setitem(sys.modules, "nvfuser_direct", real)
    with pytest.raises(RuntimeError, match="before the first `import nvfuser_direct`"):
        install_as_nvfuser()
    assert sys.modules["nvfuser_direct"] is real


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_the_reports_scripts_run_unchanged(reports, name, tmp_path):
    text = (reports / f"{name}.txt").read_text(encoding="utf-8")
    start, last = text.index("import torch\nfrom nvfuser"), "\nfd.execute(inputs)"
    (tmp_path / "script.py").write_text(text[start : text.index(last, start) + len(last)], encoding="utf-8")
    done = run(tmp_path / "script.py")
    if name == "cross-entropy-gather":  # it draws 18 indices below 10 for an axis of 4
        assert done.returncode == 1 and "BadIndexError" in done.stderr, done.stderr
    else:
        assert done.returncode == 0, done.stderr
