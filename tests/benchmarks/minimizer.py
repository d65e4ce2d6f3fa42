"""How small planted faults shrink, and in how many attempts: `python -m tests.benchmarks.minimizer`.

Candidates are judged in this process, by looking at the case; no compiler runs. Attempts include reruns.
"""

import argparse
import math
import os
import random
import statistics
import time
from pathlib import Path

import torch

from corpus.case import Case, TensorRecipe
from corpus.importer import import_report
from fuser.ir import TensorType
from fuzz.grammar import Limits, generate
from fuzz.languages.fusion.shrinking.draft import Draft
from fuzz.languages.fusion.shrinking.subject import Subject
from fuzz.minimize import minimize
from oracles.failures import wrong_result
from tests.minimize.faults import SECOND, batched, computed, edges, long_chain, on_pattern, ops, tensors, when

MOST_OPS, MOST_ELEMENTS = 3, 64
WRONG = wrong_result("values", "planted")


def pattern(case, rng):
    return on_pattern(*rng.choice(edges(case.program)))


def two_patterns(case, rng):
    """A pattern, and another that shares an op with it, if the program has one."""
    first = rng.choice(edges(case.program))
    others = [edge for edge in edges(case.program) if edge != first]
    return first, rng.choice([edge for edge in others if set(edge) & set(first)] or others)


def pattern_beside_another(case, rng):
    """The second fault shows whenever the first is lost."""
    first, second = two_patterns(case, rng)
    return lambda case: on_pattern(*first)(case) or (SECOND if second in edges(case.program) else None)


def pattern_masked_by_another(case, rng):
    """The second fault hides the first as soon as an input has fewer elements than 2, unless one did all along."""
    planted = pattern(case, rng)

    def tiny(case):
        return any(math.prod(each.shape) < 2 for each in tensors(case))

    if tiny(case):
        return None
    return lambda case: SECOND if tiny(case) else planted(case)


def operand_types(case):
    """(op, operand, its type in the first call) for each tensor operand."""
    types = Subject.of(Draft.of(case)).types[0]
    pairs = ((node.op, operand) for node in case.program.renumbered().nodes for operand in node.operands)
    return [(op, operand, types[operand]) for op, operand in pairs if isinstance(types[operand], TensorType)]


def sized(case, rng):
    """An op fails on an operand whose last axis is over 4 and has the same remainder by 4 as it had."""

    def sites(case):
        return [(op, found.shape[-1] % 4) for op, _, found in operand_types(case) if found.rank and found.shape[-1] > 4]

    site = rng.choice(sites(case) or [None])
    return site and when(lambda case: site in sites(case))


def strided(case, rng):
    """An op fails on reading an input with an odd offset, or with an innermost stride over 1."""

    def sites(case):
        found = []
        for spec, each in zip(case.program.inputs, case.calls[0], strict=True):
            if isinstance(each, TensorRecipe):
                gapped = each.shape and each.shape[-1] > 1 and each.strides[-1] > 1
                traits = [name for name, has in (("offset", each.offset % 2), ("stride", gapped)) if has]
                found += [
                    (node.op, name) for node in case.program.nodes if spec.value in node.operands for name in traits
                ]
        return found

    site = rng.choice(sites(case) or [None])
    return site and when(lambda case: site in sites(case))


def valued(case, rng):
    """An op fails on an operand that holds a NaN, an infinity, a zero, or a number below -2."""

    def real(x):
        return (x.real if x.is_complex() else x).double()

    traits = {"nan": torch.isnan, "inf": torch.isinf, "zero": lambda x: x == 0, "low": lambda x: x < -2}

    def sites(case, only=None):
        uses = [(op, operand) for op, operand, _ in operand_types(case) if only in (None, op)]
        values = computed(Case(case.program.renumbered(), case.calls), [operand for _, operand in uses])
        return [
            (op, name)
            for (op, _), x in zip(uses, values, strict=True)
            for name in traits
            if traits[name](real(x)).any()
        ]

    site = rng.choice(sites(case) or [None])
    return site and when(lambda case: site in sites(case, site[0]))


