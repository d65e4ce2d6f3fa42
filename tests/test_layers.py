"""Imports run one way: fuzz -> corpus -> oracles -> fuser."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = ["fuser", "oracles", "corpus", "fuzz"]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def test_only_validate_imports_from_above():
    upward = {
        (path.relative_to(ROOT).as_posix(), package)
        for level, layer in enumerate(LAYERS)
        for path in (ROOT / layer).rglob("*.py")
        for package in imported_packages(path)
        if package in [*LAYERS[level + 1 :], "tests"]
    }
    assert upward == {("fuser/frontend/definition.py", "oracles")}


def test_importing_the_fuser_loads_nothing_optional():
    code = "import sys, fuser; print({'cupy', 'hypothesis', 'oracles'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "set()"
