"""Strict JSON that people can read and edit, within limits on the time and memory that parsing takes."""

import json
import math
import re
from collections import Counter
from typing import Any

from corpus.entry import EntryError

MAX_FILE_BYTES = 64 * 2**20
MAX_VALUES = 4_000_000  # keys included. Two bytes of text can cost Python a hundred, so the size alone bounds little.
MAX_DEPTH = 32
_MAX_INTEGER_DIGITS = 400
# JSON has no NaN or infinity, and many tools drop the sign of a zero.
SPELLED_FLOATS = ("nan", "inf", "-inf", "-0.0")

# One of `[{,:` stands before each key and each value. Being possessive, this counts those in constant memory.
_TOO_MANY_VALUES = re.compile(rf'(?:(?:[^"[{{,:]++|"(?:[^"\\]++|\\.)*+")*+[{{[,:]){{{MAX_VALUES}}}+')
_TOO_DEEP = f"expected JSON nested at most {MAX_DEPTH} deep, got deeper"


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
    return repr(number) if repr(number) in SPELLED_FLOATS else number


def parse(raw: bytes, **hooks: Any) -> Any:
    """`json.loads`, unless `raw` is past a limit. Raises EntryError."""
    if len(raw) > MAX_FILE_BYTES:
        raise EntryError(f"expected at most {MAX_FILE_BYTES >> 20} MiB, got a larger file")
    try:
        text = raw.decode(json.detect_encoding(raw), "surrogatepass")
        if not text or text.isspace():
            raise EntryError("expected JSON, got an empty file")
        if len(text) > MAX_VALUES and _TOO_MANY_VALUES.match(text):
            raise EntryError(f"expected at most {MAX_VALUES:,} keys and values, got more")
        return json.loads(text, **hooks)
    except UnicodeDecodeError as error:
        raise EntryError(f"expected UTF-8 or UTF-16 text, got other bytes at offset {error.start}") from None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise EntryError(f"not valid JSON at line {error.lineno}, column {error.colno}: {problem}") from None
    except RecursionError:
        raise EntryError(_TOO_DEEP) from None


def loads(raw: bytes) -> Any:
    """As `parse`, and refuses repeated keys, numbers that JSON lacks, and deep nesting."""
    data = parse(raw, object_pairs_hook=_object, parse_int=_integer, parse_float=_finite, parse_constant=_finite)
    level = [[data]]
    for _ in range(MAX_DEPTH):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        if not (level := [child for each in children for child in each if type(child) in (dict, list) and child]):
            return data
    raise EntryError(_TOO_DEEP)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise EntryError(f"expected each key of an object once, got {repeated!r:.60} twice")
    return found


def _integer(text: str) -> int:
    if len(text) > _MAX_INTEGER_DIGITS:
        raise EntryError(f"expected an integer of at most {_MAX_INTEGER_DIGITS} digits, got one of {len(text)}")
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise EntryError(f'expected a finite number or one of the strings "nan", "inf" and "-inf", got {text:.60}')
    return number
