"""Reads the repros that PyTorch writes: `fx_graph_runnable.py`, and the scripts of its minifier.

Their text is parsed, and never run. The listed operators that it names are called on tensors without data.
"""

import ast
import math
import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch

from corpus.case import ScalarRecipe, TensorRecipe, Values
from corpus.entry import Entry
from corpus.importer.limits import MAX_ITEMS, MAX_OPS
from corpus.importer.lines import Line
from corpus.pytorch.case import Listed, Recipe, TorchCase, ViewOf
from corpus.pytorch.inputs import listed
from corpus.pytorch.operators import WORDS
from corpus.pytorch.settings import allowed_settings
from corpus.pytorch.transcript import Transcript, Value, held_by
from corpus.pytorch.validity import check_case
from corpus.recipes import storage_size
from corpus.targets import COMPILE, INDUCTOR, plain_target
from fuser import FusionError
from fuser.ir.dtypes import FROM_TORCH

_START = re.compile(r"class Repro\((?:torch\.)?nn\.Module\):")
_SETTING = re.compile(r"torch\._inductor\.config\.([\w.]+) = (.*)")
_SYMBOL = re.compile(r"([su]\d+) = (\d{1,18})")
_BACKEND = re.compile(r"""\bbackend=["'](\w+)["']""")
_SIGNS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.USub: "neg",
    ast.Invert: "invert", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_NAMES = {"inf": math.inf, "nan": math.nan, "Ellipsis": ...}
_NAMES |= {word: getattr(torch, word.removeprefix("torch.")) for word in WORDS if word.startswith("torch.")}
_LARGEST = 2**64


class TruncatedError(FusionError):
    pass


def repro_starts(lines: Sequence[Line]) -> list[int]:
    return [at for at, line in enumerate(lines) if _START.match(line.text)]


def read_repro(before: Sequence[Line], lines: Sequence[Line]) -> Entry:
    """`lines` start with its class, and its settings are among those `before`. Raises FusionError."""
    loader = next((at for at, line in enumerate(lines) if line.text.startswith("def load_args(")), None)
    if loader is None:
        raise TruncatedError(
            f"line {lines[-1].number}: expected `def load_args`, which gives the inputs, and found none"
        )
    methods = {each.name: each for each in _block(lines).body if isinstance(each, ast.FunctionDef)}
    if "forward" not in methods or not isinstance(methods["forward"].body[-1], ast.Return):
        raise TruncatedError(f"line {lines[0].number}: expected a `forward` that ends with `return`")
    rest = "\n".join(line.text for line in lines[loader:])
    has_gradients = "repro.after_aot" not in rest  # after AOTAutograd, a backward pass is a graph of its own
    reader = _Reader({match[1]: int(match[2]) for line in before if (match := _SYMBOL.fullmatch(line.text))})
    with torch.enable_grad():
        reader.run(_block(lines[loader:]).body)
        arguments = reader.make_inputs(has_gradients)
        reader.run(methods["__init__"].body if "__init__" in methods else [])
        parameters = [each.arg for each in methods["forward"].args.args[1:]]
        if len(parameters) != len(arguments):
            raise TruncatedError(
                f"line {lines[loader].number}: expected {len(parameters)} inputs, got {len(arguments)}"
            )
        reader.names.update(zip(parameters, arguments, strict=True))
        program = reader.transcript.program(reader.run(methods["forward"].body))
    notes = ["the script holds no values, so they are drawn as it would draw them: normal floats, and zeros"]
    target = plain_target(COMPILE + named[1]) if (named := _BACKEND.search(rest)) else INDUCTOR
    settings = dict(_settings(before)) if target == INDUCTOR else {}
    settings |= {"dynamic": True} if re.search(r"^run_repro\(.*tracing_mode=.symbolic", rest, re.MULTILINE) else {}
    notes += ["its autocast is left out; `fusefuzz capture` keeps that"] * ("autocast=True" in rest)
    check_case(case := TorchCase(program, (tuple(reader.call),), allowed_settings(settings, notes)))
    return Entry(case, target=target, notes=tuple(notes))


def _block(lines: Sequence[Line]) -> Any:
    """The class or the function that starts on the first line, with the file's own line numbers."""
    head = lines[0]
    text = [""] * head.number
    for line in (head, *takewhile(lambda line: line.indent > head.indent, lines[1:])):
        text += [""] * (line.number - len(text))
        text[line.number - 1] = " " * (line.indent - head.indent) + line.text
    try:
        return ast.parse("\n".join(text)).body[0]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        place, reason = getattr(error, "lineno", None) or head.number, getattr(error, "msg", error)
        raise TruncatedError(f"line {place}: it cannot be read as Python: {reason}") from None


