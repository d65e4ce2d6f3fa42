"""Ops that take several primitives to spell."""

from collections.abc import Sequence
from math import inf

from fuser.ir import DataType, Kind
from fuser.ir.dtypes import widen
from fuser.lower import build
from fuser.lower.build import apply, select
from fuser.lower.graph import Deviations, Map, Prim, Statistic
from fuser.lower.index import ONE, Expr, product


def divided(total: Prim, count: Expr) -> Prim:
    return apply("div", total, build.cast(build.integer(count), total.dtype))


def moments(source: Prim, dims: Sequence[int]) -> tuple[Prim, Prim]:
    """The mean and the sum of squared deviations. Two passes stay accurate when the mean dwarfs the deviations."""
    source, shape = build.cast(source, widen(source.dtype)), source.shape
    if source.dtype.kind is Kind.COMPLEX:
        means, squares_of_parts = zip(*(moments(apply(part, source), dims) for part in ("real", "imag")), strict=True)
        return apply("complex", *means), apply("add", *squares_of_parts)
    mean = divided(build.reduce(source, dims, "add"), product(shape[dim] for dim in dims))
    deviation = apply("sub", source, build.reshape(mean, build.with_unit_axes(shape, dims)))
    squares = build.reduce(apply("mul", deviation, deviation), dims, "add", Deviations)
    # The sum of a constant row rounds or overflows, and a normalization would blow that error up.
    top, zero = build.reduce(source, dims, "maximum"), build.fill(0, source.dtype)
    constant = apply("eq", apply("sub", top, build.reduce(source, dims, "minimum")), zero)
    return _statistic(select(mean.shape, constant, top, mean)), _statistic(select(mean.shape, constant, zero, squares))


def _statistic(prim: Prim) -> Prim:
    return Statistic(prim.dtype, prim.shape, prim.operands, prim.op) if isinstance(prim, Map) else prim


def upper_triangle(source: Prim, diagonal: int) -> Prim:
    distance = apply("sub", build.coordinate(source.shape, -1), build.coordinate(source.shape, -2))
    kept = apply("ge", distance, build.fill(diagonal, DataType.Int))
    return select(source.shape, kept, source, build.fill(0, source.dtype))


def rows_at(table: Prim, positions: Prim, label: str) -> Prim:
    """A row of the 2-d `table` for each of `positions`."""
    flat = (product(positions.shape), table.shape[1])
    spread = build.broadcast(build.reshape(positions, (flat[0], ONE)), flat)
    return build.reshape(build.gather(table, spread, 0, label), (*positions.shape, table.shape[1]))


def renormalized(rows: Prim, limit: Prim, order: float) -> Prim:
    """Scales each row whose norm of this `order` is above `limit` down to it, as torch's embedding does."""
    working, last = widen(rows.dtype), [len(rows.shape) - 1]
    wide, limit = build.cast(rows, working), build.cast(limit, working)

    def number(value: float) -> Prim:
        return build.fill(value, working)

    sizes = apply("abs", wide)
    if order == inf:
        norm = build.reduce(sizes, last, "maximum")
    else:
        norm = apply("pow", build.reduce(apply("pow", sizes, number(order)), last, "add"), number(1 / order))
    shrunk = apply("div", limit, apply("add", norm, number(1e-7)), shape=norm.shape)
    scale = select(norm.shape, apply("gt", norm, limit), shrunk, number(1))
    return build.cast(apply("mul", wide, build.reshape(scale, (*norm.shape, ONE))), rows.dtype)
