"""Random cases that are valid by construction. docs/grammar.md describes them."""

from fuzz.grammar.generator import case_at, generate
from fuzz.grammar.limits import Limits

__all__ = ["Limits", "case_at", "generate"]
