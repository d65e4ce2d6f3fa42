"""Ops are data: a row gives some operators' arguments, from a first operand."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fuzz.languages.pytorch.grammar.builder import Term
from fuzz.languages.pytorch.grammar.draws import Draws, Needs

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Row(NamedTuple):
    ops: str  # their names, with spaces between
    needs: Needs
    arguments: Callable[[Draws, Term], Arguments]


def args(*positional: Any, **keywords: Any) -> Arguments:
    return positional, keywords


def floats(*ranks: int) -> Needs:
    return Needs("float", ranks or range(6))


def ranked(*ranks: int) -> Needs:
    return Needs("any", ranks)


def resized(dim: int, size: int) -> Callable[[list[int]], list[int]]:
    return lambda shape: [size if at == dim % len(shape) else each for at, each in enumerate(shape)]


ANY, FLOAT, WHOLE, NUMBER = Needs(), floats(), Needs("whole"), Needs("number")
AXES, TWO_AXES = ranked(1, 2, 3, 4, 5), ranked(2, 3, 4, 5)
FLOAT_AXES, NUMBER_AXES = floats(1, 2, 3, 4, 5), Needs("number", AXES.ranks)
