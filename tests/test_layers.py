"""Imports run one way: fuzz -> corpus -> oracles -> fuser, and between the parts of any folder."""

import ast
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["fuser", "oracles", "corpus", "fuzz"]
# What must serve any language.
BLIND = ["fuzz/campaign", "fuzz/minimize", "fuzz/report", "fuzz/workers", "fuzz/replay.py", "fuzz/sources.py"]
BLIND += ["corpus/store.py", "corpus/encoding.py", "corpus/entry.py"]
BLIND += [f"fuzz/languages/{name}.py" for name in ("base", "drawing", "edits", "outline")]
FUSIONS = ["fuser/ir", "corpus/case.py", "corpus/fusion", "corpus/export", "fuzz/languages/fusion", "fuzz/grammar.py"]


def files_of(*places):
    found = (path for place in places for path in (ROOT / place, *(ROOT / place).rglob("*.py")))
    return {path.relative_to(ROOT) for path in found if not path.is_dir()}


@cache
def nodes(path):
    return list(ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))))


def file_of(module):
    path = Path(*module.split("."))
    return next((each for each in (path / "__init__.py", path.with_suffix(".py")) if (ROOT / each).is_file()), None)


def imported(path):
    """The project's files that this one imports, inside functions and under TYPE_CHECKING too."""
    found = set()
    for node in nodes(path):
        if isinstance(node, ast.Import):
            found.update(file_of(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path}: expected absolute imports"
            found.update(file_of(f"{node.module}.{alias.name}") or file_of(node.module) for alias in node.names)
    return found - {None, path}


def test_only_validate_imports_from_above():
    upward = {
        (path.as_posix(), other.parts[0])
        for level, layer in enumerate(LAYERS)
        for path in files_of(layer)
        for other in imported(path)
        if other.parts[0] in [*LAYERS[level + 1 :], "tests"]
    }
    assert upward == {("fuser/frontend/definition.py", "oracles")}


@pytest.mark.parametrize("layer", LAYERS)
def test_no_parts_of_a_folder_import_each_other(layer):
    """A folder's parts are its modules, `__init__.py` included, and its subfolders."""
    needs = defaultdict(set)
    for path in files_of(layer):
        for other in imported(path):
            depth = next(depth for depth, part in enumerate(path.parts, 1) if part != other.parts[depth - 1])
            if depth > 1:
                needs["/".join(path.parts[:depth])].add("/".join(other.parts[:depth]))
    assert needs
    TopologicalSorter(needs).prepare()  # raises CycleError, which lists the cycle


@pytest.mark.parametrize("path", sorted(files_of(*BLIND)), ids=str)
def test_nothing_outside_a_language_looks_inside_its_cases(path):
    assert imported(path) & files_of(*FUSIONS) == set()
    assert "program" not in {node.attr for node in nodes(path) if isinstance(node, ast.Attribute)}


def test_importing_the_fuser_loads_nothing_optional():
    code = "import sys, fuser; print({'cupy', 'hypothesis', 'oracles'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "set()"
