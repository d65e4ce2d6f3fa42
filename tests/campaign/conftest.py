import json
import os
from dataclasses import dataclass

import pytest

from fuzz.cli import main
from tests.campaign.helpers import FAULTY, SMALL

collect_ignore = ["samples"]  # the plugin would take them for tests


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def fusefuzz(capsys):
    """Runs the command in this process, whose fork server all tests share."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main(list(map(str, arguments)))
        return Finished(exit_.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "it's a campaign"


@pytest.fixture
def run(fusefuzz, out):
    """A small seeded campaign on the made-up target. Later arguments override earlier ones."""
    usual = ["--target", FAULTY, "--seed", 1, "--workers", 2, "--out", out, *SMALL]
    # The last two name ops, and --ops adds to those before it.
    return lambda *arguments: fusefuzz("run", *(usual[:-2] if "--ops" in arguments else usual), *arguments)


@pytest.fixture
def plant(monkeypatch):
    """Sets the faults of the made-up target, for workers that start from now on."""
    return lambda faults: monkeypatch.setenv("FAULTS", faults)


@pytest.fixture
def call_log(tmp_path, monkeypatch):
    """Reads the made-up target's calls so far, as (process id, temporary folder, digest)."""
    path = tmp_path / "calls.log"
    path.touch()
    monkeypatch.setenv("FAULT_LOG", os.fspath(path))
    return lambda: [line.split() for line in path.read_text().splitlines()]
