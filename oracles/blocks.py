"""Cuts elementwise work into blocks, so that its many float64 temporaries stay small, and on a CPU in the cache."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import torch
from torch import Tensor

Block = tuple[slice, ...]


def block_size(device: torch.device) -> int:
    return 2**16 if device.type == "cpu" else 2**24


def blocks(shape: Sequence[int], device: torch.device) -> Iterator[Block]:
    """Covers `shape` in row-major order, with a slice for each axis."""
    steps, room = [], block_size(device)
    for size in reversed(shape):
        steps.append(max(1, min(size, room)))
        room = room // size if size else 0
    if prod(shape):
        cuts = zip(shape, reversed(steps), strict=True)
        yield from product(*([slice(start, start + step) for start in range(0, size, step)] for size, step in cuts))


def cut(block: Block, tensor: Tensor) -> Tensor:
    """The part of `tensor` that broadcasts to `block`."""
    aligned = zip(block[len(block) - tensor.dim() :], tensor.shape, strict=True)
    return tensor[tuple(slice(None) if size == 1 else piece for piece, size in aligned)]
