"""Decides which reductions to cut into pieces, and rewrites the graph for it.

Pieces spread few, long rows over the whole device; let a row too long to hold be read once for both a max and a sum
of exponentials, or both a mean and a variance; and let column sums ride along with a kernel that works on rows.
A second launch finishes them, which needs no atomics, and gives the same result every time.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import isqrt

from fuser import tuning
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.graph import Deviations, Map, Overlay, Prim, Reduce, Scan, Source, View, in_order
from fuser.lower.index import ZERO, Var, as_expr, dot
from fuser.lower.sizes import symbolic
from fuser.options import VECTOR_WIDTHS, DeviceProfile
from fuser.schedule.kinds import parts_needed, power_of_two_above
from fuser.schedule.pieces import Pieces, centred_on, in_one_pass, in_pieces, scan_in_pieces


def split_reductions(
    roots: Sequence[Prim], profile: DeviceProfile, forced: int | None
) -> tuple[list[Prim], frozenset[str]]:
    """What to compute in the place of `roots`, and the names of the rewrites made."""
    ordered = in_order(roots)
    reductions = [prim for prim in ordered if isinstance(prim, Reduce)]
    cutters = {prim: _Cutter(prim, profile) for prim in reductions}
    long = (prim for prim in reductions if cutters[prim].columns >= tuning.SHORTEST_ONE_PASS)
    seconds = {first: second for second in long if (first := centred_on(second))}
    widest = _widest_uses(ordered)
    uses = {_rows_of(first): widest[second] for first, second in seconds.items()}
    cuts: dict[Hashable, Pieces | None] = {}  # reductions of the same rows are cut alike, and so read them together
    sweeps = {cutter.sweep for cutter in cutters.values()}
    new: dict[Prim, Prim] = {}
    rewrites = set()
    for prim in ordered:
        if prim in new:
            continue
        same = new[prim] = prim.over(new)
        operands = same.operands
        if isinstance(same, Scan) and (cut := _scan(same, profile, forced)):
            new[prim] = cut
            rewrites.add("split:scan")
        if not isinstance(prim, Reduce):
            continue
        cutter, rows = cutters[prim], _rows_of(prim)
        if rows not in cuts:
            crossed = (not cutter.outer, cutter.columns, prim.count) in sweeps  # the matrix is reduced both ways
            cuts[rows] = cutter.forced(forced, crossed) if forced else cutter.chosen(uses.get(rows), crossed)
        pieces = replace(alike, reduction=prim) if (alike := cuts[rows]) else None
        if pieces and (second := seconds.get(prim)):
            new[prim], new[second] = in_one_pass(pieces, second, operands[0])
            rewrites.add("split:variance" if isinstance(second, Deviations) else "split:max-and-sum")
        elif pieces:
            new[prim] = in_pieces(pieces, operands[0])
            rewrites.add("split:reduction")
    return [new[root] for root in roots], frozenset(rewrites)


def _rows_of(reduction: Reduce) -> Hashable:
    return reduction.operands[0], reduction.dims


def _widest_uses(ordered: Sequence[Prim]) -> Mapping[Prim, int]:
    """For each primitive, the elements of the largest output or reduced operand that depends on it."""
    widest: dict[Prim, int] = {}
    for prim in reversed(ordered):
        mine = max(widest.get(prim, prim.count), prim.operands[0].count if isinstance(prim, Reduce) else 0)
        for operand in prim.operands:
            widest[operand] = max(widest.get(operand, 0), mine)
    return widest


def _scan(scan: Scan, profile: DeviceProfile, forced: int | None) -> Prim | None:
    """A scan's row goes to one block, or in an outer schedule to one thread, so few rows leave the device idle."""
    length = columns = scan.shape[scan.dim].value
    rows, threads = scan.count // columns, profile.multiprocessors * profile.max_block
    outer = _axis_in_memory_order(scan.operands[0])[0] != scan.dim
    if forced:
        length = parts_needed(columns, forced)
    elif outer and tuning.SCAN_SPREAD * rows < threads and scan.count > tuning.SCAN_BLOCKS * profile.block_elements:
        length = power_of_two_above(max(scan.count // threads, isqrt(columns) // tuning.SCAN_BALANCE, 1))
    elif not outer and rows < profile.multiprocessors and columns > profile.block_elements:
        length = profile.block_elements // tuning.PIECES_A_BLOCK
    return scan_in_pieces(scan, as_expr(length), outer) if 1 < length < columns else None


class _Cutter:
    def __init__(self, reduction: Reduce, profile: DeviceProfile) -> None:
        self._reduction, self._profile = reduction, profile
        self._rows, self._count = reduction.count, reduction.operands[0].count
        self.columns = self._count // self._rows
        axis, self._itemsize = _axis_in_memory_order(reduction.operands[0])
        self.outer = axis not in reduction.dims
        self.sweep = (self.outer, self._rows, self.columns)

    def forced(self, pieces: int, crossed: bool) -> Pieces | None:
        if crossed and not self.outer:
            return None  # the other's pieces need whole rows to ride along with
        vector = VECTOR_WIDTHS[-1] if self.columns >= pieces * VECTOR_WIDTHS[-1] else 1
        return self._of_length(parts_needed(self.columns, pieces * vector) * vector, bands=crossed)

    def chosen(self, second_use: int | None, crossed: bool) -> Pieces | None:
        """If a second reduction would read the rows again, `second_use` is the size of what needs its result."""
        profile, twice = self._profile, second_use is not None
        if not self.outer and second_use is not None and self._too_long_to_hold(second_use):
            return self._of_length(profile.block_elements // tuning.PIECES_A_BLOCK, fixed=True)
        if crossed and self.outer and not twice and (band := self._band()):
            return self._of_length(band, bands=True)
        return self._of_length(self._outer_length(twice) if self.outer else self._inner_length())

    def _too_long_to_hold(self, second_use: int) -> bool:
        """A cluster that holds a row is slower than pieces, unless that saves reading the row a third time."""
        profile, row_bytes = self._profile, self.columns * self._itemsize
        if second_use < self._count and self._count >= profile.multiprocessors * profile.block_elements:
            return row_bytes > profile.shared_bytes // tuning.SHARED_BLOCKS
        return row_bytes > profile.max_cluster * profile.shared_bytes

    def _band(self) -> int | None:
        """Rows for each group of threads that the device holds at once, if bands are worth it."""
        profile, width = self._profile, self._rows
        one_block = profile.max_block * VECTOR_WIDTHS[-1] // 2
        # Down a band, rows of odd width are loaded element by element, which narrow ones are too slow for.
        widest = tuning.WIDEST_BAND if width % VECTOR_WIDTHS[-1] == 0 or self._itemsize >= 4 else tuning.OVERFILL
        small = tuning.SMALL_FOR_BANDS * self._count < profile.multiprocessors * profile.block_elements
        if small or width > one_block * widest:
            return None
        # Two blocks fit a multiprocessor. The threads of a wide row take twice the columns each.
        held = 2 * one_block * (2 if width > tuning.OVERFILL * one_block else 1)
        bands = profile.multiprocessors * min(
            held / power_of_two_above(int(width / tuning.OVERFILL)), tuning.MOST_BANDS
        )
        bands = max(1, round(bands * (tuning.BAND_FILL if width <= held else tuning.CLUSTERED_BAND_FILL)))
        if self.columns < tuning.SHORTEST_BAND * min(bands, profile.multiprocessors):
            return None
        return max(parts_needed(self.columns, bands), tuning.SHORTEST_BAND)

    def _inner_length(self) -> int:
        profile, cluster = self._profile, self._profile.max_cluster
        if self._rows * cluster >= profile.multiprocessors or self.columns <= cluster * profile.block_elements:
            return self.columns
        spread = power_of_two_above(self._count // (tuning.PIECE_WAVES * profile.multiprocessors) + 1)
        return max(2 * profile.block_elements // tuning.PIECES_A_BLOCK, spread)

    def _outer_length(self, twice: bool) -> int:
        profile = self._profile
        blocks, side_by_side = parts_needed(self._rows, tuning.OUTER_ROWS), min(self._rows, tuning.OUTER_ROWS)
        if self.columns * min(side_by_side, tuning.FEWEST_OUTER_ROWS) <= profile.block_elements:
            return self.columns
        shortest = profile.block_elements // (tuning.PIECES_A_BLOCK * side_by_side)
        if twice:
            return power_of_two_above(tuning.CACHED_PIECE * shortest + 1) // 2
        if blocks >= tuning.LARGE_WAVES * profile.multiprocessors:
            return self.columns
        spread = self.columns * blocks // (tuning.OUTER_PIECE_WAVES * profile.multiprocessors)
        return power_of_two_above(max(shortest, spread, 1))

    def _of_length(self, length: int, bands: bool = False, fixed: bool = False) -> Pieces | None:
        """A `fixed` length is the same for all sizes, so the kernel can have it built in."""
        length = max(length, 2)
        if length >= self.columns:
            return None
        varies = not fixed and not all(extent.is_constant for extent in self._reduction.operands[0].shape)
        return Pieces(self._reduction, symbolic(length) if varies else as_expr(length), self.outer, bands)


def _axis_in_memory_order(prim: Prim) -> tuple[int, int]:
    """The axis along which `prim`'s largest input lies in memory, and that input's element size. A guess will do."""
    axes = {dim: Var("axis", extent.value) for dim, extent in enumerate(prim.shape) if extent.value > 1}
    best = (0, max(axes), min(prim.dtype.itemsize, VECTOR_BYTES))
    pending = [(prim, tuple(axes[dim].expr if dim in axes else ZERO for dim in range(len(prim.shape))))]
    for _ in range(tuning.PRIMS_SEARCHED):
        if not pending:
            break
        each, index = pending.pop()
        if isinstance(each, View):
            pending.append((each.operands[0], each.source_index(index)))
        elif isinstance(each, Map | Overlay):
            pending += ((operand, index) for operand in dict.fromkeys(each.operands) if operand.shape)
        elif isinstance(each, Source) and each.buffer.nbytes > best[0]:
            offset = dot(index, each.buffer.strides)
            steps = {dim: abs(offset.at({axis: 1}) - offset.at({})) for dim, axis in axes.items()}
            if all(steps.values()):
                best = (each.buffer.nbytes, min(steps, key=steps.__getitem__), each.dtype.itemsize)
    return best[1:]
