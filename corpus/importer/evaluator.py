"""Evaluates expressions. What it cannot work out becomes an Unknown, which says where and why."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from corpus.importer import tensors
from corpus.importer.library import Library, spoil
from corpus.importer.limits import MAX_NESTING, LimitError, Progress
from corpus.importer.statements import Statement
from corpus.importer.values import Function, Instance, Scope, Unknown, UnreadableError, require_known

# What Python itself, torch's meta tensors or the fuser's frontend raise for a wrong argument.
MISTAKES = (UnreadableError, ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_OWN_FUNCTION = re.compile(r"^(?:\S*<lambda>|_\w+)\(\)")  # as a TypeError names it


class Evaluator(ABC):
    def __init__(self) -> None:
        self.progress = Progress()
        self.library = Library(self.progress)
        self.first_line = 0  # of the statement being run, from which its nodes count their own
        self.depth = 0

    @abstractmethod
    def call(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any: ...

    @abstractmethod
    def attribute(self, value: Any, name: str) -> Any: ...

    @abstractmethod
    def lookup(self, name: str, scope: Scope) -> Any: ...

    @abstractmethod
    def skipped(self, node: ast.AST, scope: Scope, unknown: Unknown) -> None:
        """`node` is not evaluated, or not to its end, so whatever it would have done is in doubt."""

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        self.progress.spend()
        if isinstance(node, ast.Constant):
            return node.value
        self.descend()
        self.progress.line = self.first_line + node.lineno - 1
        try:
            return self._evaluate(node, scope)
        except MISTAKES as error:
            unknown = self.unknown(error)
            if not isinstance(node, ast.Call | ast.Attribute | ast.BinOp | ast.UnaryOp | ast.Subscript):
                self.skipped(node, scope, unknown)
            return unknown
        finally:
            self.depth -= 1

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
        elif isinstance(target, ast.Attribute):
            owner, line = self.evaluate(target.value, scope), self.progress.line
            if isinstance(owner, Instance):
                owner.attributes[target.attr] = value
            elif isinstance(owner, tensors.Sketch) and target.attr == "data":
                tensors.become(owner, value if isinstance(value, tensors.Sketch) else tensors.overwritten(owner, line))
        elif isinstance(target, ast.Subscript):
            self._store(self.evaluate(target.value, scope), self.evaluate(target.slice, scope), value)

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
                return self.lookup(node.id, scope)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value, scope), node.attr)
            case ast.Call():
                return self._call(node, scope)
            case ast.List() | ast.Tuple():
                items = self._spread(node.elts, scope)
                return items if isinstance(node, ast.List) else tuple(items)
            case ast.Dict() if None not in node.keys:
                keys = self._spread([key for key in node.keys if key], scope)
                require_known(keys, self.progress)
                return dict(zip(keys, self._spread(node.values, scope), strict=True))
            case ast.UnaryOp(op=ast.Not()):
                return not self.library.truth(self.evaluate(node.operand, scope))
            case ast.UnaryOp():
                return self.library.operate(node.op, self.evaluate(node.operand, scope))
            case ast.BinOp():
                return self.library.operate(node.op, self.evaluate(node.left, scope), self.evaluate(node.right, scope))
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
                return self.library.subscript(self.evaluate(node.value, scope), self.evaluate(node.slice, scope))
            case ast.Slice():
                return slice(*(part and self.evaluate(part, scope) for part in (node.lower, node.upper, node.step)))
            case ast.ListComp() | ast.GeneratorExp():
                return [self.evaluate(node.elt, inner) for inner in self._turns(node.generators, Scope({}, scope))]
            case ast.Lambda():
                return self.function("lambda", node.args, node.body, scope)
            case ast.NamedExpr():
                self.assign(node.target, value := self.evaluate(node.value, scope), scope)
                return value
            case ast.JoinedStr():
                return Unknown(self.progress.line, "formatted strings are not evaluated")
        raise UnreadableError(f"an expression of the kind {type(node).__name__} is not one that the importer follows")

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
                args.append(value if isinstance(value, Unknown) else Unknown(self.progress.line, "expected a dict"))
            else:
                keywords[keyword.arg] = value
        self.progress.line = self.first_line + node.lineno - 1
        return self.call(callee, args, keywords)

    def _spread(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                items.append(self.evaluate(node, scope))
                continue
            try:
                items += self.library.items(self.evaluate(node.value, scope))
            except MISTAKES as error:
                items.append(self.unknown(error))
        return items

    def _compare(self, node: ast.Compare, scope: Scope) -> Any:
        lhs, result = self.evaluate(node.left, scope), None
        for position, (op, comparator) in enumerate(zip(node.ops, node.comparators, strict=True)):
            if position and not self.library.truth(result):
                break
            result = self.library.operate(op, lhs, rhs := self.evaluate(comparator, scope))
            lhs = rhs
        return result

    def _turns(self, generators: Sequence[ast.comprehension], scope: Scope) -> Iterator[Scope]:
        if not generators:
            yield scope
            return
        if len(generators) > 10:
            raise LimitError("a comprehension nests more loops than the limit of 10")
        for item in self.library.items(self.evaluate(generators[0].iter, scope)):
            self.assign(generators[0].target, item, scope)
            if all(self.library.truth(self.evaluate(test, scope)) for test in generators[0].ifs):
                yield from self._turns(generators[1:], scope)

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
            return [self.unknown(error)] * len(targets)
        return items

    def _store(self, container: Any, index: Any, value: Any) -> None:
        if isinstance(container, tensors.Sketch):
            tensors.overwritten(container, self.progress.line)
        elif isinstance(container, list | dict):
            try:
                require_known(index, self.progress)
                container[index] = self.library.items(value) if isinstance(index, slice) else value
            except MISTAKES as error:
                spoil(container, self.unknown(error))
