"""An entry as a Markdown report, ready to file. That of a minimized failure fits one screen."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import shorten

import torch

from corpus.entry import Entry
from corpus.export.brief import as_brief
from corpus.export.quoting import fenced, inline
from corpus.export.scripts import as_script, as_torch, compared_backends
from corpus.targets import backend_of
from fuser import __version__

_TRIAL_SECONDS = 600
_SCREEN_LINES = 45  # of a script; a longer one is folded away
_FAILURE_LINES, _LINE_WIDTH, _TITLE_WIDTH = 8, 400, 100
_RULES = "default tolerances, a float64 baseline, equal seeds and no comparing of indices"
_PLAIN_WORDS = re.compile(r"[A-Za-z0-9 ,.:;'()/=+-]*")
_FRAMES = re.compile(
    r'^ *File ".*\n?(?: {4}.*\n)*'
    r"|^(?:Traceback \(|frame #|Current thread|Extension modules|During handling|The above).*",
    re.MULTILINE,
)
_RESULT = re.compile(r": (passes|differs|raises \w+)$", re.MULTILINE)  # after a backend's name, or a function's repr
_TELLING = re.compile(r"^Exception raised from |\berror\b.{0,20}:")
_WRONG = {
    "nan": "Wrong NaNs", "input-changed": "Wrong write to an input", "sharing": "Wrong aliasing",
    "count": "Wrong number of outputs", "requires-grad": "Wrong requires_grad", "accepted": "No error",
}  # fmt: skip


def as_issue(entry: Entry, repro: str | None = None) -> str:
    """With `repro` for its script, if given.

    For a fusion on a backend of torch.compile, this runs the script in another process, to say how each stage does.
    """
    repro, trial = repro or entry.repro or None, []
    if repro is None and entry.case.timed:
        repro = as_torch(entry) if backend_of(entry.target) else as_script(entry)
    if repro is None and backend_of(entry.target) and entry.status != "invalid":
        trial = _trial(repro := as_torch(entry), compared_backends(entry.target))
        repro = as_brief(entry) or repro
    script = _compact(repro or as_brief(entry) or as_script(entry))
    shown = fenced(script, "python")
    parts = [f"# {_title(entry)}", shown if script.count("\n") <= _SCREEN_LINES else _folded("Script", shown)]
    parts += [*_actual(entry), *trial, *_cures(entry), _folded("Environment", _environment(entry))]
    return "\n\n".join(parts) + "\n"


def _title(entry: Entry) -> str:
    if entry.title:
        return _as_text(entry.title)
    ops = list(dict.fromkeys(node.op for node in entry.case.program.nodes))
    place = ", ".join(map(inline, ops)) if 0 < len(ops) <= 4 else f"a program of {len(entry.case.program.nodes)} ops"
    if entry.kind == "wrong-result" and (found := re.match(r"wrong-result: ([\w-]+)", entry.signature or "")):
        return f"{_WRONG.get(found[1], f'Wrong {found[1]}')} from {place}"
    if entry.kind == "slow":
        return f"Slower than eager on {place}"
    if message := str(entry.message or entry.origin.get("message") or "").strip():
        gist = re.split(r"(?<=\w{3})\. |\n", message)[0]
        return f"{_as_text(shorten(gist, _TITLE_WIDTH, placeholder=' ...').rstrip('.: '))}, from {place}"
    return f"A program for {inline(entry.target)}"


def _as_text(text: str) -> str:
    return text if _PLAIN_WORDS.fullmatch(text) and "//" not in text and "www." not in text else inline(text)


def _compact(script: str) -> str:
    """Without its heading, which the report repeats, and with single blank lines."""
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"\A(?:#.*\n)+", "", script))


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _environment(entry: Entry) -> str:
    lines = [f"{name}: {value}" for name, value in {"target": entry.target, **entry.environment}.items()]
    if not entry.environment:
        lines.append(f"(no versions were recorded; printed by fusefuzz {__version__} with torch {torch.__version__})")
    return fenced("\n".join([*lines, *(f"note: {note}" for note in entry.notes)]))


def _actual(entry: Entry) -> Iterator[str]:
    reported = entry.origin.get("text") or entry.origin.get("message")
    if entry.status == "failing":
        wanted = "keep up with torch eager" if entry.kind == "slow" else "give what torch eager gives"
        yield f"It should {wanted}. Instead:"
        yield _gist(
            entry.details or entry.message or entry.signature or "It fails; no text was recorded.", entry.message
        )
    elif entry.status == "invalid":
        yield "The fusion or its inputs are invalid, and should be refused with an error. The fuser says:"
        yield fenced(entry.message or "an error")
    else:
        yield f"No failure is recorded on {inline(entry.target)}."
    if entry.status != "failing" and isinstance(reported, str):
        yield from ("The report that it came from shows:", _gist(reported, ""))


def _gist(text: str, message: str) -> str:
    """What the failure said, without stack frames, which are largely the fuzzer's."""
    lines = [line for line in _FRAMES.sub("", text).splitlines() if line.strip()]
    if len(lines) > _FAILURE_LINES:  # a kernel's source or a compiler's log may come before the cause
        opening = message.strip().partition("\n")[0][:60]
        telling = [at for at, line in enumerate(lines) if (opening and opening in line) or _TELLING.search(line)]
        kept = sorted({0, 1, *telling[-1:], *telling[: _FAILURE_LINES - 4]})
        lines = [*(lines[at] for at in kept), "..."]
    return fenced("\n".join(line if len(line) <= _LINE_WIDTH else f"{line[:_LINE_WIDTH]} ..." for line in lines))


def _cures(entry: Entry) -> list[str]:
    cures = [_as_text(name) for name, cured in (entry.cures or {}).items() if cured]
    return [f"It does not fail this way with {', or with '.join(cures)}."] * bool(cures)


def _trial(script: str, backends: Sequence[str]) -> list[str]:
    """PyTorch takes a fuzzer's report only if the script, held to its rules, still fails."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "repro.py"
        path.write_text(script, encoding="utf-8")
        try:
            done = subprocess.run(
                [sys.executable, path], cwd=folder, capture_output=True, errors="replace", timeout=_TRIAL_SECONDS
            )
            printed, fate = done.stdout, f"the process ended with status {done.returncode}"
            crashed = done.returncode < 0
            if not crashed and done.stderr.strip():
                fate += f" ({done.stderr.strip().splitlines()[-1]:.{_TITLE_WIDTH}})"
        except subprocess.TimeoutExpired as error:
            printed, fate = (error.stdout or b"").decode(errors="replace"), f"no result in {_TRIAL_SECONDS} seconds"
            crashed = True
    results = dict(zip(backends, _RESULT.findall(printed), strict=False))
    unfinished = [backend for backend in backends if backend not in results]
    results |= dict.fromkeys(unfinished[1:], "not run") | dict.fromkeys(unfinished[:1], fate)
    told = "; ".join(f"{inline(backend)}: {_as_text(results[backend])}" for backend in backends)

    where = f"with torch {torch.__version__}"
    if unfinished and not crashed:
        verdict = f"**This would not pass PyTorch's rules for fuzzer reports:** the script did not finish {where}."
    elif all(result == "passes" for result in results.values()):
        verdict = (
            f"**This would not pass PyTorch's rules for fuzzer reports:** {where}, every backend agrees with eager at "
            "default tolerances, given a float64 baseline. Do not file it as it stands."
        )
    else:
        verdict = f"It fails {where} while keeping PyTorch's rules for fuzzer reports: {_RULES}."
    return [f"By backend, against eager: {told}. {verdict}"]
