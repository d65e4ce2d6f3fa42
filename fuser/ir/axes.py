"""The words in which an op says how its axes relate. Whatever picks other sizes for a program reads these."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from fuser.ir.program import Value


class AxisOf(NamedTuple):
    value: Value
    dim: int


class Slot(NamedTuple):
    """An extent among an op's arguments. One that the op only implies has no `param`."""

    extent: int | Value
    number: int  # what it comes to; -1 for a scalar whose value is not known
    param: str | None = None
    position: int | None = None  # if the argument is a list


class Fit(Enum):
    EQUAL = "has the size of"
    STRETCHES = "has the size of, or broadcasts to"
    AT_MOST = "is no longer than"
    ANY = "may differ in any way from"


class Pair(NamedTuple):
    """Two axes that stand for each other, so that neither can be removed alone."""

    source: AxisOf
    fit: Fit
    target: AxisOf


class Given(NamedTuple):
    """An argument is the axis's size, unless it is -1."""

    axis: AxisOf
    size: Slot


class Product(NamedTuple):
    """Both lists of axes hold the same elements, in the same order."""

    sources: Sequence[AxisOf]
    targets: Sequence[AxisOf]


class Sum(NamedTuple):
    parts: Sequence[AxisOf]
    whole: AxisOf


class Padded(NamedTuple):
    """The target is the source and two margins. A negative one crops."""

    source: AxisOf
    target: AxisOf
    before: Slot
    after: Slot


class Cut(NamedTuple):
    """The target is `source[start:end:step]`."""

    source: AxisOf
    target: AxisOf
    start: Slot
    end: Slot
    step: Slot


class Picked(NamedTuple):
    """The axis has an element at this position."""

    axis: AxisOf
    position: Slot


class Measured(NamedTuple):
    """The op's result is the axis's size."""

    axis: AxisOf


class Needed(NamedTuple):
    """The op cannot do without all of these axes: one must stay."""

    axes: Sequence[AxisOf]


Relation = Pair | Given | Product | Sum | Padded | Cut | Picked | Measured | Needed
