"""Uniform and normal values from Philox's bits."""

from math import tau

from fuser.ir import DataType
from fuser.ir.dtypes import widen
from fuser.lower import build, special
from fuser.lower.build import apply
from fuser.lower.graph import Prim
from fuser.lower.index import Index
from fuser.lower.opcodes import Own

Key = tuple[int, Prim | None, Prim | None]  # stream, seed, offset


def _unit(shape: Index, key: Key, half: Own, dtype: DataType) -> Prim:
    """From 0 to just below 1, with as many random digits as `dtype` holds."""
    return build.elementwise(Own.UNIT_INTERVAL, dtype, shape, (special.random_bits(shape, *key, half),))


def uniform(shape: Index, key: Key, low: Prim, high: Prim, dtype: DataType) -> Prim:
    working = widen(dtype)
    low, high = (build.cast(build.cast(end, dtype), working) for end in (low, high))
    drawn = apply("add", apply("mul", _unit(shape, key, Own.RANDOM_LOW, working), apply("sub", high, low)), low)
    # Rounding may reach the upper end, which is left out. As in torch, such a value wraps round.
    rounded = build.cast(build.cast(drawn, dtype), working)
    wraps = apply("logical_and", apply("ge", rounded, high), apply("lt", low, high))
    return build.cast(build.select(shape, wraps, low, rounded), dtype)


def normal(shape: Index, key: Key, mean: Prim, deviation: Prim, dtype: DataType) -> Prim:
    """By Box and Muller's transform."""
    working = widen(dtype)
    first, second = (_unit(shape, key, half, working) for half in (Own.RANDOM_LOW, Own.RANDOM_HIGH))
    logarithm = apply("log", apply("sub", build.fill(1, working), first, shape=shape))
    radius = apply("sqrt", apply("mul", logarithm, build.fill(-2, working)))
    standard = apply("mul", radius, apply("cos", apply("mul", second, build.fill(tau, working))))
    scaled = apply("mul", standard, build.cast(deviation, working))
    return build.cast(apply("add", scaled, build.cast(mean, working)), dtype)
