"""Follows docs/tutorial.md block by block, as its reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8"), re.DOTALL)
PYTHON = shlex.quote(sys.executable)
INSTALLED = f'set -o pipefail; python() {{ {PYTHON} "$@"; }}; fusefuzz() {{ python -m fuzz "$@"; }}\n'


def run(command, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        ["bash", "-c", INSTALLED + command], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == command.endswith("# exits with 1\n"), f"{command}{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def without_numbers(text):
    """Which case a seed gives may change with the grammar."""
    return re.sub(r"\[.*?\]|\d+", "_", text)


def patch(path, diff):
    old, new = ("".join(re.findall(rf"(?m)^[{sign} ](.*\n)", diff)) for sign in "-+")
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def test_the_tutorial_finds_shrinks_files_and_fixes_a_bug(tmp_path):
    (_, install), *steps = BLOCKS
    assert "pip install ." in install  # needs a network, so the checkout stands in for it
    for language, text in steps:
        if language == "python":
            module = tmp_path / text.split()[1]
            module.write_text(text)
        elif language == "diff":
            patch(module, text)
        elif language == "sh":
            printed = run(text, tmp_path)
        else:
            assert without_numbers(text) in without_numbers(printed)
    [short] = re.findall(r"```python\n(.*?)```", (tmp_path / "issue.md").read_text(), re.DOTALL)
    (tmp_path / "short.py").write_text(short)
    assert "assert_close" in short and run("python short.py", tmp_path) == ""
    assert run("python repro.py", tmp_path) == "passed\n"
