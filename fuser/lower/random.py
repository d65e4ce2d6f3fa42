"""Random keys, and uniform and normal values from Philox's bits."""

from collections.abc import Sequence
from math import tau
from threading import Lock

import torch

from fuser.ir import DataType
from fuser.ir.dtypes import widen
from fuser.lower import build
from fuser.lower.build import apply
from fuser.lower.graph import Coordinate, Key, LibraryCall, Prim
from fuser.lower.index import Index, flatten
from fuser.lower.opcodes import Own

Stream = tuple[Prim, Prim, Prim]  # seed, number, offset

_PHILOX_WORDS = 4  # torch's generator counts its offset in words, and a block has four
_DRAWING = Lock()


def _draw_key(device: torch.device) -> Sequence[torch.Tensor]:
    """A seed and an offset from torch's generator, which moves on."""
    if device.type == "cpu" or torch.cuda.is_current_stream_capturing():
        # The host's generator has no offset, and a captured graph must draw afresh each time that it runs.
        return torch.randint(2**62, (2,), device=device).unbind()
    generator = torch.cuda.default_generators[device.index]
    with _DRAWING:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + _PHILOX_WORDS)
    key = ((seed + 2**63) % 2**64 - 2**63, offset // _PHILOX_WORDS)
    return [torch.full((), number, dtype=torch.int64, device=device) for number in key]


def new_key(after: tuple[Prim, ...]) -> tuple[Prim, ...]:
    call = LibraryCall("generator", _draw_key)
    return tuple(Key(DataType.Int, (), (), call, number, after=after) for number in range(2))


def _shares_blocks(stream: Stream, working: DataType) -> bool:
    """Four Floats share a block; but not under a key that the program gives, whose values stay the same for good."""
    return working is DataType.Float and isinstance(stream[0], Key)


def _positions(shape: Index) -> Prim:
    return Coordinate(DataType.Int, shape, (), lambda index: flatten(index, shape))


def _divmod(number: Prim, divisor: int) -> tuple[Prim, Prim]:
    by = build.fill(divisor, DataType.Int)
    return apply("div", number, by), apply("mod", number, by)


def _unit(stream: Stream, part: Own, place: Sequence[Prim], dtype: DataType) -> Prim:
    """From 0 to just below 1, with as many random digits as `dtype` holds. `place` is a block, and perhaps a word."""
    bits = build.elementwise(part, DataType.Int, place[0].shape, (*stream, *place))
    return build.elementwise(Own.UNIT_INTERVAL, dtype, bits.shape, (bits,))


def uniform(shape: Index, stream: Stream, low: Prim, high: Prim, dtype: DataType) -> Prim:
    working = widen(dtype)
    low, high = (build.cast(build.cast(end, dtype), working) for end in (low, high))
    if _shares_blocks(stream, working):
        unit = _unit(stream, Own.RANDOM_WORD, _divmod(_positions(shape), _PHILOX_WORDS), working)
    else:
        unit = _unit(stream, Own.RANDOM_LOW, [_positions(shape)], working)
    drawn = apply("add", apply("mul", unit, apply("sub", high, low)), low)
    # Rounding may reach the upper end, which is left out. As in torch, such a value wraps round.
    rounded = build.cast(build.cast(drawn, dtype), working)
    wraps = apply("logical_and", apply("ge", rounded, high), apply("lt", low, high))
    return build.cast(build.select(shape, wraps, low, rounded), dtype)


def normal(shape: Index, stream: Stream, mean: Prim, deviation: Prim, dtype: DataType) -> Prim:
    """By Box and Muller's transform."""
    working, position = widen(dtype), _positions(shape)
    if _shares_blocks(stream, working):  # neighbours share a radius, at angles a quarter of a turn apart
        block, word = _divmod(position, _PHILOX_WORDS)
        pair, is_odd = _divmod(word, 2)
        even = apply("add", pair, pair)
        odd = apply("add", even, build.fill(1, DataType.Int))
        first, second = (_unit(stream, Own.RANDOM_WORD, (block, each), working) for each in (even, odd))
        second = apply("sub", second, apply("mul", build.cast(is_odd, working), build.fill(0.25, working)))
    else:
        first, second = (_unit(stream, half, [position], working) for half in (Own.RANDOM_LOW, Own.RANDOM_HIGH))
    logarithm = apply("log", apply("sub", build.fill(1, working), first, shape=shape))
    radius = apply("sqrt", apply("mul", logarithm, build.fill(-2, working)))
    standard = apply("mul", radius, apply("cos", apply("mul", second, build.fill(tau, working))))
    scaled = apply("mul", standard, build.cast(deviation, working))
    return build.cast(apply("add", scaled, build.cast(mean, working)), dtype)
