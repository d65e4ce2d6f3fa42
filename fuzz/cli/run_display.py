"""A campaign's progress on stderr: a live panel on a terminal, and a line now and then anywhere else."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fuzz.campaign.ledger import Finding, Incident
from fuzz.campaign.loop import Campaign
from fuzz.cli.output import print_error, print_progress, stderr
from fuzz.wording import clock, count, printable

_REFRESH_SECONDS = 0.25
_LINE_SECONDS, _MAX_LINE_SECONDS = 5, 300  # lines come more seldom as a campaign goes on
_LISTED_FINDINGS = 8


def rate(campaign: Campaign) -> str:
    return f"{campaign.tally.cases / max(campaign.tally.seconds, 1e-3):.1f}/s"


class Display:
    _campaign: Campaign

    def __init__(self) -> None:
        self._live: Live | None = None
        self._due = 0.0

    @contextmanager
    def watching(self, campaign: Campaign) -> Iterator[None]:
        self._campaign = campaign
        _print_heading(campaign)
        if stderr.is_terminal and not stderr.is_dumb_terminal:
            with Live(self._panel(), console=stderr, auto_refresh=False, transient=True) as self._live:
                yield
        else:
            self._due = _LINE_SECONDS
            yield

    def announce(self, news: Finding | Incident) -> None:
        if isinstance(news, Finding):
            stderr.print(
                Text.assemble(("found: ", "bold red"), printable(news.signature), f" (case {news.first_case})")
            )
        else:
            print_error(f"a bug in fusefuzz itself, not in the target, at case {news.first_case}:\n{news.summary}")

    def tick(self) -> None:
        seconds = self._campaign.tally.seconds
        if seconds < self._due:
            return
        if self._live is not None:
            self._due = seconds + _REFRESH_SECONDS
            self._live.update(self._panel(), refresh=True)
        else:
            self._due = seconds + min(max(_LINE_SECONDS, seconds / 5), _MAX_LINE_SECONDS)
            print_progress(f"[{clock(seconds)}] {', '.join(self._figures())}")

    def _figures(self) -> list[str]:
        campaign = self._campaign
        tally, ledger = campaign.tally, campaign.ledger
        figures = [f"{count(tally.cases, 'case')} ({rate(campaign)})", count(len(ledger.news), "finding")]
        if known := ledger.known_hits:
            figures.append(f"{len(known)} known")
        if campaign.findings.busy:
            figures.append(f"{len(ledger.backlog)} to minimize")
        if tally.skipped:
            figures.append(f"{sum(tally.skipped.values()):,} skipped")
        if campaign.faults:
            figures.append(count(campaign.faults, "fault of fusefuzz", "faults of fusefuzz"))
        return [*figures, count(len(ledger.features), "feature")]

    def _panel(self) -> RenderableType:
        tally, budget = self._campaign.tally, self._campaign.budget
        shares = [
            done / limit for done, limit in ((tally.seconds, budget.seconds), (tally.cases, budget.cases)) if limit
        ]
        top = Table.grid(padding=(0, 2))
        elapsed = clock(tally.seconds) + (f" of {clock(budget.seconds)}" if budget.seconds else "")
        top.add_row(ProgressBar(total=1 if shares else None, completed=max(shares, default=0), width=40), Text(elapsed))
        findings = Table.grid(padding=(0, 2))
        findings.add_column(justify="right", style="red", no_wrap=True)
        findings.add_column(justify="right", style="dim", no_wrap=True)
        findings.add_column(no_wrap=True, max_width=max(20, stderr.width - 24))
        for finding in self._campaign.ledger.news[-_LISTED_FINDINGS:]:
            findings.add_row(count(finding.hits, "hit"), count(finding.ops, "op"), Text(printable(finding.signature)))
        return Group(Text(), top, Text("  ".join(self._figures()), style="bold"), findings)


def _print_heading(campaign: Campaign) -> None:
    pool, ledger, budget = campaign.pool, campaign.ledger, campaign.budget
    device = pool.environment.get("gpu", "cpu (the emulator)" if pool.target == "fuser" else "cpu")
    shard = f", shard {ledger.settings.shard}" if ledger.settings.shard else ""
    print_progress(
        f"Fuzzing {pool.target} on {device} with {count(pool.workers, 'worker')}, seed {ledger.settings.seed}{shard}"
    )
    resumed = f", resumed after {count(ledger.tally.cases, 'case')}" if ledger.tally.cases else ""
    print_progress(f"Campaign in {shlex.quote(str(campaign.folder.path))}{resumed}")
    if budget.seconds is None and budget.cases is None:
        findings = f"{count(budget.findings, 'new finding')} or " if budget.findings else ""
        print_progress(f"No --time or --cases: running until {findings}Ctrl-C")
