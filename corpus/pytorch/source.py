"""A torch program as a person would write it. Eager, the targets and the repros all run this text.

It is made of listed names, numbers and quoted words alone, so nothing in an entry can become code.
"""

import keyword
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch

from corpus.pytorch.case import Arg, Node, Program, Ref, Slice, Word
from corpus.pytorch.operators import METHOD, WORDS, find_operator
from fuser import FusionError
from fuser.ir.script import number_text

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floor_divide": "//", "remainder": "%", "pow": "**", "matmul": "@",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "bitwise_left_shift": "<<", "bitwise_right_shift": ">>",
}  # fmt: skip


def names_for(device: str | torch.device) -> dict[str, Any]:
    """The globals that the text needs."""
    return {"torch": torch, "F": torch.nn.functional, "device": str(device)}


def as_function(program: Program, device: str | torch.device) -> Callable[..., tuple[torch.Tensor, ...]]:
    names = names_for(device)
    exec(compile(function_text(program), "<model>", "exec"), names)
    function: Callable[..., tuple[torch.Tensor, ...]] = names["model"]
    return function


def function_text(program: Program) -> str:
    """Defines `model(*inputs)`, which returns a tuple."""
    lines = [*_body(program.nodes), f"return {_tuple_text(program.outputs)}"]
    parameters = ", ".join(str(spec.name) for spec in program.inputs)
    return f"def model({parameters}):\n" + "".join(f"    {line}\n" for line in lines)


def _body(nodes: tuple[Node, ...]) -> Iterator[str]:
    for no_grad, run in groupby(nodes, lambda node: node.no_grad):
        yield from ["with torch.no_grad():"] * no_grad
        yield from ("    " * no_grad + statement(node) for node in run)


def statement(node: Node) -> str:
    if node.op == "setitem" and len(node.args) == 3:
        return f"{_indexed(node)} = {arg_text(node.args[2])}"
    if node.results is None:
        return expression(node)
    return f"{node.results if isinstance(node.results, Ref) else _tuple_text(node.results)} = {expression(node)}"


def expression(node: Node) -> str:
    operator, args = find_operator(node.op), list(map(arg_text, node.args))
    if node.op == "getitem" and len(args) == 2:
        return _indexed(node)
    if node.op in _INFIX and len(args) == 2 and not node.keywords and node.operands:
        base = f"({args[0]})" if node.op == "pow" and args[0].startswith("-") else args[0]
        return f"{base} {_INFIX[node.op]} {args[1]}"
    for name, arg in node.keywords:
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            raise FusionError(f"expected the name of a parameter, got {name!r:.60}")
        args.append(f"{name}={arg_text(arg)}")
    if operator.prefix == METHOD:
        return f"{_subject(node)}.{node.op}({', '.join(args[1:])})"
    return f"{operator.prefix}{node.op}({', '.join(args)})"


def arg_text(arg: Arg) -> str:
    if isinstance(arg, Word):
        if arg.text not in WORDS:
            raise FusionError(f"expected a dtype, a memory format, `device` or `...`, got {arg.text!r:.60}")
        return arg.text
    if isinstance(arg, Slice):
        return f"slice({arg_text((arg.start, arg.stop, arg.step))[1:-1]})"
    if isinstance(arg, tuple):
        return f"[{', '.join(map(arg_text, arg))}]"
    if isinstance(arg, str):
        return f'"{arg}"' if arg.replace("_", "").isalpha() else ascii(arg)
    return str(arg) if arg is None or isinstance(arg, Ref) else number_text(arg)


def _subject(node: Node) -> Ref:
    if not node.args or not isinstance(node.args[0], Ref):
        raise FusionError("expected a tensor as the first argument")
    return node.args[0]


def _indexed(node: Node) -> str:
    def text(item: Arg) -> str:
        if not isinstance(item, Slice):
            return arg_text(item)
        return ":".join("" if part is None else arg_text(part) for part in vars(item).values()).removesuffix(":")

    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    return f"{_subject(node)}[{', '.join(map(text, index)) or '()'}]"


def _tuple_text(refs: tuple[Ref, ...]) -> str:
    return ", ".join(map(str, refs)) if len(refs) > 1 else f"({''.join(map(str, refs))}{',' * len(refs)})"
