"""The public names of the fusion grammar."""

from fuzz.languages.fusion.grammar import Limits, case_at, generate

__all__ = ["Limits", "case_at", "generate"]
