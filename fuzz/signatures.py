"""Reads the signatures that entries record. The fullest form is `symptom [stage] (ops) #number`."""

import re

from corpus.entry import Entry
from oracles.failures import classify_text

_NUMBER = re.compile(r" #\d{1,9}$")
_STAGE = re.compile(r" \[(Dynamo|AOTAutograd|decomposition|backend)\](?= \(.*\)$|$)")


def numbered(signature: str, number: int) -> str:
    """For the second and later bugs that have one symptom and the same kinds of op."""
    return signature if number == 1 else f"{signature} #{number}"


def unnumbered(signature: str) -> str:
    return _NUMBER.sub("", signature)


def symptom_in(signature: str) -> str:
    """Only the signature of a failure without a cause ends in ops. Cutting another's tail gives no such symptom."""
    symptom, bracket, _ = (signature := unnumbered(signature)).rpartition(" (")
    return symptom if bracket and signature.endswith(")") else signature


def loosely(symptom: str) -> str:
    """Whether a wrong element is a NaN hangs on the inputs, and seldom on the bug."""
    return symptom.replace("wrong-result: nan", "wrong-result: values")


def stage_in(signature: str) -> str | None:
    return found[1] if (found := _STAGE.search(unnumbered(signature))) else None


def without_stage(symptom: str) -> str:
    return _STAGE.sub("", symptom)


def current_signature(entry: Entry) -> str | None:
    """The first release signed an exception by its outermost wrapper. The entry's text still holds the cause."""
    if entry.kind != "exception" or entry.signature is None or stage_in(entry.signature):
        return entry.signature
    failure = classify_text(entry.details)
    is_other = failure and failure.kind == entry.kind and not entry.signature.startswith(failure.symptom)
    return failure.symptom if failure and is_other and failure.names_cause else entry.signature
