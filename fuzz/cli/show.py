"""`fusefuzz show`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from corpus.entry import Entry, EntryError
from corpus.formats import FUSION
from corpus.recipes import RecipeError
from corpus.targets import backend_of
from fuser import FusionError, InternalError
from fuzz.cli.output import print_error, print_progress, print_warning
from fuzz.errors import UsageError
from fuzz.languages import language_of
from fuzz.sources import load


class Form(StrEnum):
    script = "script"
    torch = "torch"
    issue = "issue"
    cuda = "cuda"
    plan = "plan"


def command(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="An entry, or a report.")],
    form: Annotated[Form, typer.Option("--as", help="What to print.")] = Form.script,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="The target that the repro is for. Default: the entry's own.")
    ] = None,
    script: Annotated[int | None, typer.Option(min=1, metavar="N", help="Which script of a report.")] = None,
) -> None:
    """Print an entry as a standalone FusionDefinition or torch script, a report to file, its kernels or its plan."""
    entry = _chosen(path, script)
    if target is not None and target != entry.target:
        # What was seen on another target says nothing of this one.
        entry = replace(entry, target=target, signature=None, environment={}, cures=None, repro="")
        entry = replace(entry, status="passing") if entry.status == "failing" else entry
    language = language_of(entry.case)
    if form not in language.printers:
        raise UsageError(f"--as: expected one of {', '.join(language.printers)} for a {language.name} program")
    if form is Form.issue and backend_of(entry.target) and language.name == FUSION:
        print_progress("Running the script under each of torch.compile's backends...")
    try:
        text = entry.repro if form is Form.script and entry.repro else language.printers[form](entry)
    except (FusionError, RecipeError) as error:
        raise UsageError(f"{path}: cannot be shown as {form}, since it is invalid: {error}") from None
    except EntryError as error:
        raise UsageError(f"{path}: {error}") from None
    except MemoryError:
        raise UsageError(f"{path}: its tensors are too large for the memory that this process may use") from None
    except InternalError as error:
        print_error(f"{path}: the fuser fails on this entry: {error.reason}")
        raise typer.Exit(1) from None
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))  # UTF-8 in any locale, as Python reads source


def _chosen(path: Path, script: int | None) -> Entry:
    if path.is_dir():
        raise UsageError(f"{path}: expected an entry or a report, got a folder")
    sources = load(path)
    if script is not None and script > len(sources):
        raise UsageError(f"--script: expected at most {len(sources)}, the number of scripts in {path}, got {script}")
    source = sources[script - 1] if script else next((each for each in sources if each.entry), sources[0])
    if source.entry is None:
        raise UsageError(source.error)
    if script is None and len(sources) > 1:
        print_warning(f"{path} holds {len(sources)} scripts; this is number {source.script}. --script N picks another.")
    return source.entry
