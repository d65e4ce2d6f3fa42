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
    mean = divided(build.reduce(source, dims, "add", 0), product(source.shape[dim] for dim in dims))
    centre = build.reshape(mean, build.with_unit_axes(source.shape, dims))
    deviation = build.arithmetic("sub", source.shape, source, centre)
    if source.dtype.kind is Kind.COMPLEX:
        squares = build.apply("{0}.re * {0}.re + {0}.im * {0}.im", source.dtype.real, source.shape, (deviation,))
        return mean, build.reduce(squares, dims, "add", 0)
    return mean, build.reduce(build.arithmetic("mul", source.shape, deviation, deviation), dims, "add", 0, Deviations)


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
