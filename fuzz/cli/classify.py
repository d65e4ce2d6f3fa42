"""`fusefuzz classify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fuzz.cli.inputs import display_name, named_or_piped, read_bytes
from fuzz.cli.options import JsonOption
from fuzz.cli.output import print_error, print_json, stdout
from fuzz.errors import UsageError
from fuzz.wording import printable
from oracles.failures import Failure, find_failures, signature
from oracles.failures.saved_text import decode

MAX_LOG_BYTES = 128 * 2**20


def command(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="Logs or reports; `-` is standard input.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the signature of the failure in each log or report. Repeats of one bug share a signature."""
    rows, status = [], 0
    for path in named_or_piped(files):
        try:
            data = read_bytes(path, MAX_LOG_BYTES)
            if len(data) > MAX_LOG_BYTES:
                raise UsageError(
                    f"{display_name(path)}: the file is larger than the limit of {MAX_LOG_BYTES >> 20} MiB; "
                    f"classify its end: tail -c {MAX_LOG_BYTES >> 20}M FILE | fusefuzz classify"
                )
        except UsageError as error:
            print_error(str(error))
            rows.append(_row(path, []) | {"message": str(error)})
            status = 2
            continue
        rows.append(_row(path, find_failures(decode(data))))
        if not as_json:
            _print(rows[-1], earlier=rows[:-1])
    if as_json:
        print_json(rows)
    raise typer.Exit(status)


def _row(path: Path, failures: list[Failure]) -> dict[str, Any]:
    first = failures[0] if failures else None
    return {
        "signature": first and signature(first),
        **{key: first and getattr(first, key) for key in ("kind", "file", "function", "names_cause")},
        "message": first.message if first else "no failure found",
        "others": [signature(failure) for failure in failures[1:]],
        "path": display_name(path),
    }


def _print(row: dict[str, Any], earlier: list[dict[str, Any]]) -> None:
    lines = [f"{row['path']}: {row['signature'] or row['message']}"]
    if place := [row[key] for key in ("function", "file") if row[key]]:
        lines.append(f"  raised in {', '.join(place)}")
    if row["names_cause"] is False:
        lines.append("  this names no cause, so unrelated bugs may share it: minimize before matching")
    elif twin := next(
        (other for other in earlier if row["signature"] and other["signature"] == row["signature"]), None
    ):
        lines.append(f"  the same as {twin['path']}")
    lines += [f"  also: {other}" for other in row["others"]]
    stdout.print(printable("\n".join(lines)))
