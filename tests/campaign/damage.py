"""Every way in which the tests damage a file, and a campaign's folder that has a file of every kind."""

import json
import math
import os
import shutil
from dataclasses import dataclass, replace

from fuzz.campaign.avoidance import Rule, Sample
from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Conditions, Incident, Moment, Record
from fuzz.languages import outline_of
from tests.campaign.helpers import SAMPLES, chain

MISSING = object()
JUNK = [MISSING, None, True, -1, 0, 10**15, 10**350, 5e-324, 1e300, math.nan, "", "nan", "\0\ud800/..", [], [[]], {}]


@dataclass(frozen=True)
class Damage:
    """`content` is a file's new bytes, or a function that puts something else in its place."""

    name: str
    content: object
    is_plain: bool = True  # whether any reader must notice it; other changes may leave a file that makes sense

    def do(self, path):
        path.unlink()
        path.write_bytes(self.content) if isinstance(self.content, bytes) else self.content(path)


def of_whole_file(data):
    yield Damage("truncated", data[:-20])
    yield Damage("zeroed", bytes(len(data)))
    yield Damage("a list", b"[1]")
    yield Damage("a folder", os.mkdir)
    yield Damage("a pipe", os.mkfifo)
    yield Damage("a loop of links", lambda path: path.symlink_to(path.name))


def of_fields(data):
    """Each field in turn takes each junk value. A few fields stand for the rest of a long list or table."""
    document = json.loads(data)
    for place, parent, key in _fields(document, ""):
        before = parent[key]
        for junk in JUNK:
            shallow = parent.copy()
            if junk is MISSING:
                del parent[key]
            else:
                parent[key] = junk
            changed = json.dumps(document).encode()
            parent.clear()
            parent.update(shallow) if isinstance(parent, dict) else parent.extend(shallow)
            yield Damage(
                f"{place} = {'nothing' if junk is MISSING else ascii(junk):.20}", changed, _is_plain(before, junk)
            )


def _fields(data, place):
    keys = list(data)[: 20 if len(data) <= 20 else 2] if isinstance(data, dict) else range(min(len(data), 2))
    for key in keys:
        yield f"{place}.{key}", data, key
        if isinstance(data[key], dict | list):
            yield from _fields(data[key], f"{place}.{key}")


def _is_plain(before, junk):
    return junk is math.nan or (junk == [[]] and isinstance(before, int | float | str | dict))


def make_campaign(path):
    """The frozen campaign, with the files and fields that it lacks."""
    shutil.copytree(SAMPLES / "campaign-v1", path)
    with Folder(path) as folder:
        ledger = folder.load()
        [finding] = ledger.findings
        finding.outlines, finding.notes = [outline_of(chain("neg", "abs"))], ["flaky"]
        ledger.known = [replace(finding, signature="known")]
        ledger.unconfirmed = [Incident(summary="once", first_case=3, entry=None)]
        ledger.tally.skipped, ledger.unfinished = {"too large": 1}, [132]
        ledger.timeline = [Moment(1.0, 50, 0, 9), Moment(3.0, 130, 0, 9)]
        ledger.conditions = Conditions(date="2026", workers=1, timeout=9, environment={}, ops=["neg"], dtypes=["Float"])
        folder.save(ledger)
        folder.append(Record(index=135, features=["op:neg"], decided=1.0, hit=finding.signature))
        folder.save_steering(2, folder.steering(2), [Rule(finding.symptom, ["op:abs"], 0.5)])
        folder.append_sample(2, Sample(130, ["op:neg"], finding.symptom))
    return path
