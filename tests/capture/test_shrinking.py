import torch

from corpus.capture import capture
from corpus.pytorch.inputs import make_inputs
from corpus.pytorch.source import as_function
from corpus.store import read_entry
from fuzz.minimize import minimize
from oracles.failures import wrong_result

WRONG = wrong_result("values", "planted")


def test_a_failure_that_needs_one_real_value_shrinks_to_that_element(tmp_path):
    x = torch.linspace(0, 1, 300 * 400).reshape(300, 400).clone()
    x[211, 333] = 7.25
    (path,) = capture(lambda x: ((x * 2 + 1).tanh() * 3).sum(0), (x,), tmp_path)

    def run(case):
        seen = []

        class Watching(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                seen.append(function is torch.tanh and bool((args[0] == 15.5).any()))
                return function(*args, **kwargs or {})

        inputs = make_inputs(case.program, case.calls[0], "cpu")
        with Watching():
            as_function(case.program, "cpu")(*inputs)
        return WRONG if any(seen) else None

    case = minimize(read_entry(path).case, WRONG, lambda cases: list(map(run, cases))).case
    assert [node.op for node in case.program.nodes] == ["tanh"]
    assert make_inputs(case.program, case.calls[0], "cpu")[0].flatten().tolist() == [15.5]
