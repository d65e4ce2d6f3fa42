"""`fusefuzz run`."""

import difflib
import errno
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Any

import torch
import typer

from corpus.formats import FUSION
from corpus.store import shipped_corpus
from corpus.targets import same_target
from fuser.ir import DTYPES, OPS, Family
from fuzz.campaign.folder import Folder
from fuzz.campaign.known import load_known, renumber_namesakes
from fuzz.campaign.ledger import MAX_SHARDS, Ledger, Settings, Shard, Tally
from fuzz.campaign.loop import Budget, Campaign
from fuzz.campaign.standing import standings
from fuzz.cli.options import (
    OTHER_TARGETS,
    ConfigOption,
    Device,
    DeviceOption,
    JsonOption,
    JunitOption,
    TimeoutOption,
    WorkersOption,
    duration_option,
    parse_config,
)
from fuzz.cli.output import print_json, print_warning
from fuzz.cli.run_display import Display
from fuzz.cli.run_summary import junit_cases, print_summary, summary_json
from fuzz.errors import HarnessError, UnavailableError, UsageError
from fuzz.interrupts import Interrupts
from fuzz.junit import write_junit
from fuzz.languages import LANGUAGES, Case, Mix
from fuzz.languages.fusion.grammar import Limits
from fuzz.sources import load
from fuzz.wording import DEFAULT_TIMEOUT, command_line, count
from fuzz.workers.cluster.pool import ClusterPool
from fuzz.workers.pool import Pool
from fuzz.workers.worker import DISK_FULL

_STOP, _CASES = "When to stop (each counts this invocation; with none, Ctrl-C)", "Which cases"
_MINIMIZE_SECONDS, _MINIMIZE_RUNS = 60.0, 200

_OP_WORDS = {word: [word] for language in LANGUAGES.values() for word in language.op_words}
_DTYPE_WORDS = {word: [dtype.name] for dtype in DTYPES for word in (dtype.name.lower(), dtype.value)}


def _fits_64_bits(number: int | None) -> int | None:
    if number is not None and number >= 2**64:
        raise typer.BadParameter("expected a number below 2**64")
    return number


def _number(text: str, panel: str, least: int = 1) -> Any:
    return typer.Option(min=least, callback=_fits_64_bits, metavar="N", help=text, rich_help_panel=panel)


def _names(text: str) -> Any:
    return typer.Option(metavar="A,B", help=text, rich_help_panel=_CASES)


