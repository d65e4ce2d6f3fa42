"""How many torch programs it takes to find each fault of tests/pytorch/planted.py, and how small each becomes.

python -m tests.benchmarks.planted_backends [--cases 2000] [--seed 1]

Cases are drawn without steering. To save time, a case is tried on a faulty backend only if its graphs hold the op
that the fault is in, and it passes without the fault.
"""

from itertools import count

import torch
import typer
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from fuzz.languages import case_at, op_names
from fuzz.minimize import minimize
from fuzz.targets.compiled import CompiledTarget
from fuzz.workers.runner import run_case
from tests.pytorch import planted


class Alone(CompiledTarget):
    def earlier_stages(self, case):
        return None


def main(cases: int = 2000, seed: int = 1):
    torch.set_num_threads(1)
    seen, left = set(), dict(planted.FAULTS)

    def record(module, _):
        seen.update(getattr(node.target, "overloadpacket", None) for node in module.graph.nodes)
        return make_boxed_func(module.forward)

    sound = Alone(aot_autograd(fw_compiler=record, keep_inference_input_mutations=True), "cpu")
    print("| Fault | Cases to find | Found as | Ops when minimized |\n|---|---|---|---|")
    for index in count():
        if not left or index == cases:
            break
        seen.clear()
        if not run_case(sound, case := case_at(seed, index, language="torch")).passed:
            continue
        for name in [name for name, op in left.items() if op in seen]:
            target = Alone(getattr(planted, name), "cpu")
            if failure := run_case(target, case).failure:
                small = minimize(case, failure, lambda batch, on=target: [run_case(on, each).failure for each in batch])
                ops = len(op_names(small.case)) if run_case(sound, small.case).passed else "another bug"
                print(f"| {name.replace('_', ' ')} | {index + 1} | {failure.symptom} | {ops} |", flush=True)
                del left[name]
    print(f"\nMissed in {cases} cases: {', '.join(left) or 'none'}.")


if __name__ == "__main__":
    typer.run(main)
