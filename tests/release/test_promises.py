"""What the first release documented still works. The text files here were made from it, and are never to change."""

import inspect
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from corpus.entry import Entry
from corpus.store import find_entries, save_entry
from tests.campaign.conftest import fusefuzz, plant  # noqa: F401
from tests.campaign.helpers import FAULTY, SAMPLES, chain

NAMES, FLAGS, EXAMPLES = (
    Path(__file__).with_name(f"{name}.txt").read_text() for name in ("names", "flags", "examples")
)
EXAMPLES = dict(re.findall(r"^### (\S+)\n(.*?)(?=^###|\Z)", EXAMPLES, re.DOTALL | re.MULTILINE))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("line", NAMES.splitlines(), ids=lambda line: line.partition("(")[0])
def test_a_name_takes_the_same_arguments(line):
    name, bracket, parameters = line.partition("(")
    found = pkgutil.resolve_name(name)
    if not bracket:
        return
    then, now = (inspect.signature(each).parameters for each in (eval(f"lambda {parameters[:-1]}: 0"), found))
    for position, old in enumerate(then.values()):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            assert old.kind in {new.kind for new in now.values()}
            continue
        new = now[old.name]
        assert old.kind is old.KEYWORD_ONLY or (new.kind, list(now).index(new.name)) == (old.kind, position)
        assert old.default in (old.empty, new.default) or (old.default is ... and new.default is not new.empty)
    added = [
        new for new in now.values() if new.name not in then and new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
    ]
    assert all(new.default is not new.empty for new in added)


@pytest.mark.parametrize("line", FLAGS.splitlines(), ids=lambda line: line.split()[0])
def test_a_command_takes_the_same_flags(line, fusefuzz):  # noqa: F811
    command, *flags = line.split()
    for flag in flags:
        assert "No such option" not in fusefuzz(command, flag, "1", "--help").err
    assert "No such option" in fusefuzz(command, "--made-up", "1", "--help").err


def test_pytest_takes_the_same_flags(pytestconfig):
    assert pytestconfig.getoption("--fusefuzz-device") and pytestconfig.getoption("--fusefuzz-timeout")
    pytestconfig.getoption("--fusefuzz-target")  # raises if there is no such option


def test_the_examples_of_the_fuser_and_the_oracle_run():
    names = {}
    for page in ("README.md", "fuser.md"):
        exec(EXAMPLES[page], names)
    exec(EXAMPLES["oracle.md"], names | {"inputs": [names["rows"]]})


def test_the_example_of_an_nvfuser_script_runs(monkeypatch):
    before = set(sys.modules)
    try:
        exec(EXAMPLES["nvfuser-scripts.md"], {})
    finally:
        for name in set(sys.modules) - before:
            if name.startswith("nvfuser"):
                del sys.modules[name]


def test_the_examples_of_torch_compile_run():
    exec(EXAMPLES["torch-compile.md"], {})
    torch._dynamo.reset()
    assert find_entries(Path("my-regions"))


def test_the_example_property_holds():
    names = {}
    exec(EXAMPLES["grammar.md"].replace("max_examples=20", "max_examples=2, derandomize=True"), names)
    names["test_my_property"]()


def test_the_example_of_the_corpus_saves_an_entry(monkeypatch):
    monkeypatch.setattr("corpus.store.shipped_corpus", lambda: save_entry(Entry(chain("neg")), "shipped").parent)
    exec(EXAMPLES["corpus.md"], {})
    assert len(find_entries(Path("my-corpus"))) == 1


def test_the_example_of_minimizing_shrinks_a_case(plant):  # noqa: F811
    plant("abs:wrong")
    names = {"case": chain("neg", "abs", "exp")}
    exec(EXAMPLES["minimizing.md"].replace('"nvfuser"', f'"{FAULTY}", "cpu", 1'), names)
    assert [node.op for node in names["smallest"].program.nodes] == ["abs"]


@pytest.mark.parametrize(("target", "flags"), [("mine", "--ops pad,sum --min-ops 4"), ("tiny", "")])
def test_the_example_targets_have_their_bugs_found(target, flags, fusefuzz):  # noqa: F811
    Path(f"{target}.py").write_text(EXAMPLES[f"{target}.py"])
    flags += " --device cpu --workers 1 --seed 1 --max-ops 6 --max-elements 64 --cases 200 --max-findings 1"
    assert fusefuzz("run", "--target", target, *flags.split(), "--no-minimize", "--json").json["findings"]


def test_its_campaign_resumes_and_knows_its_findings_again(fusefuzz, plant):  # noqa: F811
    plant("pad:wrong,slice:internal")
    shutil.copytree(SAMPLES / "campaign-first-release", "night")
    assert fusefuzz("replay", "night", "--device", "cpu", "--workers", 1).status == 0
    resumed = fusefuzz("run", "--out", "night", "--cases", 8, "--device", "cpu", "--workers", 1, "--json").json
    assert resumed["total_cases"] == 20 and [each["new"] for each in resumed["findings"]] == [False, False]
    assert sum(each["hits"] for each in resumed["findings"]) > 9
    assert fusefuzz("report", "night").status == 0
