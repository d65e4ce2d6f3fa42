"""Decides which reductions to cut into pieces, and rewrites the graph for it.

Pieces spread few, long rows over the whole device; let a row too long to hold be read once for both a max and a sum
of exponentials or its position, or both a mean and a variance; and let column sums ride along with a kernel that works
on rows. A second launch finishes them, which needs no atomics, and gives the same result every time.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from math import gcd, isqrt

from fuser import tuning
from fuser.lower import build
from fuser.lower.access import VECTOR_BYTES
from fuser.lower.graph import Deviations, Prim, Reduce, Scan, in_order, rewritten
from fuser.lower.index import ONE, Expr, as_expr, ceil_div, product
from fuser.lower.sizes import symbolic
from fuser.options import VECTOR_WIDTHS, DeviceProfile
from fuser.schedule.durations import inlined_durations
from fuser.schedule.extremes import extreme_of, position_by_keys
from fuser.schedule.grain import Grains, Walk
from fuser.schedule.kinds import parts_needed, power_of_two_above, power_of_two_below
from fuser.schedule.one_pass import centred_on, exponentials_of, in_one_pass
from fuser.schedule.pieces import Pieces, in_pieces, scan_in_pieces


def split_reductions(
    roots: Sequence[Prim], grains: Grains, profile: DeviceProfile, forced: int | None
) -> tuple[list[Prim], set[str]]:
    """What to compute in the place of `roots`, and the names of the rewrites made."""
    roots, rewrites = _split_scans(roots, grains, profile, forced)  # first, as that can turn what a reduction reads
    roots, keyed = _key_positions(roots, grains, profile, bool(forced))
    rewrites |= keyed
    ordered = in_order(roots)
    reductions = [prim for prim in ordered if isinstance(prim, Reduce)]
    durations = inlined_durations(ordered, profile) if reductions else {}
    cutters = {prim: _Cutter(prim, durations[prim.operands[0]], grains, profile, bool(forced)) for prim in reductions}
    long = (prim for prim in reductions if cutters[prim].columns >= tuning.SHORTEST_ONE_PASS)
    seconds: defaultdict[Reduce, list[Reduce]] = defaultdict(list)
    for second in long:
        if first := centred_on(second):
            seconds[first].append(second)
    widest = _widest_uses(ordered, {second for some in seconds.values() for second in some})
    uses = {_rows_of(first): max(widest.get(second, 0) for second in some) for first, some in seconds.items()}
    cuts: dict[Hashable, Pieces | None] = {}  # reductions of the same rows are cut alike, and so read them together
    # No kernel can fold a matrix both ways while its operands lie in different orders.
    torn = {prim.operands[0].count for prim, cutter in cutters.items() if cutter.torn}
    sweeps = {cutter.sweep for prim, cutter in cutters.items() if prim.operands[0].count not in torn}
    crowded = len({each.origin for each in cutters.values() if each.wants_cluster}) >= tuning.SIBLINGS
    new: dict[Prim, Prim] = {}
    for prim in ordered:
        if prim in new:
            continue
        new[prim] = prim.over(new)
        operands = new[prim].operands
        if not isinstance(prim, Reduce):
            continue
        cutter, rows = cutters[prim], _rows_of(prim)
        if rows not in cuts:
            crossed = (not cutter.outer, cutter.columns, prim.count) in sweeps  # the matrix is reduced both ways
            cuts[rows] = cutter.forced(forced, crossed) if forced else cutter.chosen(uses.get(rows), crossed, crowded)
        pieces = replace(alike, reduction=prim) if (alike := cuts[rows]) else None
        if pieces and prim in seconds:
            new |= in_one_pass(pieces, seconds[prim], operands[0])
            rewrites.update(map(_rewrite_name, seconds[prim]))
        elif pieces:
            new[prim] = in_pieces(pieces, operands[0])
            rewrites.add("split:reduction")
        if pieces and pieces.run != ONE:
            rewrites.update(["split:runs", *(f"{_rewrite_name(each)}-in-runs" for each in seconds.get(prim, ()))])
    return [new[root] for root in roots], rewrites


def _rewrite_name(second: Reduce) -> str:
    if isinstance(second, Deviations):
        return "split:variance"
    if extreme_of(second):
        return "split:position"
    return "split:log-softmax-sum" if exponentials_of(second) else "split:max-and-sum"


def _rows_of(reduction: Reduce) -> Hashable:
    return reduction.operands[0], reduction.dims


def _widest_uses(ordered: Sequence[Prim], seconds: Container[Prim]) -> Mapping[Prim, int]:
    """For each primitive, the elements of the largest output or reduced operand that depends on it."""
    widest: dict[Prim, int] = {}
    for prim in reversed(ordered):
        reads_rows = isinstance(prim, Reduce) and prim not in seconds
        mine = max(widest.get(prim, prim.count), prim.operands[0].count if reads_rows else 0)
        for operand in prim.operands:
            widest[operand] = max(widest.get(operand, 0), mine)
    return widest


def _key_positions(
    roots: Sequence[Prim], grains: Grains, profile: DeviceProfile, forced: bool
) -> tuple[list[Prim], set[str]]:
    """Makes one reduction of each argmax whose rows would be read twice."""
    rewrites = set()

    def rule(_: Prim, same: Prim) -> Prim:
        if isinstance(same, Reduce) and (keyed := position_by_keys(same)):
            across = grains.walk(same.operands[0]).digits[-1].dim not in same.dims
            if forced or same.terms > (tuning.SHORT_AXIS if across else profile.block_elements // tuning.UNKEYED_ROWS):
                rewrites.add("reduce:keyed")
                return keyed
        return same

    return rewritten(roots, rule), rewrites


def _split_scans(
    roots: Sequence[Prim], grains: Grains, profile: DeviceProfile, forced: int | None
) -> tuple[list[Prim], set[str]]:
    rewrites = set()

    def rule(_: Prim, same: Prim) -> Prim:
        if not isinstance(same, Scan):
            return same
        if _crosses_its_result(same, grains, profile):
            same = replace(same, operands=(build.stored(same.operands[0]),))
        if cut := _scan(same, grains, profile, forced):
            rewrites.add("split:scan")
            return cut
        return same

    return rewritten(roots, rule), rewrites


def _crosses_its_result(scan: Scan, grains: Grains, profile: DeviceProfile) -> bool:
    """Whether it would read across memory and write along it. No scan works in tiles, but a copy before it does."""
    along = (
        all(extent.value == 1 for extent in scan.shape[scan.dim + 1 :])
        and scan.shape[scan.dim].value > tuning.SHORT_AXIS
    )
    trails = grains.trails(scan.operands[0])
    return (
        along
        and profile.is_large(scan.count)
        and any(each.walk(scan.shape).digits[-1].dim != scan.dim for each in trails)
    )


def _scan(scan: Scan, grains: Grains, profile: DeviceProfile, forced: int | None) -> Prim | None:
    """A scan's row goes to one block, or in an outer schedule to one thread, so few rows leave the device idle."""
    length = columns = scan.shape[scan.dim].value
    rows, threads = scan.count // columns, profile.multiprocessors * profile.max_block
    outer = grains.walk(scan.operands[0]).digits[-1].dim != scan.dim
    if forced:
        length = parts_needed(columns, forced)
    elif outer and tuning.SCAN_SPREAD * rows < threads and scan.count > tuning.SCAN_BLOCKS * profile.block_elements:
        length = power_of_two_above(max(scan.count // threads, isqrt(columns) // tuning.SCAN_BALANCE, 1))
    elif not outer and rows < profile.multiprocessors and columns > _longest_whole_scan(rows, profile):
        length = profile.block_elements // tuning.PIECES_A_BLOCK
    return scan_in_pieces(scan, as_expr(length), outer) if 1 < length < columns else None


def _longest_whole_scan(rows: int, profile: DeviceProfile) -> int:
    """A block waits for memory at each step of a scan. Where the device is nearly idle, another pass costs less."""
    idle = tuning.SCAN_SPREAD * rows < profile.multiprocessors
    return profile.block_elements // (tuning.SCAN_BLOCKS if idle else 1)


def _innermost(walk: Walk, dims: Container[int], folded: bool) -> Expr:
    """How many elements lie side by side in memory, along the axes that are folded, or along those that are not."""
    return product(each.extent for each in takewhile(lambda each: (each.dim in dims) is folded, reversed(walk.digits)))


class _Cutter:
    def __init__(self, reduction: Reduce, duration: int, grains: Grains, profile: DeviceProfile, forced: bool) -> None:
        """`duration` is that of one term."""
        self._reduction, self._profile = reduction, profile
        # The terms that keep a block busy for as long as `block_elements` plain ones.
        self._block_terms = max(profile.block_elements // power_of_two_below(max(duration // tuning.PLAIN_TERM, 1)), 1)
        (source,), dims = reduction.operands, reduction.dims
        trails, walk = grains.trails(source), grains.walk(source)
        self._order, self._count = walk.along(dims), source.count
        self._itemsize = min(trails[0].itemsize if trails else source.dtype.itemsize, VECTOR_BYTES)
        self.origin = trails[0].origin if trails else source
        large = profile.is_large(self._count)
        self.torn = large and len({trail.walk(source.shape).digits[-1].dim in dims for trail in trails}) > 1
        run = _innermost(walk, dims, True)
        self._run = self._run_to_keep(run, _innermost(walk, dims, False), forced) if large or forced else ONE
        self._rows, self.columns = reduction.count * self._run.value, parts_needed(reduction.terms, self._run.value)
        self.outer = run == ONE or self._run != ONE or self.torn
        self.sweep = (self.outer, self._rows, self.columns)

    def _run_to_keep(self, run: Expr, width: Expr, forced: bool) -> Expr:
        """Adjacent terms that the first step keeps apart, so that its vectors run on through memory.

        Memory has either a `run` of terms innermost, which may be short or odd, or a `width` of rows, which may be few.
        """
        size, fewest = self._itemsize, 2 if forced else tuning.RUNS_FOLDED
        if run != ONE:
            odd = gcd(run.content, VECTOR_WIDTHS[-1]) * size < tuning.NARROW_LOAD
            wanted = odd or run.value * size < tuning.NARROW_RUN
        else:
            wanted = width.is_constant and width.value * size < tuning.NARROW_RUN
            run = as_expr(power_of_two_above(parts_needed(tuning.COLUMN_BYTES, width.value * size)))
        return run if wanted and self._reduction.terms >= fewest * run.value else ONE

    @property
    def wants_cluster(self) -> bool:
        return not self.outer and self._rows < self._profile.multiprocessors and self.columns > self._piece

    @property
    def _piece(self) -> int:
        return self._profile.block_elements // tuning.PIECES_A_BLOCK

    def forced(self, pieces: int, crossed: bool) -> Pieces | None:
        if crossed and not self.outer:
            return None  # the other's pieces need whole rows to ride along with
        vector = VECTOR_WIDTHS[-1] if self.columns >= pieces * VECTOR_WIDTHS[-1] else 1
        return self._of_length(parts_needed(self.columns, pieces * vector) * vector, bands=crossed)

    def chosen(self, second_use: int | None, crossed: bool, crowded: bool) -> Pieces | None:
        """If a second reduction would read the rows again, `second_use` is the size of what needs its result."""
        twice = second_use is not None
        if crowded and self.wants_cluster:
            return self._of_length(self._piece, fixed=True)
        if not self.outer and second_use is not None and self._too_long_to_hold(second_use):
            return self._of_length(self._piece, fixed=True)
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
        if self._rows * cluster >= profile.multiprocessors or self.columns <= cluster * self._block_terms:
            return self.columns
        spread = power_of_two_above(self._count // (tuning.PIECE_WAVES * profile.multiprocessors) + 1)
        return max(2 * self._block_terms // tuning.PIECES_A_BLOCK, spread)

    def _outer_length(self, twice: bool) -> int:
        profile = self._profile
        blocks, side_by_side = parts_needed(self._rows, tuning.OUTER_ROWS), min(self._rows, tuning.OUTER_ROWS)
        idle = tuning.IDLE_SHARE * parts_needed(self._rows, tuning.FEWEST_OUTER_ROWS) <= profile.multiprocessors
        terms = self._block_terms if idle and not twice else profile.block_elements
        if self.columns * min(side_by_side, tuning.FEWEST_OUTER_ROWS) <= terms:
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
            whole = ceil_div(self._order.extent, self._run)
            return None if self._run == ONE else Pieces(self._reduction, whole, True, self._order, run=self._run)
        varies = not fixed and not all(extent.is_constant for extent in self._reduction.operands[0].shape)
        extent = symbolic(length) if varies else as_expr(length)
        return Pieces(self._reduction, extent, self.outer, self._order, bands and self._run == ONE, self._run)
