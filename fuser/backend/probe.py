"""Asks eager what it makes of an op, by running its real kernel on tiny stand-ins for the traced operands.

Tracing knows an op only by torch's description of it, which misses errors and gets some dtypes and strides wrong.
A stand-in keeps what those depend on: the dtype, the device, the order of the strides, and how the sizes compare.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from fuser.backend.values import hint, innermost_first, is_dense, is_plain, static
from fuser.errors import UnsupportedError

# Arguments, by their names in torch's schemas.
_SIZES = ("size", "normalized_shape", "repeats", "N", "C", "group", "input_size", "num_weights")
_INDICES = ("index", "indices", "target")  # filled with 0, which is in range; the rest with 1, which divides
_WINDOWED = re.compile(r"(?:pool|pad|upsample_.*)(\d)d")  # finds the number of axes in such an op's name
_FARTHEST = 2**31 - 1  # how far a symbolic integer with no known bound is taken to go

Arguments = dict[str, Any]


class RefusedError(UnsupportedError):
    """Eager raises, in this call or in another that the graph's guards admit."""


class Result(NamedTuple):
    dtype: torch.dtype
    order: Sequence[int] | None  # the axes, innermost first; None unless it is dense
    shape: Sequence[int]  # for the stand-ins


class _StandIn(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class _Number:
    """Keeps 1, 1.0 and True apart in the cache."""

    value: complex
    kind: type


def probe(op: OpOverload, args: Sequence[Any], keywords: Arguments) -> Sequence[Result | None]:
    """Eager's results. Raises RefusedError, or UnsupportedError if eager cannot be asked."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | keywords
    tensors = [each for each in _flat(given.values()) if isinstance(each, Tensor)]
    if not all(map(is_plain, tensors)):
        raise UnsupportedError("the fuser cannot read an operand of that dtype, sizes or layout")
    if given.keys() & _INDICES and any(0 in map(hint, each.shape) for each in tensors):
        raise UnsupportedError("no index is in range of an empty tensor")

    sizes = _flat([*(each.shape for each in tensors), *(given.get(name, ()) for name in _SIZES)])
    small = {0: 0, 1: 1} | {size: rank for rank, size in enumerate(sorted(set(map(hint, sizes)) - {0, 1}), 2)}
    if "correction" in given:
        given["correction"] = 0  # or eager warns that the stand-in has too few elements
    if fit := _FITS.get(op.overloadpacket.__name__):
        given |= fit(given, small)
    elif windowed := _WINDOWED.search(op.overloadpacket.__name__):
        _fit_windows(int(windowed[1]), given, small)
    for end in (min, max) if any(isinstance(each, torch.SymInt) for each in _flat(given.values())) else (min,):
        outcome = _run(op, tuple((name, _shrunk(each, name, small, end)) for name, each in given.items()))
        if isinstance(outcome, str):
            raise RefusedError(f"eager says: {outcome}")
        results = outcome
    return results


def _flat(values: Iterable[Any]) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def _shrunk(value: Any, name: str, small: dict[int, int], end: Callable[..., int]) -> Any:
    """A hashable stand-in for an argument. A symbolic integer that is no size goes to that `end` of its range."""
    if isinstance(value, Tensor):
        return _stand_in(value, tuple(small[hint(size)] for size in value.shape))
    if isinstance(value, list | tuple):
        return tuple(_shrunk(each, name, small, end) for each in value)
    if name in _SIZES:
        return small[hint(value)]
    if isinstance(value, torch.SymInt):
        known = value.node.shape_env.bound_sympy(value.node.expr)
        value = end(int(min(max(bound, -_FARTHEST), _FARTHEST)) for bound in (known.lower, known.upper))
    elif isinstance(value, torch.SymFloat | torch.SymBool):
        value = value.node.pytype(1 if value.node.hint is None else value.node.hint)
    return _Number(value, type(value)) if isinstance(value, int | float | complex) else value


def _stand_in(tensor: Tensor, shape: tuple[int, ...]) -> _StandIn:
    """Broadcast axes, shared strides and gaps stay what they are."""
    strides = [0] * tensor.ndim
    shrunk = {0: 0}  # by the real stride
    reach, small_reach = 1, 1
    for dim in innermost_first(tensor):
        stride = hint(tensor.stride(dim))
        strides[dim] = shrunk.setdefault(stride, small_reach * (1 if stride == reach else 2))
        if stride and shape[dim] > 1:
            reach, small_reach = stride * hint(tensor.size(dim)), strides[dim] * shape[dim]
    return _StandIn(shape, tuple(strides), tensor.dtype, tensor.device)


@lru_cache(maxsize=4096)
def _run(op: OpOverload, arguments: tuple[tuple[str, Any], ...]) -> Sequence[Result | None] | str:
    """The results, or eager's error."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
    ):
        try:
            results = op(**{name: _made(each, int(name not in _INDICES)) for name, each in arguments})
        except (RuntimeError, IndexError, TypeError, ValueError, OverflowError) as error:
            return str(error)
        return [
            None if each is None else Result(each.dtype, innermost_first(each) if is_dense(each) else None, each.shape)
            for each in _flat([results])
        ]


