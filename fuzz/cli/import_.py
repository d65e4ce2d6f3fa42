"""`fusefuzz import`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from corpus.importer import MAX_REPORT_BYTES, Imported, import_report
from corpus.store import save_entry
from fuzz.cli.inputs import STDIN, display_name, named_or_piped, read_bytes
from fuzz.cli.options import JsonOption
from fuzz.cli.output import print_error, print_json, print_progress, stdout
from fuzz.errors import UsageError
from fuzz.languages import op_names
from fuzz.wording import command_line, count, printable
from oracles.failures import signature

_VERDICTS = {"imported": "a valid definition", "invalid": "not a valid definition and call"}


def command(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the entries go.")],
    reports: Annotated[
        list[Path] | None,
        typer.Argument(metavar="REPORT...", help="Issue pages, Markdown, logs or scripts; `-` is standard input."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Turn bug reports and scripts into entries. Nothing in them is executed.

    Exits with 0 if every script became an entry, 1 if only some did, and 2 if none did or a file cannot be read.
    """
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out: expected a folder, got the file {out}")
    rows, unreadable = [], False
    for path in named_or_piped(reports):
        try:
            data = read_bytes(path, MAX_REPORT_BYTES)
        except UsageError as error:
            print_error(str(error))
            rows.append(_row(path, Imported("no-program", notes=(str(error),)), None))
            unreadable = True
            continue
        unreadable |= len(data) > MAX_REPORT_BYTES
        for imported in import_report(data):
            rows.append(_row(path, imported, _save(imported, path, out)))
            if not as_json:
                _print(rows[-1])
    saved = [row for row in rows if row["entry"]]
    if as_json:
        print_json(rows)
    elif saved:
        print_progress(f"To run {'it' if len(saved) == 1 else 'them'}: {command_line('replay', out)}")
    raise typer.Exit(2 if unreadable or not saved else int(len(saved) < len(rows)))


def _save(imported: Imported, report: Path, out: Path) -> Path | None:
    if (entry := imported.entry) is None:
        return None
    name = {} if report == STDIN else {"report": report.name}
    return save_entry(replace(entry, origin={**entry.origin, **name, "line": imported.line}), out)


def _row(report: Path, imported: Imported, saved: Path | None) -> dict[str, Any]:
    failure = imported.failure
    return {
        "status": imported.status,
        "entry": saved and str(saved),
        "ops": len(op_names(imported.entry.case)) if imported.entry else 0,
        "notes": list(imported.notes),
        "signature": failure and signature(failure),
        "kind": failure and failure.kind,
        "report": display_name(report),
        "line": imported.line,
    }


def _print(row: dict[str, Any]) -> None:
    place = row["report"] if row["line"] is None else f"{row['report']}:{row['line']}"
    summary = f", {count(row['ops'], 'op')}, {_VERDICTS[row['status']]} -> {row['entry']}" if row["entry"] else ""
    lines = [f"{place}: {row['status']}{summary}", *(f"  {note}" for note in row["notes"])]
    lines += [f"  reported: {row['signature']}"] if row["signature"] else []
    stdout.print(printable("\n".join(lines)))
