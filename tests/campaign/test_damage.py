"""Damaged entries and campaign folders: each command names the file, and nothing is lost."""

import json
import os
import random
import shutil
from dataclasses import replace

import pytest

from corpus.encoding import encode_entry
from corpus.entry import Entry
from corpus.store import read_entry, write_entry
from fuzz.campaign.folder import Folder
from fuzz.errors import UsageError
from fuzz.sources import load
from tests.campaign.damage import make_campaign, of_fields, of_whole_file
from tests.campaign.helpers import FAULTY, SAMPLES, chain

ENTRY, WAITING = "entries/c64980386f91da3e.json", "unminimized/1c0c842a54140059.json"
BOOKKEEPING = [
    "campaign.json",
    "journal.jsonl",
    "steering/2.json",
    "steering/2-avoid.json",
    "steering/2-outcomes.jsonl",
]
FORMS = ["script", "torch", "issue", "cuda", "plan"]
NEG = encode_entry(Entry(chain("neg"), FAULTY, "failing", "wrong-result: values (neg)")).decode()
NONSENSE = {
    "frobnicate": NEG.replace('"neg", "args": {"arg": "v0"}', '"frobnicate", "args": ["v0"]'),
    "expected 1 arguments": NEG.replace('{"arg": "v0"}', '["v0", "v0"]'),
    "defined earlier": NEG.replace('{"arg": "v0"}', '{"arg": "v7"}'),
    "stride_order": NEG.replace('"stride_order": [0]', '"stride_order": [5]'),
    "calls[0]: input 0 (T0): expected rank 1": NEG.replace('[4], "strides": [1]', '[], "strides": []'),
    "at least low": NEG.replace('"high": 9', '"high": -9'),
}


@pytest.fixture
def night(tmp_path):
    return make_campaign(tmp_path / "night")


@pytest.fixture
def resume(fusefuzz, night):
    return lambda: fusefuzz("run", "--out", night, "--cases", 1, "--workers", 1, "--device", "cpu", "--no-minimize")


def told_of(name, finished):
    return name in finished.err and (finished.status == 2 or "warning" in finished.err)


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def complaints(night):
    """What opening the folder to resume it says."""
    said = []
    try:
        with Folder(night, said.append) as folder:
            folder.save(folder.load())
    except UsageError as error:
        said.append(str(error))
    return "\n".join(said)


@pytest.mark.parametrize("cause", NONSENSE)
def test_every_command_names_an_entry_that_is_no_valid_case(cause, fusefuzz, tmp_path):
    (path := tmp_path / "entry.json").write_text(NONSENSE[cause])
    commands = [["show", path, "--as", form] for form in FORMS]
    commands += [["replay", path], ["minimize", path, "--out", path], ["run", "--known", path, "--out", tmp_path / "a"]]
    for command in commands:
        finished = fusefuzz(*command)
        assert finished.status == 2 and str(path) in finished.err and cause in finished.err, command
    assert path.read_text() == NONSENSE[cause]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cause", list(NONSENSE)[:2])
def test_show_names_a_call_that_cannot_be_spelled_even_in_an_invalid_entry(cause, form, fusefuzz, tmp_path):
    (path := tmp_path / "entry.json").write_text(NONSENSE[cause].replace('"failing"', '"invalid"'))
    finished = fusefuzz("show", path, "--as", form)
    assert finished.status == 2 and str(path) in finished.err and ("frobnicate" in finished.err) == ("frob" in cause)


