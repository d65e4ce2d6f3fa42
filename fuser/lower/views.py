"""Recognizes a value that is only another way to look at memory."""

from collections.abc import Callable
from dataclasses import dataclass

from fuser.lower.graph import Buffer, Prim, Reindexed, Source, View
from fuser.lower.index import ZERO, Division, Var, dot


@dataclass(frozen=True)
class Strided:
    """A view of a buffer, at `offset` elements from the buffer's first."""

    buffer: Buffer
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


def strided_view(prim: Prim, memory_of: Callable[[Prim], Buffer | None] = lambda _: None) -> Strided | None:
    """`prim` as strides over the memory that holds what it views, if it is only that. An input has its own."""
    axes = [Var("axis", max(extent.value, 1)) for extent in prim.shape]
    index, base = tuple(axis.expr if axis.high else ZERO for axis in axes), prim
    while isinstance(base, View) and not isinstance(base, Reindexed):
        index, base = base.source_index(index), base.operands[0]
    if not prim.count or isinstance(base, Reindexed):
        return None
    if (buffer := base.buffer if isinstance(base, Source) else memory_of(base)) is None:
        return None
    offset = dot(index, buffer.strides)
    if any(isinstance(atom, Division) and atom.variables for atom in offset.atoms):
        return None
    first = offset.at({})
    strides, dense = [], 1
    for axis in reversed(axes):  # one of size 1 steps as in a dense tensor, or torch's matmul would not fold it away
        strides.append(offset.at({axis: 1}) - first if axis.high else dense)
        dense = strides[-1] * (axis.high + 1)
    return Strided(buffer, tuple(extent.value for extent in prim.shape), tuple(reversed(strides)), first)
