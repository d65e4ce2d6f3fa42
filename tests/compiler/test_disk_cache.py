"""Compiled kernels outlive their process, within a bound, whatever happens to the files."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fuser.errors import ToolchainError
from fuser.runtime.disk_cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FUSER_CACHE_SIZE", raising=False)
    return tmp_path / "cache"


def test_a_second_process_runs_no_compiler(tmp_path):
    code = """
import subprocess, sys, torch
from tests.compiler.helpers import define
if sys.argv[1:]:
    subprocess.run = None
x = torch.ones(3)
print(define(lambda ops, x: ops.mul(x, 1234.5), x).execute([x])[0].tolist())
"""
    for arguments in ([], ["again"]):
        done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False)
        assert done.stdout.strip() == "[1234.5, 1234.5, 1234.5]", done.stderr


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:40] + b"x" + data[41:]]
)
def test_a_damaged_file_is_built_again(folder, damage):
    cached(["key"], lambda: b"a" * 100)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached(["key"], lambda: b"rebuilt") == b"rebuilt" == cached(["key"], lambda: b"never")


def test_a_file_under_another_name_is_not_believed(folder):
    cached(["one"], lambda: b"1")
    (first,) = folder.iterdir()
    cached(["two"], lambda: b"2")
    first.replace(next(path for path in folder.iterdir() if path != first))
    assert cached(["two"], lambda: b"2") == b"2"


def test_it_stays_bounded_and_keeps_what_is_in_use(folder, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_SIZE", "16K")
    cached(["favourite"], lambda: b"kept")
    (folder / "notes.txt").write_text("someone else's")
    for number in range(60):
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert cached(["favourite"], lambda: b"lost") == b"kept"
        cached([str(number)], lambda: bytes(1000))
        assert sum(path.stat().st_size for path in folder.glob("*.bin")) <= 16 * 1024
    assert (folder / "notes.txt").exists()


def test_writers_and_trimmers_at_once(folder, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_SIZE", "8K")
    keys = [number % 17 for number in range(400)]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda key: cached([str(key)], lambda: bytes([key]) * 900), keys)
        assert list(found) == [bytes([key]) * 900 for key in keys]


def test_without_a_usable_folder_it_only_builds(folder, monkeypatch):
    folder.write_text("a file in the way")
    assert cached(["key"], lambda: b"built") == b"built"
    folder.unlink()
    monkeypatch.setenv("FUSER_CACHE_SIZE", "0")
    assert cached(["key"], lambda: b"built") == b"built" and not folder.exists()


def test_a_bad_size_is_named(folder, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_SIZE", "plenty")
    with pytest.raises(ToolchainError, match=r"FUSER_CACHE_SIZE: expected a size .* got 'plenty'"):
        cached(["key"], lambda: b"")
