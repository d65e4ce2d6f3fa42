"""Random cases that are valid by construction. docs/grammar.md describes them."""

from fuzz.languages.fusion.grammar.generator import case_at, generate
from fuzz.languages.fusion.grammar.limits import Limits

__all__ = ["Limits", "case_at", "generate"]
