"""`fusefuzz mark`."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from corpus.entry import Entry, Mark
from corpus.store import read_checked, write_entry
from corpus.targets import same_target
from fuzz.cli.output import stdout
from fuzz.errors import UsageError
from fuzz.signatures import current_signature
from fuzz.wording import is_web_link, mark_text, printable


class State(StrEnum):
    reported = "reported"
    wontfix = "wontfix"
    duplicate = "duplicate"
    new = "new"


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="ENTRY...", help="Failing entries.")],
    state: Annotated[State, typer.Option("--as", help="`new` keeps an entry from counting as known.")],
    link: Annotated[str, typer.Option(metavar="URL", help="Where it was reported or decided.")] = "",
    original: Annotated[
        Path | None, typer.Option("--of", metavar="ENTRY", help="The entry that a duplicate repeats.")
    ] = None,
) -> None:
    """Record in entries what was decided about them, for `run --known`, `merge` and `report`."""
    if link and not is_web_link(link):
        raise UsageError(f"--link: expected an address that starts with https:// or http://, got {link!r:.200}")
    if (state is State.duplicate) != (original is not None):
        raise UsageError("--of: expected the original's entry with --as duplicate, and only then")
    entries = {path: _failing(path) for path in paths}  # all are read before any is changed
    mark = Mark(state.value, link)
    if original is not None:
        mark = replace(mark, of=_original_signature(original, entries))
    for path, entry in entries.items():
        kept = entry.mark.link if entry.mark and state is not State.new else ""
        write_entry(replace(entry, mark=(made := replace(mark, link=link or kept))), path)
        stdout.print(printable(f"{path}: {mark_text(made)}"))


def _failing(path: Path) -> Entry:
    entry = read_checked(path)
    if entry.status != "failing" or not entry.signature:
        raise UsageError(f"{path}: expected a failing entry with a signature, got one that is {entry.status}")
    return entry


def _original_signature(path: Path, duplicates: dict[Path, Entry]) -> str:
    original = _failing(path)
    for other, entry in duplicates.items():
        if other.samefile(path) or (original.mark and original.mark.of == entry.signature):
            raise UsageError(f"--of: {other} would be a duplicate of itself")
        if not same_target(entry.target, original.target):
            raise UsageError(
                f"--of: expected an entry for {entry.target}, as {other} is, got one for {original.target}"
            )
    return current_signature(original) or ""
