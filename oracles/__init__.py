"""Is this result right, and if not, which failure is it?"""

from oracles.expectation import Expectation, check, expect
from oracles.movement import TooLarge
from oracles.verdict import Verdict

__all__ = ["Expectation", "TooLarge", "Verdict", "check", "expect"]
