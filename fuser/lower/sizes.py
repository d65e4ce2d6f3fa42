"""Decides which sizes a kernel has built in, and which it takes as arguments."""

from collections.abc import Hashable

from fuser.lower.index import Expr, Symbol, as_expr
from fuser.tuning import VISIBLE_FACTOR

# What each size, stride or bound of one definition was in its first call; None once it has differed.
History = dict[Hashable, int | None]


def symbolic(size: int) -> Expr:
    """`size`, as something that a kernel takes as an argument."""
    factor = 1 if size % VISIBLE_FACTOR else VISIBLE_FACTOR
    return Symbol(size // factor).expr * factor


class Sizes:
    """The sizes of one call."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._symbols: dict[int, Expr] = {}

    def of(self, key: Hashable, value: int) -> Expr:
        """A constant while the quantity `key` has always had this value, and a symbol from then on."""
        if self._history.setdefault(key, value) == value:
            return as_expr(value)
        self._history[key] = None
        if abs(value) <= 1:
            return as_expr(value)
        # Equal values share a symbol, so that one op's extent cancels against another's stride.
        if abs(value) not in self._symbols:
            self._symbols[abs(value)] = symbolic(abs(value))
        return self._symbols[abs(value)] * (1 if value > 0 else -1)
