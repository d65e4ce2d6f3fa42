"""Writes down the calls of a graph of torch.fx as a torch program, whether the graph is live or printed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch.fx.node import map_aggregate

from corpus.pytorch.case import Arg, Input, Node, Program, Ref, Slice, Word, renumbered
from corpus.pytorch.operators import BINARY, METHOD, OPERATORS, UNARY, WORDS, find_operator, writes
from corpus.pytorch.source import names_for, statement
from fuser import FusionError

# The names that Python's `operator` module has for listed operators.
_SAME_IN_PYTHON = "add sub mul pow matmul neg abs eq ne lt le gt ge getitem setitem"
_PYTHON = {name: name for name in _SAME_IN_PYTHON.split()} | {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "pos": "positive", "invert": "bitwise_not",
    "and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip
_PYTHON |= {f"i{name.strip('_')}": f"{op}_" for name, op in _PYTHON.items() if f"{op}_" in OPERATORS}
_CASTS = {name: getattr(torch, name) for name in ("float", "double", "half", "bfloat16", "long", "int", "bool")}
_SAME_IN_TORCH = frozenset(f"{UNARY} {BINARY} maximum minimum mm bmm".split())
_WITHOUT_EFFECT = ("torch.ops.aten._assert", "torch.ops.aten.sym_constrain", "torch._check", "torch._C._log_api_usage")
_IDLE_KEYWORDS = {"inplace": False, "pin_memory": False, "_stacklevel": 3, "out": None}


@dataclass(frozen=True, eq=False)
class Value:
    """What a name of the program stands for."""

    ref: Ref
    held: Any


class Transcript:
    """It runs each call as the program will spell it, on `device`. That shows how many results there are."""

    def __init__(self, device: str | torch.device) -> None:
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self._scope, self._numbers = names_for(device), count()

    def add_input(self, held: Any) -> Value:
        value = self._named(held)
        self.inputs.append(Input(value.ref, getattr(held, "requires_grad", False)))
        return value

    def call(self, path: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """`path` is a function's as torch.fx prints it, or `.name` for a method. Raises FusionError."""
        if path.startswith(_WITHOUT_EFFECT):
            return None
        if path == "operator.getitem" and isinstance(args[0], tuple | list):
            return args[0][held_by(args[1])]
        if path == "torch._C._set_grad_enabled":
            torch.set_grad_enabled(args[0])
            return None
        if path.startswith(METHOD) and path[1:] in _CASTS:
            path, args = ".to", [args[0], _CASTS[path[1:]], *args[1:]]
        node = _node(_listed_name(path, held_by(args[:1])), args, keywords)
        operands = [each for ref in node.operands if torch.is_tensor(each := self._scope[str(ref)])]
        code = compile(statement(node), "<model>", "exec" if node.op == "setitem" else "eval")
        try:
            result = eval(code, self._scope)
        except Exception as error:  # torch's Python functions raise nearly any class at a bad argument
            reason = str(error).strip().partition("\n")[0]
            raise FusionError(f"torch refuses this call of {path.lstrip('.')}: {reason:.300}") from None
        if result is None or (writes(node) and operands and result is operands[0] and isinstance(args[0], Value)):
            self.nodes.append(node)
            return None if result is None else args[0]
        if isinstance(result, tuple | list):
            values = tuple(map(self._named, result))
            self.nodes.append(replace(node, results=tuple(each.ref for each in values)))
            return values
        self.nodes.append(replace(node, results=(value := self._named(result)).ref))
        return value

    def program(self, returned: Any) -> Program:
        """It returns the tensors among `returned`."""
        leaves: list[Any] = []
        map_aggregate(returned, leaves.append)
        outputs = tuple(each.ref for each in leaves if isinstance(each, Value) and torch.is_tensor(each.held))
        inputs, nodes = self.inputs, self.nodes
        if all(node.no_grad for node in nodes) or not any(spec.requires_grad for spec in inputs):
            inputs, nodes = [Input(spec.name) for spec in inputs], [replace(node, no_grad=False) for node in nodes]
        return renumbered(Program(tuple(inputs), tuple(nodes), outputs))

    def _named(self, held: Any) -> Value:
        value = Value(Ref(next(self._numbers)), held)
        self._scope[str(value.ref)] = held
        return value


def held_by(values: Any) -> Any:
    return map_aggregate(values, lambda each: each.held if isinstance(each, Value) else each)


def _listed_name(path: str, first: Sequence[Any]) -> str:
    """The operator that surely means the same. `first` holds the first argument, if there is one."""
    module, _, name = path.rpartition(".")
    on_tensor = any(map(torch.is_tensor, first))
    if path.startswith("torch.ops."):
        namespace, _, packet = module.removeprefix("torch.ops.").partition(".")
        plain = namespace == "aten" and packet in _SAME_IN_TORCH and name in ("default", "Tensor", "Tensor_Scalar")
        return packet if plain and on_tensor else path.removeprefix("torch.ops.")
    if module == "operator" and name in _PYTHON:
        return _PYTHON[name] if on_tensor else _PYTHON[name].removesuffix("_")
    spellings = {
        METHOD: ("", "torch"),
        "torch.": ("torch", "torch.functional", *["", "torch.nn.functional"] * (name != "where")),
        "F.": ("torch.nn.functional", "torch._C._nn", *["torch"] * name.startswith("conv")),
    }
    if name in OPERATORS and module in spellings.get(prefix := OPERATORS[name].prefix, (prefix[:-1],)):
        return name
    raise FusionError(f"{path.lstrip('.'):.100} is not among the operators that an entry may name")


def _node(op: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Node:
    try:
        operator = find_operator(op)
    except FusionError:
        raise FusionError(f"{op:.100} is not among the operators that an entry may name") from None
    device = Word("device")  # a case runs on one device, whichever the graph named
    given = tuple(device if op == "to" and isinstance(each, str) else _arg(each) for each in args)
    named = {
        name: device if name == "device" else _arg(each)
        for name, each in keywords.items()
        if _IDLE_KEYWORDS.get(name, ...) is not each
    }
    node = Node(op, given, tuple(named.items()), no_grad=not torch.is_grad_enabled())
    if operator.family == "factory" and not any(map(torch.is_tensor, held_by(args))):
        return replace(node, keywords=tuple({**named, "device": device}.items()))
    return node


def _arg(given: Any) -> Arg:
    if isinstance(given, Value):
        return given.ref
    if isinstance(given, tuple | list):
        return tuple(map(_arg, given))
    if isinstance(given, slice):
        return Slice(_arg(given.start), _arg(given.stop), _arg(given.step))
    if isinstance(given, torch.device) or given is ...:
        return Word("..." if given is ... else "device")
    if given is None or type(given) in (bool, int, float, str):
        plain: Arg = given
        return plain
    if isinstance(given, torch.dtype | torch.memory_format | torch.layout) and str(given) in WORDS:
        return Word(str(given))
    raise FusionError(f"an entry cannot hold the argument {given!r:.60}")
