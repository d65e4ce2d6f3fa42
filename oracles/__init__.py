"""Is this result right, and if not, which failure is it?"""

from oracles.expectation import Expectation, check, expect
from oracles.movement import TooLarge
from oracles.numerics import Numerics
from oracles.verdict import Verdict

__all__ = ["Expectation", "Numerics", "TooLarge", "Verdict", "check", "expect"]
