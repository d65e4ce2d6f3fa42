"""How planning time grows with a program. Needs no GPU.

python -m tests.benchmarks.planning
"""

import cProfile
import pstats
import time
from itertools import cycle, islice

import torch

from tests.compiler.helpers import define


def _diamond(ops, x):
    return ops.add(ops.cat([ops.slice(x, [0, 1], [64, 64]), ops.slice(x, [0, 0], [64, 1])], 1), ops.neg(x))


def _softmax(ops, x):
    raised = ops.exp(ops.sub(x, ops.max(x, [1], True)))
    return ops.div(raised, ops.sum(raised, [1], True))


def _shuffle(ops, x):
    return ops.pad(ops.neg(ops.reshape(ops.permute(ops.reshape(x, [16, 4, 64]), [2, 0, 1]), [64, 64])), [1, -1])


def _arithmetic(ops, x):
    return ops.add(ops.mul(ops.tanh(x), 0.5), ops.abs(ops.neg(x)))


# Each block is five ops.
PROGRAMS = {
    "pointwise": [_arithmetic],
    "slice and cat diamonds": [_diamond],
    "softmaxes": [_softmax],
    "reshapes, permutes and pads": [_shuffle],
    "all four in turn": [_arithmetic, _diamond, _softmax, _shuffle],
}


def planner(blocks, count):
    """Makes plans of 1,000 ops in all, so that both sizes meet as much noise and garbage collection."""

    def body(ops, x):
        for block in islice(cycle(blocks), count // 5):
            x = block(ops, x)
        return x

    x = torch.empty(64, 64)
    definitions = [define(body, x) for _ in range(1000 // count)]
    return lambda: [fd.explain([x]) for fd in definitions]


def planning_seconds(blocks, count):
    plan = planner(blocks, count)
    start = time.process_time()
    plan()
    return (time.process_time() - start) * count / 1000


def planning_calls(blocks, count):
    """Of functions. Unlike a time, this does not move with the machine's load."""
    profile = cProfile.Profile()
    profile.runcall(planner(blocks, count))
    return pstats.Stats(profile).total_calls * count / 1000


def main():
    print("| Program | 100 ops, ms | 1,000 ops, ms | Ratio | Ratio of function calls |\n|---|---|---|---|---|")
    for name, blocks in PROGRAMS.items():
        rounds = [[planning_seconds(blocks, count) for count in (100, 1000)] for _ in range(20)]
        small, large = map(min, zip(*rounds, strict=True))
        calls = planning_calls(blocks, 1000) / planning_calls(blocks, 100)
        print(f"| {name} | {1000 * small:.0f} | {1000 * large:.0f} | {large / small:.1f} | {calls:.1f} |")


if __name__ == "__main__":
    main()
