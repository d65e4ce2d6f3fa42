"""From a report's bytes to one result for each script in it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from corpus.case import Call, Case
from corpus.entry import Entry
from corpus.importer.definitions import Definition, Execution, Problem
from corpus.importer.fx_repros import TruncatedError, read_repro, repro_starts
from corpus.importer.inputs import CallMaker, UnsuitableError
from corpus.importer.interpreter import Interpreter
from corpus.importer.limits import MAX_REPORT_BYTES, MAX_SCRIPTS, LimitError
from corpus.importer.lines import RECORDING, Line, code_lines
from corpus.importer.origins import environments, failures_of
from corpus.importer.statements import parse
from corpus.importer.values import Unknown, UnreadableError
from corpus.recipes import RecipeError
from fuser import FusionError, UnsupportedError
from fuser.ir import Program, verify
from oracles.failures import Failure, classify_text, signature
from oracles.failures.saved_text import decode

Status = Literal["imported", "invalid", "unsupported", "truncated", "no-program"]

_COMPILES = re.compile(r"\btorch\.(?:compile|_dynamo)\b|\.compile\(|^(?:import|from) torch\b")
_LOOKALIKES = {
    "a C++ test": re.compile(r"\bTEST(?:_F|_P)?\(|\bFusionGuard \w+\(|\bTensorView ?\* ?\w+ ="),
    "a dump of nvFuser's IR": re.compile(r"%kernel(?:_math)? \{|^T\d+_[gl]\w*\["),
    "an entry for `fusefuzz replay`": re.compile(r'^\W*"version": ?\d+,'),
}


@dataclass(frozen=True)
class Imported:
    """One script of a report. `notes` lists the repairs made, or says where and why there is no entry."""

    status: Status
    entry: Entry | None = None
    notes: tuple[str, ...] = ()
    failure: Failure | None = None  # what the report says went wrong
    line: int | None = None  # where the definition starts


def import_report(data: bytes) -> list[Imported]:
    """A result for each script in `data`, in order; one of status "no-program" if there is none. It never raises."""
    if len(data) > MAX_REPORT_BYTES:
        return [Imported("unsupported", notes=(f"the file is larger than the limit of {MAX_REPORT_BYTES >> 20} MiB",))]
    text = decode(data)
    try:
        lines = code_lines(text)
        has_script = any("FusionDefinition" in line.text or RECORDING.search(line.text) for line in lines)
        statements = parse(lines) if has_script else []
    except LimitError as error:
        return [Imported("unsupported", None, (str(error),), classify_text(text))]
    interpreter = Interpreter()
    interpreter.read(statements)
    definitions = _scripts(interpreter.definitions)
    starts = [definition.first_line for definition in definitions]

    results: list[Imported] = []
    spare = _SpareInputs(interpreter.input_lists, definitions)
    context = zip(definitions, failures_of(text, starts), environments(lines, starts), strict=True) if starts else ()
    for definition, failure, environment in context:
        result = replace(_result(definition, spare), failure=failure, line=definition.first_line)
        if result.entry is not None:
            result = replace(result, entry=_described(result.entry, result, environment))
        if not any(result == earlier for earlier in results[-1:]):  # as from a loop that defines one fusion again
            results.append(result)
    if interpreter.stopped is not None and not any(str(interpreter.stopped) in result.notes for result in results):
        results.append(Imported("unsupported", None, (str(interpreter.stopped),), classify_text(text)))
    results += _repros(lines, text)
    return results or [_nothing_found(lines, classify_text(text))]


def _repros(lines: Sequence[Line], text: str) -> Iterator[Imported]:
    """Those that PyTorch wrote."""
    if not (starts := repro_starts(lines)):
        return
    if len(starts) > MAX_SCRIPTS:
        yield Imported("unsupported", notes=(f"the file has more scripts than the limit of {MAX_SCRIPTS:,}",))
        return
    failure = classify_text(text)
    for earlier, start, stop in zip([0, *starts], starts, [*starts[1:], len(lines)], strict=False):
        line = lines[start].number
        try:
            entry = read_repro(lines[earlier:start], lines[start:stop])
        except FusionError as error:
            status: Status = "truncated" if isinstance(error, TruncatedError) else "unsupported"
            yield Imported(status, None, (str(error),), failure, line)
        else:
            result = Imported("imported", None, entry.notes, failure, line)
            yield replace(result, entry=_described(entry, result, {}))


def _scripts(definitions: Sequence[Definition]) -> list[Definition]:
    """Without those never defined, and without the line or two of a script that a comment quotes."""
    defined = [each for each in definitions if each.started or each.problem or each.function_name]
    whole = [each for each in defined if not each.headless or each.reaches_output or len(each.recorder.inputs) > 1]
    # A `with` block in a comment, calling a function that an earlier post or nobody shows, is no script either.
    shown = [each for each in whole if each.started or each.function_name]
    return sorted(shown or whole or defined, key=lambda definition: definition.first_line)


class _SpareInputs:
    """Input lists that no `execute` got, for the definitions that are never executed."""

    def __init__(self, lists: Sequence[Execution], definitions: Sequence[Definition]) -> None:
        self.first_user: dict[object, Definition] = {}
        for definition in definitions:
            for execution in definition.executions:
                self.first_user |= {key: definition for key in execution.storages if key not in self.first_user}
        self._lists = [each for each in lists if self.first_user.keys().isdisjoint(each.storages)]

    def nearest(self, definition: Definition) -> list[Execution]:
        def distance(execution: Execution) -> int:
            return max(definition.first_line - execution.line, execution.line - definition.last_line)

        count = len(definition.recorder.inputs)
        fitting = [each for each in self._lists if isinstance(each.arguments, Unknown) or len(each.arguments) == count]
        return sorted(fitting, key=distance)[:1]


def _result(definition: Definition, spare: _SpareInputs) -> Imported:
    program, problem = definition.recorder.program(), definition.problem
    if problem is not None and problem.status == "invalid":
        return _invalid_definition(definition, problem)
    if problem is not None:
        return Imported(problem.status, notes=(problem.note,))
    if "incomplete" in definition.function_name or not (program.outputs or (program.nodes and definition.executions)):
        cause = "nvFuser printed it as incomplete" if program.outputs else "the definition ends before any add_output"
        return Imported("truncated", notes=(f"line {definition.last_line}: {cause}",))

    maker = CallMaker(definition, program)
    nothing = Execution(definition.last_line, [])
    calls: list[Call] = []
    for execution in definition.executions or spare.nearest(definition) or [nothing]:
        try:
            try:
                calls.append(maker.call(execution))
            except UnsuitableError:
                users = {spare.first_user.get(storage) for storage in execution.storages}
                if definition.executions and users <= {definition}:
                    raise
                # The name `inputs` still holds those of another script in the thread.
                stale = Unknown(execution.line, "the inputs at hand are another script's")
                maker = CallMaker(definition, program) if not calls else maker
                calls.append(maker.call(replace(nothing, arguments=stale)))
        except UnsuitableError as error:
            if error.made:
                note = f"line {execution.line}: inputs are missing, and no sizes were found that suit: {error}"
                return Imported("truncated", notes=(note,))
            case = Case(program, (*calls, error.call))
            return _with_entry("invalid", case, (f"line {execution.line}: {error}",), str(error))
        except UnreadableError as error:
            if not calls:
                return Imported("unsupported", notes=(str(error.cause),))
            maker.notes[_left_out(execution.line, error.cause)] = None
        except (LimitError, RecipeError, UnsupportedError) as error:
            return Imported("unsupported", notes=(f"line {execution.line}: {error}",))
    notes = list(maker.notes)
    if definition.executions:
        notes += [_left_out(*skipped) for skipped in sorted(definition.skipped_calls.items())]
    if definition.unseen_call and not definition.executions and not notes:
        notes.append(f"the nearest list of inputs is taken, as no call is followed ({definition.unseen_call})")
    if definition.dropped_executions:
        notes.append(f"kept {len(calls)} calls of execute, and left out later ones that repeat their layouts")
    return _with_entry("imported", Case(program, tuple(calls), definition.options), tuple(notes))


def _left_out(line: int, cause: object) -> str:
    return f"the call on line {line} is left out ({cause})"


def _invalid_definition(definition: Definition, problem: Problem) -> Imported:
    error = None if problem.program is None else _refusal(problem.program)
    if problem.program is None or error is None:
        return Imported("invalid", notes=(problem.note, "no entry: a program cannot hold this mistake"))
    valid_part = definition.recorder.program()
    call: Call = ()
    for execution in (*definition.executions[:1], Execution(0, [])):
        count = len(valid_part.inputs)
        given = execution.arguments[:count] if isinstance(execution.arguments, list) else []
        try:
            call = CallMaker(definition, valid_part).call(replace(execution, arguments=given))
            break
        except (UnsuitableError, UnreadableError, LimitError, RecipeError, UnsupportedError):
            continue
    return _with_entry("invalid", Case(problem.program, (call,)), (problem.note,), error)


def _refusal(program: Program) -> str | None:
    try:
        verify(program)
    except FusionError as error:
        return str(error)
    return None


def _with_entry(status: Status, case: Case, notes: tuple[str, ...], message: str = "") -> Imported:
    entry = Entry(case, status="invalid" if status == "invalid" else "passing", message=message, notes=notes)
    return Imported(status, entry, notes)


def _described(entry: Entry, result: Imported, environment: dict[str, str]) -> Entry:
    origin: dict[str, Any] = {"source": "report"}
    failure = result.failure
    if failure is None:
        return replace(entry, origin=origin, environment=environment)
    origin |= {"signature": signature(failure), "kind": failure.kind, "message": failure.message}
    origin |= {"file": failure.file, "function": failure.function, "text": failure.text}
    return replace(entry, title=f"Reported: {signature(failure)}", origin=origin, environment=environment)


def _nothing_found(lines: Sequence[Line], failure: Failure | None) -> Imported:
    for line in lines:
        if ".define_tensor(" in line.text and not line.text.startswith("#"):
            note = f"line {line.number}: a definition seems to start here, but it cannot be read as Python statements"
            return Imported("truncated", None, (note,), failure, line.number)
    notes = ["no FusionDefinition script found"]
    for what, pattern in _LOOKALIKES.items():
        if line_number := next((line.number for line in lines if pattern.search(line.text)), None):
            notes.append(f"line {line_number}: this looks like {what}, which the importer does not read")
    if line_number := next((line.number for line in lines if _COMPILES.search(line.text)), None):
        notes.append(f"line {line_number}: a torch script has to run to show its graphs; use `fusefuzz capture` on it")
    return Imported("no-program", None, tuple(notes), failure)
