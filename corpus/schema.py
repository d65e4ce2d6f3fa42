"""Reads parsed JSON into the types that annotations name. An error says where, and what was expected."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, fields
from enum import EnumType
from functools import cache
from itertools import islice
from types import UnionType
from typing import Annotated, Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

from corpus.entry import EntryError
from fuser import FusionError, __version__

T = TypeVar("T")
Reader = Callable[[Any], T]  # from parsed JSON to a value

_PLAIN = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


class FieldError(EntryError):
    """`path` leads to the field. It grows while the error rises, so reading what is right spends nothing on it."""

    def __init__(self, problem: str, *path: str | int) -> None:
        super().__init__(problem)
        self.path = list(path)

    def __str__(self) -> str:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in self.path)
        return f"{path.removeprefix('.')}: {self.args[0]}" if path else str(self.args[0])


class Schema(dict[Any, Reader[Any]]):
    """The reader of each type: the one put here, the one in `Annotated[T, reader]`, or else one made from the type.

    `exact` is for files that people edit. It refuses unknown keys, since a misspelt one would change the meaning
    without a word, and takes null for a key left out.
    """

    def __init__(self, exact: bool = False) -> None:
        self._exact = exact

    def __missing__(self, kind: Any) -> Reader[Any]:
        return self.setdefault(kind, self._reader(kind))

    def _reader(self, kind: Any) -> Reader[Any]:
        origin, arguments = get_origin(kind), get_args(kind)
        if kind is Any or kind in _PLAIN:
            return lambda data: data if kind is Any else plain(kind, data)
        if origin is Annotated:
            return lambda data: arguments[1](data)
        if origin is Literal or isinstance(kind, EnumType):
            words = {word: word for word in arguments} or dict(kind.__members__)
            what = f"one of {', '.join(words)}"
            return lambda data: words[data] if type(data) is str and data in words else expected(what, data)
        if origin is None:
            return self.record(kind)
        item = self[arguments[1 if origin in (dict, Mapping) else 0]]
        if origin in (Union, UnionType):  # with None
            return lambda data: None if data is None else item(data)
        if origin in (dict, Mapping):
            return lambda data: {key: at(key, item, value) for key, value in plain(dict, data).items()}
        return lambda data: origin(items(item, data))

    def record(self, kind: type[Any], **keys: str) -> Callable[..., Any]:
        """A reader for a dataclass, with the `keys` of fields that are stored under another name.

        Fields that are given to the reader are not read. The class may refuse what it gets with a ValueError.
        """
        hints = get_type_hints(kind, include_extras=True)
        names = {keys.get(each.name, each.name): each for each in fields(kind)}
        required = [key for key, each in names.items() if each.default is each.default_factory is MISSING]
        reader = cache(lambda key: self[hints[names[key].name]])

        def read(data: Any, /, **given: object) -> Any:
            check_keys(data, [key for key in required if key not in given], names if self._exact else data)
            for key, value in data.items():
                if key in names and key not in given and not (self._exact and value is None and key not in required):
                    given[names[key].name] = at(key, reader(key), value)
            try:
                return kind(**given)
            except (ValueError, FusionError) as error:
                raise FieldError(f"{error!s:.400}") from None

        return read


def expected(what: str, data: object, *path: str | int) -> NoReturn:
    text = "".join(islice(json.JSONEncoder().iterencode(data), 60))
    raise FieldError(f"expected {what}, got {text if len(text) <= 60 else text[:57] + '...'}", *path)


def at(step: str | int, read: Reader[T], data: object) -> T:
    """Reads `data`, which is at that key or index."""
    try:
        return read(data)
    except FieldError as error:
        error.path.insert(0, step)
        raise


def plain(kind: type[T], data: object) -> T:
    return data if type(data) is kind else expected(_PLAIN[kind], data)


def short_text(data: object) -> str:
    """A name or a path, which messages repeat."""
    return text if len(text := plain(str, data)) <= 4096 else expected("at most 4,096 characters", data)


def items(read: Reader[T], data: Any, most: int | None = None) -> tuple[T, ...]:
    if len(plain(list, data)) > (most or len(data)):
        raise FieldError(f"expected at most {most:,} items, got {len(data):,}")
    return tuple([at(index, read, each) for index, each in enumerate(data)])


def between(low: T, high: T) -> Reader[T]:
    """For integers, or for any numbers if the bounds are floats."""
    kind: Any = type(low)
    what = f"an integer from {low} to {high}" if kind is int else f"a number from {low:g} to {high:g}"
    return lambda data: kind(data) if type(data) in (int, kind) and low <= data <= high else expected(what, data)


def check_keys(data: Any, required: Collection[str], allowed: Collection[str]) -> None:
    for key in plain(dict, data):
        if key not in allowed:
            listed = ", ".join(allowed)
            raise FieldError(f"expected keys among {listed}; got {key!r:.60}, a typo or from a newer fusefuzz")
    for key in required:
        if key not in data:
            raise FieldError(f'expected the key "{key}", which is missing')


def check_version(document: Any, newest: int) -> None:
    """Comes first, since a newer format may differ in any other way."""
    check_keys(document, ["version"], document)
    if (version := at("version", between(1, 2**63 - 1), document["version"])) > newest:
        raise EntryError(
            f"written in a newer format (version {version}) than fusefuzz {__version__} reads "
            f"(version {newest}): upgrade fusefuzz"
        )
