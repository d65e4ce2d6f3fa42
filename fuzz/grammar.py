"""The public names of the fusion grammar."""

from fuzz.languages import case_at
from fuzz.languages.fusion.grammar import Limits, generate

__all__ = ["Limits", "case_at", "generate"]
