"""Integer index expressions, kept simplified with the help of each value's known range.

An expression is a polynomial over atoms, and no atom is ever negative. Division and remainder round down.

A plan is made for one call's sizes, so a Symbol has a known value and any rule may rely on it. Being a symbol
only keeps that value out of the kernel's text, so that the next size finds the same kernel already compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import count
from math import gcd, prod
from operator import attrgetter, mul
from weakref import WeakValueDictionary

_ORDER = count()
_NO_VARIABLES: frozenset[Var] = frozenset()


class Atom:
    """A factor of a term. Atoms compare by identity."""

    def __init__(self, low: int, high: int, variables: frozenset[Var] = _NO_VARIABLES) -> None:
        self.low, self.high = low, high
        self.variables = variables  # empty if every thread sees the same value
        self.order = next(_ORDER)

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Symbol(Atom):
    """A number that the kernel takes as an argument."""

    def __init__(self, value: int) -> None:
        super().__init__(value, value)


class Var(Atom):
    """Takes any value from 0 to `extent` - 1."""

    def __init__(self, name: str, extent: int, follows: frozenset[Var] = _NO_VARIABLES) -> None:
        super().__init__(0, extent - 1)
        self.name = name
        self.variables = follows | {self}


class Clamped(Var):
    """`raw`, forced into 0 to `extent` - 1. It gives the algebra the range that a predicate elsewhere ensures."""

    def __init__(self, raw: Expr, extent: Expr) -> None:
        super().__init__("clamped", extent.value, raw.variables)
        self.raw, self.extent = raw, extent


class Division(Atom):
    """A quotient or remainder that no rule removes. Its numerator is never negative."""

    def __init__(self, low: int, high: int, numerator: Expr, divisor: Expr) -> None:
        super().__init__(low, high, numerator.variables)
        self.numerator, self.divisor = numerator, divisor


class Div(Division):
    def __init__(self, numerator: Expr, divisor: Expr) -> None:
        super().__init__(numerator.low // divisor.value, numerator.high // divisor.value, numerator, divisor)


class Mod(Division):
    def __init__(self, numerator: Expr, divisor: Expr) -> None:
        if numerator.variables:
            super().__init__(0, divisor.value - 1, numerator, divisor)
        else:
            super().__init__(numerator.value % divisor.value, numerator.value % divisor.value, numerator, divisor)


Monomial = tuple[Atom, ...]


class Expr:
    __slots__ = ("_hash", "high", "low", "terms", "variables")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        """`terms` maps products of atoms, sorted by their order, to coefficients; () holds the constant."""
        self.terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
        self._hash = hash(frozenset(self.terms.items()))
        self.low = self.high = 0
        self.variables = _NO_VARIABLES
        for monomial, coefficient in self.terms.items():
            least = most = coefficient
            for atom in monomial:
                least, most = least * atom.low, most * atom.high
                self.variables |= atom.variables
            self.low += min(least, most)
            self.high += max(least, most)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    @property
    def value(self) -> int:
        """The value of an expression without variables."""
        assert self.low == self.high, "an extent depends on a loop variable"
        return self.low

    @property
    def is_constant(self) -> bool:
        return not any(self.terms)

    @property
    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial in self.terms for atom in monomial)

    @property
    def content(self) -> int:
        """The largest integer that divides the expression whatever its atoms are; 0 for zero."""
        return gcd(*self.terms.values())

    def __add__(self, other: Expr | int) -> Expr:
        return total((self, as_expr(other)))

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other

    def __neg__(self) -> Expr:
        return self * -1

    def __mul__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return Expr({monomial: coefficient * other for monomial, coefficient in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for mine, left in self.terms.items():
            for theirs, right in other.terms.items():
                monomial = tuple(sorted(mine + theirs, key=attrgetter("order")))
                terms[monomial] = terms.get(monomial, 0) + left * right
        return Expr(terms)

    def __divmod__(self, divisor: Expr | int) -> tuple[Expr, Expr]:
        return _divmod(self, as_expr(divisor))

    def __floordiv__(self, divisor: Expr | int) -> Expr:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: Expr | int) -> Expr:
        return divmod(self, divisor)[1]

    def replacing(self, other: Callable[[Atom], Expr | None]) -> Expr:
        """With each atom replaced by what `other` gives for it, if anything. It does not look inside divisions."""
        found = {atom: new for atom in self.atoms if (new := other(atom)) is not None}
        if not found:
            return self
        return total(
            product(found.get(atom, atom.expr) for atom in monomial) * coefficient
            for monomial, coefficient in self.terms.items()
        )

    def at(self, point: Mapping[Var, int], cache: dict[Atom, int] | None = None) -> int:
        """The value where the variables are as in `point`, and 0 if not in it."""
        cache = {} if cache is None else cache
        for atom in self.atoms:
            if atom in cache:
                continue
            if isinstance(atom, Division):
                quotient, remainder = divmod(atom.numerator.at(point, cache), atom.divisor.value)
                cache[atom] = quotient if isinstance(atom, Div) else remainder
            else:
                cache[atom] = point.get(atom, 0) if isinstance(atom, Var) else atom.low
        return sum(factor * prod(cache[atom] for atom in monomial) for monomial, factor in self.terms.items())


Index = tuple[Expr, ...]
ZERO, ONE = Expr({}), Expr({(): 1})


def as_expr(number: Expr | int) -> Expr:
    return Expr({(): number}) if isinstance(number, int) else number


def total(parts: Iterable[Expr]) -> Expr:
    terms: dict[Monomial, int] = {}
    for part in parts:
        for monomial, coefficient in part.terms.items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return Expr(terms)


def product(factors: Iterable[Expr]) -> Expr:
    return reduce(mul, factors, ONE)


def ceil_div(numerator: Expr, divisor: Expr | int) -> Expr:
    return (numerator + divisor - 1) // divisor


def variable(name: str, extent: int) -> Expr:
    """A new variable; or 0, if that is its only value."""
    return ZERO if extent == 1 else Var(name, extent).expr


def clamped(raw: Expr, extent: Expr) -> Expr:
    """Equal to `raw` wherever that lies in 0 to `extent` - 1, and in that range everywhere."""
    if raw.low >= 0 and raw.high < extent.value and extent != ONE:
        return raw
    return ZERO if extent.value == 1 else Clamped(raw, extent).expr


def unclamped(expr: Expr) -> Expr:
    """Equal to `expr` wherever no clamp takes effect."""
    return expr.replacing(lambda atom: atom.raw if isinstance(atom, Clamped) else None)


def substituted(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """With those variables replaced, inside divisions too."""

    def other(atom: Atom) -> Expr | None:
        if isinstance(atom, Division) and not atom.variables.isdisjoint(values):
            return divmod(substituted(atom.numerator, values), atom.divisor)[isinstance(atom, Mod)]
        return values.get(atom) if isinstance(atom, Var) else None

    return expr.replacing(other)


def divisions_in(expr: Expr) -> list[Division]:
    """However deep. Nested divisions share their numerators, so each is visited once."""
    found: dict[Division, None] = {}
    pending = [expr]
    while pending:
        fresh = {atom: None for atom in pending.pop().atoms if isinstance(atom, Division) and atom not in found}
        found |= fresh
        pending += (atom.numerator for atom in fresh)
    return list(found)


def axis_variables(shape: Sequence[Expr]) -> Index:
    """Any index into a tensor of this shape."""
    return tuple(variable("axis", max(extent.value, 1)) for extent in shape)


def is_multiple(expr: Expr, factor: int) -> bool:
    """Whether `factor` provably divides `expr`. Where it divides d, x % d and x leave the same remainder."""

    def unreduced(atom: Atom) -> Expr | None:
        return (
            atom.numerator - _division(Div, atom.numerator, atom.divisor) * atom.divisor if type(atom) is Mod else None
        )

    # The first round brings out the remainders inside a remainder, as in the offset of a run in a sliced tensor.
    return (
        expr.content % factor == 0
        or (once := expr.replacing(unreduced)).content % factor == 0
        or once.replacing(unreduced).content % factor == 0
    )


def _uniform_part(monomial: Monomial, coefficient: int) -> Expr:
    return Expr({tuple(atom for atom in monomial if not atom.variables): abs(coefficient)})


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _split(expr: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """(whole, rest) with expr = whole * divisor + rest, where `whole` takes the terms that divide evenly."""
    if len(divisor.terms) != 1:
        return ZERO, expr
    ((factors, scale),) = divisor.terms.items()
    whole: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in expr.terms.items():
        left = _without(monomial, factors)
        if left is not None and (coefficient % scale == 0 or not monomial):
            whole[left], rest[monomial] = divmod(coefficient, scale)
        else:
            rest[monomial] = coefficient
    return Expr(whole), Expr(rest)


def _exact_divmod(expr: Expr, divisor: Expr) -> tuple[Expr, Expr] | None:
    """Quotient and remainder, if both are polynomials in the atoms at hand.

    (a*d + b) // d = a + k and (a*d + b) % d = b - k*d, when all of b's range lies in [k*d, (k+1)*d).
    """
    whole, rest = _split(expr, divisor)
    shift = rest.low // divisor.value
    # Folding a symbol's own quotient would write this call's size into the kernel.
    if rest.variables:
        reveals_size = shift not in (0, -1) and not all(atom.variables for atom in rest.atoms)
    else:
        reveals_size = not (rest.is_constant and (divisor.is_constant or shift == 0))
    if reveals_size or rest.high // divisor.value != shift:
        return None
    return (whole + shift, rest - divisor * shift) if shift else (whole, rest)


def _common_factor(first: Expr, second: Expr) -> Expr:
    ((mine, left),), ((theirs, right),) = first.terms.items(), second.terms.items()
    shared: list[Atom] = []
    for atom in mine:
        if shared.count(atom) < theirs.count(atom):
            shared.append(atom)
    return Expr({tuple(shared): gcd(left, right)})


def coarsened(expr: Expr, within: Expr | None = None) -> tuple[Expr, Expr, Expr] | None:
    """(g, expr // g, expr % g) for the largest g > 1 that makes both polynomials; g divides `within`, if given.

    This is what takes a vector's lane out of a division or a bound: (8*v + lane) // 8 = v.
    """
    if within is not None and len(within.terms) != 1:
        return None
    steps = [_uniform_part(*term) for term in expr.terms.items() if any(atom.variables for atom in term[0])]
    factor, tried = within, None
    for step in sorted(steps, key=lambda step: -step.value):
        factor = step if factor is None else _common_factor(factor, step)
        if factor.value <= 1:
            break
        if factor != tried and (parts := _exact_divmod(expr, factor)):
            return factor, *parts
        tried = factor
    return None


_DIVISIONS: WeakValueDictionary[tuple[type, Expr, Expr], Division] = WeakValueDictionary()


def _division(kind: type[Div] | type[Mod], numerator: Expr, divisor: Expr) -> Expr:
    """Equal divisions are one atom, so that comparing expressions never has to look inside them."""
    atom = _DIVISIONS.get((kind, numerator, divisor))
    if atom is None:
        atom = _DIVISIONS[kind, numerator, divisor] = kind(numerator, divisor)
    return atom.expr


def _lone_atom(expr: Expr) -> Atom | None:
    if len(expr.terms) == 1:
        ((monomial, coefficient),) = expr.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _divmod(expr: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    assert divisor.value > 0, "an index is divided by an empty extent"
    if exact := _exact_divmod(expr, divisor):
        return exact
    whole, rest = _split(expr, divisor)
    if rest.low < 0:
        # b // d = (b + k*d) // d - k. A power of two for k keeps the text the same over many sizes.
        shift = 1 << (-(rest.low // divisor.value) - 1).bit_length()
        whole, rest = whole - shift, rest + divisor * shift
    quotient, remainder = _divide_rest(rest, divisor)
    return whole + quotient, remainder


def _divide_rest(expr: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    if parts := coarsened(expr, divisor):
        # (a*g + b) // (d*g) = a // d and (a*g + b) % (d*g) = (a % d)*g + b, when 0 <= b < g.
        factor, coarse, fine = parts
        quotient, remainder = divmod(coarse, _split(divisor, factor)[0])
        return quotient, remainder * factor + fine
    atom = _lone_atom(expr)
    if isinstance(atom, Div) and atom.variables:
        # (x // c) // d = x // (c*d).
        return atom.numerator // (atom.divisor * divisor), _division(Mod, expr, divisor)
    if isinstance(atom, Mod) and atom.variables:
        # (x % (c*d)) // d = (x // d) % c and (x % (c*d)) % d = x % d.
        times, left = _split(atom.divisor, divisor)
        if left == ZERO:
            quotient, remainder = divmod(atom.numerator, divisor)
            return quotient % times, remainder
    return _division(Div, expr, divisor), _division(Mod, expr, divisor)


def _merge_remainder(expr: Expr) -> Expr | None:
    """`expr` with one remainder merged into its quotient, or None if none can be."""
    remainders = [
        (atom, Expr({tuple(other for other in monomial if other is not atom): coefficient}))
        for monomial, coefficient in expr.terms.items()
        for atom in monomial
        if isinstance(atom, Mod) and monomial.count(atom) == 1
    ]
    for atom, scale in remainders:
        quotient, step = atom.numerator // atom.divisor, scale * atom.divisor
        # x % d + d*(x // d) = x.
        wanted = {monomial: factor for monomial, factor in (quotient * step).terms.items() if monomial}
        if wanted and wanted.items() <= expr.terms.items():
            return total((expr, -atom.expr * scale, -quotient * step, atom.numerator * scale))
        # x % d + d*((x // d) % c) = x % (c*d).
        for outer, outer_scale in remainders:
            if outer_scale == step and outer.numerator == quotient:
                merged = atom.numerator % (atom.divisor * outer.divisor)
                return total((expr, -atom.expr * scale, -outer.expr * step, merged * scale))
    return None


def dot(index: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    """The offset of `index`, with the divisions that cancel out removed."""
    offset = total(position * stride for position, stride in zip(index, strides, strict=True))
    for _ in range(len(offset.terms)):
        merged = _merge_remainder(offset)
        if merged is None:
            break
        offset = merged
    return offset


def dense_strides(shape: Sequence[Expr], innermost_first: Sequence[int] | None = None) -> Index:
    strides, step = [ZERO] * len(shape), ONE
    for dim in reversed(range(len(shape))) if innermost_first is None else innermost_first:
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)


def flatten(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return dot(index, dense_strides(shape))


def unflatten(flat: Expr, shape: Sequence[Expr], innermost_first: Sequence[int] | None = None) -> Index:
    """The index of element `flat`, which the caller's predicate keeps inside the shape."""
    order = reversed(range(len(shape))) if innermost_first is None else innermost_first
    dims = [dim for dim in order if shape[dim].value != 1]
    index = [ZERO] * len(shape)
    for dim in dims[:-1]:
        flat, index[dim] = divmod(flat, shape[dim])
    if dims:
        index[dims[-1]] = flat
    return tuple(index)
