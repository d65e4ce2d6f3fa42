"""The ops that only move elements, on torch tensors. Each takes its op's arguments in order, sizes as integers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod

import torch
from torch import Tensor

# The most elements that the oracle holds in one value. Views, expanded ones too, may be larger.
MAX_ELEMENTS = {"cpu": 2**27, "cuda": 2**29}
_ROOM = ContextVar("room", default=1)


class TooLarge(Exception):
    """The oracle cannot hold this case's values. That says nothing about the target."""


@contextmanager
def more_room() -> Iterator[None]:
    """For work on plain tensors, where an element takes some 16 times less memory than on bounds."""
    token = _ROOM.set(16)
    try:
        yield
    finally:
        _ROOM.reset(token)


def check_size(shape: Sequence[int], device: torch.device) -> None:
    limit = MAX_ELEMENTS.get(device.type, MAX_ELEMENTS["cpu"]) * _ROOM.get()
    if prod(shape) > limit:
        raise TooLarge(f"a value of shape {list(shape)} exceeds the oracle's {limit:,} elements on {device.type}")


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """As torch.broadcast_shapes, which takes ten times as long and imports SymPy."""
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(sizes) - len(shape)):
            if size != 1:
                sizes[dim] = size
    return tuple(sizes)


def unexpanded(arg: Tensor) -> Tensor:
    """A view with each expanded axis cut to its one element."""
    if 0 not in arg.stride():
        return arg
    return arg[tuple(slice(None) if stride else slice(1) for stride in arg.stride())]


def broadcast(arg: Tensor, is_broadcast_dim: Sequence[bool]) -> Tensor:
    return arg[tuple(None if new else slice(None) for new in is_broadcast_dim)]


def broadcast_in_dim(arg: Tensor, shape: Sequence[int], broadcast_dims: Sequence[int]) -> Tensor:
    kept = {dim % len(shape) for dim in broadcast_dims}
    return broadcast(arg, [dim not in kept for dim in range(len(shape))]).expand(shape)


def reshape(arg: Tensor, new_shape: Sequence[int]) -> Tensor:
    check_size(arg.shape, arg.device)
    return arg.reshape([0 if size == -1 and arg.numel() == 0 else size for size in new_shape])


def squeeze(arg: Tensor, dims: Sequence[int], _squeeze_expanded: bool = False) -> Tensor:
    dropped = {dim % arg.dim() for dim in dims}
    return arg[tuple(0 if dim in dropped else slice(None) for dim in range(arg.dim()))]


def slice_(arg: Tensor, starts: Sequence[int], ends: Sequence[int], strides: Sequence[int] | None, _: bool) -> Tensor:
    cuts = []
    for size, start, end, stride in zip(arg.shape, starts, ends, strides or [1] * arg.dim(), strict=True):
        # Clamped here because torch overflows on bounds and steps near 2**63.
        cuts.append(slice(*slice(start, end, min(stride, size + 1)).indices(size)))
    return arg[tuple(cuts)]


def pad(arg: Tensor, value: Tensor, pad_widths: Sequence[int]) -> Tensor:
    """Unlike torch's, it takes a width that crops more than the axis holds, and a value of any dtype."""
    shape = list(arg.shape)
    source, target = [slice(None)] * arg.dim(), [slice(None)] * arg.dim()
    for pair, (left, right) in enumerate(zip(pad_widths[::2], pad_widths[1::2], strict=True)):
        dim = -1 - pair
        shape[dim] += left + right
        first = max(left, 0)
        last = max(first, min(arg.shape[dim] + left, shape[dim]))
        source[dim], target[dim] = slice(first - left, last - left), slice(first, last)
    check_size(shape, arg.device)
    result = value.expand(shape).clone(memory_format=torch.contiguous_format)
    result[tuple(target)] = arg[tuple(source)]
    return result


def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    check_size(shape, tensors[0].device)
    return torch.cat(list(tensors), dim)


def with_stride_order(arg: Tensor, stride_order: Sequence[int]) -> Tensor:
    outermost_first = sorted(range(arg.dim()), key=lambda dim: -stride_order[dim])
    return torch.empty_permuted(arg.shape, outermost_first, dtype=arg.dtype, device=arg.device).copy_(arg)


COPIES = ("set", "segment_set", "stride_order")  # layout matters only in outputs
VIEWS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(COPIES, lambda arg, *_: arg),
    "broadcast": broadcast,
    "broadcast_in_dim": broadcast_in_dim,
    "expand": Tensor.expand,
    "reshape": reshape,
    "squeeze": squeeze,
    "permute": torch.permute,
    "slice": slice_,
    "select": lambda arg, index, dim: arg.select(dim, index),
}
