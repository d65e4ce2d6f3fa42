"""Users' own targets, as docs/targets.md shows them."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from fuzz.errors import MissingTargetError
from fuzz.targets import load_target
from tests.campaign.conftest import fusefuzz  # noqa: F401

PAGE = (Path(__file__).parents[2] / "docs" / "targets.md").read_text(encoding="utf-8")
EXAMPLES = {name: text for text, name in re.findall(r"```python\n(# (\w+)\.py.*?)```", PAGE, re.DOTALL)}


@pytest.fixture
def first_finding(fusefuzz, tmp_path, monkeypatch):  # noqa: F811
    def run(name, *narrowed):
        monkeypatch.chdir(tmp_path)
        (tmp_path / f"{name}.py").write_text(EXAMPLES[name])
        common = ["--device", "cpu", "--workers", 1, "--seed", 1, "--max-elements", 64, "--cases", 200]
        return fusefuzz("run", "--target", name, "--max-findings", 1, *common, *narrowed, "--json").json["findings"][0]

    return run


def test_a_module_with_nvfusers_api_has_its_bug_found(first_finding):
    finding = first_finding("mine", "--ops", "pad,sum,neg", "--min-ops", 5, "--max-ops", 5)
    assert "padded axis" in finding["message"] and finding["ops"] == 2


def test_a_target_with_another_api_has_its_bug_found(first_finding):
    finding = first_finding("tiny", "--max-ops", 6)
    assert (finding["signature"], finding["ops"]) == ("wrong-result: values (fmod)", 1)


@pytest.mark.parametrize(
    ("make_target", "message"),
    [(lambda device: None, "expected a fuzz.targets.Target, got None"), (lambda: None, "raised TypeError")],
)
def test_a_broken_make_target_is_named(monkeypatch, make_target, message):
    module = ModuleType("broken")
    module.make_target = make_target
    monkeypatch.setitem(sys.modules, "broken", module)
    with pytest.raises(MissingTargetError, match=message):
        load_target("broken", "cpu")
