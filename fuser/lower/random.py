"""Uniform and normal values from Philox's bits."""

from fuser.ir import DataType
from fuser.ir.dtypes import widen
from fuser.lower import build, special
from fuser.lower.graph import Prim
from fuser.lower.index import Index

Key = tuple[int, Prim | None, Prim | None]  # stream, seed, offset


def _unit(shape: Index, key: Key, word: int, dtype: DataType) -> Prim:
    """From 0 to just below 1, with as many random digits as `dtype` holds."""
    bits = special.random_bits(shape, *key, word)
    return build.apply("unit_interval<{type}>({0})", dtype, shape, (bits,))


def uniform(shape: Index, key: Key, low: Prim, high: Prim, dtype: DataType) -> Prim:
    working = widen(dtype)
    ends = [build.cast(build.cast(end, dtype), working) for end in (low, high)]
    drawn = build.apply("{0} + ({1} - {0}) * {2}", working, shape, (*ends, _unit(shape, key, 0, working)))
    # Rounding may reach the upper end, which is left out. As in torch, such a value wraps round.
    rounded = build.cast(build.cast(drawn, dtype), working)
    return build.cast(build.apply("{2} >= {1} && {0} < {1} ? {0} : {2}", working, shape, (*ends, rounded)), dtype)


def normal(shape: Index, key: Key, mean: Prim, deviation: Prim, dtype: DataType) -> Prim:
    """By Box and Muller's transform."""
    working = widen(dtype)
    f = "f" if working is DataType.Float else ""
    code = f"{{0}} + {{1}} * (sqrt{f}(-2 * log{f}(1 - {{2}})) * cos{f}({{type}}(6.283185307179586) * {{3}}))"
    units = [_unit(shape, key, word, working) for word in (0, 1)]
    return build.cast(
        build.apply(code, working, shape, (build.cast(mean, working), build.cast(deviation, working), *units)), dtype
    )
