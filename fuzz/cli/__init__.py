"""The `fusefuzz` command. Each subcommand is the function `command` of one module here."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from fuzz import forkserver
from fuzz.cli.output import print_error
from fuzz.errors import HarnessError, UsageError

# Subcommand -> module, in the order of --help.
COMMANDS: dict[str, str] = {
    "run": "fuzz.cli.run",
    "replay": "fuzz.cli.replay",
    "import": "fuzz.cli.import_",
    "minimize": "fuzz.cli.minimize",
    "classify": "fuzz.cli.classify",
    "show": "fuzz.cli.show",
    "report": "fuzz.cli.report",
}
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
    device, or no case run.
    """


def _build_app(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Only the subcommand that runs is imported.
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        app.command(name)(import_module(COMMANDS[name]).command)
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a subcommand and exits. Errors in the user's input become one line on stderr and status 2."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments and arguments[0] in _RUN_CASES and not any(word.startswith(("--help", "--ray")) for word in arguments):
        forkserver.start()  # it imports torch while this process does
    try:
        _dispatch(arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        sys.exit(128 + signal.SIGPIPE)
    sys.exit(0)


def _dispatch(arguments: Sequence[str]) -> None:
    from corpus.entry import EntryError
    from fuser import FusionError, ToolchainError

    try:
        _build_app(arguments)(arguments, prog_name="fusefuzz")
    except BrokenPipeError:
        raise
    except (UsageError, HarnessError, EntryError, FusionError, ToolchainError) as error:
        print_error(str(error))
        sys.exit(2)
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(2)
