"""What the interpreter's variables hold, besides plain numbers, strings and containers."""

import ast
from collections.abc import Callable, Iterable, Iterator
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
    firm: bool = False  # the script does give it, so no input may be made up in its place
    holds: tuple[Any, ...] = field(default=(), compare=False, repr=False)  # what it may be, or lead to
    is_tensor: bool = False  # it comes from torch, whose functions say by their names whether they write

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
    owner: Any = None  # what it is a method of
    writes: bool = False  # whether it changes its owner


@dataclass(eq=False)
class Lazy:
    """A generator, a `zip` or a dict's view: what it gives depends on when it is read, and on what it `holds`."""

    items: Iterable[Any]
    holds: tuple[Any, ...]


@dataclass(eq=False)
class Scope:
    names: dict[str, Any] = field(default_factory=dict)
    parent: "Scope | None" = None
    outer: dict[str, "Scope"] = field(default_factory=dict)  # where the names declared global or nonlocal live

    is_class: bool = False
    otherwise: Unknown | None = None  # for the names that code which is not followed may have added

    def levels(self) -> Iterator["Scope"]:
        """From here outwards. A class's names are not seen from its methods."""
        level: Scope | None = self
        while level is not None:
            if level is self or not level.is_class:
                yield level
            level = level.parent

    def find(self, name: str, default: Any = None) -> Any:
        for level in self.levels():
            if name in (names := level.outer.get(name, level).names):
                return names[name]
        return default

    def bind(self, name: str, value: Any) -> None:
        self.outer.get(name, self).names[name] = value

    def home(self, name: str, is_global: bool) -> "Scope":
        """Where `name` lives for a function that is made here, and declares it global or nonlocal."""
        levels = list(self.levels())
        return next((level for level in levels if not is_global and name in level.names), levels[-1])

    def share(self, name: str, is_global: bool) -> None:
        self.outer[name] = (self.parent or self).home(name, is_global)


@dataclass(eq=False)
class Function:
    name: str
    line: int
    parameters: ast.arguments
    defaults: dict[str, Any]
    body: list[Statement] | ast.expr
    scope: Scope
    yields: bool = False
    called: bool = False
    escaped: Unknown | None = None  # why it may be called where the importer does not see it

    @property
    def receiver(self) -> str | None:
        """The parameter through which it defines a fusion, if it is that kind of function."""
        for parameter in self.parameters.args:
            annotation = getattr(parameter.annotation, "id", None) or getattr(parameter.annotation, "attr", None)
            if parameter.arg == "fd" or annotation == "FusionDefinition":
                return parameter.arg
        return "self" if self.name == "definition" else None


@dataclass(eq=False)
class Class:
    members: dict[str, Any]
    base: Any = None

    def lineage(self) -> list[Any]:
        """Itself and its bases, of which the last may be one from outside the script."""
        found: list[Any] = [self]
        while isinstance(found[-1], Class) and found[-1].base is not None and len(found) < MAX_NESTING:
            found.append(found[-1].base)
        return found

    @property
    def is_definition(self) -> bool:
        return isinstance(root := self.lineage()[-1], Symbol) and root.path.endswith(".FusionDefinition")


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
        item = progress.current(item)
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
