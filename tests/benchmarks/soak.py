"""Whether the manager's memory, open files, time a case and folder stay level over a night's worth of cases.

python -m tests.benchmarks.soak [--cases 1000000] [--out DIR]

The manager, its minimizer and its folder are real. A stand-in for the workers answers at once, from 2,000 generated
cases: planted bugs fail some, and others are skipped for a reason that never repeats, or crash and then pass.
"""

import argparse
import tempfile
import time
from pathlib import Path
from random import Random

import psutil
import torch

from fuzz.campaign.folder import Folder
from fuzz.campaign.ledger import Ledger, Settings
from fuzz.campaign.loop import Budget, Campaign
from fuzz.grammar import Limits, case_at
from fuzz.interrupts import Interrupts
from fuzz.languages import Mix
from fuzz.languages.fusion.features import features
from fuzz.report import render
from fuzz.workers.pool import Outcome, Pool
from oracles.failures import Failure, crash, wrong_result

BUGS = [
    ({"pad", "sum", "cat"}, wrong_result("values", "planted")),
    ({"slice", "max", "permute"}, wrong_result("values", "planted")),
    ({"gather", "reshape"}, crash(-11, "")),
    ({"squeeze", "expand"}, Failure("internal-assert", "internal-assert: planted", "planted")),
]


class InstantPool(Pool):
    def __init__(self):
        super().__init__("stand-in", "cpu", 14, limits=Mix(fusion=Limits(max_elements=256)))
        self.environment = {"device": "cpu"}
        self.cases = [(case := case_at(0, index, self.limits), features(case)) for index in range(2000)]
        self.rng = Random(0)

    def poll(self, seconds=1.0):
        return [(job := self._queue.popleft().job, self.outcome(job))] if self._queue else []

    def outcome(self, job):
        if job.case is None:
            job.case, job.features = self.rng.choice(self.cases)
            job.case_features, job.planned = job.features, True
            if (luck := self.rng.random()) < 0.01:
                return Outcome(skipped=f"no kernel for case {job.index}")
            if luck < 0.0101:
                return Outcome(decided=1.0, unconfirmed=crash(-6, ""))
        ops = {node.op for node in job.case.program.nodes}
        return next((Outcome(failure=failure) for needed, failure in BUGS if needed <= ops), Outcome(decided=1.0))


def soak(path, cases):
    pool, process = InstantPool(), psutil.Process()
    marks = [cases // 100, *(cases * tenth // 10 for tenth in range(1, 11))]
    last = {"cases": 0, "time": time.process_time()}

    def measure():
        if marks and (done := campaign.tally.cases) >= marks[0]:
            del marks[0]
            each = (time.process_time() - last["time"]) / (done - last["cases"])
            files = [file.stat().st_size for file in path.rglob("*.*") if file.name != "journal.jsonl"]
            print(
                f"{done:>9,} cases: {process.memory_info().rss / 2**20:.0f} MiB, {process.num_fds()} open files, "
                f"{1000 * each:.2f} ms a case; {len(files)} files of {sum(files) / 2**20:.1f} MiB, the journal aside",
                flush=True,
            )
            last.update(cases=done, time=time.process_time())

    with Folder(path) as folder:
        campaign = Campaign(Ledger(settings=Settings(seed=0, target=pool.target)), folder, pool, Budget(cases=cases))
        campaign.run(Interrupts(), measure)
    findings = campaign.ledger.findings
    hits = sum(finding.hits for finding in findings)
    print(f"{len(findings)} findings with {hits:,} hits; {campaign.findings.attempts:,} attempts to minimize")

    start = time.process_time()
    with Folder(path) as folder:
        Campaign(folder.load(), folder, pool, Budget(cases=1)).run(Interrupts())
    resumed = time.process_time()
    page = render(path)
    print(f"resuming: {resumed - start:.2f} s; the report: {time.process_time() - resumed:.2f} s, {len(page):,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1_000_000)
    parser.add_argument("--out", type=Path, help="a new folder, to keep")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        soak(arguments.out or Path(scratch), arguments.cases)


if __name__ == "__main__":
    main()
