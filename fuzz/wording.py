"""Counts, times and commands as the terminal and the report spell them."""

import re
import shlex
from datetime import timedelta
from pathlib import Path

from corpus.entry import Mark

DEFAULT_TIMEOUT = 60.0

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """With control characters escaped, so that text from a log or a file cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def is_web_link(text: str) -> bool:
    return re.fullmatch(r"https?://[^\s\x00-\x1f]+", text, re.IGNORECASE) is not None


def mark_text(mark: Mark) -> str:
    words = {"wontfix": "will not be fixed", "duplicate": f"duplicate of {mark.of}"}.get(mark.state, mark.state)
    return f"{words}: {mark.link}" if mark.link else words


def command_line(*words: object) -> str:
    """A fusefuzz command that can be pasted into a shell."""
    return shlex.join(["fusefuzz", *map(str, words)])


def replay_command(entry: Path, kind: str, device: str | None, timeout: float = DEFAULT_TIMEOUT) -> str:
    """The command that shows a campaign's finding again."""
    options = ["--device", device] if device else []
    if kind == "hang" and timeout != DEFAULT_TIMEOUT:
        options += ["--timeout", f"{timeout:g}"]
    return command_line("replay", f"./{entry}" if str(entry).startswith("-") else entry, *options)
