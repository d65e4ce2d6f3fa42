"""The kinds of program that the fuzzer writes."""

from dataclasses import replace

from corpus.entry import Entry
from oracles.failures import Failure, signature


def with_failure(entry: Entry, failure: Failure, name: str | None = None) -> Entry:
    """`entry` as known to fail in this way. `name` is its signature, by default the one for its program."""
    return replace(
        entry,
        status="failing",
        signature=name or signature(failure, entry.case.program),
        kind=failure.kind,
        message=failure.message,
        details=failure.text,
    )
