"""`fusefuzz merge`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from fuzz.campaign.merging import merge
from fuzz.cli.options import JsonOption
from fuzz.cli.output import print_json, print_warning, stderr, stdout
from fuzz.wording import count, mark_text, printable


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Campaigns, entries, or folders of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or one of entries or of an earlier merge.")],
    as_json: JsonOption = False,
) -> None:
    """Join campaigns and entries into one folder, without duplicates and grouped by likely cause. No case is run."""
    merged, folder = merge(paths, out, print_warning), out.absolute()
    if as_json:
        groups = [
            {"group": group.name, "news": group.is_news, "entries": [str(folder / each.entry) for each in group.own]}
            for group in merged.groups
        ]
        others = [str(folder / name) for name in merged.others]
        print_json({"groups": groups, "not_failing": others, "duplicates": merged.duplicates, "out": str(folder)})
    console = stderr if as_json else stdout
    for group in merged.groups if not as_json else ():
        console.print(Text(printable(group.name + ("" if group.is_news else " (no news)")), "bold"))
        for finding in group.own:
            mark = mark_text(finding.mark) if finding.mark else None
            remarks = [count(finding.ops, "op"), group.group.reasons.get(finding), mark]
            console.print(Text(printable(f"  {out / finding.entry} ({'; '.join(filter(None, remarks))})")))
    totals = [
        f"{count(sum(len(each.own) for each in merged.groups), 'finding')} in {count(len(merged.groups), 'group')}"
    ]
    totals += [f"{count(len(merged.others), 'entry', 'entries')} not failing"] * bool(merged.others)
    totals += [f"{count(merged.duplicates, 'duplicate')} left out"] * bool(merged.duplicates)
    console.print(Text(printable(f"\n{out}: {', '.join(totals)}"), "bold"))
