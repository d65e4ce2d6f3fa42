"""The rule for all that the importer does not follow: whatever it may have touched is unknown from then on.

Code may touch what it names, what it is handed, and all that those lead to. A list, a tensor or an object that was
touched is lost for good and under each of its names, since the code may have kept it. A function that was reached has
escaped: any code that is not followed may call it, then or later.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from corpus.importer.definitions import Definition, OpsOf
from corpus.importer.library import Library
from corpus.importer.limits import Progress
from corpus.importer.mentions import LOOKING, REFLECTIVE, Code, Mentions, mentions, of_function
from corpus.importer.tensors import Defaults, Sketch, Storage
from corpus.importer.values import Bound, Builtin, Class, Function, Instance, Lazy, Scope, Symbol, Unknown

_Later = tuple[Mentions, Scope]


class Doubts:
    def __init__(self, progress: Progress, library: Library) -> None:
        self._progress = progress
        self._library = library
        self._escaped: dict[object, _Later] = {}

    def skip(self, code: Code, scope: Scope, unknown: Unknown) -> Unknown:
        """`code` is not followed, or may have run only in part. Gives what stands for its result."""
        found = mentions(code, self._progress)
        if _only_reads(found, scope):
            return self.derive([scope.find(name) for name in found.used], unknown)
        for name, is_global in found.shared.items():
            scope.share(name, is_global)
        if found.defers:
            self._escaped[found] = replace(found, bound=found.bound & found.shared.keys()), scope
        return self.lose(list(self._named(found, scope, unknown)), unknown)

    def lose(self, values: Iterable[Any], unknown: Unknown) -> Unknown:
        """`values` are handed to code that is not followed. Gives what stands for its result."""
        lost = replace(unknown, firm=True, holds=(), is_tensor=False)
        pending = [*values]
        for found, scope in self._escaped.values():
            pending += self._named(found, scope, lost)
        reached: dict[int, Any] = {}
        while pending:
            self._progress.spend()
            if id(value := pending.pop()) not in reached:
                reached[id(value)] = value
                pending += self._touch(value, lost)

        # What is lost needs no more watching. These can still be harmed, or do harm, through whatever kept them.
        live = tuple(value for value in reached.values() if isinstance(value, Scope | Storage | Function))
        lost = replace(lost, holds=live)
        for key, value in reached.items():
            if isinstance(value, list | dict | Sketch | Lazy | Class | Defaults) or type(value) is Instance:
                self._progress.lost.setdefault(key, (value, lost))
            elif isinstance(value, Definition) and value.is_open:
                # Whatever was to fill it is no script of its own.
                for function in (each for each in live if isinstance(each, Function) and each.receiver):
                    function.called, value.function_name = True, value.function_name or function.name
        return replace(unknown, holds=live, is_tensor=False)

    def derive(self, values: Sequence[Any], unknown: Unknown) -> Unknown:
        """What stands for the result of reading `values` in a way that is not followed. It may be a part of them."""
        held: dict[int, Any] = {}
        running, pending = [], [*values]
        while pending:
            self._progress.spend()
            part = pending.pop()
            if isinstance(part, Unknown):
                pending += part.holds
            elif not isinstance(part, int | float | complex | str | slice | None) and id(part) not in held:
                held[id(part)] = part
                if isinstance(part, Lazy):  # to read it is to use it up
                    self._progress.lost.setdefault(id(part), (part, replace(unknown, holds=part.holds)))
                    pending += part.holds
                elif isinstance(part, Function) and _only_reads(found := of_function(part, self._progress), part.scope):
                    pending += [part.scope.find(name) for name in found.used]
                elif isinstance(part, Function | Bound | Class | Builtin):
                    running.append(part)
        if running:
            self.lose(running, unknown)
        is_tensor = all(isinstance(part, Sketch | Storage) for part in held.values()) and any(
            isinstance(value, Sketch) or (isinstance(value, Unknown) and value.is_tensor) for value in values
        )
        return replace(unknown, holds=tuple(held.values()), is_tensor=is_tensor)

    def _named(self, found: Mentions, scope: Scope, unknown: Unknown) -> Iterator[Any]:
        """Makes unknown the names that the code binds, and gives the values that it uses."""
        self._progress.spend(len(found.used) + len(found.bound) + len(found.attributes))
        yield from [scope.find(name) for name in found.used]
        for name in found.bound:
            home = scope.home(name, found.shared[name]) if name in found.shared else scope
            self._unbind(name, home, unknown)
        if found.reflects or any(scope.find(name) is None for name in found.used & REFLECTIVE):
            yield scope
        if any(name.startswith("set_default_") for name in found.used | found.attributes):
            yield self._library.defaults

    @staticmethod
    def _unbind(name: str, scope: Scope, unknown: Unknown) -> None:
        # A module stays, for the sake of `except ImportError: import other as nvfuser`.
        if not isinstance(old := scope.find(name), Symbol):
            holds = old.holds if isinstance(old, Unknown) else (old,)
            scope.bind(name, replace(unknown, firm=not unknown.missing, holds=holds, is_tensor=False))

    def _touch(self, value: Any, unknown: Unknown) -> Iterable[Any]:
        """Does to `value` what cannot wait, and gives what it leads to."""
        match value:
            case list() | tuple():
                return value
            case dict():
                return [*value, *value.values()]
            case Unknown(is_tensor=True):  # most are new tensors or views, which share no more than memory
                return [each.storage if isinstance(each, Sketch) else each for each in value.holds]
            case Unknown() | Lazy():
                return value.holds
            case Builtin():
                return [value.owner]
            case Bound():
                return [value.function, *value.args, *value.keywords.values()]
            case OpsOf():
                return [value.definition]
            case Sketch():
                return [value.storage]
            case Storage():
                value.caveat = f"what line {unknown.line} may write into it is left out"
            case Class():
                return [value.base, *value.members.values()]
            case Instance():
                if isinstance(value, Definition):
                    value.doubt(unknown)
                return [value.of, *value.attributes.values()]
            case Function():
                if value.escaped is None:
                    value.escaped = unknown
                    self._escaped[value] = of_function(value, self._progress), value.scope
                return [*value.defaults.values(), *self._named(*self._escaped[value], unknown)]
            case Scope():
                held = [value.parent, *value.names.values()]
                for name in list(value.names):
                    self._unbind(name, value, unknown)
                value.otherwise = replace(unknown, firm=False)
                return held
        return ()


def _only_reads(found: Mentions, scope: Scope) -> bool:
    redefined = any(scope.find(name) is not None for name in found.used & LOOKING)
    return not (found.acts or found.reflects or redefined) and REFLECTIVE.isdisjoint(found.used)
