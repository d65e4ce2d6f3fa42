"""`fusefuzz report`."""

from pathlib import Path
from typing import Annotated

import typer

from corpus.store import write_atomically
from fuzz.cli.output import print_warning, stdout
from fuzz.errors import UsageError
from fuzz.layout import LEDGER
from fuzz.report import render
from fuzz.wording import printable


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A campaign's folder; it may still be running.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The page. Default: DIR/report.html.")] = None,
) -> None:
    """Write a campaign's findings, progress and coverage as one HTML page that works offline."""
    if not folder.exists():
        raise UsageError(f"{folder}: no such folder")
    if not (folder / LEDGER).exists():
        hint = f"; did you mean {folder.parent}?" if (folder.parent / LEDGER).is_file() else ""
        raise UsageError(f"{folder}: expected the folder of a campaign, with its {LEDGER}{hint}")
    page = out or folder / "report.html"
    if page.suffix.lower() in (".json", ".jsonl"):
        raise UsageError(f"--out: {page}: expected the name of an HTML file, got one that a campaign might own")
    write_atomically(page, render(folder, print_warning).encode())
    stdout.print(printable(page))