def command(
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"fuser (the default), {OTHER_TARGETS}."),
    ] = None,
    device: DeviceOption = Device.auto,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The campaign's folder; the same one resumes. Default: new, in campaigns/."),
    ] = None,
    duration: Annotated[
        float | None, duration_option("--time", help="Such as 90s, 10m or 8h.", rich_help_panel=_STOP)
    ] = None,
    cases: Annotated[int | None, _number("Cases to run.", _STOP)] = None,
    max_findings: Annotated[int | None, _number("Stop at this many new findings.", _STOP)] = None,
    seed: Annotated[int | None, _number("Default: drawn, and printed.", _CASES, least=0)] = None,
    ops: Annotated[list[str] | None, _names("Only these ops or op families, such as pad,cat,reduction.")] = None,
    dtypes: Annotated[list[str] | None, _names("Only these dtypes, such as Float,bfloat16.")] = None,
    min_ops: Annotated[int | None, _number("The fewest ops in a program.", _CASES)] = None,
    max_ops: Annotated[int | None, _number("The most ops in a program.", _CASES)] = None,
    max_elements: Annotated[int | None, _number("The most elements in a tensor.", _CASES)] = None,
    corpus: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Entries to mutate. Default: the shipped corpus.", rich_help_panel=_CASES),
    ] = None,
    known: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Findings that are only counted: a folder of entries, or a campaign's."),
    ] = None,
    workers: WorkersOption = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run the workers on this Ray cluster; `local` starts one."),
    ] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    minimize: Annotated[bool, typer.Option(help="Shrink each new finding.")] = True,
    minimize_time: Annotated[
        float | None,
        duration_option(help="The budget for shrinking one finding. Default: 60s, and more on a slow target."),
    ] = None,
    as_json: JsonOption = False,
    language: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="fusion or torch. Default: all that the target takes.", rich_help_panel=_CASES
        ),
    ] = None,
    config: ConfigOption = None,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Every Nth case from the Ith, counting from 0.", rich_help_panel=_CASES),
    ] = None,
    steering: Annotated[
        bool | None,
        typer.Option(help="Favour rare features, and avoid common failures. Default: on.", rich_help_panel=_CASES),
    ] = None,
    junit: JunitOption = None,
    speed: Annotated[
        bool | None,
        typer.Option(help="Judge time against eager's, on large tensors, and not values.", rich_help_panel=_CASES),
    ] = None,
) -> None:
    """Run a campaign: generate programs, check the target against torch eager, and save what fails."""
    if language is not None and language not in LANGUAGES:
        raise UsageError(f"--language: expected one of {', '.join(LANGUAGES)}, got {language!r}")
    given = {
        "seed": seed,
        "target": target,
        "shard": None if shard is None else _parse_shard(shard),
        "steering": steering,
        "speed": speed,
        "languages": language and [language],
        "config": parse_config(config),
        "ops": _expand("--ops", ops, _OP_WORDS),
        "dtypes": _expand("--dtypes", dtypes, _DTYPE_WORDS),
        "min_ops": min_ops,
        "max_ops": max_ops,
        "max_elements": max_elements,
        "corpus": [str(path.absolute()) for path in corpus] if corpus else None,
        "known": [str(path.absolute()) for path in known] if known else None,
    }
    budget = Budget(
        seconds=duration,
        cases=cases,
        findings=max_findings,
        minimize_seconds=(minimize_time or _MINIMIZE_SECONDS) if minimize else None,
        minimize_runs=0 if minimize_time else _MINIMIZE_RUNS,
    )
    torch.set_num_threads(1)  # the minimizer evaluates the reference here, and the workers have the other cores
    path = out or Path("campaigns", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    resume = _resume_command(path, device, workers, timeout, ray)
    with Interrupts(at_once=True) as interrupts, Folder(path, print_warning) as folder:
        ledger = _open_ledger(folder, {name: value for name, value in given.items() if value is not None})
        limits, obstacles = _limits(ledger.settings)
        if corpus and ledger.settings.speed:
            raise UsageError("--corpus: a campaign with --speed mutates no entries; leave out one of the two")
        seeds = [] if ledger.settings.speed else _seeds(ledger.settings.corpus, ledger.settings.target)
        load_known(ledger, print_warning)
        renumber_namesakes(ledger, folder)
        make_pool = Pool if ray is None else partial(ClusterPool, ray, warn=print_warning)
        with make_pool(ledger.settings.target, device, workers, timeout, limits=limits) as pool:
            if not pool.limits:
                lacking = f"target {pool.target!r} takes no {' or '.join(limits)} programs"
                raise UsageError(next(iter(obstacles), f"{lacking}: give another --target, or another --language"))
            ledger.settings = replace(ledger.settings, languages=list(pool.limits))
            if FUSION in pool.limits:
                _warn_of_lost_ops(limits[FUSION], pool.limits[FUSION])
            _warn_of_foreign_ops(ledger)
            _warn_of_other_environment(ledger, pool.environment)
            display = Display()
            campaign = Campaign(ledger, folder, pool, budget, seeds, display.announce)
            interrupts.at_once = False
            with display.watching(campaign), _saying_how_to_resume(path, resume):
                campaign.run(interrupts, display.tick)
    groups, trouble = standings(ledger, path), _trouble(campaign.tally)
    if as_json:
        print_json(summary_json(campaign, groups, interrupts.requested))
    print_summary(campaign, groups, interrupts.requested, to_stderr=as_json, resume=resume)
    if junit:
        suite = f"fusefuzz {ledger.settings.target}"
        write_junit(junit, suite, list(junit_cases(campaign, groups, trouble)), campaign.tally.seconds)
    if any(each.is_news for each in groups) or campaign.faults:
        raise typer.Exit(1)
    if trouble:
        raise UsageError(trouble)


def _trouble(tally: Tally) -> str | None:
    """Why a run without news is not to be taken for a good one."""
    if tally.cases == sum(tally.skipped.values()):
        return "no case was run"
    if unjudged := tally.skipped.get(DISK_FULL):  # any of them may have been news
        return f"{DISK_FULL}, so {count(unjudged, 'failure')} went unjudged: make room, or set TMPDIR"
    return None


def _parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not found or not int(found[1]) < int(found[2]) <= MAX_SHARDS:
        raise UsageError(f"--shard: expected I/N with I from 0 to N - 1 and N at most {MAX_SHARDS:,}, got {text!r}")
    return Shard(int(found[1]), int(found[2]))


def _resume_command(path: Path, device: Device, workers: int | None, timeout: float, ray: str | None) -> str:
    """With the options that say where and how cases run, since the folder does not bring them back."""
    options = {
        "--out": path,
        "--device": None if device is Device.auto else device.value,
        "--workers": workers,
        "--timeout": None if timeout == DEFAULT_TIMEOUT else f"{timeout:g}",
        "--ray": ray,
    }
    return command_line("run", *(word for pair in options.items() if pair[1] is not None for word in pair))


@contextmanager
def _saying_how_to_resume(path: Path, resume: str) -> Iterator[None]:
    try:
        yield
    except (HarnessError, UnavailableError) as error:
        raise type(error)(f"{error}\nWhat was saved is intact. To resume: {resume}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UsageError(
            f"{error.filename or path}: {error.strerror}. What was saved is intact. Make room, then resume: {resume}"
        ) from None


def _expand(flag: str, given: Iterable[str] | None, words: Mapping[str, list[str]]) -> list[str] | None:
    """The names that comma-separated `words` stand for."""
    if given is None:
        return None
    names: set[str] = set()
    for word in " ".join(given).replace(",", " ").split() or [""]:
        key = word.lower().removeprefix("torch.").removeprefix("datatype.")
        if key not in words:
            close = difflib.get_close_matches(key, words)
            hint = f"did you mean {' or '.join(close)}?" if close else f"expected some of {', '.join(sorted(words))}"
            raise UsageError(f"{flag}: unknown name {word!r}; {hint}")
        names.update(words[key])
    return sorted(names)


def _limits(settings: Settings) -> tuple[Mix, list[str]]:
    """Of each language that the settings leave any program; and why the others have none."""
    limits, obstacles = Mix(), []
    for name in settings.languages:
        try:
            limits[name] = settings.limits_of(name)
        except ValueError as error:
            obstacles.append(str(error))
    if not limits:
        raise UsageError(obstacles[0])
    return limits, obstacles


def _warn_of_foreign_ops(ledger: Ledger) -> None:
    if words := set(ledger.settings.ops or ()).difference(*(each.op_words for each in ledger.languages)):
        print_warning(f"leaving out ops of another language: {shorten(', '.join(sorted(words)), 100)}")


def _warn_of_lost_ops(asked: Limits, narrowed: Limits) -> None:
    """Or `--dtypes bfloat16` would seem to cover arithmetic, whose results are Float."""
    lacking = set(asked.ops) - set(narrowed.ops)
    unusable = {name for name in narrowed.ops if name not in narrowed.usable and OPS[name].family is not Family.SIZE}
    for lost, reason in (
        (lacking, "that the target lacks"),
        (unusable, "for want of a dtype (16-bit arithmetic needs Float, comparisons Bool, gathers Int)"),
    ):
        if lost:
            print_warning(f"leaving out {count(len(lost), 'op')} {reason}: {shorten(', '.join(sorted(lost)), 100)}")


def _warn_of_other_environment(ledger: Ledger, environment: Mapping[str, str]) -> None:
    before = ledger.conditions.environment if ledger.conditions else {}
    if changes := [
        f"{key} {old}, now {environment[key]}" for key, old in before.items() if environment.get(key, old) != old
    ]:
        print_warning(f"this campaign last ran with {'; '.join(changes)}: its earlier findings may not recur")


def _open_ledger(folder: Folder, given: dict[str, Any]) -> Ledger:
    """A resumed campaign keeps its settings, except those given again."""
    ledger = folder.load()
    if ledger is None:
        if "shard" in given and "seed" not in given:
            print_warning("--shard without --seed: each shard draws a seed of its own, and so splits nothing")
        return Ledger(settings=replace(Settings(seed=secrets.randbits(32), languages=list(LANGUAGES)), **given))
    if ledger.merged:
        raise UsageError(
            f"{folder.path} was made by `merge`, and cannot be resumed: give it as --known, and a new --out"
        )
    for name in ("seed", "target", "shard"):
        if given.get(name, kept := getattr(ledger.settings, name)) != kept:
            raise UsageError(
                f"{folder.path} holds a campaign with {name} {kept}, not {given[name]}: "
                f"leave out --{name} to resume it, or give another --out"
            )
    for name in {"corpus", "known"} - given.keys():
        for path in getattr(ledger.settings, name) or ():
            if not Path(path).exists():
                raise UsageError(f"{folder.path} last ran with --{name} {path}, which is gone: give --{name} again")
    ledger.settings = replace(ledger.settings, **given)
    return ledger


def _seeds(paths: list[str] | None, target: str) -> list[Case]:
    """By default without the shipped corpus's subfolders, whose many tiny findings would crowd out the real models.

    Nor with the target's own known failures, whose mutants would mostly fail as they do.
    """
    seeds = []
    for path in map(Path, paths) if paths else sorted(shipped_corpus().glob("*.json")):
        if paths and not path.exists():
            raise UsageError(f"--corpus: {path}: no such file or folder")
        for source in load(path):
            if source.entry is None:
                if paths:
                    print_warning(f"not mutating {source.error}")
            elif source.entry.status == "passing" or (
                source.entry.status == "failing" and (paths or not same_target(source.entry.target, target))
            ):
                seeds.append(source.entry.case)
    return seeds
