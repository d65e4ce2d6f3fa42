"""What a repro may demand of each output, from the oracle's bounds for the very inputs that it builds."""

import base64
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from corpus.case import Call, TensorRecipe
from corpus.layouts import call_types
from corpus.recipes import make_inputs, storage_size
from fuser import BadIndexError
from fuser.ir import DataType, Kind, Number, Program, TensorType
from oracles import TooLarge
from oracles.bounds.interval import Bounds, plain
from oracles.interpreter import Interpreter, Shared
from oracles.liberties import intervals_for
from oracles.numerics import STRICT, Numerics

_MAX_WORK = 2**24  # elements of all values together; past this, printing a repro would take many seconds
_MAX_LISTED = 64
_MAX_PACKED_CHARACTERS = 12_000  # holds any mask of 2**16 elements, and leaves a script short enough for an issue
_SAMPLES = 6
# An element whose bounds are wider than this share of a typical value sits on a branch or a pole.
_OUTLIER = 0.05
_FALLBACK_RTOL = {
    DataType.Float8_e5m2: 0.25, DataType.Float8_e4m3fn: 0.125, DataType.BFloat16: 2e-2, DataType.Half: 2e-3,
    DataType.Float: 1e-4, DataType.Double: 1e-10,
}  # fmt: skip


class Demand(NamedTuple):
    """For one `add_output`, in one call."""

    type: TensorType
    keywords: dict[str, object]  # for `runtime.check`
    samples: dict[tuple[int, ...], tuple[Number, Number]]  # for `runtime.check_samples`
    shared: Shared | None = None  # for `runtime.check_sharing`


def demands(program: Program, call: Call, numerics: Numerics = STRICT) -> list[Demand]:
    types = call_types(program, call)
    tensors = [found for found in types.values() if isinstance(found, TensorType)]
    outputs = [
        found for output in program.outputs if isinstance(found := types[output.alias or output.value], TensorType)
    ]
    stored = max((storage_size(recipe) for recipe in call if isinstance(recipe, TensorRecipe)), default=0)
    if sum(math.prod(found.shape) for found in tensors) <= _MAX_WORK and stored <= 2**32:
        try:
            inputs = make_inputs(call, "cpu", program)
            interpreter = Interpreter(intervals_for(numerics), torch.device("cpu"))
            return [
                Demand(found, *_from_bounds(plain(bounds)), interpreter.shared.get(output))
                for output, found, bounds in zip(
                    program.outputs, outputs, interpreter.run(program, inputs), strict=True
                )
            ]
        except (TooLarge, BadIndexError):
            pass
    rtol = max((_FALLBACK_RTOL.get(found.dtype.real, 0.0) for found in tensors), default=0.0)
    inexact = [found.dtype.kind >= Kind.FLOAT and 0 not in found.shape for found in outputs]
    return [
        Demand(found, {"rtol": rtol, "atol": None} if loose else {}, {})
        for found, loose in zip(outputs, inexact, strict=True)
    ]


def _from_bounds(bounds: Bounds) -> tuple[dict[str, object], dict[tuple[int, ...], tuple[Number, Number]]]:
    low, high, maybe_nan = (each.flatten() for each in (bounds.low, bounds.high, bounds.nan_mask()))
    undecided = ((low != high) | maybe_nan) & ~low.isnan()
    keywords: dict[str, object] = {}
    if low.is_floating_point():
        width = high.double() - low.double()
        least = torch.where((low < 0) == (high < 0), torch.minimum(low.abs(), high.abs()).double(), 0)
        rounded = undecided & width.isfinite() & ~maybe_nan
        if rounded.any():
            typical = torch.maximum(low.abs(), high.abs())[rounded].double().median()
            # If all are that wide, as in a sum that cancels, it is rounding after all.
            narrow = rounded & (width <= _OUTLIER * torch.maximum(least, typical))
            rounded = narrow if narrow.any() else rounded
            rtol = _rounded_up(min(2 * float((width / least)[rounded].median()), _OUTLIER))
            atol = _rounded_up(float((width - rtol * least)[rounded].max()))
            keywords = {name: value for name, value in (("rtol", rtol), ("atol", atol)) if value}
        undecided &= ~rounded
    keywords |= _skipping(undecided)
    sure = (~undecided & ~maybe_nan).nonzero().flatten()
    picked = sure[torch.linspace(0, len(sure) - 1, min(len(sure), _SAMPLES), dtype=torch.float64).long()].tolist()
    return keywords, {_unravel(at, bounds.shape): (low[at].item(), high[at].item()) for at in picked}


def _skipping(undecided: torch.Tensor) -> dict[str, object]:
    """A count is the last resort: a wrong element can hide behind an undecided one that happens to agree."""
    count = int(undecided.sum())
    if count <= _MAX_LISTED:
        return {"skip": undecided.nonzero().flatten().tolist()} if count else {}
    packed = base64.b64encode(zlib.compress(np.packbits(undecided.numpy()).tobytes(), 9)).decode()
    return {"packed_skip": packed} if len(packed) <= _MAX_PACKED_CHARACTERS else {"undecided": count}


def _rounded_up(number: float) -> float:
    """To two digits, with a margin for the comparison's own rounding in a 16-bit dtype."""
    return float(f"{min(number * 1.1, 1e308):.1e}") if number > 0 else 0.0


def _unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, rest = divmod(position, size)
        index.append(rest)
    return tuple(reversed(index))
