"""Shows that `import` and `classify` keep to their limits, whatever a file holds, under a cap on memory and CPU time.

python -m tests.benchmarks.report_limits [--command import classify] [--content NAME ...] [--memory 3] [--seconds 60]

Each file is read by the command itself, in a fork that has the caps, so the figures leave out Python's start. Those of
ten times the limit come through a pipe. The exit status is 1 if a run breaks a cap, or is not refused past the limit.
"""

import argparse
import contextlib
import os
import resource
import sys
import tempfile
from pathlib import Path

import psutil

from corpus.importer import MAX_REPORT_BYTES
from corpus.importer.limits import MAX_LINES
from fuzz.cli import main as fusefuzz
from fuzz.cli.classify import MAX_LOG_BYTES
from tests.triage.support import chain_script, sample

# A long issue with its thread, and the log of a long CI job.
USUAL = {"import": 100_000, "classify": 2_000_000}
LIMITS = {"import": MAX_REPORT_BYTES, "classify": MAX_LOG_BYTES}
REPORT = sample("printed.txt")
BANNER = 'RuntimeError: INTERNAL ASSERT FAILED at "a.cpp":1, please report a bug to PyTorch. '

# What a file starts with, and what fills it from there. The report stands at its end.
CONTENTS = {
    "log": ("", "2025-03-04T05:06:07.1234567Z [rank0]: step 1200 of 9000: loss=0.4312, rate=3e-4 (41 ms)\n"),
    "progress bars": ("", "\x1b[32m 41%|\u2588\u2588\u2588\u2588\u258f     | 41/100 [00:04<00:06]\x1b[0m\r"),
    "newlines": ("", "\n"),
    "short lines": ("", "a\n"),
    "one line": ("", "word "),
    "tracebacks": ("", REPORT[REPORT.index("Traceback") :]),
    "fences": ("", "```python\n"),
    "scripts": ("", REPORT),
    "one script": (chain_script(0).partition("    fd.add")[0], "    T0 = fd.ops.add(T0, T0)\n"),
    "assignments": ("", "x = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]\n"),
    "semicolons": ("", "x=1;" * 20_000 + "\n"),
    "branches": ("if x: pass\n", "elif x: pass\n"),
    "unknown calls": ("", "def f(): return f, g, inputs  # which the next line lets escape, again\ng = h(f, g)\n"),
    "broken calls": ("", "f(aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa ?)\n"),
    "brackets": ("", "(["),
    "links": ("", "[a](" * 20 + "[[[[[[[[&lt;&lt;\n"),
    "prefixes": ("", "> " * 12 + "12:00:00 INFO " * 3 + "\n"),
    "colours": ("", "\x1b[0m"),
    "escaped lines": ("", "\\nframe #" * 8 + "\n"),
    "wide asserts": ("", BANNER + "(a_1 [" * 1300 + "\n"),
    "wide trailers": ("", "Exception raised from a at " * 300 + "\n"),
    "wide errors": ("", "fuser internal error (compile): " + "error  a.b/" * 700 + "\n"),
    "page": ("<html>", '<a b="<!-- <p>&amp; '),
    "json": ("[", "[],"),
    "not utf-8": ("", "caf\udce9 \U0001f600 \n"),
}


def write(file, content, size):
    start, piece = (text.encode(errors="surrogateescape") for text in CONTENTS[content])
    end = f"\n{REPORT}".encode()
    count, many = (size - len(start) - len(end)) // len(piece), 1 + 2**20 // len(piece)
    if size == MAX_REPORT_BYTES and piece.strip():  # just under the limit on lines too
        count = min(count, (MAX_LINES - 100) // len(piece.splitlines())) if piece[-1:] in b"\r\n" else count
    file.write(start)
    for done in range(0, count, many):
        file.write(piece * min(many, count - done))
    file.write(end)


def run_capped(arguments, stdin, options):
    """In the fork: never returns."""
    status = 99
    try:
        os.dup2(stdin, 0)
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        memory = psutil.Process().memory_info().vms + int(options.memory * 2**30)
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (options.seconds, options.seconds))
        fusefuzz(arguments)
    except SystemExit as ended:
        status = ended.code
    finally:
        os._exit(status)


def measure(command, content, size, options):
    """CPU seconds, the growth of resident memory in MB, and whether all went as it should."""
    piped = size > LIMITS[command]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file.txt")
        if not piped:
            with open(path, "wb") as file:
                write(file, content, size)
        arguments = [
            command,
            "-" if piped else str(path),
            "--json",
            *["--out", f"{folder}/out"] * (command == "import"),
        ]
        reading, writing = os.pipe()
        resident = psutil.Process().memory_info()
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            os.close(writing)
            run_capped(arguments, reading, options)
        os.close(reading)
        with contextlib.suppress(BrokenPipeError), open(writing, "wb") as pipe:
            if piped:
                write(pipe, content, size)
        _, status, usage = os.wait4(child, 0)
    expected = (2,) if piped else (0, 1, 2) if command == "import" else (0,)
    grown = max(usage.ru_maxrss * 1024 - (resident.rss - resident.shared), 0)
    return usage.ru_utime + usage.ru_stime, grown / 1e6, os.waitstatus_to_exitcode(status) in expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--content", nargs="+", choices=CONTENTS, default=list(CONTENTS))
    parser.add_argument("--memory", type=float, default=3, help="GiB of address space, beyond that at the start")
    parser.add_argument("--seconds", type=int, default=60, help="of CPU time")
    options = parser.parse_args()
    failed = False
    for command in options.command:
        sizes = (USUAL[command], 10 * USUAL[command], LIMITS[command], 10 * LIMITS[command])
        print(f"{command:15}" + "".join(f"{size / 1e6:19,.1f} MB" for size in sizes))
        for content in options.content:
            results = [measure(command, content, size, options) for size in sizes]
            cells = (f"{seconds:8.2f} s {grown:5.0f} MB {'  ' if ok else '!!'}" for seconds, grown, ok in results)
            print(f"{content:15}{''.join(cells)}")
            failed |= not all(ok for _, _, ok in results)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
