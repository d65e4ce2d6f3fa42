"""How often the oracle rejects torch's own native-precision result, and how much of each output it decides.

python -m tests.benchmarks.false_alarms [--cases 20000] [--workers 1] [--seed 0] [--device cpu]
"""

import time
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, median

import typer

import oracles
from corpus.recipes import make_inputs
from fuzz.grammar import Limits, case_at
from oracles.reference import evaluate
from tests.benchmarks.case_workers import Cases, Seed, Workers, map_cases

DECIDED_GOAL = 0.85


@dataclass
class Trial:
    ops: int
    alarms: list = field(default_factory=list)
    decided: list = field(default_factory=list)  # a share for each output that holds elements
    seconds: list = field(default_factory=list)  # the oracle's CPU time for each call


def try_case(seed, device, index):
    case = case_at(seed, index, Limits())
    trial = Trial(len(case.program.nodes))
    for call in case.calls:
        inputs = make_inputs(call, device, case.program)
        start = time.process_time()
        expectation = oracles.expect(case.program, inputs)
        pause = time.process_time()
        outputs = evaluate(case.program, inputs, device=device)
        resume = time.process_time()
        verdict = expectation.judge(outputs, inputs)
        trial.seconds.append(pause - start + time.process_time() - resume)
        trial.decided += verdict.decided_by_output
        if not verdict.ok:
            trial.alarms.append(f"case {index}: {verdict}")
    return trial


def main(cases: Cases = 20_000, workers: Workers = 1, seed: Seed = 0, device: str = "cpu"):
    trials = []
    for trial in map_cases(partial(try_case, seed, device), cases, workers):
        trials.append(trial)
        for alarm in trial.alarms:
            print(alarm, flush=True)
    alarms = sum(bool(trial.alarms) for trial in trials)
    shares = [share for trial in trials for share in trial.decided]
    decided = fmean(shares or [0])
    print(f"false alarms: {alarms} in {cases:,} cases")
    print(f"decided: {decided:.1%} of elements, averaged over {len(shares):,} outputs")
    print(f"outputs with under half decided: {sum(share < 0.5 for share in shares):,}")
    if times := [1000 * each for trial in trials if 8 <= trial.ops <= 12 for each in trial.seconds]:
        print(f"oracle's CPU time for a call of 8 to 12 ops: median {median(times):.1f} ms, mean {fmean(times):.1f} ms")
    raise typer.Exit(int(alarms > 0 or decided < DECIDED_GOAL))


if __name__ == "__main__":
    typer.run(main)
