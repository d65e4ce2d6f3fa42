"""Export then import, the printed repros' own checks, a fuzz of the importer, and its speed on a long script.

python -m tests.benchmarks.round_trip [--cases 2000] [--run 0] [--mutants 0] [--scaling] [--seed 1]
"""

import argparse
import time
from collections import Counter

import torch

from corpus.entry import Entry
from corpus.export import as_script, as_torch
from corpus.importer import import_report
from fuzz.grammar import Limits, case_at
from tests.triage.support import chain_script, mutants, round_trip_difference, run_script


def round_trips(seed, count, run):
    differences, failed, started = Counter(), 0, time.process_time()
    for index in range(count):
        entry = Entry(case_at(seed, index, Limits()))
        script = as_script(entry)
        if difference := round_trip_difference(entry.case, script):
            differences[difference] += 1
            print(f"case {index}: {difference}")
        for text in (script, as_torch(entry)) if index < run else ():
            try:
                run_script(text)
            except Exception as error:
                failed += 1
                print(f"case {index}: {type(error).__name__}: {error!s:.300}")
    seconds = time.process_time() - started
    print(f"{count - differences.total():,} of {count:,} cases came back the same ({seconds:.0f} CPU seconds)")
    if run:
        print(f"{2 * min(run, count) - failed:,} of {2 * min(run, count):,} repros passed their own checks")
    return differences.total() + failed


def fuzz_importer(seed, count):
    statuses, slowest = Counter(), 0.0
    for data in mutants(seed, count):
        started = time.process_time()
        statuses.update(result.status for result in import_report(data))
        slowest = max(slowest, time.process_time() - started)
    print(f"{count:,} damaged reports, no exception, slowest {slowest:.2f} CPU seconds: {dict(statuses)}")


def scaling():
    for ops in (1_000, 10_000, 40_000):
        data, started = chain_script(ops).encode(), time.process_time()
        (result,) = import_report(data)
        print(f"{len(result.entry.case.program.nodes):,} ops: {time.process_time() - started:.2f} CPU seconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--run", type=int, default=0, help="also run both repros of the first N cases")
    parser.add_argument("--mutants", type=int, default=0, help="damaged reports to import")
    parser.add_argument("--scaling", action="store_true", help="time the import of long scripts")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    wrong = round_trips(options.seed, options.cases, options.run) if options.cases else 0
    if options.mutants:
        fuzz_importer(options.seed, options.mutants)
    if options.scaling:
        scaling()
    raise SystemExit(int(wrong > 0))


if __name__ == "__main__":
    main()
