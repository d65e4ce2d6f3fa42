"""Constructors for what no index map expresses: scans, scatters, random numbers and calls of torch."""

from collections.abc import Callable, Sequence
from math import prod
from threading import Lock

import torch

from fuser.ir import DataType
from fuser.lower import build
from fuser.lower.graph import Barrier, Coordinate, Prim, Scan, Scatter, Source, TorchCall, TorchResult
from fuser.lower.index import Index, flatten
from fuser.lower.opcodes import Own
from fuser.lower.views import strided_view

_PHILOX_WORDS = 4  # torch's generator counts its offset in words, and a block has four
_DRAWING = Lock()


def scan(source: Prim, dim: int, combiner: str) -> Prim:
    """Inclusive, in `source`'s dtype."""
    if source.count <= 1 or source.shape[dim].value == 1:
        return source
    dim %= len(source.shape)
    return Scan(source.dtype, source.shape, (source,), combiner, dim)


def scatter(base: Prim, positions: Prim, values: Prim, dim: int, label: str) -> Prim:
    """`values` has the shape of `positions`. Of several values for one element, any one wins."""
    if not positions.count:
        return base
    return Scatter(base.dtype, base.shape, (base, build.cast(positions, DataType.Int), values), dim, label)


def torch_call(
    name: str,
    function: Callable[..., Sequence[torch.Tensor]],
    operands: Sequence[Prim],
    results: Sequence[tuple[DataType, Index]],
) -> tuple[Prim, ...]:
    """`function` gets the operands as tensors, or the device if there are none. It must return new tensors."""
    call = TorchCall(name, function)
    stored = tuple(map(_in_memory, operands))
    return tuple(
        TorchResult(dtype, shape, stored, call, number)
        if prod(extent.value for extent in shape)
        else build.fill(0, dtype, shape)
        for number, (dtype, shape) in enumerate(results)
    )


def _in_memory(prim: Prim) -> Prim:
    """Torch takes an input as it lies, transposed or sliced; anything else is written out first."""
    if not prim.count or isinstance(prim, TorchResult | Barrier):
        return prim
    view = strided_view(prim, lambda base: base.buffer if isinstance(base, Source) else None)
    return prim if view else Barrier(prim.dtype, prim.shape, (prim,))


def _draw_key(device: torch.device) -> Sequence[torch.Tensor]:
    """A seed and an offset from torch's generator, which moves on."""
    if device.type == "cpu" or torch.cuda.is_current_stream_capturing():
        # The host's generator has no offset, and a captured graph must draw afresh at each replay.
        return torch.randint(2**62, (2,), device=device).unbind()
    generator = torch.cuda.default_generators[device.index]
    with _DRAWING:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + _PHILOX_WORDS)
    key = ((seed + 2**63) % 2**64 - 2**63, offset // _PHILOX_WORDS)
    return [torch.full((), number, dtype=torch.int64, device=device) for number in key]


# One pair for all plans, so that a call draws once however many random ops it has.
_SEED, _OFFSET = torch_call("generator", _draw_key, (), [(DataType.Int, ())] * 2)


def random_bits(shape: Index, stream: int, seed: Prim | None, offset: Prim | None, half: Own) -> Prim:
    """64 bits for each element: `half` of the Philox4x32-10 block that its position and `offset` count to."""
    key = (_SEED, _OFFSET) if seed is None or offset is None else (seed, offset)
    position = Coordinate(DataType.Int, shape, (), lambda index: flatten(index, shape))
    seed, offset = (build.cast(each, DataType.Int) for each in key)
    return build.elementwise(half, DataType.Int, shape, (seed, build.fill(stream, DataType.Int), offset, position))