def flaky(case, rng):
    """The pattern fails one time in two."""
    planted = pattern(case, rng)
    return FlakyJudge(planted, rng)


class FlakyJudge:
    def __init__(self, truth, rng):
        self.truth, self.rng = truth, rng

    def __call__(self, case):
        return self.truth(case) if self.rng.random() < 0.5 else None


class TwoMiscompiles:
    """Two patterns give wrong values. The case has one; the other is a pair of its ops that are not yet adjacent."""

    def __init__(self, case, rng):
        present, names = edges(case.program), sorted(set(ops(case)))
        self.first = rng.choice(present)
        absent = [(a, b) for a in names for b in names if (a, b) not in present and {a, b} & set(self.first)]
        self.second = rng.choice(absent)
        self.truth = when(on_pattern(*self.first), WRONG)

    def __call__(self, case):
        return WRONG if {self.first, self.second} & set(edges(case.program)) else None


FAULTS = {
    "pattern": pattern,
    "pattern, second fault beside it": pattern_beside_another,
    "pattern, second fault masks it": pattern_masked_by_another,
    "two miscompiles, one symptom": TwoMiscompiles,
    "needs a size": sized,
    "needs a layout": strided,
    "needs a value": valued,
    "flaky pattern": flaky,
}


def measure(title, cases, plant, seed, batch, verbose):
    started, attempts, small, drifted = time.process_time(), [], 0, 0
    for number, case in enumerate(cases):
        if (judge := plant(case, random.Random(f"{seed} {number}"))) is None:
            continue
        truth = getattr(judge, "truth", judge)
        result = minimize(case, truth(case), batched(judge), batch=batch)
        elements = max((math.prod(each.shape) for each in tensors(result.case)), default=0)
        is_small = len(ops(result.case)) <= MOST_OPS and elements <= MOST_ELEMENTS
        attempts.append(result.attempts)
        small += is_small
        drifted += truth(result.case) != truth(case)
        if verbose and not is_small:
            print(f"case {number}: {ops(result.case)}, {[each.shape for each in tensors(result.case)]}")
    seconds = (time.process_time() - started) / len(attempts)
    figures = len(attempts), small, drifted, statistics.median(attempts), max(attempts), f"{seconds:.2f}"
    print(f"| {title} | {' | '.join(map(str, figures))} |", flush=True)


def reported_cases():
    folder = Path(os.environ.get("FUSEFUZZ_REPORTS", Path(__file__).parents[3] / "shared" / "reports"))
    return [import_report(path.read_bytes())[0].entry.case for path in sorted(folder.glob("*.txt"))]


def generated_cases(count, seed):
    rng, cases = random.Random(seed), []
    while len(cases) < count:
        case = generate(rng, Limits(min_ops=30, max_ops=60, huge=False))
        if len(case.program.pruned().nodes) >= 30:
            cases.append(case)
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=int, default=50, help="generated programs")
    parser.add_argument("--patterns", type=int, default=10, help="patterns planted in each report, one at a time")
    parser.add_argument("--batch", type=int, default=1, help="attempts in flight")
    parser.add_argument("--only", default="", help="run only the rows whose title holds this text")
    parser.add_argument("--verbose", action="store_true", help="list the cases that stay large")
    args = parser.parse_args()
    torch.set_num_threads(1)

    reports, generated = reported_cases() * args.patterns, generated_cases(args.programs, args.seed)
    if not reports:
        print("The bug reports are absent, so their rows are skipped; FUSEFUZZ_REPORTS names their folder.\n")
    rows = [(f"reports: {name}", reports, FAULTS[name]) for name in list(FAULTS)[:3] if reports]
    rows += [(f"generated: {name}", generated, plant) for name, plant in FAULTS.items()]
    rows.append(("10,000 ops: pattern", [long_chain(10_000)], lambda *_: on_pattern("erf", "neg")))
    print("| Programs and fault | Cases | Small | Drifted | Median attempts | Most attempts | CPU seconds a case |")
    print("|---|---|---|---|---|---|---|")
    for title, cases, plant in rows:
        if args.only in title:
            measure(title, cases, plant, args.seed, args.batch, args.verbose)


if __name__ == "__main__":
    main()
