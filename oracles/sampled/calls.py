"""What is observed of one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


def with_gradients(function: Function, inputs: Sequence[Any]) -> list[Tensor]:
    """The outputs, and then a gradient for each input that requires one."""
    leaves = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
    outputs = list(function(*inputs))
    roots = [each for each in outputs if each.requires_grad]
    if not (leaves and roots):
        return [*outputs, *map(torch.zeros_like, leaves)]
    # Small whole numbers keep exact cases exact. Unequal ones show where a gradient goes.
    weights = [(torch.arange(each.numel()) % 3 + 1).reshape(each.shape).to(each) for each in roots]
    return [*outputs, *torch.autograd.grad(roots, leaves, weights, materialize_grads=True)]


def copied(inputs: Sequence[Any], device: torch.device | None = None) -> list[Any]:
    """With the same layouts, and the same memory in common."""
    storages: dict[int, Tensor] = {}
    copies: dict[int, Any] = {}
    for each in inputs:
        if isinstance(each, Tensor) and id(each) not in copies:
            key, size = each.untyped_storage()._cdata, each.untyped_storage().nbytes() // each.itemsize
            if first := key not in storages:
                storages[key] = each.detach().as_strided([size], [1], 0).to(device, copy=True)
            view = storages[key].as_strided(each.shape, each.stride(), each.storage_offset())
            copies[id(each)] = view.detach().requires_grad_(each.requires_grad) if first else view
            storages[key] = copies[id(each)] if first else storages[key]
    return [copies.get(id(each), each) for each in inputs]


def overlapping_pairs(tensors: Sequence[Tensor]) -> set[tuple[int, int]]:
    """The positions of those whose stretches of memory meet."""
    spans = sorted(
        (each.data_ptr(), each.data_ptr() + span(each) * each.itemsize, at)
        for at, each in enumerate(tensors)
        if each.numel()
    )
    pairs = set()
    for place, (_, end, first) in enumerate(spans):
        for start, _, second in spans[place + 1 :]:
            if start >= end:
                break
            pairs.add((min(first, second), max(first, second)))
    return pairs


def span(tensor: Tensor) -> int:
    """The elements of its storage from its first to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0
