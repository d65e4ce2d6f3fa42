"""Shrinks a failing case while its symptom stays the same."""

from fuzz.minimize.engine import Attempt, Minimized, Minimizer, PassCount, minimize

__all__ = ["Attempt", "Minimized", "Minimizer", "PassCount", "minimize"]
