"""Evaluates expressions. What it cannot work out becomes an Unknown, which says where and why."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from corpus.importer import tensors
from corpus.importer.doubts import Doubts
from corpus.importer.library import Library
from corpus.importer.limits import MAX_NESTING, LimitError, Progress
from corpus.importer.mentions import mentions, reflects
from corpus.importer.statements import Statement
from corpus.importer.values import Function, Instance, Lazy, Scope, Symbol, Unknown, UnreadableError, require_known

# What Python itself, torch's meta tensors or the fuser's frontend raise for a wrong argument.
MISTAKES = (UnreadableError, ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_OWN_FUNCTION = re.compile(r"^(?:\S*<lambda>|_\w+)\(\)")  # as a TypeError names it
_NO_PARAMETERS = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])


class Evaluator(ABC):
    def __init__(self) -> None:
        self.progress = Progress()
        self.library = Library(self.progress)
        self.doubts = Doubts(self.progress, self.library)
        self.first_line = 0  # of the statement being run, from which its nodes count their own
        self.depth = 0

    @abstractmethod
    def call(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any: ...

    @abstractmethod
    def attribute(self, value: Any, name: str) -> Any: ...

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        self.progress.spend()
        if isinstance(node, ast.Constant):
            return node.value
        self.descend()
        self.progress.line = self.first_line + node.lineno - 1
        try:
            return self.progress.current(self._evaluate(node, scope))
        except MISTAKES as error:
            return self.doubts.skip(node, scope, self.unknown(error))
        finally:
            self.depth -= 1

    def reading(self, read: Callable[..., Any], *operands: Any) -> Any:
        """`read` changes none of its operands, so they stay known even where it fails."""
        try:
            return read(*map(self.progress.current, operands))
        except MISTAKES as error:
            return self.doubts.derive(operands, self.unknown(error))

    def descend(self) -> None:
        if self.depth >= MAX_NESTING:
            raise LimitError(f"expressions, blocks and calls nest deeper than the limit of {MAX_NESTING}")
        self.depth += 1

    def unknown(self, error: Exception) -> Unknown:
        if isinstance(error, UnreadableError):
            return error.cause if isinstance(error.cause, Unknown) else Unknown(self.progress.line, error.cause)
        message = _OWN_FUNCTION.sub("as the importer follows it, this function", str(error).partition("\n")[0][:200])
        return Unknown(self.progress.line, f"{type(error).__name__}: {message}")

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            scope.bind(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            for inner, item in zip(target.elts, self._unpacked(target.elts, value), strict=True):
                self.assign(inner.value if isinstance(inner, ast.Starred) else inner, item, scope)
        elif isinstance(target, ast.Attribute | ast.Subscript):
            owner = self.evaluate(target.value, scope)
            key = target.attr if isinstance(target, ast.Attribute) else self.evaluate(target.slice, scope)
            try:
                (self._set_attribute if isinstance(target, ast.Attribute) else self._set_item)(owner, key, value)
            except MISTAKES as error:
                may_be = owner.holds if isinstance(owner, Unknown) and key == "data" else ()
                self.doubts.lose([owner, *may_be, key, value], self.unknown(error))

    def function(
        self, name: str, parameters: ast.arguments, body: list[Statement] | ast.expr, scope: Scope
    ) -> Function:
        positional = [*parameters.posonlyargs, *parameters.args]
        given = [*zip(positional[::-1], parameters.defaults[::-1], strict=False)]
        given += [(arg, node) for arg, node in zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True) if node]
        defaults = {arg.arg: self.evaluate(node, scope) for arg, node in given}
        return Function(name, self.first_line, parameters, defaults, body, scope)

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Name():
                found = scope.find(node.id, scope)
                return self.library.global_name(node.id, scope) if found is scope else found
            case ast.Attribute() if not reflects(node):
                return self.reading(self.attribute, self.evaluate(node.value, scope), node.attr)
            case ast.Call():
                return self._call(node, scope)
            case ast.List() | ast.Tuple():
                items = self._spread(node.elts, scope)
                return items if isinstance(node, ast.List) else tuple(items)
            case ast.Dict() if None not in node.keys:
                parts = self._spread(
                    [part for pair in zip(node.keys, node.values, strict=True) for part in pair], scope
                )
                require_known(parts[::2], self.progress)
                return dict(zip(parts[::2], parts[1::2], strict=True))
            case ast.UnaryOp(op=ast.Not()):
                return self.reading(lambda value: not self.library.truth(value), self.evaluate(node.operand, scope))
            case ast.UnaryOp():
                return self._operate(node.op, self.evaluate(node.operand, scope))
            case ast.BinOp():
                return self._operate(node.op, self.evaluate(node.left, scope), self.evaluate(node.right, scope))
            case ast.BoolOp():
                for operand in node.values[:-1]:
                    if self.library.truth(value := self.evaluate(operand, scope)) == isinstance(node.op, ast.Or):
                        return value
                return self.evaluate(node.values[-1], scope)
            case ast.Compare():
                return self._compare(node, scope)
            case ast.IfExp():
                chosen = node.body if self.library.truth(self.evaluate(node.test, scope)) else node.orelse
                return self.evaluate(chosen, scope)
            case ast.Subscript():
                return self.reading(self.library.subscript, *self._spread([node.value, node.slice], scope))
            case ast.Slice():
                return slice(*(part and self.evaluate(part, scope) for part in (node.lower, node.upper, node.step)))
            case ast.ListComp():
                return list(self._comprehension(node, scope))
            case ast.GeneratorExp():
                return Lazy(
                    self._comprehension(node, scope), (self.function("generator", _NO_PARAMETERS, node, scope),)
                )
            case ast.Lambda():
                return self.function("lambda", node.args, node.body, scope)
            case ast.NamedExpr():
                self.assign(node.target, value := self.evaluate(node.value, scope), scope)
                return value
            case ast.JoinedStr():
                parts = [part.value for part in ast.walk(node) if isinstance(part, ast.FormattedValue)]
                unknown = Unknown(self.progress.line, "formatted strings are not evaluated")
                return replace(self.doubts.derive(self._spread(parts, scope), unknown), holds=(), is_tensor=False)
        kind = (
            f"the attribute {node.attr}" if isinstance(node, ast.Attribute) else f"a {type(node).__name__} expression"
        )
        raise UnreadableError(f"{kind} is not one that the importer follows")

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        return self.reading(partial(self.library.operate, op), *operands)

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        callee = self.evaluate(node.func, scope)
        args = self._spread(node.args, scope)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, scope)
            if keyword.arg is None and isinstance(value, dict) and all(isinstance(key, str) for key in value):
                self.progress.spend(len(value))
                keywords |= value
            elif keyword.arg is None:
                raise UnreadableError(value if isinstance(value, Unknown) else "expected a dict")
            else:
                keywords[keyword.arg] = value
        self.progress.line = self.first_line + node.lineno - 1
        return self.call(callee, args, keywords)

    def _spread(self, nodes: Sequence[Any], scope: Scope) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.library.items(self.evaluate(node.value, scope))
            else:
                items.append(self.evaluate(node, scope))
        return items

    def _compare(self, node: ast.Compare, scope: Scope) -> Any:
        lhs, result = self.evaluate(node.left, scope), None
        for position, (op, comparator) in enumerate(zip(node.ops, node.comparators, strict=True)):
            if position and not self.library.truth(result):
                break
            result = self._operate(op, lhs, rhs := self.evaluate(comparator, scope))
            lhs = rhs
        return result

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, scope: Scope) -> Iterator[Any]:
        if len(node.generators) > 10:
            raise LimitError("a comprehension nests more loops than the limit of 10")
        # Its loop variables are its own; what a walrus binds is not.
        own = {name for loop in node.generators for name in mentions(loop.target, self.progress).bound}
        outer = {name: scope.outer.get(name, scope) for name in mentions(node, self.progress).bound - own}
        turns = self._turns(node.generators, self.evaluate(node.generators[0].iter, scope), Scope({}, scope, outer))
        return (self.evaluate(node.elt, inner) for inner in turns)

    def _turns(self, loops: Sequence[ast.comprehension], iterable: Any, scope: Scope) -> Iterator[Scope]:
        for item in self.library.each(iterable):
            self.assign(loops[0].target, item, scope)
            if all(self.library.truth(self.evaluate(test, scope)) for test in loops[0].ifs):
                yield from self._turns(loops[1:], self.evaluate(loops[1].iter, scope), scope) if loops[1:] else [scope]

    def _unpacked(self, targets: Sequence[ast.expr], value: Any) -> list[Any]:
        try:
            items = self.library.items(value)
            star = next((at for at, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
            if star is not None and len(items) >= len(targets) - 1:
                end = len(items) - (len(targets) - 1 - star)
                items[star:end] = [items[star:end]]
            if len(items) != len(targets):
                raise UnreadableError(f"expected {len(targets)} values to unpack, got {len(items)}")
        except MISTAKES as error:
            return [self.doubts.derive([value], self.unknown(error))] * len(targets)
        return items

    def _set_attribute(self, owner: Any, name: Any, value: Any) -> None:
        unknown = Unknown(self.progress.line, f"setting the attribute {name} is not followed", firm=True)
        if isinstance(owner, Instance) and not name.startswith("__"):
            owner.attributes[name] = value
        elif isinstance(owner, tensors.Sketch) and name == "data":
            tensors.become(owner, value)
        elif not (isinstance(owner, tensors.Sketch) and name in ("requires_grad", "grad")):
            if isinstance(owner, Symbol):
                self.library.replace(f"{owner.path}.{name}", replace(unknown, holds=(value,)))
            raise UnreadableError(owner if isinstance(owner, Unknown) else unknown)

    def _set_item(self, owner: Any, index: Any, value: Any) -> None:
        if isinstance(owner, tensors.Sketch):
            tensors.overwritten(owner, self.progress.line)
        elif isinstance(owner, list | dict):
            require_known(index, self.progress)
            self.progress.spend(len(owner) if isinstance(index, slice) else 1)
            owner[index] = self.library.items(value) if isinstance(index, slice) else value
        else:
            raise UnreadableError(owner if isinstance(owner, Unknown) else "expected a list or a tensor to store into")
