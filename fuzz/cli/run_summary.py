"""What `fusefuzz run` prints at the end."""

from dataclasses import asdict
from textwrap import shorten
from typing import Any

from rich.text import Text

from fuzz.campaign.ledger import Incident, by_severity
from fuzz.campaign.loop import Campaign
from fuzz.campaign.repeats import suspected_duplicates
from fuzz.cli.output import stderr, stdout
from fuzz.cli.run_display import rate
from fuzz.wording import clock, command_line, count, printable, replay_command


def summary_json(campaign: Campaign, interrupted: bool) -> dict[str, Any]:
    ledger, tally, folder = campaign.ledger, campaign.tally, campaign.folder.path.absolute()

    def incidents(listed: list[Incident]) -> list[dict[str, Any]]:
        return [asdict(each) | {"entry": each.entry and str(folder / each.entry)} for each in listed]

    duplicates = suspected_duplicates(ledger.news, folder)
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
            "duplicate_of": duplicates.get(finding.signature),
        }
        for finding in by_severity(ledger.news)
    ]
    return {
        "cases": tally.cases,
        "seconds": round(tally.seconds, 3),
        "findings": findings,
        "known": [
            {"signature": each.signature, "kind": each.kind, "hits": each.hits, "entry": str(folder / each.entry)}
            for each in ledger.known_hits
        ],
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


def print_summary(campaign: Campaign, interrupted: bool, to_stderr: bool, resume: str) -> None:
    ledger, tally, pool, folder = campaign.ledger, campaign.tally, campaign.pool, campaign.folder.path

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
        say(f"Interrupted. To resume: {resume}")
    elif campaign.unfinished:
        say(
            f"{count(campaign.unfinished, 'case')} still ran when time was up; a hang shows only after "
            f"--timeout, {pool.timeout:g}s. To go on: {resume}",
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
    if ledger.known:
        say()
        say(f"{len(ledger.known_hits)} of {count(len(ledger.known), 'known finding')} hit", "bold")
    for finding in ledger.known_hits:
        say(f"  {finding.signature} ({count(finding.hits, 'hit')})", "dim")
    say()
    if not ledger.news:
        say("No new findings." if ledger.known else "No findings.", "bold green")
        return
    say(f"For a page with each program drawn: {command_line('report', folder)}", "dim")
    duplicates = suspected_duplicates(ledger.news, folder)
    counts = [count(len(ledger.news), "finding")]
    if duplicates:
        counts.append(f"{len(ledger.news) - len(duplicates)} without the suspected duplicates")
    if earlier := sum(finding not in campaign.findings.new for finding in ledger.news):
        counts.append(f"{earlier} from earlier runs")
    say(f"{', '.join(counts)}:", "bold red")
    for finding in by_severity(ledger.news):
        size = count(finding.ops, "op") + ("" if finding.minimized else ", not minimal")
        say()
        say(finding.signature, "bold")
        say(f"  {shorten(finding.message, 300)}")
        for note in finding.notes:
            say(f"  {note}", "yellow")
        if finding.signature in duplicates:
            say(f"  suspected duplicate: it contains the minimal program of {duplicates[finding.signature]}", "yellow")
        say(f"  {size}; {count(finding.hits, 'hit')}, first at case {finding.first_case}", "dim")
        say(f"  {replay_command(folder / finding.entry, finding.kind, pool.device, pool.timeout)}", "cyan")
