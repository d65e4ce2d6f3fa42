from dataclasses import replace

import pytest

from corpus.entry import Entry, Mark
from fuzz.campaign.avoidance import Rule
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Conditions, Finding, Incident, Ledger, Moment, Settings, Tally
from fuzz.steering import Steering
from tests.campaign.conftest import fusefuzz
from tests.campaign.helpers import chain

__all__ = ["fusefuzz"]

HOSTILE = (
    "</code></pre></title></svg></script><script>window.owned = 1</script>"
    '<img src=x onerror=\'window.owned = 1\'> " onclick="window.owned = 1" class="injected {{ 7 * 7 }} &amp; <!--'
)


@pytest.fixture
def hostile_campaign(tmp_path):
    """A campaign's folder with markup wherever a target or a user can put text."""
    path = tmp_path / "night"
    with Folder(path) as folder:
        findings = []
        for kind, ops in [("internal-assert", ["neg"]), ("wrong-result", ["exp", "neg"]), (HOSTILE, ["abs"])]:
            signature, environment = f"{kind}: {HOSTILE}", {HOSTILE: HOSTILE, "device": "cpu"}
            entry = Entry(chain(*ops), "nvfuser", "failing", signature, "exception", HOSTILE, environment=environment)
            mark = Mark("duplicate", f"javascript:{HOSTILE}", findings[0].signature) if kind == "wrong-result" else None
            saved = folder.save_entry(replace(entry, details=f"\nfirst line\n{HOSTILE}", mark=mark), "entries")
            common = {"symptom": signature, "message": HOSTILE, "first_case": 3, "notes": [HOSTILE], "hits": 1234}
            findings.append(
                Finding(signature=signature, kind=kind, entry=saved, ops=len(ops), first_seconds=61, **common)
            )
        incidents = [Incident(summary=HOSTILE, first_case=0, entry=HOSTILE)]
        ledger = Ledger(
            settings=Settings(seed=1, target=HOSTILE, corpus=[HOSTILE]),
            tally=Tally(cases=5000, seconds=100, skipped={HOSTILE: 2}, attempts=50),
            findings=findings,
            known=[Finding(**vars(findings[0]) | {"signature": HOSTILE})],
            faults=incidents,
            unconfirmed=incidents,
            features={"op:neg": 9, "pair:input>pointwise": 9, HOSTILE: 1},
            timeline=[Moment(50, 1000, 50, 3), Moment(100, 5000, 50, 3)],
            conditions=Conditions(
                date=HOSTILE, workers=1, timeout=5, environment=environment, ops=["neg", "pad", HOSTILE], dtypes=[]
            ),
        )
        folder.save(ledger)
        folder.save_steering(0, Steering(), [Rule(HOSTILE, [HOSTILE], 0.5)])
    return path
