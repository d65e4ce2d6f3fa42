"""Ops that take several primitives to spell."""

from collections.abc import Sequence
from math import inf

from fuser.ir import DataType, Kind
from fuser.ir.dtypes import widen
from fuser.lower import build
from fuser.lower.graph import Deviations, Prim
from fuser.lower.index import ONE, Expr, product


def divided(total: Prim, count: Expr) -> Prim:
    return build.arithmetic("div", total.shape, total, build.cast(build.integer(count), total.dtype))


def moments(source: Prim, dims: Sequence[int]) -> tuple[Prim, Prim]:
    """The mean and the sum of squared deviations. Two passes stay accurate when the mean dwarfs the deviations."""
    dtype, shape = widen(source.dtype), source.shape
    source = build.cast(source, dtype)
    if dtype.kind is Kind.COMPLEX:
        parts = (build.apply(build.element_code(op, dtype)[0], dtype.real, shape, [source]) for op in ("real", "imag"))
        means, squares_of_parts = zip(*(moments(part, dims) for part in parts), strict=True)
        return build.from_parts(means[0].shape, *means), build.arithmetic("add", means[0].shape, *squares_of_parts)
    mean = divided(build.reduce(source, dims, "add", 0), product(shape[dim] for dim in dims))
    deviation = build.arithmetic("sub", shape, source, build.reshape(mean, build.with_unit_axes(shape, dims)))
    squares = build.reduce(build.arithmetic("mul", shape, deviation, deviation), dims, "add", 0, Deviations)
    # The sum of a constant row rounds or overflows, and a normalization would blow that error up.
    ends = build.reduce(source, dims, "maximum", -inf), build.reduce(source, dims, "minimum", inf)
    width, zero = build.arithmetic("sub", mean.shape, *ends), build.fill(0, dtype)
    constant = build.apply(build.element_code("eq", dtype)[0], DataType.Bool, mean.shape, (width, zero))
    return (
        build.apply(build.SELECT, dtype, mean.shape, (constant, ends[0], mean)),
        build.apply(build.SELECT, dtype, mean.shape, (constant, zero, squares)),
    )


def upper_triangle(source: Prim, diagonal: int) -> Prim:
    shape = source.shape
    places = (build.coordinate(shape, -1), build.coordinate(shape, -2), build.fill(diagonal, DataType.Int))
    kept = build.apply("{0} - {1} >= {2}", DataType.Bool, shape, places)
    return build.apply(build.SELECT, source.dtype, shape, (kept, source, build.fill(0, source.dtype)))


def rows_at(table: Prim, positions: Prim, label: str) -> Prim:
    """A row of the 2-d `table` for each of `positions`."""
    flat = (product(positions.shape), table.shape[1])
    spread = build.broadcast(build.reshape(positions, (flat[0], ONE)), flat)
    return build.reshape(build.gather(table, spread, 0, label), (*positions.shape, table.shape[1]))


def renormalized(rows: Prim, limit: Prim, order: float) -> Prim:
    """Scales each row whose norm of this `order` is above `limit` down to it, as torch's embedding does."""
    working, last = widen(rows.dtype), [len(rows.shape) - 1]
    wide, limit = build.cast(rows, working), build.cast(limit, working)

    def power(base: Prim, exponent: float) -> Prim:
        return build.arithmetic("pow", base.shape, base, build.fill(exponent, working))

    sizes = build.arithmetic("abs", rows.shape, wide)
    if order == inf:
        norm = build.reduce(sizes, last, "maximum", 0)
    else:
        norm = power(build.reduce(power(sizes, order), last, "add", 0), 1 / order)
    operands = (norm, limit, build.fill(1e-7, working))
    scale = build.apply("{0} > {1} ? {1} / ({0} + {2}) : 1", working, norm.shape, operands)
    return build.cast(build.arithmetic("mul", rows.shape, wide, build.reshape(scale, (*norm.shape, ONE))), rows.dtype)
