"""Whether findings are ready to hand over: each fails from its standalone script, and passes on the fuser.

python -m tests.benchmarks.confirm CAMPAIGN_OR_ENTRIES... [--jobs 14] [--time 60] [--out FILE.json]

Each script runs in a new fork of this process, which has loaded no target and never touches CUDA. The exit status is 1
unless every distinct finding is confirmed. A fault of torch's tracing need not pass on the fuser, which inherits it.
"""

import argparse
import faulthandler
import json
import math
import multiprocessing
import os
import re
import resource
import runpy
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from statistics import median

import torch

from corpus.export.scripts import compared_backends
from corpus.formats import FUSION, language_name
from corpus.store import find_entries, read_entry, write_atomically
from corpus.targets import FUSER_BACKEND, backend_of
from fuzz.campaign.groups import grouped
from fuzz.campaign.known import finding_in
from fuzz.languages import repro_of
from fuzz.layout import ENTRIES, LEDGER
from fuzz.signatures import stage_in
from fuzz.workers import forkserver
from fuzz.workers.pool import Job, Pool
from oracles.failures import classify_text, crash, hang

TAIL_BYTES = 6000


@dataclass
class Result:
    """What did not get its turn in time stays None."""

    entry: str
    language: str
    target: str
    signature: str
    kind: str
    ops: int
    duplicate_of: str | None = None
    fuser: str | None = None  # "passes", or why not
    reproduced: bool | None = None
    script: str | None = None  # "passes", or the script's own failure
    backends: dict[str, str] = field(default_factory=dict)
    seconds: float | None = None
    output: str = ""


def findings(paths):
    """A result to fill in for each known-failing entry, the distinct ones first."""
    folders = [path / ENTRIES if (path / LEDGER).exists() else path for path in paths]
    files = [file for path in folders for file in (find_entries(path) if path.is_dir() else [path])]
    results = [
        Result(
            str(file),
            language_name(entry.case),
            entry.target,
            entry.signature,
            entry.kind,
            len(entry.case.program.nodes),
        )
        for file in files
        if (entry := read_entry(file)).status == "failing"
    ]
    originals = {}
    for target in {result.target for result in results}:
        for group in grouped(
            finding_in(read_entry(each.entry), each.entry) for each in results if each.target == target
        ):
            originals |= {each.entry: group.first.entry for each in group.findings[1:]}
    for result in results:
        result.duplicate_of = originals.get(result.entry)
    return sorted(results, key=lambda result: result.duplicate_of is not None)


def run_on_fuser(results, language, arguments, deadline):
    with Pool(
        "fuser" if language == FUSION else FUSER_BACKEND, arguments.device, arguments.jobs, arguments.timeout
    ) as pool:
        jobs = {pool.submit(Job(read_entry(result.entry).case)): result for result in results}
        while pool.pending and time.monotonic() < deadline:
            for job, outcome in pool.poll():
                why_not = outcome.failure.message if outcome.failure else outcome.skipped or outcome.invalid
                jobs[job].fuser = "passes" if outcome.passed else why_not or outcome.fault


def be_script(path, folder):
    os.setpgid(0, 0)
    with open(folder / "output", "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    script = folder / "repro.py"
    script.write_text(repro_of(read_entry(path)), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def judge(result, status, output, timeout):
    """`status` is None for a script that ran out of time."""
    entry = read_entry(result.entry)
    failure = hang(timeout) if status is None else crash(status, output) if status < 0 else classify_text(output)
    result.script = "passes" if status == 0 else failure.symptom if failure else f"exit status {status}"
    result.output = output[-TAIL_BYTES:]
    if status == 0 or failure is None:
        result.reproduced = False
    elif entry.kind == "wrong-result":  # a script's checks have words of their own for what is wrong
        result.reproduced = failure.kind == entry.kind
    else:
        result.reproduced = entry.signature.startswith(failure.symptom)
    if result.language == FUSION and backend_of(entry.target):  # these scripts try each layer
        *layers, _ = names = compared_backends(entry.target)
        result.backends = dict(re.findall(rf"^({'|'.join(names)}): (.+)$", output, re.MULTILINE))
        result.reproduced &= all(result.backends.get(layer) == "passes" for layer in layers)


def run_scripts(results, arguments, deadline):
    """Yields whenever one has ended."""
    waiting, running = results[::-1], {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < arguments.jobs:
                    result, folder = waiting.pop(), Path(tempfile.mkdtemp(dir=scratch))
                    process = multiprocessing.get_context("fork").Process(target=be_script, args=(result.entry, folder))
                    process.start()
                    running[process] = result, folder, time.monotonic()
                wait([process.sentinel for process in running], 0.2)
                for process, (result, folder, start) in list(running.items()):
                    status, seconds = process.exitcode, time.monotonic() - start
                    if status is not None or seconds > arguments.timeout:
                        end(process)
                        del running[process]
                        result.seconds = round(seconds, 1)
                        judge(result, status, (folder / "output").read_text(errors="replace"), arguments.timeout)
                        yield
        finally:
            for process in running:
                end(process)


def end(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def figures(results):
    distinct = [result for result in results if result.duplicate_of is None]
    return {
        "findings": len(results),
        "distinct": len(distinct),
        "silent wrong results": sum(result.kind == "wrong-result" for result in distinct),
        "median ops": median(result.ops for result in distinct) if distinct else None,
        "reproduced": sum(bool(result.reproduced) for result in distinct),
        "passing on the fuser": sum(result.fuser == "passes" for result in distinct),
        "confirmed": sum(map(is_confirmed, distinct)),
        "not tried in time": sum(result.script is None or result.fuser is None for result in distinct),
    }


def is_confirmed(result):
    inherited = stage_in(result.signature) in ("Dynamo", "AOTAutograd")
    return bool(result.reproduced) and (inherited or result.fuser == "passes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--device", default="auto", help="the fuser's")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one script")
    parser.add_argument("--time", type=float, default=math.inf, help="seconds in all")
    parser.add_argument("--distinct", action="store_true", help="do not run the suspected duplicates")
    parser.add_argument("--out", type=Path, help="rewritten after each result")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.time
    results = findings(arguments.paths)
    chosen = [result for result in results if not (arguments.distinct and result.duplicate_of)]

    def save():
        if arguments.out:
            document = {"figures": figures(results), "findings": [asdict(result) for result in results]}
            write_atomically(arguments.out, json.dumps(document, indent=1).encode())

    forkserver.start()  # it loads while the scripts run
    for _ in run_scripts(chosen, arguments, deadline):
        save()
    for language in {result.language for result in chosen}:
        if time.monotonic() < deadline:
            run_on_fuser([each for each in chosen if each.language == language], language, arguments, deadline)
    save()
    for result in chosen:
        if not is_confirmed(result):
            print(f"{result.entry}: {result.signature}\n  script: {result.script} {result.backends or ''}")
            print(f"  fuser: {result.fuser!s:.300}")
    totals = figures(results)
    print("; ".join(f"{name}: {value}" for name, value in totals.items()))
    raise SystemExit(totals["confirmed"] < totals["distinct"])


if __name__ == "__main__":
    main()
