"""What commands print. Results go to stdout, and everything else to stderr. Text is never read as markup."""

import json

from rich.console import Console
from rich.text import Text

from fuzz.wording import printable

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def print_error(message: str) -> None:
    stderr.print(Text.assemble(("error: ", "bold red"), printable(message)))


def print_warning(message: str) -> None:
    stderr.print(Text.assemble(("warning: ", "bold yellow"), printable(message)))


def print_progress(message: str) -> None:
    stderr.print(printable(message))
