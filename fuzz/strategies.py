"""The grammar as a Hypothesis strategy, for property tests of your own."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from corpus.formats import FUSION
from fuzz.languages import LANGUAGES, Case, Limits

__all__ = ["cases"]


def cases(limits: Limits = None, *, language: str = FUSION, **narrowed: Any) -> st.SearchStrategy[Case]:
    """Valid cases within `limits`, whose fields may also be given as keywords: `cases(max_ops=10, ops={"pad"})`.

    Fusions shrink toward one call of few ops on small, plain tensors, and torch programs toward few ops.
    """
    if language not in LANGUAGES:
        raise ValueError(f"language: expected one of {', '.join(LANGUAGES)}, got {language!r}")
    chosen = replace(limits or LANGUAGES[language].limits(), **narrowed)
    return st.randoms(use_true_random=False).map(lambda rng: LANGUAGES[language].generate(rng, chosen, None))
