"""The share of planted errors of 0.5% that the oracle of torch programs catches.

python -m tests.benchmarks.sampled_sensitivity [--cases 300] [--seed 1]

In each case, one output and one gradient are scaled in turn. Those that the scaling leaves as they are do not count.
"""

from collections import defaultdict
from random import Random

import torch
import typer

from corpus.pytorch.inputs import make_inputs
from corpus.pytorch.source import as_function
from fuzz.languages import case_at
from oracles.sampled import Expectation, with_gradients


def scaled(tensor):
    return (tensor.detach().double() * 1.005).to(tensor.dtype)


def main(cases: int = 300, seed: int = 1):
    torch.set_num_threads(1)
    caught, rng = defaultdict(list), Random(seed)
    for index in range(cases):
        case = case_at(seed, index, language="torch")
        function, inputs = as_function(case.program, "cpu"), make_inputs(case.program, case.calls[0], "cpu")
        expectation = Expectation(function, inputs)
        results, outputs = with_gradients(function, inputs), len(case.program.outputs)
        for kind, places in (("outputs", range(outputs)), ("gradients", range(outputs, len(results)))):
            floats = [at for at in places if results[at].is_floating_point()]
            if changed := [at for at in floats if not scaled(results[at]).allclose(results[at], 0, 0, equal_nan=True)]:
                at = rng.choice(changed)
                wrong = scaled(results[at]).requires_grad_(results[at].requires_grad)
                symptom = expectation.judge([*results[:at], wrong, *results[at + 1 :]], inputs).symptom
                for key in (kind, f"{kind}, {'16 bits' if wrong.itemsize == 2 else 'wider'}"):
                    caught[key].append(symptom in ("values", "gradient"))
    for key, hits in sorted(caught.items()):
        print(f"{key}: {sum(hits)} of {len(hits)}, {sum(hits) / len(hits):.1%}")


if __name__ == "__main__":
    typer.run(main)
