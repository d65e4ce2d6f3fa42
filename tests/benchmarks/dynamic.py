"""What an extent that changes between calls costs: in kernels compiled, and on a GPU in device time.

python -m tests.benchmarks.dynamic
"""

from collections import defaultdict
from functools import partial
from random import Random
from statistics import geometric_mean

import torch

import oracles
from fuser import DataType, FusionDefinition
from tests.benchmarks.timing import device_microseconds
from tests.benchmarks.workloads import WORKLOADS, build


def _softmax(ops, x):
    raised = ops.exp(ops.sub(x, ops.max(x, [1], True)))
    return ops.div(raised, ops.sum(raised, [1], True))


def _norm(ops, x):
    variance, mean = ops.var_mean(x, [1], 0, True)
    return ops.mul(ops.sub(x, mean), ops.rsqrt(variance))


DYNAMIC = {
    "pointwise": lambda ops, x: ops.add(ops.tanh(x), ops.abs(x)),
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


def with_changing_extent(name, axis, device, options=None):
    """A workload's definition that has already met another size of that axis."""
    changing = WORKLOADS[name].args[0][axis]
    with FusionDefinition() as fd:
        declared = WORKLOADS[name](fd, DataType, changing=changing)
    others = [
        torch.empty([size + 8 * (size == changing) for size in shape], dtype=DataType[dtype].torch, device=device)
        for shape, dtype, _ in declared
    ]
    fd.explain(others, options=options)
    return fd


def slowdowns(name):
    """The static kernels' time, and over it the time when the first axis changes, and when the second does."""
    static, inputs = build(name, "cuda")
    changing = [with_changing_extent(name, axis, "cuda") for axis in (0, 1)]
    expectation = oracles.expect(static.program, inputs)
    if not all(expectation.judge(fd.execute(inputs)).ok for fd in changing):
        raise SystemExit(f"The fuser gave a wrong result on {name}.")
    first, *others = (device_microseconds(partial(fd.execute, inputs), name) for fd in (static, *changing))
    return first, *(other / first for other in others)


def main():
    print("| Fusion | Rows 1 to 200 | 200 of up to 16,384 | Columns 1 to 200 | 200 of up to 16,384 |")
    print("|---" * 5 + "|")
    ranges = (range(1, 201), Random(0).sample(range(1, 16385), 200))
    for name, body in DYNAMIC.items():
        print(f"| {name} | {' | '.join(str(variants(body, axis, each)) for axis in (0, 1) for each in ranges)} |")
    if not torch.cuda.is_available():
        return
    print(
        f"\n{torch.cuda.get_device_name()}\n\n| Fusion | Static, µs | Rows change | Columns change |\n|---|---|---|---|"
    )
    ratios = []
    for name in WORKLOADS:
        static, rows, columns = slowdowns(name)
        ratios += [rows, columns]
        print(f"| {name} | {static:.1f} | {rows:.2f} | {columns:.2f} |")
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}; at worst {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
