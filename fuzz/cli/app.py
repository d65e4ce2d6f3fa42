"""Parses the command line, and runs the subcommand that it names."""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Annotated

import typer

from fuzz.cli.output import print_error
from fuzz.errors import HarnessError, UsageError
from fuzz.workers import forkserver

_RUN_CASES = ("run", "replay", "minimize")


def _print_version(wanted: bool) -> None:
    if wanted:
        from fuser import __version__

        print(f"fusefuzz {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find, name and shrink bugs in fusion compilers.

    Exit status: 0 nothing unexpected; 1 findings or unexpected results; 2 bad usage or input, a missing target or
    device, or no case run; 128 + N stopped by signal N.
    """


def _build_app(commands: Mapping[str, str], arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Only the subcommand that runs is imported.
    for name in arguments[:1] if arguments and arguments[0] in commands else commands:
        app.command(name)(import_module(commands[name]).command)
    return app


def dispatch(commands: Mapping[str, str], arguments: Sequence[str]) -> None:
    if arguments and arguments[0] in _RUN_CASES and not any(word.startswith(("--help", "--ray")) for word in arguments):
        forkserver.start()  # it imports torch while this process does
    from corpus.entry import EntryError
    from fuser import FusionError, ToolchainError

    try:
        _build_app(commands, arguments)(arguments, prog_name="fusefuzz")
    except BrokenPipeError:
        raise
    except (UsageError, HarnessError, EntryError, FusionError, ToolchainError) as error:
        print_error(str(error))
        sys.exit(2)
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(2)
