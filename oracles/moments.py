"""Whether the output of a random op is spread as it should be. Bounds alone would accept a constant."""

from collections.abc import Mapping
from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from fuser.ir import Const, Node, Program, Value
from oracles.verdict import Problem

_LEAST_DRAWS = 200
_LEAST_FOR_DIGITS = 8
_STANDARD_ERRORS = 8  # past which an honest sample strays less than once in a billion


class Spread(NamedTuple):
    mean: float
    deviation: float
    kurtosis: float


def expected_spreads(program: Program, numbers: Mapping[Value, object]) -> list[Spread | None]:
    """For each returned output that is a random op's own result, with parameters that are constants or `numbers`."""
    spreads = {node.results[0]: _spread(node, numbers) for node in program.nodes}
    return [spreads.get(output.value) for output in program.outputs if output.alias is None]


def _spread(node: Node, numbers: Mapping[Value, object]) -> Spread | None:
    if node.op not in ("uniform", "normal", "rand_like", "randn_like"):
        return None
    given = [arg.value if isinstance(arg, Const) else isinstance(arg, Value) and numbers.get(arg) for arg in node.args]
    first, second = (0, 1) if node.op.endswith("_like") else given[:2]
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return None
    if node.op in ("normal", "randn_like"):
        return Spread(first, abs(second), 3)
    return Spread((first + second) / 2, abs(second - first) / sqrt(12), 1.8)


def _is_coarse(output: Tensor) -> bool:
    """Whether no element has more significant bits than a Half. Under one honest draw in twenty is like that."""
    return bool(((output.double().frexp().mantissa * 2**11).frac() == 0).all())


def check_spread(name: str, output: Tensor, spread: Spread) -> Problem | None:
    count, info = output.numel(), torch.finfo(output.dtype)
    size = abs(spread.mean) + 9 * spread.deviation
    if not size < min(info.max, 1e30):
        return None
    if (
        count >= _LEAST_FOR_DIGITS
        and output.itemsize >= 4
        and spread.deviation > size / 100 > 1e-30
        and _is_coarse(output)
    ):
        return Problem(
            "values", f"{name}: expected random {output.dtype} values, got {count:,} that 16 bits could hold"
        )
    if count < _LEAST_DRAWS:
        return None
    # Rounding moves each draw a little; and one that it takes to the upper end may go to the lower, a long way.
    step = max(info.eps, 2**-8) * size + info.tiny
    variance, mean = (moment.item() for moment in torch.var_mean(output.double(), correction=0))
    noise = _STANDARD_ERRORS * spread.deviation / sqrt(count)
    deviates = abs(sqrt(variance) - spread.deviation) > noise * sqrt(spread.kurtosis - 1) / 2 + step
    if abs(mean - spread.mean) <= noise + step and not deviates:
        return None
    return Problem(
        "values",
        f"{name}: expected random values of mean {spread.mean:.4g} and deviation {spread.deviation:.4g}, "
        f"got {count:,} of mean {mean:.4g} and deviation {sqrt(variance):.4g}",
    )
