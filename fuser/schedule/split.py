"""Cuts a reduction with few, long rows into two, so that the first spreads over the whole device.

Two launches need no atomics and no waiting between blocks, and give the same result every time.
"""

from collections.abc import Sequence
from math import prod

from fuser.ir import Number
from fuser.lower import build
from fuser.lower.graph import Prim
from fuser.lower.index import ZERO, as_expr, ceil_div, product
from fuser.options import VECTOR_WIDTHS, DeviceProfile

# Rows that one block covers when adjacent threads sit on adjacent rows.
_OUTER_ROWS = 128
_BLOCKS_PER_MULTIPROCESSOR = 8


def reduce_in_pieces(
    profile: DeviceProfile, forced: int | None, source: Prim, dims: Sequence[int], combiner: str, identity: Number
) -> Prim:
    columns = product(source.shape[dim] for dim in dims)
    pieces = min(forced or _pieces(profile, source, dims), columns.value) if source.count else 1
    if pieces < 2:
        return build.reduce(source, dims, combiner, identity)

    others = [dim for dim in range(len(source.shape)) if dim not in dims]
    kept = tuple(source.shape[dim] for dim in others)
    vector = VECTOR_WIDTHS[-1] if columns.value >= pieces * VECTOR_WIDTHS[-1] else 1
    length = ceil_div(columns, pieces * vector) * vector
    rows = build.reshape(build.permute(source, [*others, *dims]), (*kept, columns))
    rows = build.pad(rows, (*kept, length * pieces), (ZERO,) * len(rows.shape), build.fill(identity, source.dtype))
    rows = build.reshape(rows, (*kept, as_expr(pieces), length))
    # Pieces go outermost, so that the kept axes stay adjacent in memory for both reductions.
    last = len(kept) + 1
    partial = build.reduce(build.permute(rows, [len(kept), *range(len(kept)), last]), [last], combiner, identity)
    return build.reduce(partial, [0], combiner, identity)


def _pieces(profile: DeviceProfile, source: Prim, dims: Sequence[int]) -> int:
    sizes = [extent.value for extent in source.shape]
    rows = prod(size for dim, size in enumerate(sizes) if dim not in dims)
    innermost = max((dim for dim, size in enumerate(sizes) if size > 1), default=0)
    blocks = rows if innermost in dims else -(-rows // _OUTER_ROWS)
    elements = source.count // blocks
    if blocks >= profile.multiprocessors or elements <= profile.block_elements:
        return 1
    wanted = min(profile.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // blocks, 8 * elements // profile.block_elements)
    return 1 << wanted.bit_length() - 1
