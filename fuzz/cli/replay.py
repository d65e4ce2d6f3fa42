"""`fusefuzz replay`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import typer
from rich.text import Text

from corpus.entry import Entry, EntryError
from corpus.store import shipped_corpus, write_entry
from fuzz.cli.options import (
    ConfigOption,
    Device,
    DeviceOption,
    JsonOption,
    JunitOption,
    TargetOption,
    TimeoutOption,
    WorkersOption,
    configured,
    parse_config,
)
from fuzz.cli.output import print_error, print_json, print_warning, stderr, stdout
from fuzz.errors import BISECT_SKIP, UsageError
from fuzz.junit import JunitCase, Result, write_junit
from fuzz.replay import Replayed, replay
from fuzz.sources import Source, load
from fuzz.wording import DEFAULT_TIMEOUT, count, printable

_STYLES = {
    "passed": "green",
    "failed as known": "yellow",
    "failed otherwise": "yellow",
    "unexpected": "bold red",
    "updated": "cyan",
    "skipped": "dim",
    "unreadable": "bold red",
    "fault of fusefuzz": "bold red",
}
_JUNIT: dict[str, Result] = {
    "passed": "passed", "updated": "passed", "unexpected": "failure",
    "unreadable": "error", "fault of fusefuzz": "error",
}  # fmt: skip


def command(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", help="Entries, folders of them, or reports. Default: the shipped corpus."),
    ] = None,
    target: TargetOption = None,
    device: DeviceOption = Device.auto,
    update: Annotated[bool, typer.Option("--update", help="Record unexpected results in their entries.")] = False,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Runs of each entry, for flaky failures.")] = 1,
    workers: WorkersOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    cures: Annotated[bool, typer.Option("--cures", help="Record which small edits end each known failure.")] = False,
    bisect: Annotated[
        bool,
        typer.Option("--bisect", help="For git bisect: 0 on a pass, 1 on the recorded failure, else 125."),
    ] = False,
    junit: JunitOption = None,
) -> None:
    """Run entries or reports again, and say which did other than expected."""
    loaded = (source for path in paths or [shipped_corpus()] for source in load(path))
    sources = list({(source.path.absolute(), source.script): source for source in loaded}.values())
    rows: list[dict[str, Any]] = [
        {"entry": str(source.path), "outcome": "skipped", "signature": None} for source in sources
    ]
    labels: Counter[str] = Counter()
    skips: Counter[str] = Counter()  # of the shipped corpus, most of which needs a compiler that few have
    console = stderr if as_json else stdout

    for source, row in zip(sources, rows, strict=True):
        if source.error is not None:
            print_error(source.error)
            row["error"] = source.error
            labels["unreadable"] += 1
    readable = [position for position, source in enumerate(sources) if source.entry is not None]
    settings = parse_config(config)
    entries = [configured(source.entry, settings) for source in sources if source.entry is not None]
    results = []
    tests = [JunitCase(source.name, "error", source.error) for source in sources if source.error]
    for place, result in replay(
        entries, target=target, device=device, workers=workers, timeout=timeout, repeat=repeat, cures=cures
    ):
        source, label = sources[readable[place]], _label(result)
        if update and result.surprise and _record(source, result, result.recorded()):
            label = "updated"
        elif cures and result.known and result.as_recorded and (failure := result.outcome.failure):
            _record(source, result, replace(result.entry, cures=result.cures, repro=failure.repro))
        results.append(result)
        tests.append(_junit_case(source, result, label))
        labels[label] += 1
        rows[readable[place]] |= _row(source, result) | {"updated": label == "updated"}
        if not paths and result.outcome.skipped:
            skips[result.outcome.skipped] += 1
        else:
            console.print(_lines(source, result, label))
    for reason, number in skips.items():
        heading = f"  {count(number, 'entry', 'entries')}\n    {reason}"
        console.print(Text.assemble(("skipped", _STYLES["skipped"]), printable(heading)))

    if as_json:
        print_json(rows)
    totals = ", ".join(f"{labels[label]:,} {label}" for label in _STYLES if labels[label])
    console.print(Text(f"\n{count(len(sources), 'entry', 'entries')}: {totals}", "bold"))
    if junit:
        write_junit(junit, "fusefuzz replay", tests)
    if bisect:
        if any(
            result.outcome.failure and result.entry.status == "passing" and not result.as_recorded for result in results
        ):
            print_warning("an entry that records no failure fails; at a bad commit, record that with --update first")
        passed = all(result.outcome.passed for result in results) and not labels["unreadable"]
        raise typer.Exit(1 if any(result.as_recorded for result in results) else 0 if passed else BISECT_SKIP)
    if labels["unreadable"]:
        raise typer.Exit(2)
    if labels["unexpected"] or labels["fault of fusefuzz"]:
        raise typer.Exit(1)
    if labels["skipped"] == len(sources):
        raise UsageError("no case was run")


def _label(result: Replayed) -> str:
    outcome = result.outcome
    if result.surprise:
        return "unexpected"
    if outcome.failure is not None:
        return "failed as known" if result.as_recorded else "failed otherwise"
    if outcome.passed:
        return "passed"
    return "unreadable" if outcome.invalid else "fault of fusefuzz" if outcome.fault else "skipped"


def _junit_case(source: Source, result: Replayed, label: str) -> JunitCase:
    outcome = result.outcome
    message = result.signature or outcome.skipped or outcome.invalid or result.surprise or ""
    text = outcome.failure.text if outcome.failure else outcome.fault or ""
    return JunitCase(source.name, _JUNIT.get(label, "skipped"), f"{label}: {message}", text)


def _record(source: Source, result: Replayed, entry: Entry) -> bool:
    if source.script is not None:
        obstacle = "it is a report; `fusefuzz import` makes an entry of it"
    elif result.target != result.entry.target:
        obstacle = f"it records what {result.entry.target} does, not {result.target}"
    elif result.entry.status == "invalid":
        obstacle = "an invalid case can only expect a clean error"
    else:
        try:
            write_entry(entry, source.path)
            return True
        except OSError as error:
            obstacle = str(error.strerror)
        except EntryError as error:
            obstacle = str(error)
    print_warning(f"not updating {source.name}: {obstacle}")
    return False


def _row(source: Source, result: Replayed) -> dict[str, Any]:
    outcome = result.outcome
    row = {
        "outcome": outcome.failure.kind if outcome.failure else "pass" if outcome.passed else "skipped",
        "signature": result.signature,
        "message": outcome.failure.message if outcome.failure else outcome.skipped,
        "target": result.target,
        "unexpected": result.surprise is not None,
        "runs": len(result.outcomes),
        "failures": sum(each.failure is not None for each in result.outcomes),
    }
    if outcome.invalid or outcome.fault:
        row["error"] = outcome.invalid or outcome.fault
    if source.script is not None:
        row["script"] = source.script
    return row


def _lines(source: Source, result: Replayed, label: str) -> Text:
    outcome, details = result.outcome, []
    if outcome.failure is not None:
        failures = sum(each.failure is not None for each in result.outcomes)
        share = f" (in {failures} of {len(result.outcomes)} runs)" if len(result.outcomes) > 1 else ""
        details += [f"{result.signature}{share}", outcome.failure.message]
    if result.surprise:
        details.append(f"passes, and {result.surprise}" if outcome.passed else result.surprise)
        if result.entry.title:
            details.append(f"title: {result.entry.title}")
    elif result.known and result.elsewhere and not (result.as_recorded or outcome.skipped):
        details.append(f"was known to fail with {result.entry.signature}; {result.elsewhere}")
    if outcome.unconfirmed is not None:
        details.append(f"failed once, but not in a fresh worker: {outcome.unconfirmed.symptom}")
    if outcome.invalid:
        details.append(f'expected a valid case, since its status is not "invalid": {outcome.invalid}')
    details += filter(None, [outcome.skipped, outcome.fault])
    shown = source.path.relative_to(shipped_corpus()) if shipped_corpus() in source.path.parents else source.name
    body = "".join(f"\n{indent(detail.strip(), '    ')}" for detail in details)
    return Text.assemble((label, _STYLES[label]), printable(f"  {shown}{body}"))
