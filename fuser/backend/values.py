"""What a traced graph says of its values. Nothing here adds a guard, as a backward graph compiles too late for one."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from fuser.ir.dtypes import FROM_TORCH

Boxed = Callable[[list[Any]], Any]  # a compiled graph; it empties the list of its arguments
Memory = set[StorageWeakRef]
Size = int | torch.SymInt
SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
_COUNT_FROM_THE_START = ("as_strided", "storage_offset")  # in the names of such ops


def example(node: Node) -> Any:
    """The fake tensor or symbolic number that stood for `node` during tracing; None if there was none."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def static(size: Size) -> int | None:
    """`size`, if it is the same in every call."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def hint(size: Size) -> int:
    """`size` in the call that was traced; 0 if it depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def count(node: Node) -> int:
    return prod(map(hint, example(node).shape)) if is_tensor(node) else 0


def nbytes(node: Node) -> int:
    return count(node) * int(example(node).itemsize) if is_tensor(node) else 0


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Under `vmap` or `grad`, that of the tensor which it wraps."""
    return StorageWeakRef(torch.func.debug_unwrap(tensor).untyped_storage())  # type: ignore[no-untyped-call]


def memory_of(nodes: Iterable[Node]) -> Memory:
    """The storages that the nodes' tensors had in tracing, where a view shares its base's as it does in eager."""
    tensors = (example(node) for node in nodes if is_tensor(node))
    return {storage_of(tensor) for tensor in tensors if tensor.layout is torch.strided}


def addressed_memory(graph: Graph) -> Memory:
    """The storages in which an op counts from the start, so that no copy can stand in for a tensor that lies there."""
    counting = (node for node in graph.nodes if any(name in str(node.target) for name in _COUNT_FROM_THE_START))
    return memory_of(each for node in counting for each in node.all_input_nodes)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the fuser can hold `tensor`, in every call that the graph's guards admit.

    A symbolic size that was 0 or 1 when traced, or unknown, tells nothing of how it broadcasts or lies in memory.
    """
    return (
        tensor.dtype in FROM_TORCH
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())
        and all(static(size) is not None or hint(size) > 1 for size in tensor.shape)
    )


def innermost_first(tensor: torch.Tensor) -> list[int]:
    """Axes by stride. One of size 1 goes inside the axis whose stride it shares, so that a dense layout repeats it."""
    sizes, strides = tensor.shape, tensor.stride()
    return sorted(range(tensor.ndim), key=lambda dim: (hint(strides[dim]), hint(sizes[dim]) > 1, -dim))


def outermost_first(tensor: torch.Tensor) -> list[int]:
    return innermost_first(tensor)[::-1]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `tensor` fills its storage from the start, as the fuser's outputs do."""
    if 0 in map(static, tensor.shape):
        return True
    expected = 1
    for dim in innermost_first(tensor):
        if hint(tensor.size(dim)) > 1 and hint(tensor.stride(dim)) != expected:
            return False
        expected *= hint(tensor.size(dim))
    return static(tensor.storage_offset()) == 0
