"""Random torch programs. A production proposes a call, and eager says whether it stands. See docs/torch-programs.md."""

from fuzz.languages.pytorch.grammar.generator import generate, mutate

__all__ = ["generate", "mutate"]
