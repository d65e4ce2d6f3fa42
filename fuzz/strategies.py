"""The grammar as a Hypothesis strategy, for property tests of your own."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from corpus.case import Case
from fuzz.languages.fusion.grammar import Limits, generate

__all__ = ["cases"]


def cases(limits: Limits | None = None, **narrowed: Any) -> st.SearchStrategy[Case]:
    """Valid cases within `limits`, whose fields may also be given as keywords: `cases(max_ops=10, ops={"pad"})`.

    They shrink toward one call of few ops on small, plain tensors.
    """
    chosen = replace(limits or Limits(), **narrowed)
    return st.randoms(use_true_random=False).map(lambda rng: generate(rng, chosen))