def _made(value: Any, fill: int) -> Any:
    if isinstance(value, _StandIn):
        length = 1 + sum(size * stride for size, stride in zip(value.shape, value.strides, strict=True))
        return torch.full([length], fill, dtype=value.dtype, device=value.device).as_strided(value.shape, value.strides)
    if isinstance(value, tuple):
        return [_made(each, fill) for each in value]
    return value.value if isinstance(value, _Number) else value


# Some ops ask more of their arguments than stand-ins keep. These change `small`, and return arguments to replace.


def _fit_groups(given: Arguments, small: dict[int, int]) -> Arguments:
    channels, groups = hint(given["C"]), hint(given["group"])
    if groups and not channels % groups:
        small[channels] = small[groups] * min(channels // groups, 2)
    return {"HxW": prod(small[hint(size)] for size in given["input"].shape[2:])}


def _fit_halves(given: Arguments, small: dict[int, int]) -> Arguments:
    whole = hint(given["self"].size(given.get("dim", -1)))
    small[whole] = 2 * small.get(whole // 2, 2) + whole % 2
    return {}


def _fit_pixels(given: Arguments, small: dict[int, int]) -> Arguments:
    shape, up = given["self"].shape, given.get("upscale_factor")
    sizes, factor = (shape[-3:-2], up**2) if up else (shape[-2:], given["downscale_factor"])
    small |= {size: min(size, 2 * factor + size % factor) for size in map(hint, sizes)}
    return {}


def _fit_triples(_: Arguments, small: dict[int, int]) -> Arguments:
    small |= {size: min(size, 4) for size in small}
    return {}


def _fit_padding(given: Arguments, _: dict[int, int]) -> Arguments:
    shape, pad = given["self"].shape, given["pad"]
    for side, width in enumerate(pad):
        left = shape[-1 - side // 2] + width
        # Tracing guards the result's size, which is enough unless the other side makes up for a crop.
        if hint(left) < 0 or not (statically_known_true(left >= 0) or statically_known_true(pad[side ^ 1] <= 0)):
            raise RefusedError("it may crop past the end")
    return {"pad": [int(hint(width) > 0) for width in pad]}


def _fit_range(given: Arguments, _: dict[int, int]) -> Arguments:
    """A float among them makes the result one."""
    kinds = {name: float if isinstance(each, float | torch.SymFloat) else int for name, each in given.items()}
    return {name: kinds[name](name != "start") for name in ("start", "end", "step") if name in given}


def _fit_filler(given: Arguments, _: dict[int, int]) -> Arguments:
    """Eager reads a 0-d tensor as a number, and checks that it fits."""
    value = given["value"]
    if isinstance(value, Tensor) and value.dtype not in (given["self"].dtype, torch.bool):
        limits = torch.finfo if value.is_floating_point() or value.is_complex() else torch.iinfo
        constant = getattr(value, "constant", None)
        with _disable_current_modes():
            numbers = [limits(value.dtype).min, limits(value.dtype).max] if constant is None else [constant.item()]
        for number in numbers:
            probe(torch.ops.aten.masked_fill.Scalar, [given["self"], given["mask"], number], {})
    return {}


def _fit_windows(axes: int, given: Arguments, small: dict[int, int]) -> None:
    """Windows need the real sizes of the axes that they slide over."""
    shapes = [each.shape for each in given.values() if isinstance(each, Tensor)] + [given.get("input_size", ())]
    slid = [size for shape in shapes for size in shape[-axes:]]
    settings = _flat(each for name, each in given.items() if name != "input_size")
    if any(isinstance(each, torch.SymInt) and static(each) is None for each in (*slid, *settings)):
        raise UnsupportedError("its windows, or the sizes that they slide over, vary")
    small |= {hint(size): hint(size) for size in slid}


def _fit_picks(given: Arguments, _: dict[int, int]) -> Arguments:
    if not statically_known_true(given["k"] <= (given["self"].shape or [1])[given.get("dim", -1)]):
        raise RefusedError("it may ask for more than a row has")
    return {"k": min(hint(given["k"]), 2)}


_FITS: dict[str, Callable[[Arguments, dict[int, int]], Arguments]] = {
    "native_group_norm": _fit_groups,
    "native_group_norm_backward": _fit_groups,
    "glu": _fit_halves,
    "glu_backward": _fit_halves,
    "pixel_shuffle": _fit_pixels,
    "pixel_unshuffle": _fit_pixels,
    "linalg_cross": _fit_triples,
    "constant_pad_nd": _fit_padding,
    "arange": _fit_range,
    "masked_fill": _fit_filler,
    "topk": _fit_picks,
}
