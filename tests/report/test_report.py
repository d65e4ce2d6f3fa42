import re
import shutil
from itertools import combinations

import pytest

from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Ledger, Settings
from fuzz.grammar import Limits, case_at
from fuzz.languages.fusion.diagram import draw
from fuzz.report import charts, coverage, render
from tests.campaign.helpers import FAULTY, SAMPLES, SMALL


def test_a_campaign_becomes_one_page(fusefuzz, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", "pad:wrong")
    fusefuzz("run", "--target", FAULTY, "--seed", 1, "--cases", 10, "--workers", 1, "--out", tmp_path, *SMALL)
    finished = fusefuzz("report", tmp_path)
    assert (finished.status, finished.out) == (0, f"{tmp_path / 'report.html'}\n")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "shape (pad)" in page and "fd.ops.pad(" in page and ">pad</text>" in page
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href|src)="([^"]*)', page))
    [command] = re.findall(r"<code>fusefuzz (replay .*)</code>", page)
    # From here, and not from the campaign's folder, where a user's own target would not be found.
    assert fusefuzz(*command.split(), "--json").json[0]["outcome"] == "wrong-result"


def test_the_frozen_campaign_opens_and_is_left_as_it_was(fusefuzz, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "v1").rglob("*") if path.is_file()}

    shutil.copytree(SAMPLES / "campaign-v1", tmp_path / "v1")
    before = contents()
    assert fusefuzz("report", tmp_path / "v1", "--out", tmp_path / "page.html").status == 0 and contents() == before
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<dd>135</dd>" in page  # the last case is in the journal
    assert all(words in page for words in ("is tangled", "not minimal", "1 more failing case", "Only the mean"))


def test_a_running_campaign_with_no_case_yet(tmp_path):
    with Folder(tmp_path) as folder:
        folder.save(Ledger(settings=Settings(seed=1)))
        assert "No findings in" in render(tmp_path)


def test_a_damaged_entry_costs_only_its_own_details(hostile_campaign):
    (hostile_campaign / Folder(hostile_campaign).read_ledger().findings[0].entry).write_text("{")
    with pytest.warns(UserWarning, match=r"entries/\w+\.json: not valid JSON"):
        page = render(hostile_campaign)
    assert (page.count('id="finding-'), page.count('class="graph"'), page.count("cannot be read")) == (3, 2, 1)


def test_text_that_is_no_unicode_is_spelled_out(hostile_campaign):
    ledger = hostile_campaign / "campaign.json"
    ledger.write_text(ledger.read_text().replace("&amp;", "\\u0000\\u001b\\udc80"))
    assert rb"\x00\x1b\udc80" in render(hostile_campaign).encode()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent"], "no such folder"),
        (["night/entries"], "did you mean night"),
        (["night", "--out", "night/campaign.json"], "expected the name of an HTML file"),
        (["night", "--out", "night"], "directory"),
    ],
)
def test_bad_usage(fusefuzz, hostile_campaign, monkeypatch, arguments, said):
    monkeypatch.chdir(hostile_campaign.parent)
    finished = fusefuzz("report", *arguments)
    assert finished.status == 2 and said in finished.err


def test_holes_are_what_the_target_allows_and_no_case_had(hostile_campaign):
    ledger = Folder(hostile_campaign).read_ledger()
    ops = coverage.groups(ledger)[0]
    assert ops.seen == {"neg": 9} and "pad" in ops.holes and "cat" not in ops.holes
    pairs = coverage.pairs(ledger)
    assert (pairs.consumers, pairs.rows) == (
        ["pointwise", "pad"],
        {"input": [9, 0], "pointwise": [0, 0], "pad": [0, 0]},
    )


def test_an_op_that_reads_no_tensor_leaves_no_holes_as_a_consumer():
    pairs = coverage.pairs(Ledger(settings=Settings(seed=1, ops=["neg", "full", "uniform"])))
    assert pairs.consumers == ["pointwise"] and {"full", "uniform"} < pairs.rows.keys()


def test_the_tiles_count_groups_and_a_mark_links_only_to_the_web(hostile_campaign):
    page = render(hostile_campaign)
    assert "Likely causes</dt><dd>2</dd><dd>of 3 findings" in page
    assert "javascript:" in page and 'href="javascript:' not in page


def test_throughput_follows_the_timeline(hostile_campaign):
    chart = charts.throughput(Folder(hostile_campaign).read_ledger())
    assert chart.lines["cases"].endswith(f"V{chart.y(20)}H{chart.x(50)}V{chart.y(80)}H{chart.x(100)}")


@pytest.mark.parametrize("index", range(25))
def test_a_drawing_has_every_op_and_edge_and_no_overlap(index):
    case = case_at(0, index, Limits(max_ops=30))
    program, drawing = case.program, draw(case)
    assert len(drawing.boxes) == len(program.inputs) + len(program.nodes) + len(program.outputs)
    assert len(drawing.edges) == sum(len(node.operands) for node in program.nodes) + len(program.outputs)
    for box in drawing.boxes:
        assert box.width / 2 <= box.x <= drawing.width - box.width / 2 and box.y + box.height <= drawing.height
        assert all(source.y + source.height < box.y for source in box.sources)
    for one, other in combinations(drawing.boxes, 2):
        assert one.y != other.y or abs(one.x - other.x) > (one.width + other.width) / 2
