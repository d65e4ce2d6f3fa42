"""Python exceptions: the fuser's, Inductor's and Triton's, and anybody's."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from oracles.failures.chains import ANY_EXCEPTION, CHAINED, root_frame, wrapped_lines
from oracles.failures.failure import CAUSE_CUT_OFF, Failure, causeless, cut_off
from oracles.failures.log import Evidence, Log, Place, Sighting
from oracles.failures.masking import is_generic, stem
from oracles.failures.native import compile_error, cuda_error, diagnostics
from oracles.failures.nvfuser import BANNER

_NAME = r"(?:[A-Z]\w{0,60})?(?:Error|Exception)|CantSplit|StopIteration|BackendCompilerFailed|Unsupported"
_EXCEPTION = re.compile(rf"`{{0,3}}((?:\w{{1,60}}\.){{0,8}})({_NAME})(?:: ?(.*?))?`{{0,3}}")
# In pytest's summary, or for Inductor's own classes in a sentence.
_QUOTED = re.compile(r"^FAILED \S.{0,500}? - |(?<![\w.])(?=torch\._(?:inductor|dynamo)\.exc\.\w+: )")
_CAUSED_BY = re.compile(r"(?:caused by|cause|reason|original error(?: was)?): ?", re.IGNORECASE)
# How Dynamo quotes what an op raised on fake tensors.
_FAKED = re.compile(r"\): got (?P<name>\w{1,80})\((?P<message>.*)\)$")

_FUSER_BUG = re.compile(r"fuser internal error \((\w+)\): ?(.*)")
_FUSER_PLEA = "This is a bug in the fuser."
_FUSER_REFUSALS = frozenset(
    {"FusionError", "ArgumentTypeError", "UnsupportedError", "BadIndexError", "UnknownOpError", "NoSuchEntryError"}
)

# A message that stops within one of these is cut off. Fewer characters than `_TELLING` could start any message.
_OPENINGS = {
    "CUDA error:": "device-fault",
    "CUDA driver error:": "device-fault",
    "Triton Error [CUDA]:": "device-fault",
    "Tensor-likes are not close": "wrong-result",
    **{f"The values for attribute '{name}": "wrong-result" for name in ("shape", "dtype", "stride")},
    "Max error:": "wrong-result",
}
_TELLING = 8

_INDUCTOR_WRAPPERS = frozenset({"InductorError", "BackendCompilerFailed", "LoweringException", "SubprocException"})
_INDUCTOR_OWN = frozenset({"CantSplit", "ValueRangeError", "CppCompileError", "CompilationError"})
# All that is left of a wrapper's message if it stops before the exception inside has its whole name.
_NO_CAUSE = re.compile(r"(?:b\w*(?:='?\w*'? ?\w*:?)?)?|[A-Z]\w*+(?<!Error)(?<!Exception)(?<!CantSplit)")
_TRITON_PLACE = re.compile(r"at \d+:\d+:")
_TRITON_CAUSE = re.compile(r"(?:\w{0,60}(?:Error|Exception)\w{0,60})\(['\"](.*)['\"]\)")
_PASSES_FAILED = "PassManager::run failed"
_MOST_WRAPPERS = 8
_LONG_MESSAGE = 40  # lines
_REACH = 400  # lines; Triton prints the kernel between its headline and its cause


def exception(name: str, message: str, text: str, place: Place, kind: str = "exception") -> Failure:
    """An exception of no known format. One whose message says little is told apart by its function."""
    summary = stem(message)
    if "out of memory" in summary.lower() or name in ("MemoryError", "OutOfMemoryError"):
        return causeless("exception", "out of memory", message or name, text)
    if name == "KeyError":
        summary = ""  # the message is the key
    generic = is_generic(summary)
    if generic and "::" in summary and kind == "exception":
        # Thrown by the C++ library: the Python frame and the type that it was translated to say nothing.
        summary = summary.replace("_Map_base::", "unordered_map::")  # as older releases of libstdc++ call it
        return causeless(kind, summary, message, text)
    symptom = ": ".join(part for part in (kind, name, summary) if part.strip("_ '\""))
    located = generic and place.function is not None and kind != "exception"
    if located:
        symptom += f" in {place.function}"
    return Failure(kind, symptom, message or name, text, *place, names_cause=located or not generic)


def refusal(message: str, text: str) -> Failure:
    """A FusionError. What came is the part that varies; what was expected names the check."""
    summary = stem(re.split(r", (?:got|as) ", message)[0].replace(": ", " - ")).replace(" - ", ": ")
    return Failure("rejected", f"rejected: {summary.replace('(_)', '')}", message, text)


def fuser_bug(stage: str, reason: str, text: str, place: Place) -> Failure:
    """An InternalError. `place` is where the exception behind it, if any, was raised."""
    first = reason.strip().partition("\n")[0]
    if not first and stage not in ("compile", "run"):
        failure = cut_off("internal-assert", text)
    elif stage == "compile":
        failure = compile_error(reason.splitlines(), text)
        if not failure.names_cause and not is_generic(stem(first)):
            failure = Failure("compile-error", f"compile-error: {stem(first)}", first, text)
    elif stage == "run":
        failure = cuda_error(first, text) or causeless("device-fault", stem(first) or CAUSE_CUT_OFF, first, text)
    elif found := _EXCEPTION.fullmatch(first):
        failure = exception(found[2], found[3] or "", text, place, "internal-assert")
    else:
        failure = exception("", first, text, place, "internal-assert")
    return replace(failure, file=place.file, function=place.function)


def read(log: Log) -> Iterator[Sighting]:
    for number in log.holding("fuser internal error ("):
        if found := _FUSER_BUG.search(log[number]):
            rest = log.after(number, _REACH)
            length = next((count for count, line in enumerate(rest) if line.startswith(_FUSER_PLEA)), len(rest))
            reason = "\n".join([found[2], *(diagnostics(log, number + 1) if length == _REACH else rest[:length])])
            text = log.excerpt(number, number + (length if length < len(rest) else 0))
            yield Sighting(Evidence.FIRM, number, fuser_bug(found[1], reason, text, root_frame(log, number)))
    for number in log.holding("Triton compilation failed"):
        yield Sighting(Evidence.FIRM, number, _triton(log, number))
    for number in log.holding(_PASSES_FAILED):
        yield Sighting(Evidence.FIRM, number, _failed_passes(log, number))
    for number in _exception_lines(log):
        if sighting := _read_exception(log, number, log[number]):
            yield sighting
        elif (lead := _QUOTED.search(log[number])) and (
            sighting := _read_exception(log, number, log[number][lead.end() :])
        ):
            yield sighting._replace(evidence=Evidence.HEARSAY)  # the line may well be cut short


def _exception_lines(log: Log) -> Iterator[int]:
    """Lines that look like an exception, and those that end a traceback whatever the class is called."""
    yield from log.holding("Error", "Exception", "CantSplit", "StopIteration", "BackendCompilerFailed")
    for start in log.holding("Traceback (most recent call last)"):
        body = ((number, log[number]) for number in range(start + 1, start + 1 + _REACH))
        yield next((number for number, line in body if line and not line.startswith(("File ", "["))), start)


def _read_exception(log: Log, number: int, line: str) -> Sighting | None:
    place = log.frame_before(number)
    found = _EXCEPTION.fullmatch(line) or (ANY_EXCEPTION.fullmatch(line) if place.file else None)
    if found is None or BANNER + " at" in line or _FUSER_BUG.search(line):
        return None
    module, name, message = found[1], found[2], (found[3] or "").strip()
    if not place.file and (name in ("Error", "Exception") or not (message or module)):
        return None  # a heading
    if name in _FUSER_REFUSALS and (not module or module.startswith("fuser.")):
        return Sighting(Evidence.FIRM, number, refusal(message, line) if message else cut_off("rejected", line))
    if name == "InternalError" and (module.startswith("fuser.") or message.startswith("fuser internal")):
        return Sighting(Evidence.LIKELY, number, cut_off("internal-assert", line))
    for opening, kind in _OPENINGS.items() if len(message) >= _TELLING else ():
        if opening.startswith(message):
            return Sighting(Evidence.LIKELY, number, cut_off(kind, log.excerpt(number - 4, number)))
    chained = any(later.startswith(CHAINED) for later in log.after(number, 3))
    if name in _INDUCTOR_WRAPPERS | _INDUCTOR_OWN:
        return Sighting(Evidence.FIRM, number, _inductor(log, number, name, message))
    wrapped = any(later.startswith(CHAINED) for later in log.after(number, _LONG_MESSAGE))
    if name == "AssertionError" and not wrapped and log.raised_under(number, "torch/_inductor/"):
        return Sighting(Evidence.FIRM, number, exception(name, message, line, place, "internal-assert"))
    failure = innermost(log, number, exception(name, message, line, place))
    return Sighting(Evidence.HEARSAY if chained else Evidence.LIKELY, number, failure)


def innermost(log: Log, number: int, outer: Failure) -> Failure:
    """The cause of `outer`, the exception on line `number`. A wrapper's own words are the same for many errors."""
    failure = outer = _with_quoted(log, number, outer)
    for line in islice(wrapped_lines(log, number), _MOST_WRAPPERS):
        if found := ANY_EXCEPTION.fullmatch(log[line]):
            cause = _with_quoted(log, line, exception(found[2], found[3] or "", outer.text, log.frame_before(line)))
            if cause.names_cause:
                failure = outer = cause
            else:  # such as a KeyError, which says less than its wrapper
                failure = replace(outer, symptom=f"{outer.symptom}, from {found[2]}", names_cause=False)
    return failure


