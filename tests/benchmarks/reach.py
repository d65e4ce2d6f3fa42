"""What the grammar reaches, and how fast: python -m tests.benchmarks.reach [--cases N] [--seed N] [--steering]"""

import argparse
import sys
import time
from collections import Counter
from random import Random

import torch

from corpus.recipes import make_inputs
from fuser import FusionDefinition, FusionError
from fuser.ir import OPS, TensorType, verify
from fuser.ir.arguments import argument_types
from fuzz.grammar import Limits, case_at, generate
from fuzz.languages.fusion.features import FAMILIES, TRIGGERS, features
from fuzz.steering import Steering
from oracles import expect
from oracles.reference import evaluate

EPOCH = 100


def is_valid(case):
    """Whether the verifier accepts the program, and the real tensors of every call."""
    try:
        verify(case.program)
        for call in case.calls:
            verify(case.program, argument_types(case.program, make_inputs(call, "cpu", case.program)))
    except FusionError:
        return False
    return True


def skeleton(program):
    """Each op with the ops that feed it, and its result's dtype and rank. Sizes, layouts and values are left out."""
    types = verify(program)
    producers = {value: node.op for node in program.nodes for value in node.results}
    parts = Counter()
    for node in program.nodes:
        result = types[node.results[0]]
        feeders = tuple(sorted(producers.get(value, "input") for value in node.operands))
        parts[node.op, feeders, result.dtype, result.rank if isinstance(result, TensorType) else None] += 1
    return {(part, copy) for part, count in parts.items() for copy in range(count)}


def near_copies(cases):
    """How many share at least 70% of the larger skeleton with an earlier case."""
    earlier, count = [], 0
    for mine in (skeleton(case.program) for case in cases):
        count += any(len(mine & theirs) >= 0.7 * max(len(mine), len(theirs)) for theirs in earlier)
        earlier.append(mine)
    return count


def programs_a_second(ops, count):
    limits, start = Limits(min_ops=ops, max_ops=ops), time.process_time()
    for seed in range(count):
        generate(Random(seed), limits)
    return count / (time.process_time() - start)


def report_reach(seed, count):
    cases = [case_at(seed, index, Limits()) for index in range(count)]
    counts = Counter(feature for case in cases for feature in features(case))
    huge = "input:past-2^31"
    counts[huge] = sum(huge in features(case_at(seed, index, Limits(huge=True))) for index in range(count))
    for feature in (*FAMILIES, *TRIGGERS):
        print(f"{feature:32}{counts[feature]:6}{'  (with huge=True)' * (feature == huge)}")
    lengths = sorted(len(case.program.nodes) for case in cases)
    rarest, rarest_op = (min(names, key=counts.get) for names in (FAMILIES + TRIGGERS, [f"op:{op}" for op in OPS]))
    invalid, copies = sum(not is_valid(case) for case in cases), near_copies(cases)
    slow, fast = programs_a_second(30, 200), programs_a_second(10, 500)
    print(f"\nrarest: {rarest} in {counts[rarest]} of {count} cases; {rarest_op} in {counts[rarest_op]}")
    print(
        f"ops: {lengths[0]} to {lengths[-1]}, median {lengths[count // 2]}, mean {sum(lengths) / count:.1f}, ", end=""
    )
    print(f"{sum(3 <= length <= 30 for length in lengths) / count:.0%} with 3 to 30")
    print(f"invalid: {invalid}; near copies: {copies / count:.1%}")
    print(f"programs a CPU-second: {fast:.0f} at 10 ops, {slow:.0f} at 30")
    return counts[rarest] >= count / 100 and not invalid and copies <= count / 20 and fast >= 150 and slow >= 50


def report_steering(seed, count):
    """The same number of cases with and without feedback, counting the features of the fuser's plans too."""
    for steered in (False, True):
        counts, steering = Counter(), None
        for index in range(count):
            if steered and index % EPOCH == 0:
                steering = Steering.from_counts(counts)
            case = case_at(seed, index, Limits(), steering)
            inputs = make_inputs(case.calls[0], "cpu", case.program)
            plan = FusionDefinition.from_program(case.program).explain(inputs, device="cpu", options=case.options)
            counts.update(features(case) | plan.features)
        print("steered" if steered else "unsteered")
        for group in ("op", "family", "schedule"):
            least, feature = min((seen, name) for name, seen in counts.items() if name.startswith(f"{group}:"))
            print(f"  rarest {group}: {feature} in {least} cases")
        for group in ("pair", "typed"):
            print(f"  distinct {group} features: {sum(name.startswith(f'{group}:') for name in counts)}")


def report_outputs(seed, count):
    """How much the outputs of first calls can tell."""
    tally, decided = Counter(), []
    for index in range(count):
        case = case_at(seed, index, Limits())
        inputs = make_inputs(case.calls[0], "cpu", case.program)
        expectation = expect(case.program, inputs)
        outputs = evaluate(case.program, inputs)
        decided.append(expectation.judge(outputs, inputs).decided)
        for output in outputs:
            tally["outputs"] += 1
            tally["empty"] += not output.numel()
            tally["mostly NaN or infinite"] += bool(output.isfinite().sum() * 2 < output.numel())
            tally["constant"] += output.numel() > 1 and bool((output == output.flatten()[0]).all())
    total = tally.pop("outputs")
    print(f"decided: {sum(decided) / count:.1%}", *(f"{name}: {n / total:.1%}" for name, n in tally.items()), sep="; ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steering", action="store_true", help="compare steered with unsteered generation instead")
    parser.add_argument("--outputs", action="store_true", help="measure how informative the outputs are instead")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.steering:
        report_steering(arguments.seed, arguments.cases)
    elif arguments.outputs:
        report_outputs(arguments.seed, arguments.cases)
    elif not report_reach(arguments.seed, arguments.cases):
        sys.exit("a figure misses its target")


if __name__ == "__main__":
    main()
