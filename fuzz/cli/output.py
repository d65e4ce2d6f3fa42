"""What commands print. Results go to stdout, and everything else to stderr. Text is never read as markup."""

import json
import re
import shlex
from datetime import timedelta

from rich.console import Console
from rich.text import Text

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """With control characters escaped, so that text from a log or a file cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def print_error(message: str) -> None:
    stderr.print(Text.assemble(("error: ", "bold red"), printable(message)))


def print_warning(message: str) -> None:
    stderr.print(Text.assemble(("warning: ", "bold yellow"), printable(message)))


def print_progress(message: str) -> None:
    stderr.print(printable(message))


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def command_line(*words: object) -> str:
    """A fusefuzz command that can be pasted into a shell."""
    return shlex.join(["fusefuzz", *map(str, words)])
