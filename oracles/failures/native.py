"""Failures that any compiler can meet: C++ diagnostics, CUDA errors, signals and failed comparisons."""

import re
import signal
from collections.abc import Iterable, Iterator
from itertools import islice

from oracles.failures.failure import Failure, causeless, cut_off
from oracles.failures.log import Evidence, Log, Sighting, base_name
from oracles.failures.masking import is_generic, mask, stem

_DIAGNOSTIC = re.compile(r"\berror(?: #\d+(?:-D)?)? {0,3}: {1,3}(.+)|\bptxas fatal {0,3}: (.+)")
_DIAGNOSTIC_WORDS = ("error:", "error :", "error  ", "error #", "ptxas fatal")
_OUTPUT_ENDS = ("Traceback (most", "Exception raised from ")
_MAX_DIAGNOSTICS = 400
_NOT_DIAGNOSTICS = re.compile(r"(?:CUDA NVRTC|C\+\+) compile error:?|fuser internal error")

_CUDA_ERROR = re.compile(r"(?:CUDA (?:driver |runtime )?error|Triton Error \[CUDA\]|CUDA(?:Driver|Runtime)Error): (.+)")
_CUDA_CODE = re.compile(r"CUDA_ERROR_([A-Z_]+)|cudaError([A-Z]\w+)")
# The runtime's descriptions, under the names of the driver's codes for the same faults.
_CUDA_NAMES = {
    "an illegal memory access": "illegal address",
    "an illegal instruction": "illegal instruction",
    "unspecified launch failure": "launch failed",
    "launch failure": "launch failed",
    "device-side assert": "assert",
    "too many resources requested": "launch out of resources",
    "invalid argument": "invalid value",
    "memory allocation": "out of memory",
}
_SANITIZER = re.compile(r"Invalid __(?:global|shared|local)__ (?:read|write|atomic)")
_BOUNDS_ASSERT = re.compile(r"index out of bounds: ")
_C_ASSERT = re.compile(r"Assertion [`'](.{1,500}?)['`] failed")

# What a log prints first of a failure, and its kind unless the rest says otherwise.
_OPENINGS = {
    "Traceback (most recent call last)": "exception",
    "terminate called": "crash",
    "Fatal Python error": "crash",
    "========= Invalid": "device-fault",
    "] Assertion `": "device-fault",
    ": Assertion `": "internal-assert",
}

_SIGNALS = {
    "segmentation fault": "SIGSEGV",
    "segfault": "SIGSEGV",
    "floating point exception": "SIGFPE",
    "floating-point exception": "SIGFPE",
    "bus error": "SIGBUS",
    "illegal instruction": "SIGILL",
    "aborted": "SIGABRT",
    "killed": "SIGKILL",
}
_SIGNAL_WORDS = "|".join(_SIGNALS)
# As a shell, Python's fault handler, gdb or a launcher prints it.
_SIGNAL_LINE = re.compile(
    rf"(?:^|Fatal Python error: |\b\d+ +)({_SIGNAL_WORDS})(?:$|: \d+$| +\(core dumped\)| {{2}})"
    r"|(?<![\w.])(SIG(?:SEGV|FPE|BUS|ILL|ABRT|KILL))\b|\b(?:by|with|Caught|received) signal (\d{1,2})\b",
    re.IGNORECASE,
)
_SIGNAL_TALK = re.compile(r"segmentation fault|segfault|floating[ -]point exception", re.IGNORECASE)

_MISMATCH = re.compile(
    r"Validation error in output|(?:Tensor-likes|Scalars) are not (?:close|equal)|Mismatched elements: \d"
    r"|AssertionError: Max error: |Accuracy failed|AccuracyError"
    r"|The values for attribute '(shape|dtype|stride)|wrong-result: ([a-z-]+)"
)


def compile_error(lines: Iterable[str], text: str) -> Failure:
    """From a C++ compiler's output. The first diagnostic is the cause; the others tend to follow from it."""
    for line in lines:
        if found := _DIAGNOSTIC.search(_NOT_DIAGNOSTICS.sub("", line)):
            message = found[1] or found[2]
            summary = stem(re.sub(r"; did you mean .*| \[-[fW][\w=+-]+\]", "", message))
            return Failure("compile-error", f"compile-error: {summary}", message, text)
    return causeless("compile-error", "no diagnostic shown", text.strip().partition("\n")[0], text)


def diagnostics(log: Log, start: int) -> Iterator[str]:
    """The lines of a compiler's output that may hold an error, however many warnings stand before them."""
    yield log[start]
    for number in islice(log.following(start + 1, *_DIAGNOSTIC_WORDS, *_OUTPUT_ENDS), _MAX_DIAGNOSTICS):
        if any(phrase in log[number] for phrase in _OUTPUT_ENDS):
            return
        yield log[number]


