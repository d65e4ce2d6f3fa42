"""Which failure is it? Reads exceptions and logs, and gives each failure a signature that its repeats share."""

from oracles.failures.classify import classify_exception, classify_text, crash, find_failures
from oracles.failures.failure import KINDS, Failure, hang, signature, wrong_result

__all__ = [
    "KINDS", "Failure", "classify_exception", "classify_text", "crash", "find_failures", "hang", "signature",
    "wrong_result",
]  # fmt: skip
