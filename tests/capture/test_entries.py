"""What entries need in order to hold a model: ATen's operators, and large tensors."""

import json
import shutil

import pytest
import torch

from corpus.encoding import decode_entry
from corpus.entry import Entry, EntryError
from corpus.pytorch import aten
from corpus.pytorch.case import Input, Node, Program, Ref, TorchCase
from corpus.pytorch.inputs import listed
from corpus.pytorch.operators import FAMILIES, find_operator
from corpus.store import find_entries, read_entry, save_entry, write_entry
from fuser import FusionError
from fuzz.sources import load


def test_each_listed_name_is_one_of_torchs_in_a_known_family():
    find_operator("prims.fma.default")
    for (namespace, packet), family in aten._FAMILIES.items():
        overloads = getattr(getattr(torch.ops, namespace), packet).overloads()
        assert family in FAMILIES
        assert any(aten.find_overload(f"{namespace}.{packet}.{each}") for each in overloads), packet


@pytest.mark.parametrize(
    ("name", "family", "writes"),
    [
        ("aten.add.Tensor", "pointwise", False),
        ("aten.add_.Tensor", "write", True),
        ("aten._foreach_mul_.Scalar", "foreach", True),
        ("aten.native_batch_norm.default", "norm", True),
        ("prims.iota.default", "factory", False),
    ],
)
def test_an_overload_knows_whether_it_writes(name, family, writes):
    assert find_operator(name) == (name, family, "torch.ops.", writes)


REFUSED = """aten.from_file.default aten._print.default aten.set_.source_Tensor aten.resize_.default aten.add.out
    aten.add.str aten.add aten.add.op aten.add.__class__ aten.add.Tensor.op c10d.allreduce_.default mine.add.Tensor"""


@pytest.mark.parametrize("name", REFUSED.split())
def test_any_other_name_is_refused(name):
    with pytest.raises(FusionError, match="expected one of the listed"):
        find_operator(name)


@pytest.fixture
def entry():
    program = Program(
        (Input(Ref(0)), Input(Ref(1))), (Node("aten.mm.default", (Ref(0), Ref(1)), (), Ref(2)),), (Ref(2),)
    )
    call = (listed(torch.arange(3000.0).reshape(1000, 3)), listed(torch.eye(3)))
    return Entry(TorchCase(program, (call,)), target="inductor")


def test_large_values_lie_beside_the_entry_and_follow_it(entry, tmp_path):
    path = save_entry(entry, tmp_path / "first")
    (file,) = (path.parent / "tensors").iterdir()
    assert file.read_bytes() == entry.case.calls[0][0].data
    assert path.stat().st_size < 2000
    assert find_entries(path.parent) == [path]
    write_entry(read_entry(path), copy := tmp_path / "second" / "copy.json")
    shutil.rmtree(path.parent)
    assert [source.entry for source in (*load(copy), *load(copy.parent))] == [entry, entry]


def test_missing_or_damaged_values_are_named_and_writing_mends_them(entry, tmp_path):
    path = save_entry(entry, tmp_path)
    (file,) = (tmp_path / "tensors").iterdir()
    file.write_bytes(b"other")
    with pytest.raises(EntryError, match=f"damaged.*{file.name}"):
        read_entry(path)
    assert read_entry(save_entry(entry, tmp_path)) == entry
    file.unlink()
    assert f"missing: expected the file {file}" in load(path)[0].error
    with pytest.raises(EntryError, match="read from its folder"):
        decode_entry(path.read_bytes())


@pytest.mark.parametrize("name", ["../other", "a" * 63 + "/", "a" * 64 + "\n", 3])
def test_an_entry_can_name_no_other_file(name, entry, tmp_path):
    path = save_entry(entry, tmp_path)
    document = json.loads(path.read_text())
    document["calls"][0][0]["sha256"] = name
    path.write_text(json.dumps(document))
    with pytest.raises(EntryError, match=r"calls\[0\]\[0\].sha256: expected 64 hexadecimal digits"):
        read_entry(path)