def _with_quoted(log: Log, number: int, outer: Failure) -> Failure:
    """With the cause that its message goes on to quote, if any."""
    lines = [log[number], *filter(None, log.after(number, _LONG_MESSAGE))]
    if "TorchRuntimeError" in lines[0] and (found := next(filter(None, map(_FAKED.search, lines)), None)):
        message = found["message"].replace("\\n", "\n").strip("'\"")
        return exception(found["name"], message, outer.text, Place(outer.file, outer.function))
    if len(lines) > 1 and not lines[1].startswith((*CHAINED, "Traceback (")):
        lead = _CAUSED_BY.match(lines[1])
        quoted = lines[1][lead.end() :] if lead else lines[1] if lines[0].endswith(":") else ""
        if not is_generic(summary := stem(quoted)):
            return replace(
                outer, symptom=f"{outer.symptom}: {summary}", message=f"{outer.message.splitlines()[0]} {quoted}"
            )
    return outer


def _inductor(log: Log, number: int, name: str, message: str) -> Failure:
    """Unwraps InductorError, BackendCompilerFailed and LoweringException down to the exception inside."""
    place, line, lowering = root_frame(log, number), number, False
    for _ in _INDUCTOR_WRAPPERS:
        if name not in _INDUCTOR_WRAPPERS:
            break
        lowering |= name == "LoweringException"
        if name == "SubprocException":
            later = (later for later in range(line + 1, line + _REACH) if _EXCEPTION.fullmatch(log[later]))
            line = next(later, line)
            message = log[line]
        elif message.endswith("raised:") or not message:
            line += 1 if log[line + 1] else 2
            message = log[line]
        inner = ANY_EXCEPTION.fullmatch(message.rpartition("raised: ")[2])
        if _NO_CAUSE.fullmatch(message) and not any(log.after(line, 3)):
            return replace(cut_off("internal-assert", log.excerpt(number - 4, line)), file=place.file)
        if inner is None:
            break
        name, message = inner[2], (inner[3] or "").strip()
    text = log.excerpt(number, line + 2)
    if name == "CppCompileError":
        return compile_error(diagnostics(log, line), text)
    if name == "CompilationError" or _TRITON_PLACE.match(message):
        return _triton(log, line)
    if _PASSES_FAILED in message:
        return _failed_passes(log, line)
    if failure := cuda_error(message, text):
        return failure
    target = next((later for later in log.after(line, 6) if later.startswith("target: ")), None)
    if lowering and target:
        failure = exception(name, message, text, place._replace(function=None), "internal-assert")
        op = ".".join(target.removeprefix("target: ").split(".")[:2])
        symptom = f"{failure.symptom} (lowering {op})"
        return replace(failure, symptom=symptom, file=place.file, function=place.function, names_cause=True)
    return exception(name, message, text, place, "internal-assert")


def _triton(log: Log, start: int) -> Failure:
    """Triton's front end prints the source up to a caret, then the cause."""
    for number in range(start, min(start + _REACH, len(log))):
        if _PASSES_FAILED in log[number]:
            return _failed_passes(log, number)
        if log[number] == "^" and log[number + 1]:
            message = log[number + 1]
            quoted = _TRITON_CAUSE.fullmatch(message)
            summary = stem(quoted[1] if quoted else message)
            return Failure("compile-error", f"compile-error: {summary}", message, log.excerpt(start, number + 1))
    return causeless("compile-error", "Triton compilation failed", log[start])


def _failed_passes(log: Log, number: int) -> Failure:
    """MLIR prints its diagnostic before the exception, which itself says nothing."""
    failure = compile_error(log.between(number - _REACH, number - 1), log[number])
    return failure if failure.names_cause else causeless("compile-error", _PASSES_FAILED, log[number])
