"""Random cases that are valid by construction. docs/grammar.md describes them."""

from fuzz.languages.fusion.grammar.generator import generate
from fuzz.languages.fusion.grammar.limits import Limits

__all__ = ["Limits", "generate"]
