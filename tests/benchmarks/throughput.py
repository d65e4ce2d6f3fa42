"""Cases a second of a campaign, and what they cost the manager and the workers.

python -m tests.benchmarks.throughput [--target inductor] [--device cuda] [--workers 1 14] [--cases 300]

The clock starts once one worker is ready. CPU-seconds include each worker's start-up, but not the fork server's.
"""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from corpus.store import shipped_corpus
from fuzz.campaign.folder import Folder
from fuzz.campaign.known import load_known
from fuzz.campaign.ledger import Ledger, Settings
from fuzz.campaign.loop import Budget, Campaign
from fuzz.interrupts import Interrupts
from fuzz.workers import forkserver
from fuzz.workers.pool import Pool


def buried_cpu_seconds():
    """Of all workers that have ended, with the compilers that they ran."""
    [server] = psutil.Process(forkserver.start().process.pid).children()  # the guardian's only child
    times = server.cpu_times()
    return times.children_user + times.children_system


def measure(device, workers, budget, settings, out):
    with Pool(settings.target, device, 1):
        pass  # the fork server loads the target
    workers_before = buried_cpu_seconds()
    with (
        tempfile.TemporaryDirectory() as path,
        Folder(Path(out or path)) as folder,
        Pool(settings.target, device, workers, limits=settings.limits()) as pool,
    ):
        ledger = Ledger(settings=settings)
        load_known(ledger, print)
        campaign = Campaign(ledger, folder, pool, budget)
        manager_before = time.process_time()
        campaign.run(Interrupts())
        manager = time.process_time() - manager_before
    tally = campaign.tally
    ran = tally.cases - sum(tally.skipped.values())
    spent = buried_cpu_seconds() - workers_before
    print(
        f"{pool.device}, {pool.workers} workers: {ran} of {tally.cases} cases ran, {ran / tally.seconds:.1f} a second, "
        f"{ran / spent:.1f} a CPU-second of the workers; "
        f"the manager took {1000 * manager / tally.cases:.2f} ms a case; {len(campaign.ledger.findings)} findings"
    )
    if pool.batch == 1:  # a batch is compiled outside the target's turns
        share = pool.target_cpu_seconds / (spent + manager)
        attempts = campaign.findings.attempts
        print(f"{share:.1%} of {spent + manager:.0f} CPU-seconds were the target's, with {attempts} attempts")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="fuser")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, nargs="+", default=[None])
    parser.add_argument("--cases", type=int, default=150, help="for each worker, if their number is given")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--language", default="fusion")
    parser.add_argument("--minimize", action="store_true", help="as a campaign does, with the shipped corpus as known")
    parser.add_argument("--out", help="keeps the campaign here")
    arguments = parser.parse_args()
    known = [str(shipped_corpus())] if arguments.minimize else None
    for workers in arguments.workers:
        settings = Settings(
            seed=arguments.seed,
            target=arguments.target,
            min_ops=8,
            max_ops=12,
            languages=[arguments.language],
            known=known,
        )
        budget = Budget(cases=arguments.cases * (workers or 1), minimize_seconds=60 if arguments.minimize else None)
        measure(arguments.device, workers, budget, settings, arguments.out)


if __name__ == "__main__":
    main()
