"""Follows the elements that may hold anything through the ops that read them.

Noise in such an element shows downstream by itself, until a comparison: few draws are equal to any one number.
"""

import math
from contextlib import suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from oracles.sampled.guard import Named, base_name, tensors_in, written

Masks = dict[int, Tensor]  # of open elements, by the id of an operand that has some

_COMPARISONS = frozenset({"isinf", "isfinite", "eq", "ne", "lt", "le", "gt", "ge"})
_OTHER_INTEGER = 101


class OpenElements:
    """They are noted by the byte, so that views need no rules."""

    def __init__(self) -> None:
        self._bytes: dict[torch.UntypedStorage, Tensor] = {}

    def among(self, named: Named) -> Masks:
        noted = (each for each in tensors_in(list(named.values())) if self._is_noted(each))
        return {id(each): mask for each in noted if (mask := self._flags(each).any(-1)).any()}

    def note(self, tensor: Tensor, mask: Tensor | None) -> None:
        """After `tensor` has been made or written."""
        if not self._is_noted(tensor):
            if mask is None or not tensor.numel() or not mask.any():
                return
            self._bytes[tensor.untyped_storage()] = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.bool)
        self._flags(tensor)[...] = False if mask is None else mask[..., None]

    def _is_noted(self, tensor: Tensor) -> bool:
        return bool(self._bytes) and tensor.untyped_storage() in self._bytes

    def _flags(self, tensor: Tensor) -> Tensor:
        size, flags = tensor.itemsize, self._bytes[tensor.untyped_storage()]
        strides = [stride * size for stride in tensor.stride()]
        return flags.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size)


def compared(op: OpOverload, masks: Masks) -> Tensor | None:
    """Where a comparison reads an open element."""
    return reduce(torch.logical_or, masks.values()) if masks and base_name(op) in _COMPARISONS else None


def reached(op: OpOverload, named: Named, masks: Masks) -> list[Tensor]:
    """For each tensor that the op gives, and then each that it writes: the elements that hang on open ones."""

    def results(real: float, whole: int) -> list[Tensor]:
        def filled(tensor: Tensor) -> Any:
            value = real if tensor.is_floating_point() else whole
            if "pool" in base_name(op) and tensor.dtype is torch.int64 and id(tensor) in masks:
                value = min(whole, int(tensor.max()))  # eager writes at these positions without checking them
            return tensor.masked_fill(masks[id(tensor)], value) if id(tensor) in masks else tensor.clone()

        given = tree_map_only(Tensor, filled, named)
        return tensors_in([op(**given), written(op, given)])

    if masks:
        with suppress(RuntimeError, IndexError):  # as for an index out of range
            pairs = zip(results(0, 0), results(math.nan, _OTHER_INTEGER), strict=True)
            return [(first != second) & ~(first.isnan() & second.isnan()) for first, second in pairs]
    return []
