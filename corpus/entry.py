"""An entry: a case, and what is expected of a target that runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passing", "failing", "invalid"]
# For each small edit that applies to a failing case: whether it ends the failure, or None if it could not be tried.
Cures = Mapping[str, bool | None]


class EntryError(ValueError):
    """An entry cannot be read. The message says where and why."""


@dataclass(frozen=True)
class Mark:
    """What someone decided about a failure. `of` is the signature that a duplicate repeats."""

    state: Literal["reported", "wontfix", "duplicate", "new"]
    link: str = ""
    of: str = ""


@dataclass(frozen=True)
class Entry:
    """`status` is what a replay on `target` should see.

    A `passing` entry guards against a regression, which `title` describes. A `failing` one is known to fail with
    `signature`. An `invalid` one holds a program or inputs that do not verify, and expects a clean error.
    """

    case: Any  # of a language that `corpus.formats` lists
    target: str = "fuser"
    status: Status = "passing"
    signature: str | None = None
    kind: str | None = None
    message: str = ""
    title: str = ""
    origin: Mapping[str, Any] = field(default_factory=dict)  # where it came from: any JSON object
    environment: Mapping[str, str] = field(default_factory=dict)  # the versions and the device that it was seen on
    notes: tuple[str, ...] = ()
    details: str = ""  # all that the failure printed, of which `message` is the gist
    cures: Cures | None = None  # None until the edits have been tried
    mark: Mark | None = None
    repro: str = ""  # the target's own script for the case, if it prints one
