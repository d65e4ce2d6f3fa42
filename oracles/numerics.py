"""The liberties that a compiler takes with floating-point arithmetic, which the oracle must then allow."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from oracles.table import POINTWISE


@dataclass(frozen=True, kw_only=True)
class Numerics:
    """Raises ValueError for `ulps` that name no pointwise op, or that are no pair of errors."""

    skips_rounding: bool = False  # it may keep a 16-bit intermediate in a wider type
    flushes_subnormals: bool = False  # any subnormal Float, BFloat16 or Double may be read or written as zero
    atomic_sums: bool = False  # a scatter that adds in Float or ComplexFloat may flush subnormals, as atomics do
    rewrites: bool = False  # it may use identities of the real numbers: regroup sums, divide by way of a reciprocal
    # For a pointwise op, how many ULPs it may err by beyond the usual: in Float, and in Double.
    ulps: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for op, errors in self.ulps.items():
            if op not in POINTWISE:
                raise ValueError(f"ulps: expected the name of a pointwise op, got {op!r}")
            if not (isinstance(errors, tuple) and len(errors) == 2 and min(errors) >= 0):
                raise ValueError(f"ulps: expected a pair of errors for {op}, in Float and in Double, got {errors!r}")


STRICT = Numerics()
