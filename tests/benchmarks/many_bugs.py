"""How many of a compiler's bugs one campaign brings home, when they are many, skewed, and slow to run into.

python -m tests.benchmarks.many_bugs [--time 8m] [--workers 14] [--seconds 0.5] [--out DIR]

This module is also the target: torch eager behind nvFuser's API, which sleeps in place of compiling. A planted bug
is a chain of ops, each feeding the next, and perhaps a condition on the inputs. About one case in eight fails, and
the commonest bug makes half of those.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from random import Random
from statistics import median
from string import ascii_lowercase

import torch

import fuser
from corpus.recipes import make_inputs
from corpus.store import read_entry
from fuser.ir import OPS, Family
from fuzz.grammar import Limits, case_at
from oracles.reference import evaluate

DataType = fuser.DataType

BUGS, ELEMENTS, SAMPLE = 60, 512, 1500
CONDITIONS = {
    "any": lambda tensor: True,
    "16-bit": lambda tensor: tensor.dtype in (torch.float16, torch.bfloat16),
    "strided": lambda tensor: not tensor.is_contiguous(),
    "rank-3": lambda tensor: tensor.dim() >= 3,
    "unit-axis": lambda tensor: 1 in tensor.shape,
    "vectorizable": lambda tensor: tensor.dim() and tensor.shape[-1] % 4 == 0,
}


def triggers(program, inputs):
    """Each chain of two or three ops in `program`, with each condition that some input meets."""
    ending, chains = defaultdict(set), set()
    for node in program.nodes:
        name = "pointwise" if OPS[node.op].family is Family.POINTWISE else node.op
        here = {(name,)} | {(*chain, name) for value in node.operands for chain in ending[value] if len(chain) < 3}
        ending.update(dict.fromkeys(node.results, here))
        chains |= {">".join(chain) for chain in here if len(chain) > 1}
    tensors = list(filter(torch.is_tensor, inputs))
    met = [name for name, holds in CONDITIONS.items() if any(map(holds, tensors))]
    return {f"{chain} {condition}" for chain in chains for condition in met}


def first_bug(bugs, program, inputs):
    present = triggers(program, inputs)
    return next((number for number, bug in enumerate(bugs) if bug in present), None)


class FusionDefinition(fuser.FusionDefinition):
    def execute(self, inputs, device=None):
        if not hasattr(self, "compiled"):
            self.compiled = True
            time.sleep(float(os.environ["COMPILE_SECONDS"]))
        number = first_bug(json.loads(os.environ["PLANTED"]), self.program, inputs)
        if number is None:
            return evaluate(self.program, inputs)
        if number % 3 == int(os.environ["SILENT"]):
            return [output.unsqueeze(0) for output in evaluate(self.program, inputs)]
        word = "".join(ascii_lowercase[digit] for digit in divmod(number, 26))
        raise RuntimeError(f"the pass called {word} gave up")


def plant(rng):
    """Bugs with distinct chains, whose shares of all cases are 1/16, and then a long tail that adds up to as much."""
    counts = Counter()
    for index in range(SAMPLE):
        case = case_at(0, index, Limits(max_elements=ELEMENTS, options=False))
        counts.update(triggers(case.program, make_inputs(case.calls[0], "cpu", case.program)))
    tail = [1 / rank for rank in range(3, BUGS + 2)]
    bugs, candidates = [], sorted(counts)
    for share in [1 / 16, *(weight / sum(tail) / 16 for weight in tail)]:
        rng.shuffle(candidates)
        bugs.append(min(candidates, key=lambda trigger: abs(counts[trigger] - share * SAMPLE)))
        candidates = [trigger for trigger in candidates if trigger.split()[0] != bugs[-1].split()[0]]
    return bugs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", default="8m")
    parser.add_argument("--workers", default="14")
    parser.add_argument("--seconds", default="0.5", help="that compiling one case takes")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--loud", action="store_true", help="the commonest bug raises; by default it is silent")
    parser.add_argument("--out")
    arguments = parser.parse_args()
    bugs, silent = plant(Random(0)), int(arguments.loud)
    os.environ.update(PLANTED=json.dumps(bugs), COMPILE_SECONDS=arguments.seconds, SILENT=str(silent))
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "fuzz", "run", "--target", __spec__.name, "--device", "cpu", "--json"]
        command += ["--time", arguments.time, "--workers", arguments.workers, "--seed", arguments.seed]
        command += ["--max-elements", str(ELEMENTS), "--out", arguments.out or scratch]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
        findings = result["findings"]
        cases = [read_entry(finding["entry"]).case for finding in findings]
    found = {
        first_bug(bugs, case.program, make_inputs(call, "cpu", case.program)) for case in cases for call in case.calls
    } - {None}
    hits = [finding["hits"] for finding in findings]
    print(
        f"{result['cases']} cases and {result['minimize_attempts']} attempts in {result['seconds']:.0f} s; "
        f"{sum(hits)} failed, {max(hits)} of them in one finding\n"
        f"{len(findings)} findings, {sum(finding['minimized'] for finding in findings)} of them minimal, "
        f"{sum(not finding.get('duplicate_of') for finding in findings)} distinct; "
        f"a median of {median(finding['ops'] for finding in findings):g} ops\n"
        f"they show {len(found)} of {BUGS} bugs, and {sum(number % 3 == silent for number in found)} of the "
        f"{BUGS // 3} silent ones"
    )


if __name__ == "__main__":
    main()
