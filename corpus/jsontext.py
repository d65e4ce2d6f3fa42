"""Strict JSON that people can read and edit, and a cursor over it whose errors say where."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from corpus.entry import EntryError

T = TypeVar("T")

MAX_DEPTH = 32
_MAX_INTEGER_DIGITS = 400
# JSON has no NaN or infinity, and many tools drop the sign of a zero.
_SPELLED_FLOATS = ("nan", "inf", "-inf", "-0.0")
_KIND_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


class Line(dict[str, Any]):
    """An object that is printed on one line."""


def dumps(data: object, indent: str = "") -> str:
    """Indented, except for each `Line`."""
    if isinstance(data, Line) or not isinstance(data, dict | list | tuple) or not data:
        return json.dumps(data, ensure_ascii=False, allow_nan=False)
    inner = indent + "  "
    if isinstance(data, dict):
        brackets, rows = "{}", [f"{dumps(str(key))}: {dumps(value, inner)}" for key, value in data.items()]
    else:
        brackets, rows = "[]", [dumps(item, inner) for item in data]
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(rows) + f"\n{indent}{brackets[1]}"


def encode_number(number: bool | int | float) -> bool | int | float | str:
    return repr(number) if repr(number) in _SPELLED_FLOATS else number


def loads(raw: bytes) -> "Cursor":
    """Parses UTF-8, UTF-16 or UTF-32 text, with or without a byte order mark."""
    too_deep = EntryError(f"expected JSON nested at most {MAX_DEPTH} deep, got deeper")
    if not raw.strip():
        raise EntryError("expected JSON, got an empty file")
    try:
        data = json.loads(
            raw, object_pairs_hook=_object, parse_int=_integer, parse_float=_finite, parse_constant=_finite
        )
    except UnicodeDecodeError as error:
        raise EntryError(f"expected UTF-8 or UTF-16 text, got other bytes at offset {error.start}") from None
    except json.JSONDecodeError as error:
        raise EntryError(f"not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise too_deep from None
    level = [data]
    for _ in range(MAX_DEPTH):
        level = [child for parent in level for child in _children(parent)]
    if level:
        raise too_deep
    return Cursor(data)


def _children(data: object) -> Collection[object]:
    return data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise EntryError(f"expected each key of an object once, got {key!r:.60} twice")
        found[key] = value
    return found


def _integer(text: str) -> int:
    if len(text) > _MAX_INTEGER_DIGITS:
        raise EntryError(f"expected an integer of at most {_MAX_INTEGER_DIGITS} digits, got one of {len(text)}")
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise EntryError(f'expected a finite number or one of the strings "nan", "inf" and "-inf", got {text:.60}')
    return number


@dataclass(frozen=True, slots=True)
class Cursor:
    """A part of a document, and the path to it."""

    data: Any
    path: str = ""

    def fail(self, problem: str) -> NoReturn:
        raise EntryError(f"{self.path}: {problem}" if self.path else problem)

    def expected(self, what: str) -> NoReturn:
        text = json.dumps(self.data)
        self.fail(f"expected {what}, got {text if len(text) <= 60 else text[:57] + '...'}")

    def read(self, kind: type[T]) -> T:
        if type(self.data) is not kind:
            self.expected(_KIND_NAMES[kind])
        return self.data

    def read_nullable(self, kind: type[T]) -> T | None:
        return None if self.data is None else self.read(kind)

    def __getitem__(self, key: str) -> "Cursor":
        if key not in self.read(dict):
            self.fail(f'expected the key "{key}", which is missing')
        return self.get(key)

    def get(self, key: str, default: object = None) -> "Cursor":
        """A key that is null counts as left out."""
        found = self.read(dict).get(key)
        return Cursor(default if found is None else found, f"{self.path}.{key}" if self.path else key)

    def allow(self, *keys: str) -> None:
        """Refuses other keys: a misspelt one would otherwise change the case without a word."""
        for key in self.read(dict):
            if key not in keys:
                self.fail(f"expected keys among {', '.join(keys)}; got {key!r:.60}, a typo or from a newer fusefuzz")

    def items(self, most: int) -> Iterator["Cursor"]:
        if len(self.read(list)) > most:
            self.fail(f"expected at most {most:,} items, got {len(self.data):,}")
        return (Cursor(item, f"{self.path}[{index}]") for index, item in enumerate(self.data))

    def choice(self, choices: Collection[T]) -> T:
        for choice in choices:
            if choice == self.data:
                return choice
        self.expected(f"one of {', '.join(map(str, choices))}")

    def integer(self, low: int, high: int) -> int:
        if not low <= (number := self.read(int)) <= high:
            self.expected(f"an integer from {low} to {high}")
        return number

    def number(self) -> bool | int | float:
        if self.data in _SPELLED_FLOATS:
            return float(self.data)
        if not isinstance(self.data, int | float):
            self.expected('a number, or "nan", "inf", "-inf" or "-0.0"')
        return self.data
