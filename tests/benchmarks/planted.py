"""How many cases a default campaign on the emulator needs to find each planted compiler fault.

python -m tests.benchmarks.planted [--cases 2000] [--seed 1] [--jobs 2] [--only WORDS]

Each fault is applied to a fresh copy of the source, so the product holds no switch for any. The same seed must find
nothing in the unchanged source, or that finding would be credited to every fault: a last run checks it, for as
many cases as the slowest fault needed.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import typer

from tests.benchmarks.planted_faults import FAULTS

ROOT = Path(__file__).parents[2]


def first_finding(fault, cases, seed):
    """The earliest finding of a campaign against a copy with `fault`, or None."""
    with tempfile.TemporaryDirectory() as folder:
        for package in ("fuser", "oracles", "corpus", "fuzz"):
            shutil.copytree(ROOT / package, Path(folder, package))
        if fault is not None:
            file, text = fault.planted()
            Path(folder, "fuser", file).write_text(text, encoding="utf-8")
        flags = f"--device cpu --workers 1 --cases {cases} --seed {seed} --max-findings 1 --no-minimize --json"
        command = [sys.executable, "-m", "fuzz", "run", *flags.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        raise RuntimeError(done.stderr)
    return min(json.loads(done.stdout)["findings"], key=lambda finding: finding["first_case"], default=None)


def main(cases: int = 2000, seed: int = 1, jobs: int = 2, only: str = "", control: bool = True):
    faults = [fault for fault in FAULTS if any(word in fault.name for word in only.split(","))]
    print("| Area | Fault | Cases to find | Found as |\n|---|---|---|---|")
    needed = []
    with ThreadPoolExecutor(jobs) as pool:
        for fault, finding in zip(
            faults, pool.map(lambda fault: first_finding(fault, cases, seed), faults), strict=True
        ):
            needed += [finding["first_case"] + 1] if finding else []
            found = f"{needed[-1]} | {finding['kind']}" if finding else "missed | "
            print(f"| {fault.area} | {fault.name} | {found} |", flush=True)
    print(f"\n{len(needed)} of {len(faults)} found within {cases} cases.")
    if control and needed:
        if finding := first_finding(None, max(needed), seed):
            raise SystemExit(f"The unchanged source fails too, so these figures are void: {finding['signature']}")
        print(f"The unchanged source passes the first {max(needed)} cases.")


if __name__ == "__main__":
    typer.run(main)
