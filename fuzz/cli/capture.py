"""`fusefuzz capture`."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

from corpus.capture.saving import Captured
from corpus.capture.watching import watching
from fuzz.cli.options import JsonOption
from fuzz.cli.output import print_error, print_json, print_progress, print_warning, stdout
from fuzz.errors import UsageError
from fuzz.wording import command_line, count, printable


def command(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", dir_okay=False, help="Your own script, which is run.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the entries go.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="For the script.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Run a script, and save each graph that it hands to torch.compile as an entry.

    Exits with 0 if every graph became an entry, 1 if only some did, and 2 if none did.
    """
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out: expected a folder, got the file {out}")
    try:
        compile(script.read_bytes(), script, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{script} is not a Python script: {error}") from None
    out.mkdir(parents=True, exist_ok=True)
    graphs: list[Captured] = []
    with watching(script, out.resolve(), graphs.append), _output_on_stderr():
        _run(script, arguments or [])
    rows = [each._replace(entry=each.entry and out / each.entry.name) for each in graphs]
    saved = sum(row.entry is not None for row in rows)
    if as_json:
        print_json([{"entry": row.entry and str(row.entry), "ops": row.ops, "notes": row.notes} for row in rows])
    for number, row in enumerate([] if as_json else rows, 1):
        summary = f"{count(row.ops, 'op')} -> {row.entry}" if row.entry else "refused"
        stdout.print(printable("\n  ".join([f"graph {number}: {summary}", *row.notes])))
    if not rows:
        print_error(f"{script} handed no graph to torch.compile")
    elif saved and not as_json:
        print_progress(f"To run {'it' if saved == 1 else 'them'}: {command_line('replay', out)}")
    raise typer.Exit(int(saved < len(rows)) if saved else 2)


def _run(script: Path, arguments: list[str]) -> None:
    """A script that shows a bug may well end in an error."""
    search_path = [folder := str(script.resolve().parent), *sys.path]
    try:
        with patch.multiple(sys, argv=[str(script), *arguments], path=search_path), _making_way(folder), chdir("."):
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            print_warning(f"{script} exited with {stop.code}")
    except Exception:
        traceback.print_exc()
        print_warning(f"{script} ended with that error")


@contextmanager
def _making_way(folder: str) -> Iterator[None]:
    """For the script's own modules that are named like a package of ours, which is imported already."""
    found = filter(None, (PathFinder.find_spec(name, [folder]) for name in ("corpus", "fuzz", "oracles")))
    taken = {spec.name for spec in found if spec.origin not in (None, import_module(spec.name).__file__)}
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in taken}
    try:
        yield
    finally:
        sys.modules.update(ours)


@contextmanager
def _output_on_stderr() -> Iterator[None]:
    """The script's, and that of the programs that it starts. Standard output is for the result."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