def test_a_campaign_warns_of_nonsense_among_its_seeds_and_known_findings(run, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/odd.json").write_text(NONSENSE["frobnicate"])
    warnings = run("--cases", 1, "--corpus", tmp_path / "mine", "--known", tmp_path / "mine").err
    assert warnings.count("odd.json: expected a valid case") == 2


def test_edited_entries_are_shown_or_named(fusefuzz, tmp_path):
    rng, path, statuses = random.Random(0), tmp_path / "entry.json", []
    for status in (b'"failing"', b'"invalid"'):
        damages = list(of_fields((SAMPLES / "entry-v1.json").read_bytes().replace(b'"failing"', status)))
        for damage in rng.sample(damages, 60):
            path.write_bytes(damage.content)
            finished = fusefuzz("show", path, "--as", rng.choice(FORMS))
            assert told_of(path.name, finished) or (finished.status == 0 and not damage.is_plain), damage.name
            statuses.append(finished.status)
    assert set(statuses) == {0, 2}


def test_the_plan_of_a_large_tensor_fills_no_memory(fusefuzz, tmp_path, monkeypatch):
    monkeypatch.setattr("corpus.recipes._elements", pytest.fail)
    write_entry(Entry(chain("neg", size=2**26)), tmp_path / "large.json")
    assert fusefuzz("show", tmp_path / "large.json", "--as", "plan").status == 0


def test_what_is_no_file_is_named_among_entries(tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "link.json").symlink_to("nowhere")
    errors = [source.error.removeprefix(f"{tmp_path}/") for source in load(tmp_path)]
    assert errors == [
        "folder.json: Is a directory",
        "link.json: No such file or directory",
        "pipe.json: expected a file, got a pipe or a device",
    ]


def test_a_sound_folder_gives_no_warning(night):
    assert complaints(night) == ""


@pytest.mark.parametrize("name", [*BOOKKEEPING, ENTRY, WAITING])
def test_any_damaged_file_is_named_and_kept(name, night, tmp_path):
    data = (night / name).read_bytes()
    fields = list(of_fields(data))
    for damage in [*of_whole_file(data), *random.Random(0).sample(fields, min(len(fields), 30))]:
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        copy = shutil.copytree(night, tmp_path / "copy")
        damage.do(copy / name)
        said = complaints(copy)
        assert name in said or not damage.is_plain, damage.name
        if name in said and isinstance(damage.content, bytes):
            assert damage.content in contents(copy), damage.name


def test_edited_ledgers_are_reported_or_named(night, fusefuzz):
    for damage in random.Random(0).sample(list(of_fields((night / "campaign.json").read_bytes())), 30):
        damage.do(night / "campaign.json")
        finished = fusefuzz("report", night)
        assert told_of("campaign.json", finished) or (finished.status == 0 and not damage.is_plain), damage.name


@pytest.mark.parametrize("index", [10**15, 10**9, -1])
def test_resume_tells_of_a_journal_line_with_an_absurd_index_and_counts_the_others(index, night, resume):
    journal = night / "journal.jsonl"
    journal.write_bytes(damaged := json.dumps({"index": index}).encode() + b"\n" + journal.read_bytes())
    before = Folder(night, warn=lambda _: None).read_ledger()
    assert told_of("journal.jsonl: line 1: index", resume()) and damaged in contents(night)
    assert (before.next_index, Folder(night).read_ledger().tally.cases) == (136, before.tally.cases + 1)


def test_resume_tells_of_a_truncated_entry_and_keeps_its_finding(night, resume):
    os.truncate(night / ENTRY, 100)
    assert told_of(f"{ENTRY}: not valid JSON", resume())
    assert (night / ENTRY).stat().st_size == 100 and Folder(night).read_ledger().findings[0].entry == ENTRY


def test_resume_tells_of_what_is_missing(night):
    for name in (ENTRY, WAITING, "steering/2.json"):
        (night / name).unlink()
        assert name in complaints(night)
    (night / "campaign.json").unlink()
    with Folder(night) as folder, pytest.warns(UserWarning, match="campaign.json is missing"):
        assert folder.load() is None


def test_findings_that_cannot_be_reached_are_not_forgotten(night):
    shutil.move(night / "entries", night / "moved")
    (night / "entries").symlink_to("entries")
    assert len(Folder(night).read_ledger().findings) == 1


def test_a_damaged_entry_is_kept_when_its_name_is_reused_or_dropped(night):
    entry = read_entry(night / ENTRY)
    with Folder(night, warn=lambda _: None) as folder:
        name = folder.save_entry(entry, "entries")
        for damaged, change in [
            (b"one", lambda: folder.save_entry(entry, "entries")),
            (b"two", lambda: folder.remove_entry(name)),
        ]:
            (night / name).write_bytes(damaged)
            change()
    assert {b"one", b"two"} <= contents(night) and not (night / name).exists()


def test_a_waiting_case_that_grew_past_reason_is_not_taken_up(night):
    write_entry(replace(read_entry(night / WAITING), case=chain(*["neg"] * 1001)), night / WAITING)
    with pytest.warns(UserWarning, match="got one of 1,001 ops"):
        assert Folder(night).read_entry(WAITING, ops=5) is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_lock_that_is_no_file_is_named(make, night, resume):
    (night / ".lock").unlink()
    make(night / ".lock")
    assert told_of(".lock", resume())
