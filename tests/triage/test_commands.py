import io
import json
import sys

import pytest

from corpus.store import read_entry
from fuzz.cli import main
from tests.triage.support import SAMPLES

PRINTED = SAMPLES / "printed.txt"


@pytest.fixture
def fusefuzz(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return ended.value.code, json.loads(printed.out) if "--json" in arguments else printed.out, printed.err

    return run


def test_the_five_reports_import(fusefuzz, reports, tmp_path):
    status, rows, _ = fusefuzz("import", *sorted(reports.glob("*.txt")), "--out", tmp_path, "--json")
    assert status == 0
    assert [(row["status"], row["ops"]) for row in rows] == [("imported", ops) for ops in (21, 33, 58, 54, 41)]
    assert len({read_entry(row["entry"]).origin["signature"] for row in rows}) == 5


def test_a_batch_goes_on_past_bad_files(fusefuzz, tmp_path):
    (tmp_path / "prose.txt").write_text("Segmentation fault (core dumped)\n")
    out = ("--out", tmp_path / "out", "--json")
    status, rows, errors = fusefuzz("import", tmp_path / "absent", tmp_path / "prose.txt", PRINTED, *out)
    assert (status, [row["status"] for row in rows]) == (2, ["no-program", "no-program", "imported"])
    assert "absent: No such file" in errors and rows[1]["signature"] == "crash: SIGSEGV"
    assert fusefuzz("import", tmp_path / "prose.txt", PRINTED, *out)[0] == 1
    assert len(list((tmp_path / "out").iterdir())) == 1


def test_standard_input(fusefuzz, monkeypatch, tmp_path):
    for arguments, expected in ((("import", "-", "--out", tmp_path), "imported, 5 ops"), (("classify",), "tables.cpp")):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PRINTED.read_text().encode("utf-16"))))
        status, printed, _ = fusefuzz(*arguments)
        assert status == 0 and expected in printed


@pytest.mark.parametrize(("command", "limit"), [("import", "16 MiB"), ("classify", "128 MiB")])
def test_an_endless_pipe_is_refused(fusefuzz, monkeypatch, tmp_path, command, limit):
    with open("/dev/zero") as endless:
        monkeypatch.setattr(sys, "stdin", endless)
        status, printed, errors = fusefuzz(command, *["--out", tmp_path] * (command == "import"))
    assert status == 2 and f"limit of {limit}" in " ".join((printed + errors).split())


def test_classify_gives_one_row_for_each_file(fusefuzz, tmp_path):
    status, rows, _ = fusefuzz("classify", PRINTED, SAMPLES / "subclass.txt", tmp_path, "--json")
    assert status == 2
    assert [row["function"] for row in rows] == ["findProducer", None, None]
    assert all(row.keys() >= {"signature", "kind", "file", "function", "message"} for row in rows)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("script", "fd.execute"),
        ("torch", "torch.gather"),
        ("issue", "Padded axis"),
        ("cuda", "__global__"),
        ("plan", "launch"),
    ],
)
def test_show_takes_a_report(fusefuzz, form, expected):
    status, printed, _ = fusefuzz("show", PRINTED, "--as", form)
    assert status == 0 and expected in printed


def test_show_names_what_is_wrong(fusefuzz, tmp_path):
    invalid = tmp_path / "invalid.txt"
    invalid.write_text(PRINTED.read_text().replace("dim=1", "dim=7"))
    for arguments, cause in (
        ((invalid, "--as", "torch"), "expected an axis"),
        ((PRINTED, "--script", 2), "at most 1"),
        ((tmp_path,), "got a folder"),
    ):
        status, printed, errors = fusefuzz("show", *arguments)
        assert (status, printed) == (2, "") and cause in errors
