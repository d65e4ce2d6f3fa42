"""A made-up target whose bugs depend on what a case holds. BUGS is a JSON list of `[trigger, effect]`.

A trigger is ops that feed each other, such as "pad>sum", and perhaps a condition on their first operand:
"tanh if Half". An effect is "wrong", or a wrapper's name and the words of an error: "chained no tile fits".
"""

import json
import os
from dataclasses import replace

import torch

import fuser
from fuser.ir import Output, TensorType, verify
from fuser.ir.arguments import argument_types
from oracles.reference import evaluate

DataType = fuser.DataType

CONDITIONS = {
    "": lambda tensor, given: True,
    "Half": lambda tensor, given: tensor.dtype is torch.float16,
    "Double": lambda tensor, given: tensor.dtype is torch.float64,
    "Int": lambda tensor, given: tensor.dtype is torch.int64,
    "large": lambda tensor, given: bool((tensor.double().abs() > 4).any()),
    "gapped": lambda tensor, given: given is not None and not given.is_contiguous() and 0 not in given.stride(),
}


def _chained(words):
    raise RuntimeError("the backend failed") from ValueError(words)


def _handled(words):
    try:
        _plain(words)
    except ValueError:
        raise RuntimeError("cannot compile this fusion")  # noqa: B904


def _quoted(words):
    raise RuntimeError(f"code generation stopped:\n{words}")


def _plain(words):
    raise ValueError(words)


def _uncaught(words):
    os.write(2, f"terminate called after throwing an instance of 'std::runtime_error'\n  what():  {words}\n".encode())
    os.abort()


def _assert(words):
    raise RuntimeError(
        f' INTERNAL ASSERT FAILED at "/src/lower.cpp":7, please report a bug to PyTorch. {words}\n'
        "Exception raised from lower at /src/lower.cpp:7 (most recent call first):"
    )


def is_triggered(trigger, program, inputs):
    chain, _, condition = trigger.partition(" if ")
    types = verify(program, argument_types(program, inputs))
    given = {spec.value: each for spec, each in zip(program.inputs, inputs, strict=True)}
    first, *later = chain.split(">")
    reached = set()
    for node in program.nodes:
        operand = next((each for each in node.operands if isinstance(types[each], TensorType)), None)
        if node.op == first and operand is not None:
            [tensor] = evaluate(replace(program, outputs=(Output(operand),)).pruned(), inputs)
            reached.update(node.results if tensor.numel() and CONDITIONS[condition](tensor, given.get(operand)) else ())
    for op in later:
        fed = (node for node in program.nodes if node.op == op and not reached.isdisjoint(node.operands))
        reached = {value for node in fed for value in node.results}
    return bool(reached)


class FusionDefinition(fuser.FusionDefinition):
    def execute(self, inputs, device=None):
        bugs = json.loads(os.environ["BUGS"])
        effects = [effect for trigger, effect in bugs if is_triggered(trigger, self.program, inputs)]
        for wrapper, _, words in (effect.partition(" ") for effect in effects if effect != "wrong"):
            globals()[f"_{wrapper}"](words)
        outputs = evaluate(self.program, inputs)
        return [torch.where(each == 0, 77, 0).to(each.dtype) for each in outputs] if effects else outputs
