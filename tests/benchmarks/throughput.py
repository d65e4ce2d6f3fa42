"""Cases a second of a campaign, and what they cost the manager and the workers.

python -m tests.benchmarks.throughput [--target inductor] [--device cuda] [--workers 1 14] [--cases 300]

The clock starts once one worker is ready. CPU-seconds include each worker's start-up, but not the fork server's.
"""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from fuzz.campaign.folder import Folder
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


def measure(device, workers, cases, settings):
    with Pool(settings.target, device, 1):
        pass  # the fork server loads the target
    workers_before = buried_cpu_seconds()
    with (
        tempfile.TemporaryDirectory() as path,
        Folder(Path(path)) as folder,
        Pool(settings.target, device, workers, limits=settings.limits()) as pool,
    ):
        campaign = Campaign(Ledger(settings=settings), folder, pool, Budget(cases=cases, minimize_seconds=None))
        manager_before = time.process_time()
        campaign.run(Interrupts())
        manager = time.process_time() - manager_before
    tally = campaign.tally
    ran = tally.cases - sum(tally.skipped.values())
    print(
        f"{pool.device}, {pool.workers} workers: {ran} of {tally.cases} cases ran, {ran / tally.seconds:.1f} a second, "
        f"{ran / (buried_cpu_seconds() - workers_before):.1f} a CPU-second of the workers; "
        f"the manager took {1000 * manager / tally.cases:.2f} ms a case; {len(campaign.ledger.findings)} findings"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="fuser")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, nargs="+", default=[None])
    parser.add_argument("--cases", type=int, default=150, help="for each worker, if their number is given")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for workers in arguments.workers:
        settings = Settings(seed=arguments.seed, target=arguments.target, min_ops=8, max_ops=12)
        measure(arguments.device, workers, arguments.cases * (workers or 1), settings)


if __name__ == "__main__":
    main()