def cuda_error(line: str, text: str) -> Failure | None:
    """One fault gets one name, whether the driver, the runtime, CuPy or Triton reports it."""
    found = _CUDA_ERROR.search(line)
    if code := _CUDA_CODE.search(line):
        name = (code[1] or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", code[2])).replace("_", " ").lower()
    elif found:
        name = stem(re.split(r"\\n|CUDA kernel errors", found[1])[0]).lower()
    else:
        return None
    name = next((short for words, short in _CUDA_NAMES.items() if name.startswith(words)), name)
    kind = {"out of memory": "exception", "invalid ptx": "compile-error"}.get(name, "device-fault")
    return causeless(kind, name, found.group() if found else line, text)


def mismatch(line: str, text: str) -> Failure | None:
    found = _MISMATCH.search(line)
    if found is None:
        return None
    symptom = {"stride": "strides"}.get(found[1], found[1]) or found[2] or "values"
    return causeless("wrong-result", symptom, line[found.start() :], text)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def read_devices(log: Log) -> Iterator[Sighting]:
    for number in log.holding("CUDA NVRTC compile error", "NVRTC_ERROR_COMPILATION", "CompileException: "):
        yield Sighting(Evidence.FIRM, number, compile_error(diagnostics(log, number), log.excerpt(number, number + 8)))
    for number in log.holding("Invalid __", "index out of bounds: "):
        text = log.excerpt(number, number + 3)
        if found := _SANITIZER.search(log[number]):
            misaligned = any("is misaligned" in line for line in log.after(number, 5))
            summary = "misaligned address" if misaligned else found.group().replace("Invalid", "invalid")
            yield Sighting(Evidence.FIRM, number, causeless("device-fault", summary, log[number].lstrip("= "), text))
        elif _BOUNDS_ASSERT.search(log[number]) and "device_assert(" not in log[number]:
            yield Sighting(Evidence.FIRM, number, causeless("device-fault", "index out of bounds", log[number], text))
    for number in log.holding("CUDA error", "driver error", "runtime error", "[CUDA]", "CUDA_ERROR_", "CUDARuntime"):
        if failure := cuda_error(log[number], ""):
            yield Sighting(Evidence.FIRM if _CUDA_ERROR.search(log[number]) else Evidence.HEARSAY, number, failure)


def read_mismatches(log: Log) -> Iterator[Sighting]:
    phrases = ("Validation error", " are not ", "Mismatched", "Max error", "Accuracy", "for attribute", "wrong-result")
    for number in log.holding(*phrases):
        if failure := mismatch(log[number], log.excerpt(number, number + 4)):
            yield Sighting(Evidence.FIRM, number, failure)


def read_aborts(log: Log) -> Iterator[Sighting]:
    """The last words of a process that C's assert or an uncaught C++ exception ended."""
    for number in log.holding("Assertion `", "what():"):
        line = log[number]
        if (found := _C_ASSERT.search(line)) and not _BOUNDS_ASSERT.search(line):
            kind = "device-fault" if "thread: [" in line else "internal-assert"
            path = re.search(r"(?<![\w./-])([\w./-]+):\d+:", line)
            file = base_name(path[1]) if path else None
            yield Sighting(Evidence.FIRM, number, Failure(kind, f"{kind}: {mask(found[1])}", line, line, file))
        elif line.startswith("what(): "):
            message = line.removeprefix("what():").strip()
            summary, text = stem(message), log.excerpt(max(number - 1, 0), number)
            failure = Failure("crash", f"crash: uncaught {summary}", message, text, names_cause=not is_generic(summary))
            yield Sighting(Evidence.LIKELY, number, failure)


def read_signals(log: Log) -> Iterator[Sighting]:
    for number in log.holding(*_SIGNALS, *(words.capitalize() for words in _SIGNALS), *_SIGNALS.values(), " signal "):
        line = log[number]
        if found := _SIGNAL_LINE.search(line):
            name = _SIGNALS[found[1].lower()] if found[1] else (found[2] or signal_name(int(found[3]))).upper()
            yield Sighting(Evidence.LIKELY, number, causeless("crash", name, line))
        elif found := _SIGNAL_TALK.search(line):
            yield Sighting(Evidence.HEARSAY, number, causeless("crash", _SIGNALS[found.group().lower()], line))


def read_openings(log: Log) -> Iterator[Sighting]:
    for number in log.holding(*_OPENINGS):
        kind = next(kind for opening, kind in _OPENINGS.items() if opening in log[number])
        yield Sighting(Evidence.FRAGMENT, number, cut_off(kind, log.excerpt(number, number + 20)))
