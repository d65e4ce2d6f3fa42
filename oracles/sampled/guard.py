"""Refuses, before it runs, an op that torch gives no meaning or that would end the process."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from fuser.ir.layout import may_overlap
from oracles.sampled.calls import overlapping_pairs

Named = dict[str, Any]

_DIVISIONS = frozenset({"div", "floor_divide", "fmod", "remainder", "gcd", "lcm"})
_POOLED_AXES = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}
_STATISTICS = ("running_mean", "running_var")  # batch norm's schema does not admit that it writes them


class UndefinedError(RuntimeError):
    pass


class Guard(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs or {})
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | (kwargs or {})
        targets = written(op, named)
        if any(may_overlap(each.shape, each.stride()) for each in targets if each.numel()):
            raise UndefinedError("a write to a tensor whose elements share memory")
        if op.__name__.startswith("_foreach") and _are_parallel(targets) and _races(targets, named):
            raise UndefinedError(
                "a write to a list's tensor, whose memory a GPU reads or writes for other elements too"
            )
        if base_name(op) in _DIVISIONS and _may_trap(named):
            raise UndefinedError("a division of the least integer")
        if base_name(op) in _POOLED_AXES and named["self"].requires_grad and _has_empty_window(op, named):
            raise UndefinedError("a window that holds only padding, whose gradient eager writes out of bounds")
        return self.run(op, named)

    def run(self, op: OpOverload, named: Named) -> Any:
        return op(**named)


@cache
def base_name(op: OpOverload) -> str:
    """The same for an op's variants in place and on lists."""
    name: str = op.overloadpacket.__name__
    return name.removeprefix("_foreach").strip("_").removeprefix("unsafe_")


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def written(op: OpOverload, named: Named) -> list[Tensor]:
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    if base_name(op).endswith("batch_norm") and named.get("training"):
        names += _STATISTICS
    return tensors_in([named.get(name) for name in names])


def _are_parallel(targets: Sequence[Tensor]) -> bool:
    """A GPU takes all elements of a list at once, and a CPU takes them in order."""
    return any(each.is_cuda for each in targets)


def _races(targets: Sequence[Tensor], named: Named) -> bool:
    """Whether the result depends on the order in which the lists' elements are taken."""
    lists = [[each] * len(targets) if isinstance(each, Tensor) else tensors_in(each) for each in named.values()]
    return any(
        overlapping_pairs([target, other]) and not (place == other_place and _elements(target) == _elements(other))
        for place, target in enumerate(targets)
        for operands in lists
        for other_place, other in enumerate(operands)
    )


def _elements(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


def _has_empty_window(op: OpOverload, named: Named) -> bool:
    """A dilated one can step over the whole tensor."""
    if max(named.get("dilation", [1])) == 1:
        return False
    plane = torch.zeros(1, *named["self"].shape[-_POOLED_AXES[base_name(op)] :], device="cpu")
    return bool(op(**named | {"self": plane})[0].isinf().any())


def _may_trap(named: Named) -> bool:
    """On a CPU, dividing the least integer by -1 raises SIGFPE."""
    return any(
        each.dtype in (torch.int32, torch.int64) and bool((each == torch.iinfo(each.dtype).min).any())
        for each in tensors_in(list(named.values()))
    )
