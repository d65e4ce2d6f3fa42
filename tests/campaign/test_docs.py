import re

from corpus.encoding import decode_entry
from corpus.store import find_entries
from fuzz.targets import load_target
from fuzz.workers.runner import run_case
from tests.campaign.helpers import ROOT


def example(page, language="python"):
    [text] = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    return text


def test_the_example_entry_passes():
    assert run_case(load_target("fuser", "cpu"), decode_entry(example("corpus.md", "json").encode()).case).passed


def test_the_example_property_holds():
    names = {}
    exec(example("grammar.md").replace("max_examples=20", "max_examples=5, derandomize=True"), names)
    names["test_my_property"]()


def test_the_corpus_example_saves_an_entry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example("corpus.md"), {})
    assert len(find_entries(tmp_path / "my-corpus")) == 1
