"""How a language offers the minimizer smaller cases."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_SWAP = "another op than "


def swap_name(op: str) -> str:
    """Of the remedy that puts others of its kin in the place of `op`."""
    return _SWAP + op


def is_swap(name: str) -> bool:
    return name.startswith(_SWAP)


@dataclass(frozen=True, init=False)
class Edit:
    """A proposal, `apply(subject, *args)`, for its language to carry out. Equal edits are tried once in a sweep.

    With a `witness`, it is tried only after that other edit, which need not simplify, has kept the failure too.
    """

    apply: Callable[..., Any]
    args: tuple[Hashable, ...]
    witness: "Edit | None"

    def __init__(self, apply: Callable[..., Any], *args: Hashable, witness: "Edit | None" = None) -> None:
        object.__setattr__(self, "apply", apply)
        object.__setattr__(self, "args", args)
        object.__setattr__(self, "witness", witness)


@dataclass(frozen=True)
class Pass:
    """`edits` lists proposals, boldest first. It may be hopeful: invalid, repeated and no simpler ones cost nothing."""

    edits: Callable[[Any], Iterator[Edit]]
    frugal_candidates: float = math.inf  # how many of them one sweep may try when attempts are costly
    causeless_only: bool = False  # whether it is only for failures that name no cause

    @property
    def name(self) -> str:
        return self.edits.__name__


@dataclass(frozen=True)
class Candidate:
    """A valid case, as the minimizer holds it."""

    case: Any
    subject: Any  # the form of it that passes read
    key: tuple[Any, ...]  # less is simpler
    edit: Edit | None = None  # that made it; None for a run that cannot win: a rerun or a witness

    @cached_property
    def digest(self) -> bytes:
        return hashlib.blake2b(repr(self.case).encode(), digest_size=16).digest()
