"""What `fusefuzz run` prints at the end."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from textwrap import shorten
from typing import Any

from rich.text import Text

from fuzz.campaign.ledger import Finding, Incident
from fuzz.campaign.loop import Campaign
from fuzz.campaign.standing import Standing
from fuzz.cli.output import stderr, stdout
from fuzz.cli.run_display import rate
from fuzz.junit import JunitCase
from fuzz.layout import BACKLOG, SAMPLES
from fuzz.wording import clock, command_line, count, mark_text, printable, replay_command

Line = tuple[str, str]  # with its style


def summary_json(campaign: Campaign, groups: Sequence[Standing], interrupted: bool) -> dict[str, Any]:
    ledger, tally, folder = campaign.ledger, campaign.tally, campaign.folder.path.absolute()
    new = {finding.signature for finding in campaign.findings.new}

    def incidents(listed: list[Incident]) -> list[dict[str, Any]]:
        return [asdict(each) | {"entry": each.entry and str(folder / each.entry)} for each in listed]

    def described(finding: Finding) -> dict[str, Any]:
        named = {"signature": finding.signature, "kind": finding.kind, "hits": finding.hits}
        return named | {"entry": str(folder / finding.entry), "mark": finding.mark and vars(finding.mark)}

    findings = [
        {
            **described(finding),
            "message": finding.message,
            "ops": finding.ops,
            "group": standing.name,
            "first_case": finding.first_case,
            "first_seconds": round(finding.first_seconds, 3),
            "presumed_hits": finding.presumed,
            "minimized": finding.minimized,
            "notes": finding.notes,
            "new": finding.signature in new,
            "duplicate_of": None if finding is standing.group.first else standing.name,
        }
        for standing in groups
        for finding in standing.own
    ]
    return {
        "cases": tally.cases,
        "seconds": round(tally.seconds, 3),
        "findings": findings,
        "groups": [
            {"group": each.name, "news": each.is_news, "entries": [str(folder / own.entry) for own in each.own]}
            for each in groups
        ],
        "known": [
            described(each) | {"samples": [str(folder / name) for name in each.samples]} for each in ledger.known_hits
        ],
        "untested": len(ledger.untested),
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


def junit_cases(campaign: Campaign, groups: Sequence[Standing], trouble: str | None) -> Iterator[JunitCase]:
    """One for the run itself, with its `trouble` if any; and one for each group, known finding and fault."""
    yield JunitCase("cases ran", "error" if trouble else "passed", trouble or "")
    for each in groups:
        text = "\n".join(line for line, _ in _group_lines(campaign, each)).strip()
        yield JunitCase(each.name, "failure" if each.is_news else "skipped", shorten(each.own[0].message, 300), text)
    for finding in campaign.ledger.known_hits:
        yield JunitCase(finding.signature, "skipped", f"known: {_hits_text(finding)}")
    for suspect in campaign.ledger.untested:
        yield JunitCase(suspect.entry, "skipped", f"{suspect.symptom}: there was no time left to test it")
    for fault in campaign.ledger.faults if campaign.faults else ():
        yield JunitCase(fault.summary, "error", "a bug in fusefuzz itself, not in the target", fault.entry or "")


def print_summary(
    campaign: Campaign, groups: Sequence[Standing], interrupted: bool, to_stderr: bool, resume: str
) -> None:
    for text, style in (*_run_lines(campaign, interrupted, resume), *_finding_lines(campaign, groups)):
        (stderr if to_stderr else stdout).print(Text(printable(text), style))


def _run_lines(campaign: Campaign, interrupted: bool, resume: str) -> Iterator[Line]:
    ledger, tally, folder = campaign.ledger, campaign.tally, campaign.folder.path
    total = f"; {ledger.tally.cases:,} in all" if ledger.tally.cases != tally.cases else ""
    yield f"\n{count(tally.cases, 'case')} in {clock(tally.seconds)} ({rate(campaign)}){total}", "bold"
    if tally.decided is not None:
        yield f"{tally.decided:.1%} of output elements decided; {count(len(ledger.features), 'feature')} covered", ""
    for reason, number in sorted(tally.skipped.items(), key=lambda item: -item[1]):
        yield f"{number:,} skipped: {reason}", ""
    if interrupted:
        yield f"Interrupted. To resume: {resume}", ""
    elif campaign.unfinished:
        late = f"{count(campaign.unfinished, 'case')} still ran when time was up"
        yield f"{late}; a hang shows only after --timeout, {campaign.pool.timeout:g}s. To go on: {resume}", "yellow"
    if untested := len(ledger.untested):
        like = f"{count(untested, 'failing case')} in {folder / BACKLOG} looked like earlier findings"
        yield f"{like}, with no time left to test that. Resuming tests them.", "yellow"
    for heading, style, incidents in (
        ("Not counted, since they did not recur in a fresh worker:", "yellow", ledger.unconfirmed),
        ("Bugs in fusefuzz itself, not in the target. Please report them:", "bold red", ledger.faults),
    ):
        if incidents:
            yield f"\n{heading}", style
        for incident in incidents:
            where = f", {folder / incident.entry}" if incident.entry else ""
            yield f"  {incident.summary} ({count(incident.hits, 'case')}, first {incident.first_case}{where})", ""


def _finding_lines(campaign: Campaign, groups: Sequence[Standing]) -> Iterator[Line]:
    ledger, folder = campaign.ledger, campaign.folder.path
    news, old = ([each for each in groups if each.is_news is wanted] for wanted in (True, False))
    if ledger.known:
        samples = f"; samples are in {folder / SAMPLES}" * any(each.samples for each in ledger.known)
        yield f"\n{len(ledger.known_hits)} of {count(len(ledger.known), 'known finding')} hit{samples}", "bold"
    yield from ((f"  {each.signature} ({_hits_text(each)})", "dim") for each in ledger.known_hits)
    if old:
        yield f"\n{count(sum(len(each.own) for each in old), 'finding')} with a cause that is probably known:", "bold"
    for each in old:
        yield from ((text, "dim") for text, _ in _group_lines(campaign, each))
    if not news:
        yield "\nNo new findings." if ledger.known or old else "\nNo findings.", "bold green"
        return
    yield f"\nFor a page with each program drawn: {command_line('report', folder)}", "dim"
    findings = [finding.signature for each in news for finding in each.own]
    earlier = len(set(findings).difference(finding.signature for finding in campaign.findings.new))
    heading = f"{count(len(news), 'new group')}, with {count(len(findings), 'finding')}"
    yield f"{heading}{f', {earlier} from earlier runs' * bool(earlier)}:", "bold red"
    for each in news:
        yield from _group_lines(campaign, each)


def _group_lines(campaign: Campaign, standing: Standing) -> Iterator[Line]:
    first, *others = standing.own
    folder, pool, reasons = campaign.folder.path, campaign.pool, standing.group.reasons
    yield f"\n{first.signature}", "bold"
    yield f"  {shorten(first.message, 300)}", ""
    yield from ((f"  {note}", "yellow") for note in first.notes)
    if (known := standing.known) and known is not first:
        yield f"  in the group of {known.signature} ({reasons.get(first) or reasons.get(known)})", ""
    if known and known.mark:
        yield f"  {mark_text(known.mark)}", ""
    yield f"  {_size_text(first)}, first at case {first.first_case}", "dim"
    yield f"  {replay_command(folder / first.entry, first.kind, pool.device, pool.timeout)}", "cyan"
    for other in others:
        yield f"  also {other.signature} ({reasons[other]})", ""
        yield f"    {_size_text(other)}; {folder / other.entry}", "dim"


def _size_text(finding: Finding) -> str:
    return f"{count(finding.ops, 'op')}{'' if finding.minimized else ', not minimal'}; {count(finding.hits, 'hit')}"


def _hits_text(finding: Finding) -> str:
    return count(finding.hits, "hit") + (f"; {mark_text(finding.mark)}" if finding.mark else "")
