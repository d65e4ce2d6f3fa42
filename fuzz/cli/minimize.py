"""`fusefuzz minimize`: shrinks a failing entry or report."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from corpus.entry import Entry
from corpus.store import write_entry
from fuzz.cli.options import (
    ConfigOption,
    Device,
    DeviceOption,
    JsonOption,
    TargetOption,
    TimeoutOption,
    WorkersOption,
    configured,
    duration_option,
    parse_config,
)
from fuzz.cli.output import print_json, print_progress, print_warning, stdout
from fuzz.cures import find_cures
from fuzz.errors import UsageError
from fuzz.interrupts import Interrupts
from fuzz.languages import Case, language_of, op_names, with_failure
from fuzz.minimize import Attempt, Minimized, Minimizer
from fuzz.sources import load
from fuzz.wording import DEFAULT_TIMEOUT, command_line, count, printable
from fuzz.workers.pool import Job, Pool
from oracles.failures import Failure

# A case that passes may be flaky, so it is run again: this often at most, and for about this long.
_FIRST_RUNS, _FIRST_SECONDS = 20, 5.0
_POLL_SECONDS = 0.2

OnWin = Callable[[Minimized], None]
Stop = Callable[[], bool]


def command(
    path: Annotated[Path, typer.Argument(metavar="PATH", dir_okay=False, help="An entry, a bug report or a script.")],
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="Where the minimized entry goes.")],
    target: TargetOption = None,
    device: DeviceOption = Device.auto,
    workers: WorkersOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    seconds: Annotated[
        float | None, duration_option("--time", metavar="DURATION", help="Keep the best so far after 90s, 10m...")
    ] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Shrink a failing entry or report, keeping its symptom. Ctrl-C keeps the best so far."""
    entries = {script: configured(entry, parse_config(config)) for script, entry in _entries(path).items()}
    if out.exists() and out.samefile(path) and path.suffix.lower() != ".json":
        raise UsageError(f"--out: expected another file than the report {path}, which it would replace")
    with Pool(target or next(iter(entries.values())).target, device, workers, timeout) as pool:
        original, failure = _first_failing(path, entries, pool)
        if reported := _other_reported(original, failure):
            print_warning(
                f"this failure differs from the reported one\n  reported: {reported}\n  seen:     {failure.symptom}"
            )
            original = replace(original, title="")  # it was about the other failure

        ours: set[Path] = set()  # the files of tensors that this command has made

        def write(entry: Entry) -> None:
            needed = write_entry(entry, out)
            for file in ours.difference(needed):
                file.unlink(missing_ok=True)
            ours.update(file for file, is_new in needed.items() if is_new)

        def checkpoint(best: Minimized) -> None:
            if out.is_file() or not out.exists():  # a pipe gets the last one only
                write(_entry(original, best, pool))

        with Interrupts() as interrupts:
            deadline = time.monotonic() + (seconds or math.inf)
            best = _shrink(
                original.case, failure, pool, checkpoint, lambda: interrupts.requested or time.monotonic() >= deadline
            )
            write(entry := _entry(original, best, pool))
        if best.finished and not best.flaky and failure.kind != "hang" and out.is_file():
            [cures] = find_cures(pool, [(best.case, failure.symptom)])
            write(replace(entry, cures=cures))
    _report(original, entry, best, out, as_json)


def _entries(path: Path) -> dict[int | None, Entry]:
    """What there is to minimize in a file: one entry, or a report's usable scripts by their numbers."""
    sources = load(path)
    entries = {source.script: source.entry for source in sources if source.entry is not None}
    if valid := {script: entry for script, entry in entries.items() if entry.status != "invalid"}:
        return valid
    if entries:
        raise UsageError(f"{path}: expected a valid case, got an invalid one: {next(iter(entries.values())).message}")
    raise UsageError("\n".join(str(source.error) for source in sources) or f"{path}: expected a fusion, found none")


