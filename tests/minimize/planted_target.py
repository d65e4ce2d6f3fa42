"""A made-up compiler: the reference, behind nvFuser's API, with a fault wherever a `slice` feeds a `neg`.

PLANTED_FAULT says what happens then. Without that pattern, any `neg` fails another way, to tempt the minimizer.
"""

import itertools
import os
import signal
import time

import fuser
from fuser import DataType
from oracles.reference import evaluate

__all__ = ["DataType", "FusionDefinition"]

_CALLS = itertools.count()


def _assert(message):
    raise RuntimeError(f'INTERNAL ASSERT FAILED at "planted.cpp":7, please report a bug to PyTorch. {message}')


class FusionDefinition(fuser.FusionDefinition):
    def execute(self, inputs, **_):
        nodes = self.program.nodes
        slices = {node.results[0] for node in nodes if node.op == "slice"}
        negs = [node for node in nodes if node.op == "neg"]
        outputs = evaluate(self.program, inputs)
        if not any(node.args[0] in slices for node in negs):
            return _assert("A lone neg") if negs else outputs
        fault = os.environ.get("PLANTED_FAULT", "assert")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang":
            time.sleep(600)
        if fault == "stale" and not next(_CALLS):  # right only in a process's first call
            return outputs
        if fault == "slow":
            time.sleep(1)
        return [output + 1 for output in outputs] if fault == "values" else _assert("A negated slice")
