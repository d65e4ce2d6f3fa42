"""An entry as a Markdown report, ready to file."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from corpus.entry import Entry
from corpus.export.quoting import fenced, inline
from corpus.export.scripts import as_script, as_torch, compared_backends
from corpus.targets import backend_of
from fuser import __version__

_TRIAL_SECONDS = 600
_EXPECTED = "The script ends with `passed`: every output agrees with torch eager, and no other input changes."
_EXPECTED_COMPILED = "`torch.compile` gives what eager gives, under every backend."
_EXPECTED_INVALID = "The fusion or its inputs are invalid, so the call is refused with an error that says why."
_RULES = """\
- Tolerances are the defaults of `torch._dynamo.utils.same`; NaNs and infinities must match, and so must integers.
- The baseline is the same function in float64, passed as `fp64_ref`.
- Every run starts from the same seed, with `fallback_random` set.
- No indices of `max`, `min` or the like are compared."""


def as_issue(entry: Entry, repro: str | None = None) -> str:
    """With `repro` for its script, if given.

    For a fusion on a backend of torch.compile, this runs the script in another process, to say how each stage does.
    """
    compiled = bool(backend_of(entry.target)) and entry.status != "invalid"
    script = repro or (as_torch(entry) if compiled else as_script(entry))
    title = entry.signature or entry.title or entry.origin.get("signature") or f"A fusion for {entry.target}"
    expected = _EXPECTED_INVALID if entry.status == "invalid" else _EXPECTED_COMPILED if compiled else _EXPECTED
    parts = [f"# {inline(str(title))}", *([inline(entry.title)] if entry.title not in ("", title) else [])]
    parts += _trial(script, compared_backends(entry.target)) if compiled and not repro else ()
    parts += ["## Environment", _environment(entry), "## Expected", expected, "## Actual", *_actual(entry)]
    parts += ["## Script", fenced(script, "python")]
    parts += ["## Notes", "\n".join(f"- {inline(note)}" for note in entry.notes)] if entry.notes else []
    return "\n\n".join([*parts, f"Printed by fusefuzz {__version__}."]) + "\n"


def _environment(entry: Entry) -> str:
    facts = {"target": entry.target, **entry.environment}
    lines = [f"{name}: {value}" for name, value in facts.items()]
    if not entry.environment:
        lines.append(f"(no versions were recorded; this report was printed with torch {torch.__version__})")
    return fenced("\n".join(lines))


def _actual(entry: Entry) -> Iterator[str]:
    reported = entry.origin.get("text") or entry.origin.get("message")
    if entry.status == "failing":
        yield fenced(entry.details or entry.message or entry.signature or "It fails; no text was recorded.")
    elif entry.status == "invalid":
        yield from ("No failure is recorded. The fuser refuses it with:", fenced(entry.message or "an error"))
    else:
        yield f"No failure is recorded on {inline(entry.target)}."
    if entry.status != "failing" and isinstance(reported, str):
        yield from ("The report that it came from shows:", fenced(reported))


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
        except subprocess.TimeoutExpired as error:
            printed, fate = (error.stdout or b"").decode(errors="replace"), f"no result in {_TRIAL_SECONDS} seconds"
            crashed = True
    results = {
        name: rest for name, _, rest in (line.partition(": ") for line in printed.splitlines()) if name in backends
    }
    unfinished = [backend for backend in backends if backend not in results]
    results |= dict.fromkeys(unfinished[1:], "not run") | dict.fromkeys(unfinished[:1], fate)
    rows = [f"| `{backend}` | {inline(results[backend])} |" for backend in backends]
    table = "\n".join(["| `torch.compile` backend | against eager |", "|---|---|", *rows])

    where = f"with torch {torch.__version__}"
    if unfinished and not crashed:
        verdict = f"**This would not pass PyTorch's rules for fuzzer reports:** the script did not finish {where}."
    elif all(result == "passes" for result in results.values()):
        verdict = (
            f"**This would not pass PyTorch's rules for fuzzer reports:** {where}, every backend agrees with eager at "
            "default tolerances, given a float64 baseline. Do not file it as it stands."
        )
    else:
        verdict = f"The script fails {where} while keeping PyTorch's rules for fuzzer reports (`topic: fuzzer`):"
    return ["## Results by backend", table, verdict, _RULES]
