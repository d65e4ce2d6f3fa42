"""The simplifier against plain integer arithmetic."""

import operator
import random
from math import prod

import pytest

from fuser.codegen.text import reciprocal
from fuser.lower.index import Division, Symbol, Var, as_expr, flatten, is_multiple, unflatten
from fuser.lower.predicate import ALWAYS, NEVER


class Twin:
    """Builds random expressions, each beside its values at some points as Python's integers give them."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.variables = [Var("v", rng.choice([2, 3, 4, 8, 12, 64])) for _ in range(3)]
        self.symbols = [Symbol(rng.choice([1, 2, 3, 5, 12])) for _ in range(2)]
        self.points = [
            {each: rng.choice([0, each.high, rng.randint(0, each.high)]) for each in self.variables} for _ in range(24)
        ]

    def extent(self):
        extent = as_expr(self.rng.choice([1, 2, 3, 4, 6, 8, 16, 24, 32]))
        while self.rng.random() < 0.3:
            extent *= self.rng.choice(self.symbols).expr
        return extent + 1 if self.rng.random() < 0.05 else extent

    def expression(self, depth):
        rng = self.rng
        if depth == 0:
            variable = rng.choice(self.variables)
            return variable.expr, [point[variable] for point in self.points]
        left, values = self.expression(depth - 1)
        apply = rng.choice([operator.add, operator.sub, operator.mul, operator.mul, operator.floordiv, operator.mod])
        if apply in (operator.add, operator.sub) and rng.random() < 0.7:
            right, others = self.expression(rng.randrange(depth))
        else:
            right = self.extent()
            others = [right.value] * len(values)
        return apply(left, right), list(map(apply, values, others))

    def at_points(self, expr):
        return [expr.at(point) for point in self.points]

    def holds(self, predicate):
        return [all(bound.at(point) >= 0 for bound in predicate.bounds) for point in self.points]


def divisions(expr):
    for atom in expr.atoms:
        if isinstance(atom, Division):
            yield atom
            yield from divisions(atom.numerator)


def test_expressions_keep_their_values_and_ranges():
    for seed in range(3000):
        twin = Twin(seed)
        expr, values = twin.expression(5)
        assert twin.at_points(expr) == values, seed
        assert expr.low <= min(values) and max(values) <= expr.high, seed
        assert all(value % factor == 0 for factor in (2, 3, 8) if is_multiple(expr, factor) for value in values), seed
        assert all(atom.numerator.low >= 0 for atom in divisions(expr)), seed


def test_flattening_undoes_unflattening():
    for seed in range(1000):
        twin = Twin(seed)
        flat, values = twin.expression(2)
        shape = [twin.extent() + 1 if twin.rng.random() < 0.1 else twin.extent() * 2 for _ in range(3)]
        assert twin.at_points(flatten(unflatten(flat, shape), shape)) == values, seed


def test_predicates_keep_their_meaning():
    for seed in range(1500):
        twin = Twin(seed)
        predicate, expected = ALWAYS, [True] * len(twin.points)
        for _ in range(3):
            (position, values), extent = twin.expression(twin.rng.randint(0, 3)), twin.extent()
            predicate = predicate.within(position, extent)
            expected = [held and 0 <= value < extent.value for held, value in zip(expected, values, strict=True)]
        assert twin.holds(predicate) == expected, seed


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_reshape_of_dense_memory_costs_no_division(symbolic):
    shape = [Symbol(size).expr if symbolic else as_expr(size) for size in (3, 5, 7, 2)]
    flat = Var("flat", prod((3, 5, 7, 2))).expr
    assert flatten(unflatten(flat, shape), shape) == flat


def test_the_lane_leaves_divisions_and_bounds():
    chunk, lane = Var("chunk", 100), Var("lane", 8)
    row, column = divmod(chunk.expr * 8 + lane.expr, 64)
    assert row == chunk.expr // 8
    assert column == chunk.expr % 8 * 8 + lane.expr
    assert ALWAYS.within(column, as_expr(32)).variables == {chunk}
    assert lane in ALWAYS.within(column, as_expr(30)).variables


def test_contradictions_are_found():
    position = Var("position", 100).expr
    assert ALWAYS.within(position, as_expr(10)).requiring(position - 10) == NEVER


def test_a_bound_that_may_never_hold_is_not_dropped():
    row, column = Var("row", 8).expr, Var("column", 8).expr
    assert ALWAYS.within(row, as_expr(5)).within(column, as_expr(5)).relevant_to([row]).variables == row.variables
    unproven = ALWAYS.within(row, as_expr(5)).requiring(column * 3 % 8 - 7)
    assert unproven.relevant_to([row]) == unproven


def test_a_reciprocal_divides_every_narrow_index_exactly():
    rng, top = random.Random(0), 2**31 - 1
    near_powers = [max(2**bits + off, 1) for bits in range(31) for off in (-1, 0, 1)]
    for divisor in (*near_powers, top, *(rng.randint(1, 2 ** rng.randint(1, 31) - 1) for _ in range(2000))):
        shift, multiplier = divmod(reciprocal(divisor), 2**32)
        last = top // divisor * divisor  # the error grows with the numerator, and shows first beside a multiple
        for numerator in (0, divisor - 1, divisor, last - 1, last, top):
            assert numerator * multiplier >> shift == numerator // divisor
