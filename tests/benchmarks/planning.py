"""How planning time grows with a program. Needs no GPU.

python -m tests.benchmarks.planning
"""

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


def planning_seconds(blocks, count):
    """The mean over plans of 1,000 ops in all, so that both sizes meet as much noise and garbage collection."""

    def body(ops, x):
        for block in islice(cycle(blocks), count // 5):
            x = block(ops, x)
        return x

    x = torch.empty(64, 64)
    definitions = [define(body, x) for _ in range(1000 // count)]
    start = time.process_time()
    for fd in definitions:
        fd.explain([x])
    return (time.process_time() - start) / len(definitions)


def main():
    print("| Program | 100 ops, ms | 1,000 ops, ms | Ratio |\n|---|---|---|---|")
    for name, blocks in PROGRAMS.items():
        rounds = [[planning_seconds(blocks, count) for count in (100, 1000)] for _ in range(5)]
        small, large = map(min, zip(*rounds, strict=True))
        print(f"| {name} | {1000 * small:.0f} | {1000 * large:.0f} | {large / small:.1f} |")


if __name__ == "__main__":
    main()
