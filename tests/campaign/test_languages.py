"""A language that is not the fusions' gets a campaign, the minimizer, entries and a report."""

import pytest

from corpus.encoding import decode_entry, encode_entry
from corpus.entry import Entry, EntryError
from corpus.formats import FORMATS
from corpus.store import read_entry
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Ledger, Settings
from fuzz.campaign.loop import Budget, Campaign
from fuzz.interrupts import Interrupts
from fuzz.languages import LANGUAGES
from fuzz.report import render
from fuzz.workers.pool import Pool
from fuzz.workers.runner import run_case
from tests.campaign import toy
from tests.campaign.helpers import chain


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, "toy", toy.FORMAT)
    monkeypatch.setitem(LANGUAGES, "toy", toy.TOY)


def test_a_toy_language_has_its_bug_found_minimized_stored_and_reported(out):
    settings = Settings(seed=1, target=toy.__name__, languages=["toy"])
    with Folder(out) as folder, Pool(settings.target, "cpu", 1, limits=settings.limits()) as pool:
        Campaign(Ledger(settings=settings), folder, pool, Budget(cases=20)).run(Interrupts())
        ledger = folder.load()
        seeds = [read_entry(out / ledger.findings[0].entry).case]
        Campaign(ledger, folder, pool, Budget(cases=40), seeds).run(Interrupts())
    [finding] = ledger.findings
    assert (finding.signature, finding.minimized) == ("wrong-result: values (neg, halve)", True)
    assert finding.hits > 1 and ledger.tally.judged + finding.hits == 60 and not ledger.faults
    assert read_entry(out / finding.entry).case == toy.Words(("neg", "halve"))
    page = render(out)
    assert "toy neg halve" in page and 'class="graph"' in page


def test_a_target_skips_a_language_that_it_does_not_take():
    assert run_case(toy.ToyTarget("cpu"), chain("neg")).skipped == "the target does not support the language fusion"


def test_an_entry_in_an_unknown_language_is_refused(monkeypatch):
    data = encode_entry(Entry(toy.Words(("neg",))))
    monkeypatch.delitem(FORMATS, "toy")
    with pytest.raises(EntryError, match='language: expected one of fusion, torch, got "toy"'):
        decode_entry(data)
