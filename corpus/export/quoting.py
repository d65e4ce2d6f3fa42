"""Keeps titles, notes and failure text from becoming code or markup where they are printed."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def comment(text: str, marker: str = "#") -> str:
    """Comment lines. A backslash would carry a C++ comment on to the next line."""
    return "\n".join(f"{marker} {line}".rstrip(" \t\\") for line in visible(text).split("\n"))


def _backticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def fenced(text: str, language: str = "text") -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{visible(text).rstrip()}\n{fence}"


def inline(text: str) -> str:
    """A Markdown code span on one line, inside which no markup, link or @mention applies."""
    line = " ".join(visible(text).split())
    ticks, space = _backticks(line, 1), " " * ("`" in line or not line)
    return f"{ticks}{space}{line}{space}{ticks}"
