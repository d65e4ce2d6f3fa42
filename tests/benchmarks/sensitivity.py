"""How many planted errors the oracle catches.

python -m tests.benchmarks.sensitivity [--cases 5000] [--workers 1] [--seed 0]

Each error is planted in one float32 output at a time, the others staying right, and counts only if it alters that
output. No output is left out for being undecided.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

import torch
import typer

import oracles
from corpus.recipes import make_inputs
from fuser import DataType
from fuser.errors import BadIndexError, FusionError
from fuser.ir import OPS, Family, verify
from fuzz.grammar import Limits, case_at
from oracles.reference import evaluate
from tests.benchmarks.case_workers import Cases, Seed, Workers, map_cases

GOAL = 0.95
# From which dtypes, to which, and what a compiler that drops the cast holds instead.
NARROWING_CASTS = {
    "to a 16-bit float": ((DataType.Float, DataType.Double), (DataType.Half, DataType.BFloat16), DataType.Float),
    "Double to Float": ((DataType.Double,), (DataType.Float,), DataType.Double),
    "Int to Int32": ((DataType.Int,), (DataType.Int32,), DataType.Int),
}


def zero_last(output):
    flat = output.flatten().clone()
    flat[-1:] = 0
    return flat.view(output.shape)


EDITS = {
    "scale by 1.005": lambda output: output * 1.005,
    "round through half": lambda output: output.half().float(),
    "zero the last element": zero_last,
    "reverse the elements": lambda output: output.flatten().flip(0).view(output.shape),
}


def without_a_narrowing_cast(program):
    """Yields (kind, the program with that cast keeping the precision) for each narrowing cast in turn."""
    types = verify(program)
    for position, node in enumerate(program.nodes):
        if node.op != "cast" or not node.operands:
            continue
        for kind, (sources, targets, wide) in NARROWING_CASTS.items():
            if types[node.args[0]].dtype in sources and node.args[1] in targets:
                kept = replace(node, args=(node.args[0], wide))
                yield kind, replace(program, nodes=(*program.nodes[:position], kept, *program.nodes[position + 1 :]))


def mixes_factors(program):
    """Whether a product of matrices or an attention has operands of two dtypes."""
    for end, node in enumerate(program.nodes, 1):
        if OPS[node.op].family is Family.MATMUL:
            try:
                verify(replace(program, nodes=program.nodes[:end], outputs=()))
            except FusionError:
                return True
    return False


def try_case(seed, index):
    """Counts (error, whether it was caught)."""
    case = case_at(seed, index, Limits())
    program = case.program
    fresh_inputs = partial(make_inputs, case.calls[0], "cpu", program)
    inputs = fresh_inputs()
    expectation = oracles.expect(program, inputs)
    right = evaluate(program, inputs)
    assert expectation.judge(right).ok, f"case {index} is a false alarm"
    floats = [position for position, output in enumerate(right) if output.dtype is torch.float32]
    planted = [(name, position, edit(right[position])) for name, edit in EDITS.items() for position in floats]
    for kind, faulty in without_a_narrowing_cast(program) if floats else ():
        if mixes_factors(faulty):  # torch would refuse them, so there is no result to judge
            continue
        try:
            outputs = evaluate(faulty, fresh_inputs())
        except BadIndexError:  # the fault led to a bad index, so there is no result to judge
            continue
        planted += [(kind, position, outputs[position]) for position in floats]
    counts = Counter()
    for name, position, wrong in planted:
        wrong = torch.empty_like(right[position]).copy_(wrong)  # with the right strides, so only values can tell
        if not torch.allclose(wrong, right[position], rtol=0, atol=0, equal_nan=True):
            counts[name, not expectation.judge([*right[:position], wrong, *right[position + 1 :]]).ok] += 1
    return counts


def main(cases: Cases = 5000, workers: Workers = 1, seed: Seed = 0):
    counts = sum(map_cases(partial(try_case, seed), cases, workers), Counter())

    def report(label, *errors):
        caught, missed = (sum(counts[error, outcome] for error in errors) for outcome in (True, False))
        share = caught / max(caught + missed, 1)
        print(f"{label:<24}{caught:>7,} of {caught + missed:>6,}  {share:.1%}")
        return share

    shares = [report(name, name) for name in EDITS] + [report("drop a narrowing cast", *NARROWING_CASTS)]
    for kind in NARROWING_CASTS:
        report(f"  {kind}", kind)
    raise typer.Exit(int(min(shares) < GOAL))


if __name__ == "__main__":
    typer.run(main)
