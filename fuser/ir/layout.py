"""Between strides and nvFuser's way of declaring them: a stride order and contiguity flags."""

from collections.abc import Sequence

from fuser.errors import FusionError
from fuser.ir.program import TensorInput
from fuser.ir.shape_rules import check_length


def row_major(rank: int) -> tuple[int, ...]:
    """The stride order of a plain contiguous tensor."""
    return tuple(reversed(range(rank)))


def innermost_first(stride_order: Sequence[int]) -> list[int]:
    return sorted(range(len(stride_order)), key=stride_order.__getitem__)


def may_overlap(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """False if each axis steps past all that the smaller ones reach, so that no two elements share an address."""
    reach = 0
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in sizes
        reach += (size - 1) * stride
    return False


def compute_tensor_descriptor(sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[bool | None], list[int]]:
    """The tightest (contiguity, stride_order) that a tensor with these sizes and strides satisfies."""
    rank = len(sizes)
    check_length("strides", strides, rank)
    # Axes of stride 0 say nothing about memory, so they keep their places and the others sort around them.
    places = [dim for dim in range(rank) if strides[dim]]
    outermost_first = list(range(rank))
    for place, dim in zip(places, sorted(places, key=lambda dim: -strides[dim]), strict=True):
        outermost_first[place] = dim
    contiguity = compute_contiguity(*([numbers[dim] for dim in outermost_first] for numbers in (sizes, strides)))
    return contiguity, [rank - 1 - outermost_first.index(dim) for dim in range(rank)]


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """The tightest contiguity of a tensor with these sizes and strides that is declared without a stride order."""
    check_length("strides", strides, len(sizes))
    contiguity: list[bool | None] = []
    dense = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        contiguity.append(None if size == 1 or stride == 0 else stride == dense)
        if contiguity[-1] is not None:
            dense = stride * size
    return contiguity[::-1]


def check_strides(spec: TensorInput, sizes: Sequence[int], strides: Sequence[int]) -> None:
    """Raises unless a tensor of these sizes and strides has the declared layout."""
    if 0 in sizes:
        return
    dense = {1}
    for dim in innermost_first(spec.stride_order):
        flag, size, stride = spec.axis_contiguity(dim), sizes[dim], strides[dim]
        if size == 1:
            # Nothing steps along this axis, so the next may be dense against it or against the one before.
            dense |= {stride} if flag is False else set()
            continue
        expected = {0} if flag is None else dense if flag else {stride}
        if stride not in expected:
            raise FusionError(
                f"expected stride {min(expected)} at axis {dim}, which is declared "
                f"{'contiguous' if flag else 'expanded'} (contiguity={list(spec.contiguity)}, "
                f"stride_order={list(spec.stride_order)}), got strides {list(strides)} for shape {list(sizes)}"
            )
        if flag is not None:
            dense = {stride * size}
