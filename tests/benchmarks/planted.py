"""How many cases a default campaign on the emulator needs to find each planted compiler fault.

python -m tests.benchmarks.planted [--cases 2000] [--seed 1] [--jobs 2] [--only WORDS]

Each fault is applied to a fresh copy of the source, so the product holds no switch for any. The same seed must find
nothing in the unchanged source, or that finding would be credited to every fault: a last run checks it, for as
many cases as the slowest fault needed.

Faults in the backend are looked for with torch programs, and the others with fusions.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import typer

from fuzz.signatures import stage_in
from tests.benchmarks.planted_faults import FAULTS

ROOT = Path(__file__).parents[2]


def first_finding(fault, in_backend, cases, seed):
    """The earliest finding of a campaign against a copy with `fault`, or None. torch's own do not count."""
    with tempfile.TemporaryDirectory() as folder:
        for package in ("fuser", "oracles", "corpus", "fuzz"):
            shutil.copytree(ROOT / package, Path(folder, package))
        if fault is not None:
            file, text = fault.planted()
            Path(folder, "fuser", file).write_text(text, encoding="utf-8")
        flags = f"--device cpu --workers 1 --seed {seed} --max-findings 1 --no-minimize --json --out campaign"
        flags += " --target fuser-backend --language torch" * in_backend
        left = cases
        while left > 0:
            command = [sys.executable, "-m", "fuzz", "run", *flags.split(), "--cases", str(left)]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode not in (0, 1):
                raise RuntimeError(done.stderr)
            summary = json.loads(done.stdout)
            if ours := [each for each in summary["findings"] if stage_in(each["signature"]) in (None, "backend")]:
                return min(ours, key=lambda finding: finding["first_case"])
            left = cases - summary["total_cases"]
    return None


def main(cases: int = 2000, seed: int = 1, jobs: int = 2, only: str = "", control: bool = True):
    faults = [fault for fault in FAULTS if any(word in f"{fault.area} {fault.name}" for word in only.split(","))]
    if not faults:
        raise typer.BadParameter("no fault's area or name has that in it", param_hint="--only")
    print("| Area | Fault | Cases to find | Found as |\n|---|---|---|---|")
    needed = {}
    with ThreadPoolExecutor(jobs) as pool:
        findings = pool.map(lambda fault: first_finding(fault, fault.is_in_backend, cases, seed), faults)
        for fault, finding in zip(faults, findings, strict=True):
            if finding:
                needed[fault] = finding["first_case"] + 1
            found = f"{needed[fault]} | {finding['kind']}" if finding else "missed | "
            print(f"| {fault.area} | {fault.name} | {found} |", flush=True)
    print(f"\n{len(needed)} of {len(faults)} found within {cases} cases.")
    if not control:
        return
    for in_backend in sorted({fault.is_in_backend for fault in needed}):
        most = max(count for fault, count in needed.items() if fault.is_in_backend == in_backend)
        if finding := first_finding(None, in_backend, most, seed):
            raise SystemExit(f"The unchanged source fails too, so these figures are void: {finding['signature']}")
        print(f"The unchanged source passes the first {most} {'torch programs' if in_backend else 'fusions'}.")


if __name__ == "__main__":
    typer.run(main)
