"""Recovers the text of a log or a report from the forms in which people save and paste it."""

import html
import json
import re
from collections.abc import Iterator
from html.parser import HTMLParser

# Where UTF-8 has no reading for a byte, Python keeps it as a lone surrogate. Windows' own encoding has one.
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
# What word processors and web pages put in place of plain characters.
_PLAIN = {
    **dict.fromkeys(map(ord, "\u00a0\u2007\u2009\u202f\u3000"), " "),
    **dict.fromkeys(map(ord, "\u2018\u2019"), "'"),
    **dict.fromkeys(map(ord, "\u201c\u201d"), '"'),
    **dict.fromkeys(map(ord, "\u2010\u2011\u2013\u2212"), "-"),
    **dict.fromkeys(map(ord, "\x00\x0c\x1a\u00ad\u200b\u200e\u200f\u2060\ufeff"), ""),
    **dict.fromkeys(map(ord, "\r\x85\u2028\u2029"), "\n"),
}
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_LINK = re.compile(r"\[([^\[\]\n]{1,500})\]\((?:https?|file|vscode[\w-]*):[^\s()]{0,1000}\)")
_ENTITY = re.compile(r"&(?:quot|amp|lt|gt|nbsp|apos|#\d{2,3}|#x[0-9a-fA-F]{2});")
_PAGE = re.compile(r"\s*(?:<\?xml[^>]{0,200}>\s*)?<(?:!doctype html|html|body|div|pre|!-- saved from)", re.IGNORECASE)
_ESCAPED_BREAK = re.compile(r"\\n(?:Exception raised from|frame #|Error from segm|Expected | {2,16}\w{1,20} = fd\.)")
_LEVEL = r"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL)"
_TIME = r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
# Each takes one space after it at most, so that a script behind it keeps its indentation.
_PREFIX = re.compile(
    rf"""(?:
        [ ]{{0,8}}>(?!>>)                                           # quoted in a reply
      | [ ]{{0,8}}\[(?:rank|default)\d+\]:                          # torchrun
      | \d{{1,4}}:(?=[ ]|$)                                         # srun, ctest
      | \(\w+[ ]pid=\d+[^()\n]{{0,40}}\)                            # Ray, vLLM
      | [ ]{{0,8}}[EWIVF]\d{{4}}[ ][\d:.]{{8,18}}[ ]+\d+[ ]\S{{1,200}}:\d+\]  # glog, as torch writes it
      | \[\d+/\d+(?:_\d+)?\]                                        # Dynamo's compile id
      | [ ]{{0,8}}\[?{_TIME}\]?(?:[ ]-(?=[ ]))?
      | {_LEVEL}:[\w.]{{1,60}}: | \[{_LEVEL}\]:? | {_LEVEL}(?:[ ]-|:)?(?=[ ](?!=)|$)
      | E(?=[ ]{{3}}|[ ]*$)                                         # pytest
    )[ ]?""",
    re.VERBOSE,
)
_MAX_PREFIXES = 12


def characters(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte order mark, or Windows-1252. Damage spoils only its own place."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace").translate(_WINDOWS_1252)


def decode(data: bytes) -> str:
    """The text in a file: plain, a web page, a notebook or an issue as JSON."""
    # A log that was rotated while it was being written starts with a run of NULs.
    text = characters(data.lstrip(b"\0") if data.startswith(bytes(4)) else data)
    if _PAGE.match(text):
        page = _PageText()
        try:
            page.feed(text)
            page.close()
        except AssertionError:  # how html.parser refuses a malformed declaration
            return text
        return "".join(page.pieces)
    if text.lstrip()[:1] in ("{", "["):
        try:
            return "\n".join(_json_strings(json.loads(text))) or text
        except (ValueError, RecursionError):
            return text
    return text


def clean_lines(text: str) -> list[tuple[int, str]]:
    """(line number, text) without colours, links, entities, quote marks and log prefixes. Indentation stays."""
    text = _COLOUR.sub("", re.sub(r"\r\r?\n", "\n", text)).translate(_PLAIN)
    text = _ENTITY.sub(lambda match: html.unescape(match.group()).translate(_PLAIN), _LINK.sub(r"\1", text))
    return [
        (number, _without_prefixes(part).rstrip())
        for number, line in enumerate(text.split("\n"), 1)
        for part in _unescaped(line)
    ]


def _unescaped(line: str) -> list[str]:
    """A message or a script that went through repr() or JSON stands on one line."""
    if "\\n" not in line or not _ESCAPED_BREAK.search(line):
        return [line]
    return re.split(r"(?:\\r)?\\n", re.sub(r"""\\(["'])""", r"\1", line))


def _without_prefixes(line: str) -> str:
    start = 0
    for _ in range(_MAX_PREFIXES):
        if (prefix := _PREFIX.match(line, start)) is None:
            break
        start = prefix.end()
    return line[start:]


def _json_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _json_strings(item)
    elif isinstance(value, list):
        for item in value:
            # A notebook holds a cell as a list of lines, each with its line end.
            yield from [item.removesuffix("\n")] if isinstance(item, str) else _json_strings(item)


class _PageText(HTMLParser):
    _BREAKS = frozenset({"br", "div", "h1", "h2", "h3", "li", "p", "pre", "title", "tr"})
    _HIDDEN = frozenset({"script", "style"})

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._hidden = tag in self._HIDDEN
        if tag in self._BREAKS:
            self.pieces.append("\n")

    def handle_endtag(self, tag: str) -> None:
        self._hidden = False
        if tag in self._BREAKS - {"br"}:
            self.pieces.append("\n")

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.pieces.append(data)
