"""What the interpreter's variables hold, besides plain numbers, strings and containers."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from corpus.importer.limits import MAX_ITEMS, MAX_NESTING, LimitError, Progress
from corpus.importer.statements import Statement


@dataclass(frozen=True)
class Unknown:
    """A value that could not be worked out. It does no harm unless a fusion needs it."""

    line: int
    cause: str
    missing: bool = False  # the text that would give it is absent, as opposed to beyond the importer
    past_limit: bool = False

    def __str__(self) -> str:
        return f"line {self.line}: {self.cause}"


class UnreadableError(Exception):
    """Makes the expression being evaluated Unknown."""

    def __init__(self, cause: str | Unknown) -> None:
        super().__init__(cause)
        self.cause = cause


@dataclass(frozen=True)
class Symbol:
    """An imported name, by its dotted path. Nothing is ever imported."""

    path: str


@dataclass(frozen=True)
class Builtin:
    """One of the importer's own functions. Unless it is `lenient`, an Unknown argument makes its result Unknown."""

    function: Callable[..., Any]
    lenient: bool = False
    shallow: bool = False  # it does not look inside lists, so their depth and length cost it nothing


@dataclass(eq=False)
class Scope:
    names: dict[str, Any] = field(default_factory=dict)
    parent: "Scope | None" = None
    outer: dict[str, "Scope"] = field(default_factory=dict)  # where the names declared global or nonlocal live

    def bind(self, name: str, value: Any) -> None:
        self.outer.get(name, self).names[name] = value

    def share(self, name: str, is_global: bool) -> None:
        home = self.parent
        while home is not None and home.parent is not None and (is_global or name not in home.names):
            home = home.parent
        self.outer[name] = home or self


@dataclass(eq=False)
class Function:
    name: str
    line: int
    parameters: ast.arguments
    defaults: dict[str, Any]
    body: list[Statement] | ast.expr
    scope: Scope
    called: bool = False


@dataclass(eq=False)
class Class:
    members: dict[str, Any]
    is_definition: bool


@dataclass(eq=False)
class Instance:
    of: Class | None = None
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Bound:
    """A function with leading arguments supplied: a method, or a `functools.partial`."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)


def leaves(value: Any, progress: Progress) -> list[Any]:
    """What nested containers hold. Lists that share or contain themselves can be endless, so this is bounded."""
    found = []
    pending = [(value, 0)]
    visited = 0
    while pending:
        item, depth = pending.pop()
        if isinstance(item, list | tuple | dict | slice):
            inner = list(item.values()) if isinstance(item, dict) else item
            inner = (inner.start, inner.stop, inner.step) if isinstance(inner, slice) else inner
            visited += len(inner)
            progress.spend(len(inner))
            if visited > MAX_ITEMS or depth > MAX_NESTING:
                raise LimitError(f"a list is past the limit of {MAX_ITEMS:,} items or {MAX_NESTING} levels")
            pending += [(each, depth + 1) for each in reversed(inner)]
        else:
            if isinstance(item, range):
                progress.allocate(len(item))
            found.append(item)
    return found


def first_unknown(value: Any, progress: Progress) -> Unknown | None:
    return next((leaf for leaf in leaves(value, progress) if isinstance(leaf, Unknown)), None)


def require_known(value: Any, progress: Progress) -> None:
    if (unknown := first_unknown(value, progress)) is not None:
        raise UnreadableError(unknown)
