"""Strips from a report's lines what stands around its code: prompts, fences, gutters and tracebacks."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from corpus.importer.limits import MAX_LINES, MAX_SCRIPTS, LimitError
from oracles.failures.saved_text import clean_lines

RECORDING = re.compile(r"\.[oO]ps\.\w+\(|\.(?:define_\w+|from_pytorch|add_output)\(")

_PROMPT = re.compile(r" {0,16}(?:In ?\[[\d *]{1,6}\]:|\.{3,6}:|>>>)(?: |$)|\.\.\. (?=.*\S)")
_FENCE = re.compile(r"(?:`{3,12}|~{3,12})(?:(?:python3?|py|pycon|text|console|shell|bash|sh|cpp|c\+\+)\b ?)?")
_MARKUP = re.compile(r"</?(?:pre|code|details|summary|p|br)(?: [^<>]{0,200}| ?/)?>")
_MARKDOWN_ESCAPE = re.compile(r"\\(?=[_*\[\]#`>~.()=+-])")
_ANCHOR = re.compile(r"def \w+\( ?fd\b|with (?:\w+\.)?FusionDefinition\(|import torch$")
_FRAME = re.compile(r'\s*File "[^"]*", line \d+')
_MAX_GUTTERS = 8
_GUTTER_WIDTH = 300


class Line(NamedTuple):
    number: int
    indent: int
    text: str


def code_lines(text: str) -> list[Line]:
    """The lines that are not blank, with whatever code they hold at its own indentation. Raises LimitError."""
    numbered = list(islice(clean_lines(text), MAX_LINES + 1))
    if len(numbered) > MAX_LINES:
        raise LimitError(f"line {numbered[-1][0]}: the file has more lines of text than the limit of {MAX_LINES:,}")
    numbered = [(number, _MARKDOWN_ESCAPE.sub("", line)) for number, line in numbered]
    numbered = [
        (number, line[prompt.end() :] if (prompt := _PROMPT.match(line)) else line) for number, line in numbered
    ]
    for gutter in islice(_gutters([line for _, line in numbered]), _MAX_GUTTERS):
        numbered = [(number, gutter.sub("", line, count=1)) for number, line in numbered]

    lines = []
    frame_indent = None
    for number, line in numbered:
        line = _MARKUP.sub("", _FENCE.sub("", line)).expandtabs().rstrip()
        indent = len(line) - len(line.lstrip())
        quoted_by_traceback = frame_indent is not None and indent > frame_indent
        if line and not quoted_by_traceback:
            frame_indent = indent if _FRAME.match(line) else None
            lines.append(Line(number, indent, line.lstrip()))
    return lines


def _gutters(lines: list[str]) -> Iterator[re.Pattern[str]]:
    """Prefixes of no known form, such as a job's name or line numbers: what a script's first lines all start with."""
    anchors = ((position, _ANCHOR.search(line, 0, _GUTTER_WIDTH)) for position, line in enumerate(lines))
    prefixes = ((position, lines[position][: anchor.start()].strip(" ")) for position, anchor in anchors if anchor)
    shapes = set()
    for position, prefix in islice(((at, text) for at, text in prefixes if text and text[0] != "#"), MAX_SCRIPTS):
        words = [re.escape(word.rstrip(" ")) for word in re.split(r"\d+", prefix)]
        shape = r" *+\d++".join(words)
        pattern = re.compile(rf"^ *+{shape}(?: |$|(?<=\W))")
        following = [later for later in lines[position + 1 : position + 4] if later]
        if shape not in shapes and following and all(map(pattern.match, following[:2])):
            shapes.add(shape)
            yield pattern