def _first_failing(path: Path, entries: dict[int | None, Entry], pool: Pool) -> tuple[Entry, Failure]:
    started, runs = time.monotonic(), 0
    while not runs or (runs < _FIRST_RUNS and time.monotonic() - started < _FIRST_SECONDS):
        outcomes, runs = pool.run(entry.case for entry in entries.values()), runs + 1
        for (script, entry), outcome in zip(entries.items(), outcomes, strict=True):
            if outcome.failure is not None:
                if len(entries) > 1:
                    print_progress(f"minimizing script {script}, the first that fails")
                return entry, outcome.failure
        if not any(outcome.passed for outcome in outcomes):
            first = outcomes[0]
            raise UsageError(f"{path} could not be run: {first.skipped or first.invalid or first.fault}")
    raise UsageError(
        f"{path} passes on {pool.target} ({pool.device}, {count(runs, 'run')}), so there is nothing to minimize. "
        "If it fails on another compiler, name that with --target, such as --target nvfuser."
    )


def _other_reported(entry: Entry, failure: Failure) -> str | None:
    """The signature that the entry or its report gives, if `failure` is another."""
    reported = str(entry.signature or entry.origin.get("signature") or "")
    # Where a failure names no cause, its signature goes on to list ops, which minimizing is about to change.
    same = reported == failure.symptom or (not failure.names_cause and reported.startswith(failure.symptom))
    return None if same else reported or None


def _shrink(case: Case, failure: Failure, pool: Pool, on_win: OnWin, stop: Stop) -> Minimized:
    """A worker's caches outlive a case, so a call that the failure needs can be dropped unnoticed."""
    best = _drive(Minimizer(case, failure), pool, on_win, stop, fresh=False)
    if not best.finished or best.flaky:
        return best
    pool.submit(Job(best.case, fresh=True))
    while not stop():
        for _, outcome in pool.poll(_POLL_SECONDS):
            if outcome.failure is None or outcome.failure.symptom != failure.symptom:
                print_progress("the result fails only after other cases; starting over, with a fresh worker each time")
                return _drive(Minimizer(case, failure), pool, on_win, stop, fresh=True)
            return best
    return best


def _drive(minimizer: Minimizer, pool: Pool, on_win: OnWin, stop: Stop, fresh: bool) -> Minimized:
    """Keeps every worker busy until the minimizer is done or `stop` says so."""
    on_win(minimizer.result)
    running: dict[Job, Attempt] = {}
    while not minimizer.done and not stop():
        while len(running) < pool.workers and (attempt := minimizer.ask()):
            running[pool.submit(Job(attempt.case, fresh=fresh))] = attempt
        for job, outcome in pool.poll(_POLL_SECONDS) if running else ():
            attempt, before = running.pop(job), minimizer.result
            minimizer.tell(attempt, outcome.failure)
            if (best := minimizer.result).case is not before.case:
                on_win(best)
                print_progress(f"attempt {best.attempts}: {attempt.pass_name}, {count(_ops(best), 'op')}")
    return minimizer.result


def _ops(holder: Entry | Minimized) -> int:
    return len(op_names(holder.case))


def _entry(original: Entry, best: Minimized, pool: Pool) -> Entry:
    stopped = "" if best.finished else ", stopped early"
    notes = [note for note in original.notes if not note.startswith(("flaky:", "minimized from"))]
    notes.append(f"minimized from {count(_ops(original), 'op')} in {count(best.attempts, 'attempt')}{stopped}")
    notes += filter(None, [best.label])
    entry = replace(
        original, case=best.case, target=pool.target, environment=pool.environment, notes=tuple(notes), cures=None
    )
    return with_failure(entry, best.failure)


def _report(original: Entry, entry: Entry, best: Minimized, out: Path, as_json: bool) -> None:
    if best.label:
        print_warning(best.label)
    if not best.finished:
        resume = command_line("minimize", out, "--out", out)
        print_warning(f"stopped early, and kept the best so far. To go on: {resume}")
    if as_json:
        print_json(
            {
                "entry": str(out),
                "signature": entry.signature,
                "ops_before": _ops(original),
                "ops": _ops(entry),
                "attempts": best.attempts,
                "finished": best.finished,
                "rate": best.reproduced / best.reruns if best.reruns else None,
                "passes": {name: counts._asdict() for name, counts in best.passes.items()},
            }
        )
        return
    stdout.print(printable(language_of(entry.case).listing(entry.case)))
    stdout.print(printable(entry.signature))
    stdout.print(printable(f"{_ops(original):,} ops to {_ops(entry):,} in {count(best.attempts, 'attempt')}: {out}"))
    stdout.print(printable(f"For a script that reproduces it: {command_line('show', out, '--as', 'script')}"))
