"""Torch entries: they come back as they went in, and nothing in one becomes code."""

import json
import subprocess
import sys
from random import Random

import pytest
import torch

from corpus.encoding import checked, decode_entry, encode_entry
from corpus.entry import Entry, EntryError
from corpus.pytorch.case import Node
from corpus.pytorch.source import as_function
from fuzz.languages.pytorch.grammar import generate
from tests.campaign.helpers import chain
from tests.pytorch.helpers import X, Y, case_of, doubled


def again(case):
    return checked(decode_entry(encode_entry(Entry(case)))).case


def test_drawn_cases_come_back():
    for seed in range(100):
        assert repr(again(case := generate(Random(seed)))) == repr(case)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.cfloat])
@pytest.mark.parametrize("rows", [0, 2])
def test_listed_values_come_back(dtype, rows):
    values = torch.tensor([[0.1, -0.0, torch.inf], [3, 2, 1]]) if dtype.is_floating_point else torch.eye(2, 3)
    case = case_of([], [X], values.to(dtype)[:rows].t())
    assert again(case) == case


def test_only_a_torch_entry_needs_the_new_version():
    assert [json.loads(encode_entry(Entry(case)))["version"] for case in (chain("neg"), doubled())] == [1, 2]


def op(**parts):
    return {"program": {"ops": [{"results": "v1", "op": "mul", "args": ["v0", 2], **parts}]}}


def recipe(**parts):
    return {"calls": [[{"dtype": "Float", "shape": [1], "strides": [1], "elements": [1.0], **parts}]]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (op(op="from_file"), r"ops\[0\].op: expected one of the listed torch operators"),
        (op(op="add.__globals__"), "listed torch operators"),
        (op(args=["v0", "__import__('os')"]), r"args\[1\]: expected a value's name"),
        (op(args=["v0", 0.5]), '"float"'),
        (op(args=["v7", 2]), "defined earlier, got v7"),
        (op(results="v0"), "a new name"),
        (op(keywords={"a=print(1),b": 1}), "the name of a parameter"),
        (op(op="clone", args=[2]), "a tensor as the first argument"),
        ({"settings": {"cpp.cxx": "/bin/sh"}}, "could name a program or a file"),
        ({"settings": {"mode": "fast"}}, "mode: expected one of"),
        ({"settings": {"threads": 10**6}}, "from 1 to 256"),
        ({"calls": []}, "at least one"),
        ({"calls": [[]]}, "one for each input"),
        (recipe(shape=[3]), "expected 3 elements, got 1"),
        (recipe(dtype="Int8", elements=[999]), "fit Int8"),
        ({"calls": [[{"view_of": 0, "shape": [], "strides": []}]]}, "a view of an earlier input"),
    ],
)
def test_a_bad_entry_names_its_fault(change, words):
    document = json.loads(encode_entry(Entry(doubled())))
    document |= change | {"program": document["program"] | change.get("program", {})}
    with pytest.raises(EntryError, match=words):
        checked(decode_entry(json.dumps(document).encode()))


def test_text_stays_text():
    text = "\"); print('out')\n#"
    case = again(case_of([Node("div", (X, 2), (("rounding_mode", text),), Y)], [Y], torch.ones(1)))
    with pytest.raises(RuntimeError) as caught:
        as_function(case.program, "cpu")(torch.ones(1))
    assert text in str(caught.value)


def test_reading_an_entry_loads_no_compiler(tmp_path):
    path = tmp_path / "entry.json"
    path.write_bytes(encode_entry(Entry(doubled(settings=(("freezing", True),)), "compile:this:s")))
    read = (
        "import sys, pathlib, corpus.store; corpus.store.read_checked(pathlib.Path(sys.argv[1])); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", read, path], capture_output=True, text=True, check=True).stdout
    assert not {"this", "torch._dynamo", "torch._inductor"} & set(loaded.split())