def _settings(lines: Sequence[Line]) -> Iterator[tuple[str, object]]:
    for line in lines:
        if (match := _SETTING.fullmatch(line.text)) and not match[1].startswith("trace."):  # which wrote the file
            value: object = None
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                value = ast.literal_eval(match[2])
            yield match[1], value


class _Reader:
    def __init__(self, symbols: dict[str, int]) -> None:
        self.names: dict[str, Any] = {**_NAMES, **symbols}
        self.transcript = Transcript("meta")
        self.call: list[Recipe] = []
        self._loaded: list[tuple[int | None, Any, bool]] = []  # each input's storage, recipe and requires_grad
        self._storages = 0

    def run(self, statements: Sequence[ast.stmt]) -> Any:
        """What they return."""
        for statement in statements:
            try:
                if len(self.transcript.nodes) > MAX_OPS:
                    raise FusionError(f"the graph has more ops than the limit of {MAX_OPS:,}")
                if isinstance(statement, ast.Return) and statement.value:
                    return self._value(statement.value)
                self._statement(statement)
            except (FusionError, RuntimeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
                reason = str(error).partition("\n")[0]
                raise FusionError(f"line {statement.lineno}: {reason:.400}") from None
        return None

    def make_inputs(self, has_gradients: bool) -> list[Value]:
        """Those of `load_args`. Tensors with one storage become views of one more input."""
        users: dict[int | None, list[Any]] = {}
        for storage, recipe, _ in self._loaded:
            users.setdefault(storage, []).append(recipe)
        bases: dict[int, int] = {}
        arguments = []
        for storage, recipe, requires_grad in self._loaded:
            if storage is None or len(users[storage]) == 1:
                arguments.append(self._input(recipe, requires_grad and has_gradients))
                continue
            if (requires_grad and has_gradients) or recipe.dtype is not users[storage][0].dtype:
                raise FusionError("inputs share memory, and require gradients or differ in dtype")
            if storage not in bases:
                bases[storage], size = len(self.call), max(map(storage_size, users[storage]))
                self._input(replace(recipe, shape=(size,), strides=(1,), offset=0))
            arguments.append(self._input(recipe))
            self.call[-1] = ViewOf(
                position=bases[storage], shape=recipe.shape, strides=recipe.strides, offset=recipe.offset
            )
        return arguments

    def _input(self, recipe: TensorRecipe | Listed | ScalarRecipe, requires_grad: bool = False) -> Value:
        self.call.append(recipe)
        if isinstance(recipe, ScalarRecipe):
            return self.transcript.add_input(recipe.value)
        try:
            size = storage_size(recipe) if isinstance(recipe, TensorRecipe) else len(recipe.data)
            storage = torch.empty(size, dtype=recipe.dtype.torch, device="meta")
            tensor = storage.as_strided(recipe.shape, recipe.strides, getattr(recipe, "offset", 0))
            return self.transcript.add_input(tensor.detach().requires_grad_(requires_grad))
        except (RuntimeError, TypeError, ValueError) as error:
            raise FusionError(f"input {len(self.call) - 1}: {str(error).splitlines()[0]:.200}") from None

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=[ast.Subscript(value=subject, slice=index)], value=source):
                self.transcript.call("operator.setitem", list(map(self._value, (subject, index, source))), {})
            case ast.Assign(targets=[ast.Attribute() as attribute], value=source):
                self.names[ast.unparse(attribute)] = self._constant(source)
            case ast.Assign(targets=targets, value=source) if all(isinstance(each, ast.Name) for each in targets):
                self.names.update(dict.fromkeys(map(ast.unparse, targets), self._value(source)))
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as source):
                self.names[name] = self._value(source)
            case ast.AugAssign(target=ast.Name(id=name) as subject, op=sign, value=source) if type(sign) in _SIGNS:
                self.names[name] = self._operated(f"i{_SIGNS[type(sign)].strip('_')}", subject, source)
            case ast.Expr(ast.Call(func=ast.Attribute(attr="register_buffer"), args=[ast.Constant(name), source])):
                self.names[f"self.{name!s}"] = self._constant(source)
            case ast.Expr(ast.Call(func=ast.Attribute(attr="__init__"))) | ast.Pass():
                pass
            case ast.Expr(source):
                self._value(source)
            case _:
                raise FusionError(f"expected a statement as torch.fx prints them, got `{ast.unparse(statement):.60}`")

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self._value, items))
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self.names:
                return self.names[ast.unparse(node)]
            case ast.Subscript(subject, index):
                return self.transcript.call("operator.getitem", [self._value(subject), self._value(index)], {})
            case ast.UnaryOp(sign, operand) if type(sign) in _SIGNS:
                return self._operated(_SIGNS[type(sign)], operand)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _SIGNS:
                return self._operated(_SIGNS[type(sign)], left, right)
            case ast.Call():
                return self._called(node)
        raise FusionError(f"`{ast.unparse(node):.60}` is not defined, or is nothing that an entry can hold")

    def _operated(self, name: str, *operands: ast.expr) -> Any:
        values = list(map(self._value, operands))
        numbers = [each for each in held_by(values) if not torch.is_tensor(each)]
        if not all(isinstance(each, int | float) for each in numbers):
            raise FusionError("expected arithmetic on tensors and numbers")
        is_power = name.endswith("pow") and len(numbers) == 2
        if any(type(each) is int and abs(each) > _LARGEST for each in numbers) or (is_power and numbers[1] > 64):
            raise FusionError("expected integers of at most 64 bits")
        if any(isinstance(each, Value) for each in values):
            return self.transcript.call(f"operator.{name}", values, {})
        return getattr(operator, name)(*values)

    def _called(self, call: ast.Call) -> Any:
        path = ast.unparse(call.func)
        if path in ("device", "torch.device"):
            return torch.device("meta")
        args, keywords = self._arguments(call)
        if path == "slice":
            return slice(*args)
        if path == "reader.storage":
            self._storages += 1
            return self._storages
        if path == "reader.symint":
            return self._loaded.append((None, ScalarRecipe(operator.index(args[0])), False))
        if path == "reader.tensor":
            return self._load_tensor(*args, **keywords)
        if isinstance(call.func, ast.Attribute) and isinstance(self.names.get(ast.unparse(call.func.value)), Value):
            path, args = f".{call.func.attr}", [self._value(call.func.value), *args]
        if _most_pieces(path, held_by(args)) > MAX_ITEMS:
            raise FusionError(f"{path} may give more tensors than the limit of {MAX_ITEMS:,}")
        return self.transcript.call(path, args, keywords)

    def _arguments(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        return list(map(self._value, call.args)), {str(each.arg): self._value(each.value) for each in call.keywords}

    def _load_tensor(
        self,
        storage: int,
        shape: tuple[int, ...],
        stride: tuple[int, ...] | None = None,
        *,
        storage_offset: int = 0,
        dtype: torch.dtype = torch.float32,
        requires_grad: bool = False,
        is_leaf: bool = False,
    ) -> None:
        recipe = replace(self._drawn(shape, dtype, storage), offset=operator.index(storage_offset))
        strides = recipe.strides if stride is None else tuple(map(operator.index, stride))
        if len(strides) != len(shape):
            raise FusionError(f"expected {len(shape)} strides, got {len(strides)}")
        self._loaded.append((operator.index(storage), replace(recipe, strides=strides), bool(requires_grad)))

    def _constant(self, node: ast.expr, requires_grad: bool = False) -> Value:
        """A buffer or a parameter of the module."""
        path = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        match node:
            case ast.Call(func=ast.Attribute(value=inner, attr="cuda" | "to")):
                return self._constant(inner, requires_grad)
            case ast.Call(args=[inner]) if path == "torch.nn.Parameter":
                return self._constant(inner, requires_grad=True)
            case ast.Call() if path in ("tensor", "torch.randn", "torch.randint"):
                args, keywords = self._arguments(node)
                if path == "tensor":
                    return self._input(listed(torch.tensor(args[0], dtype=keywords.get("dtype"))), requires_grad)
                recipe = self._drawn(keywords.get("size", args[0]), keywords["dtype"], -len(self.call))
                return self._input(recipe, requires_grad)
        raise FusionError(f"expected a tensor, got `{ast.unparse(node):.60}`")

    def _drawn(self, shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> TensorRecipe:
        is_float = dtype.is_floating_point or dtype.is_complex if isinstance(dtype, torch.dtype) else False
        values = Values(kind="normal", seed=seed) if is_float else Values(kind="constant")
        like = torch.empty(shape, dtype=dtype, device="meta")
        return TensorRecipe(dtype=FROM_TORCH[like.dtype], shape=tuple(like.shape), strides=like.stride(), values=values)


def _most_pieces(path: str, args: Sequence[Any]) -> int:
    """Tensors without data can be of any size, but each piece that one is split into costs memory."""
    number = args[1] if len(args) > 1 and isinstance(args[1], int) else 0
    if "chunk" in path or "tensor_split" in path:
        return number
    longest: int = max(args[0].shape, default=0) if args and torch.is_tensor(args[0]) else 0
    return longest if "unbind" in path else longest // number if "split" in path and number else 0
