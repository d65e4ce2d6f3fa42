"""How planning time grows with a program, and how many kernels a changing extent compiles. Needs no GPU.

python -m tests.benchmarks.planning
"""

import time
from collections import defaultdict
from itertools import cycle, islice
from random import Random

import torch

from fuser import FusionDefinition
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
    def body(ops, x):
        for block in islice(cycle(blocks), count // 5):
            x = block(ops, x)
        return x

    x, times = torch.empty(64, 64), []
    for _ in range(5):
        fd = define(body, x)
        start = time.process_time()
        fd.explain([x])
        times.append(time.process_time() - start)
    return min(times)


def _norm(ops, x):
    variance, mean = ops.var_mean(x, [1], 0, True)
    return ops.mul(ops.sub(x, mean), ops.rsqrt(variance))


DYNAMIC = {
    "pointwise": _arithmetic,
    "transpose": lambda ops, x: ops.neg(ops.permute(x, [1, 0])),
    "row sums": lambda ops, x: ops.sum(x, [1]),
    "column sums": lambda ops, x: ops.sum(x, [0]),
    "softmax": _softmax,
    "layernorm": _norm,
}


def variants(body, axis, extents):
    """The most texts that any one launch has had."""
    with FusionDefinition() as fd:
        shape = [-1, 4096] if axis == 0 else [4096, -1]
        fd.add_output(body(fd.ops, fd.define_tensor(shape=shape, contiguity=True)))
    texts = defaultdict(set)
    for extent in extents:
        shape[axis] = extent
        for number, kernel in enumerate(fd.explain([torch.empty(shape)]).kernels):
            texts[number].add(kernel.definition)
    return max(map(len, texts.values()))


def main():
    print(
        "| Fusion | Rows 1 to 200 | 200 of up to 16,384 | Columns 1 to 200 | 200 of up to 16,384 |\n" + "|---" * 5 + "|"
    )
    ranges = (range(1, 201), Random(0).sample(range(1, 16385), 200))
    for name, body in DYNAMIC.items():
        print(f"| {name} | {' | '.join(str(variants(body, axis, each)) for axis in (0, 1) for each in ranges)} |")
    print("\n| Program | 100 ops, ms | 1,000 ops, ms | Ratio |\n|---|---|---|---|")
    for name, blocks in PROGRAMS.items():
        small, large = (planning_seconds(blocks, count) for count in (100, 1000))
        print(f"| {name} | {1000 * small:.0f} | {1000 * large:.0f} | {large / small:.1f} |")


if __name__ == "__main__":
    main()
