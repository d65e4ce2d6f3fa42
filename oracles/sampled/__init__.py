"""The oracle for any function of torch: eager, and an allowance for each element, sampled by jittering every op."""

from oracles.sampled.calls import with_gradients
from oracles.sampled.expectation import Expectation
from oracles.sampled.guard import Guard, UndefinedError

__all__ = ["Expectation", "Guard", "UndefinedError", "with_gradients"]
