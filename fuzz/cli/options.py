"""Options that several commands share."""

import math
import os
import re
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from corpus.entry import Entry
from corpus.pytorch.case import Setting, TorchCase
from corpus.pytorch.settings import parse_setting
from fuser import FusionError
from fuzz.errors import UsageError

_DURATION_PART = r"(\d+\.?\d*|\.\d+)([smhd]?)"
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
OTHER_TARGETS = "nvfuser, inductor, xla, fuser-backend, compile:BACKEND, or a module's name"


class Device(StrEnum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


def parse_duration(text: str | float) -> float:
    """Seconds, from `90`, `90s`, `10m`, `8h` or `1h30m`."""
    spelled = str(text).strip().lower()
    parts = re.findall(_DURATION_PART, spelled)
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    unit_missing = len(parts) > 1 and not all(unit for _, unit in parts)
    if "".join(map("".join, parts)) != spelled or unit_missing or not 0 < seconds < math.inf:
        raise typer.BadParameter(f"expected a positive duration such as 90s, 10m or 8h, got {text!r}")
    return seconds


def duration_option(*flags: str, metavar: str = "TIME", **keywords: Any) -> Any:
    return typer.Option(*flags, parser=parse_duration, metavar=metavar, **keywords)


def parse_config(texts: list[str] | None) -> dict[str, Setting] | None:
    try:
        return dict(map(parse_setting, texts)) if texts else None
    except FusionError as error:
        raise UsageError(f"--config: {error}") from None


def configured(entry: Entry, config: dict[str, Setting] | None) -> Entry:
    """With those settings over its own."""
    if not config:
        return entry
    if not isinstance(entry.case, TorchCase):
        raise UsageError("--config: expected torch programs, got a fusion, which has no settings")
    settings = tuple(sorted({**dict(entry.case.settings), **config}.items()))
    return replace(entry, case=replace(entry.case, settings=settings))


def _writable(path: Path | None) -> Path | None:
    """Found out now, and not at the end of a night's run."""
    nearest = path and next(each for each in path.absolute().parents if each.exists())
    if nearest and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise typer.BadParameter(f"expected {nearest} to be a folder that can be written")
    return path


ConfigOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="A setting of torch.compile for torch programs, such as mode=max-autotune."),
]
JunitOption = Annotated[
    Path | None, typer.Option(metavar="FILE", dir_okay=False, callback=_writable, help="Also write JUnit XML.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON value.")]
DeviceOption = Annotated[Device, typer.Option(help="Where cases run; auto is cuda if there is a GPU.")]
TargetOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"fuser, {OTHER_TARGETS}. Default: the entry's own."),
]
WorkersOption = Annotated[
    int | None, typer.Option(min=1, max=1024, metavar="N", help="Worker processes. Default: what cores and memory fit.")
]
TimeoutOption = Annotated[float, duration_option(metavar="SECONDS", help="How long the target may take over one case.")]
