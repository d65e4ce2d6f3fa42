"""The liberties that a compiler takes with floating-point arithmetic, which the oracle must then allow."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Numerics:
    skips_rounding: bool = False  # it may keep a 16-bit intermediate in a wider type


STRICT = Numerics()
