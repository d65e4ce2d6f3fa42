"""Recovers the text of a log or a report from the forms in which people save and paste it."""

import html
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter

# Where UTF-8 has no reading for a byte, Python keeps it as a lone surrogate. Windows' own encoding has one.
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
# What word processors and web pages put in place of plain characters.
_PLAIN = {
    **dict.fromkeys([*"\u00a0\u2007\u2009\u202f\u3000", "&nbsp;", "&#160;"], " "),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
    **dict.fromkeys("\x00\x0c\x1a\u00ad\u200b\u200e\u200f\u2060\ufeff", ""),
    **dict.fromkeys("\x85\u2028\u2029", "\n"),
}
_SURROGATE = re.compile("[\udc80-\udcff]")
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_LINK = re.compile(r"\[([^\[\]\n]{1,500})\]\((?:https?|file|vscode[\w-]*):[^\s()]{0,1000}\)")
_ENTITY = re.compile(r"&(?:quot|amp|lt|gt|nbsp|apos|#\d{2,3}|#x[0-9a-fA-F]{2});")
_JSON = re.compile(r"\s*+[{\[]")
_PAGE = re.compile(r"\s*+(?:<\?xml[^>]{0,200}>\s*+)?<(?:!doctype html|html|body|div|pre|!-- saved from)", re.IGNORECASE)
# Each alternative matches wherever it starts, closed or not, so nothing is scanned twice; html.parser promises less.
_HIDDEN = re.compile(r"<(script|style)\b.*?(?:</\1|\Z)[^>]*+>?|<!--.*?(?:-->|\Z)", re.IGNORECASE | re.DOTALL)
_BREAKING_TAG = re.compile(r"(?=</?(?:br|div|h[123]|li|p|pre|title|tr)\b)", re.IGNORECASE)
_TAG = re.compile(r"""<[a-zA-Z/!?](?:[^>=]++|=\s*+(?:"[^"]*+"?|'[^']*+'?)?)*+>?""")
_LONG_LINE = re.compile(r"^.{60,}", re.MULTILINE)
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
_MAX_MARKS = 2_000_000  # tags and entities of a page, or values of JSON; a file with more is read as plain text
_BLOCK = 2**14
_MAX_BLOCK = 2**24

# Starts a line that an editor shows as a part of the one before.
CONTINUED = "\0"


def characters(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte order mark, or Windows-1252. Damage spoils only its own place."""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace")
    return text if text.isascii() or not _SURROGATE.search(text) else text.translate(_WINDOWS_1252)


def decode(data: bytes) -> str:
    """The text in a file: plain, a web page, a notebook or an issue as JSON."""
    # A log that was rotated while it was being written starts with a run of NULs.
    text = characters(data.lstrip(b"\0") if data.startswith(bytes(4)) else data)
    if _PAGE.match(text) and sum(map(text.count, "<&=")) <= _MAX_MARKS:
        return html.unescape(_TAG.sub("", _BREAKING_TAG.sub("\n", _HIDDEN.sub("", text))))
    if _JSON.match(text) and sum(map(text.count, ",[{")) <= _MAX_MARKS:
        with suppress(ValueError, RecursionError):
            return "\n".join(_json_strings(json.loads(text))) or text
    return text


def clean_blocks(text: str) -> Iterator[str]:
    """`text` in runs of whole lines, without colours and typographic characters, and with escaped line ends undone.

    This much must happen before a search. It takes no step of Python for each line; `clean_line` does the rest.
    """
    for block in _blocks(text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")):
        block = _plain(_COLOUR.sub("", block) if "\x1b" in block else block)
        if "\\" in block and _ESCAPED_BREAK.search(block):
            block = _LONG_LINE.sub(_unescaped, block)
        yield from _blocks(block)


def clean_line(line: str) -> str:
    """Without links, entities, quote marks and log prefixes. Indentation stays."""
    line = line.removeprefix(CONTINUED)
    if "](" in line:
        line = _LINK.sub(itemgetter(1), line)
    if "&" in line and (unescaped := _ENTITY.sub(lambda entity: html.unescape(entity[0]), line)) != line:
        line = _plain(unescaped).replace("\n", " ")
    start = 0
    for _ in range(_MAX_PREFIXES):
        if (prefix := _PREFIX.match(line, start)) is None:
            break
        start = prefix.end()
    return line[start:].rstrip()


def clean_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not empty, each with its number in an editor."""
    first = 1
    for block in clean_blocks(text):
        for position, line in filter(itemgetter(1), enumerate(lines := block.split("\n"))):
            first -= line[0] == CONTINUED
            yield first + position, clean_line(line)
        first += len(lines)


def _blocks(text: str) -> Iterator[str]:
    """Without the line end between two. A line longer than `_MAX_BLOCK` is broken."""
    start = 0
    while (end := text.find("\n", start + _BLOCK, start + _MAX_BLOCK)) >= 0 or len(text) - start > _MAX_BLOCK:
        yield text[start : end if end >= 0 else start + _MAX_BLOCK]
        start = end + 1 if end >= 0 else start + _MAX_BLOCK
    yield text[start:]


def _plain(text: str) -> str:
    for typeset, plain in _PLAIN.items():
        text = text.replace(typeset, plain) if typeset[0] in text else text
    return text


def _unescaped(match: re.Match[str]) -> str:
    """A message or a script that went through repr() or JSON stands on one line."""
    if not _ESCAPED_BREAK.search(line := match[0]):
        return line
    line = line.replace('\\"', '"').replace("\\'", "'").replace("\\r\\n", "\\n")
    return line.replace("\\n", f"\n{CONTINUED}")


def _json_strings(document: object) -> Iterator[str]:
    pending = [document]
    while pending:
        if isinstance(value := pending.pop(), str):
            yield value
        elif isinstance(value, dict):
            pending += reversed(value.values())
        elif isinstance(value, list):
            # A notebook holds a cell as a list of lines, each with its line end.
            pending += [item.removesuffix("\n") if isinstance(item, str) else item for item in reversed(value)]
