"""Tells, in well under a microsecond a tensor, that a call is laid out like an earlier one."""

from collections.abc import Sequence
from typing import Any

import torch

from fuser.ir.arguments import span
from fuser.lower.access import VECTOR_BYTES


class Layouts:
    """Of one call's tensors."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._count = len(arguments)
        self._positions = [position for position, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
        tensors = [arguments[position] for position in self._positions]
        # Dynamo's own check of class, dispatch keys, dtype, device, gradient flag, sizes and strides. It turns down
        # one tensor passed twice, which only costs time.
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._check = guards.check
        self._memory = [
            (position, each.data_ptr() % VECTOR_BYTES, each.itemsize, span(each))
            for position, each in zip(self._positions, tensors, strict=True)
            if each.numel()
        ]

    def repeated_by(self, arguments: Sequence[Any]) -> bool:
        if len(arguments) != self._count:
            return False
        tensors = arguments if len(self._positions) == self._count else [arguments[at] for at in self._positions]
        return self._check(*tensors) and self.memory_suits(arguments)

    def memory_suits(self, arguments: Sequence[Any]) -> bool:
        """A storage can shrink under a tensor that still looks the same, as sharded parameters do."""
        for position, lead, itemsize, elements in self._memory:
            tensor = arguments[position]
            if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + elements) * itemsize:
                return False
            if tensor.data_ptr() % VECTOR_BYTES != lead:
                return False
        return True
