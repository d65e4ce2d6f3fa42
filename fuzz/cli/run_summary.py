"""What `fusefuzz run` prints at the end."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from textwrap import shorten
from typing import Any

from rich.text import Text

from fuzz.campaign.ledger import Finding, Incident
from fuzz.campaign.loop import Campaign
from fuzz.cli.options import DEFAULT_TIMEOUT
from fuzz.cli.output import command_line, count, printable, stderr, stdout
from fuzz.cli.run_display import clock, rate

# A silent wrong answer is worse than any loud failure.
_SEVERITY = ("wrong-result", "device-fault", "crash", "hang", "compile-error", "internal-assert")


def _by_severity(findings: Iterable[Finding]) -> list[Finding]:
    ranks = {kind: rank for rank, kind in enumerate(_SEVERITY)}
    return sorted(findings, key=lambda finding: (ranks.get(finding.kind, len(ranks)), finding.first_case))


def summary_json(campaign: Campaign, interrupted: bool) -> dict[str, Any]:
    ledger, tally, folder = campaign.ledger, campaign.tally, campaign.folder.path.absolute()

    def incidents(listed: list[Incident]) -> list[dict[str, Any]]:
        return [asdict(each) | {"entry": each.entry and str(folder / each.entry)} for each in listed]

    findings = [
        {
            "signature": finding.signature,
            "kind": finding.kind,
            "message": finding.message,
            "hits": finding.hits,
            "ops": finding.ops,
            "entry": str(folder / finding.entry),
            "first_case": finding.first_case,
            "first_seconds": round(finding.first_seconds, 3),
            "presumed_hits": finding.presumed,
            "minimized": finding.minimized,
            "notes": finding.notes,
            "new": finding in campaign.findings.new,
        }
        for finding in _by_severity(ledger.findings)
    ]
    return {
        "cases": tally.cases,
        "seconds": round(tally.seconds, 3),
        "findings": findings,
        "skipped": tally.skipped,
        "unfinished": campaign.unfinished,
        "decided": tally.decided,
        "minimize_attempts": campaign.findings.attempts,
        "unconfirmed": incidents(ledger.unconfirmed),
        "faults": incidents(ledger.faults),
        "total_cases": ledger.tally.cases,
        "features": len(ledger.features),
        "seed": ledger.settings.seed,
        "target": ledger.settings.target,
        "device": campaign.pool.device,
        "workers": campaign.pool.workers,
        "out": str(folder),
        "interrupted": interrupted,
    }


def print_summary(campaign: Campaign, interrupted: bool, to_stderr: bool) -> None:
    ledger, tally, folder = campaign.ledger, campaign.tally, campaign.folder.path

    def say(text: str = "", style: str = "") -> None:
        (stderr if to_stderr else stdout).print(Text(printable(text), style))

    total = f"; {ledger.tally.cases:,} in all" if ledger.tally.cases != tally.cases else ""
    say()
    say(f"{count(tally.cases, 'case')} in {clock(tally.seconds)} ({rate(campaign)}){total}", "bold")
    if tally.decided is not None:
        say(f"{tally.decided:.1%} of output elements decided; {count(len(ledger.features), 'feature')} covered")
    for reason, number in sorted(tally.skipped.items(), key=lambda item: -item[1]):
        say(f"{number:,} skipped: {reason}")
    if interrupted:
        say(f"Interrupted. To resume: {command_line('run', '--out', folder)}")
    elif campaign.unfinished:
        say(
            f"{count(campaign.unfinished, 'case')} still ran when time was up; a hang shows only after "
            f"--timeout, {campaign.pool.timeout:g}s. To go on: {command_line('run', '--out', folder)}",
            "yellow",
        )
    for heading, style, incidents in (
        ("Not counted, since they did not recur in a fresh worker:", "yellow", ledger.unconfirmed),
        ("Bugs in fusefuzz itself, not in the target. Please report them:", "bold red", ledger.faults),
    ):
        if incidents:
            say()
            say(heading, style)
        for incident in incidents:
            where = f", {folder / incident.entry}" if incident.entry else ""
            say(f"  {incident.summary} ({count(incident.hits, 'case')}, first {incident.first_case}{where})")
    say()
    if not ledger.findings:
        say("No findings.", "bold green")
        return
    earlier = len(ledger.findings) - len(campaign.findings.new)
    say(count(len(ledger.findings), "finding") + (f", {earlier} from earlier runs:" if earlier else ":"), "bold red")
    for finding in _by_severity(ledger.findings):
        size = count(finding.ops, "op") + ("" if finding.minimized else ", not minimal")
        say()
        say(finding.signature, "bold")
        say(f"  {shorten(finding.message, 300)}")
        for note in finding.notes:
            say(f"  {note}", "yellow")
        say(f"  {size}; {count(finding.hits, 'hit')}, first at case {finding.first_case}", "dim")
        say(f"  {_replay_command(campaign, folder / finding.entry, finding.kind)}", "cyan")


def _replay_command(campaign: Campaign, entry: Path, kind: str) -> str:
    timeout = campaign.pool.timeout
    extras = ["--timeout", f"{timeout:g}"] if kind == "hang" and timeout != DEFAULT_TIMEOUT else []
    path = f"./{entry}" if str(entry).startswith("-") else entry
    return command_line("replay", path, "--device", campaign.pool.device, *extras)
