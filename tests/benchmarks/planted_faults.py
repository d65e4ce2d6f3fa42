"""One-line faults of the kinds that compilers really have, as edits to a copy of the fuser's source.

An edit names no file and ignores white space, so it survives code that is moved or wrapped anew.
"""

import re
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).parents[2] / "fuser"


class Fault(NamedTuple):
    area: str
    name: str
    right: str  # occurs exactly once in the compiler, or in the backend
    wrong: str

    @property
    def is_in_backend(self):
        return self.area == "backend"

    def planted(self):
        """The path under `fuser/` of the file that it changes, and that file's text with the fault."""
        right = re.compile(r"\s*".join(map(re.escape, re.findall(r"\w+|\S", self.right))))
        sources = (path for path in SOURCE.rglob("*") if path.suffix in (".py", ".cuh"))
        paths = (path for path in sources if path.is_relative_to(SOURCE / "backend") == self.is_in_backend)
        found = [(path, match) for path in paths for match in right.finditer(path.read_text(encoding="utf-8"))]
        if len(found) != 1:
            raise ValueError(f"{self.name}: expected {self.right!r} once, got it in {[path.name for path, _ in found]}")
        ((path, match),) = found
        return path.relative_to(SOURCE), match.string[: match.start()] + self.wrong + match.string[match.end() :]


_BY_AREA = {
    "lowering": [
        ("pad predicate off by one", "requiring(size - position - 1)", "requiring(size - position)"),
        ("left edge of width 1 untested", "if start.value > 0:", "if start.value > 1:"),
        ("a constant row is not told apart", 'constant = apply("eq",', 'constant = apply("lt",'),
        ("a 0-d topk is given an axis", "if not shape:", "if False:"),
        ("vector load ignores the storage offset", "is_multiple(start + buffer.lead,", "is_multiple(start,"),
        ("vector load ignores a slice's start", "start + buffer.lead,", "start * 8 + buffer.lead,"),
        ("load drops its predicate", "predicate = predicate.relevant_to([offset])", "predicate = Predicate()"),
        ("a shifted vector may read past the end", "(span - start - width)", "(span - start - 1)"),
        ("max starts from 0", "identity=lambda dtype: dtype.lowest", "identity=lambda dtype: 0"),
        ("slice ignores its stride", "at * step + start", "at + start"),
        ("pad takes its axes first to last", "reversed(widths[::2])", "widths[::2]"),
        ("variance ignores the correction", "count - correction if", "count if"),
        (
            "sum skips the cast to its dtype",
            "source, combiner = self._prim(arg, self._dtype),",
            "source, combiner = self._prim(arg),",
        ),
        (
            "a narrowing cast is dropped",
            "if original.dtype.is_narrow and source.dtype is DataType.Float:",
            "if source.dtype.is_narrow:",
        ),
        ("permute is not inverted", "inverse = [dims.index(dim) for dim in range(len(dims))]", "inverse = dims"),
        (
            "an empty reduction gives 0",
            "build.fill(identity_of(combiner, self._dtype),",
            "build.fill(0,",
        ),
    ],
    "simplification": [
        (
            "remainder's range one short",
            "super().__init__(0, divisor.value - 1,",
            "super().__init__(0, divisor.value - 2,",
        ),
        (
            "range test for dropping a division off by one",
            "rest.high // divisor.value != shift",
            "(rest.high - 1) // divisor.value > shift",
        ),
        ("negative numerator not shifted", "if rest.low < 0:", "if False:"),
        ("nested remainders merge without dividing evenly", "if left == ZERO:", "if times.value > 0:"),
        (
            "nested quotients add their divisors",
            "(atom.divisor * divisor), _division",
            "(atom.divisor + divisor), _division",
        ),
        ("a bound with one solution counts as never holding", "if bound.high < 0 or", "if bound.high <= 0 or"),
        (
            "the weaker of two bounds is kept",
            "if any((bound - known).low >= 0 for",
            "if any((known - bound).low >= 0 for",
        ),
    ],
    "schedules": [
        (
            "a reduction is fused though another row reads it",
            "and flatten(index, prim.shape) == flatten(own, prim.shape)",
            "",
        ),
        ("rows past the end are not masked", "self.row, self.row_valid = rows.", "self.row, _ = rows."),
        (
            "a persistent row loses its tail",
            "steps_in_registers(extent, schedule.threads, covered)",
            "max(1, covered // schedule.threads)",
        ),
        ("a peeled row loses its last vector", "self.lanes - 1 if self.peeled else 0", "0"),
        (
            "an odd row's tail is as long as the last row's",
            "(row + 1) * self.extent % lanes",
            "row * self.extent % lanes",
        ),
        ("every thread of a row stores its result", "ALWAYS.within(self.part.expr, ONE)", "ALWAYS"),
        ("a split reduction pads with 0", "build.fill(padding, source.dtype)", "build.fill(0, source.dtype)"),
        ("overshooting threads still accumulate", "guarded(body.text(fold.predicate),", 'guarded("true",'),
        ("shared memory sized for floats", "max(SHARED_WORD, *(fold.result.dtype.itemsize for fold in folds))", "4"),
        ("no barrier before reading partial results", "body.line(barrier)", "pass"),
        ("a cluster is used before it has started", "if not self._cluster_started:", "if False:"),
        ("a reciprocal is rounded down", "-(-(1 << shift) // divisor)", "(1 << shift) // divisor"),
        ("no barrier between two segments of a block", '("__syncthreads();", "{"', '("", "{"'),
        ("a later segment keeps the grid's block number", 'lines.append(f"block -= {blocks};")', "pass"),
    ],
    "headers": [
        ("a fitted team counts one warp too many", "lane < warps ?", "lane <= warps ?"),
        ("a fitted team shuffles with the next", "if (mask < threads)", "if (mask <= threads)"),
        ("shuffles cross into the next row", "mask < UP_TO && mask < WARP", "mask <= UP_TO && mask < WARP"),
        ("maximum loses NaN", "a > b || a != a ? a : b", "a > b ? a : b"),
        ("bfloat16 truncates", "(bits + 0x7fffu + (bits >> 16 & 1)) >> 16", "bits >> 16"),
        ("remainder 0 takes the divisor", "remainder != 0 &&", ""),
        ("a complex logarithm is doubled", "(2 - square) : 0)) / 2", "(2 - square) : 0))"),
        ("complex functions miss an infinite operand", "{ return fabs(x) == infinity(); }", "{ return false; }"),
        ("double constants print 6 digits", "else repr(value)", 'else f"{value:#.6g}"'),
    ],
    "caches": [
        ("plan key without strides", "key += (tensor.shape, tensor.stride(),", "key += (tensor.shape,"),
        ("plan key without alignment", "tensor.data_ptr() % VECTOR_BYTES,", ""),
        ("plan key without the scalars that shape", "key.append(value)", "pass"),
        ("a symbolic width loses its sign", "* (1 if value > 0 else -1)", ""),
    ],
    "stores": [
        ("an update does not wait for its readers", "stages[store].overwrites = readers[targets[store]]", "pass"),
        ("an update shares a kernel with any reader", "all(each.offset == own for", "all(True for"),
        ("an update's old value spreads to other threads", "_old_values_stay_with_writers(joined) and ", ""),
        ("an update goes in its earliest pass", "level = max(levels.values(), default=0)", "pass"),
        ("inputs never count as overlapping", "if start < (reach if written else written_reach):", "if False:"),
        ("a moved slice counts as unchanged", "and dot(home(axes), strides) == dot(place(axes), strides)", ""),
        ("a written slice loses its corner", "_moved(home, corner, 1), now", "home, now"),
        ("a scatter joins the launch of its base", "*(place[each] + 1 for each in stage.after)", ""),
        (
            "a sorted run loses its last value",
            'apply("sub", stops, starts)',
            'apply("sub", stops, apply("add", starts, build.fill(1, DataType.Int)))',
        ),
        (
            "a sorted run's piece runs into the next",
            'apply("minimum", ends, apply("add", cuts, _number(piece)))',
            "ends",
        ),
        (
            "a short scatter overwrites what it should combine",
            "value = apply(combiner, result, value) if combiner else value",
            "",
        ),
        (
            "both threads keep a merged value",
            "if (same && threadIdx.x & mask) offset = -1;",
            "if (same && threadIdx.x & mask) {}",
        ),
        (
            "narrow integers add as bools",
            "dtype = dtype_within(combiner, scatter.dtype) if copies > 1",
            "dtype = DataType.Bool if _widens(scatter, profile) and not _rounds(scatter) "
            "else dtype_within(combiner, scatter.dtype) if copies > 1",
        ),
        ("a swap clears the rest of its word", "(seen & ~mask) | bits << shift", "bits << shift"),
        ("a factor that is handed over drops the product", "if (taken != one) held =", "if (taken == one) held ="),
        (
            "a maximum goes as a vector of sums",
            '(combiner, dtype) == ("add", DataType.Float)',
            "dtype is DataType.Float",
        ),
    ],
    "layouts": [
        ("picked lanes ignore the storage offset", "(constant + lead) % width", "constant % width"),
        ("lanes are dealt to the wrong vector", "values[number * granules.width + at]", "values[at]"),
        (
            "a tile's columns skip their test",
            "gcd(schedule.depth, extent.content)",
            "schedule.depth * (extent.value > 1) + 1",
        ),
        (
            "a kept run is not folded into the mean",
            "build.integer(pieces.order.extent)",
            "build.integer(pieces.columns)",
        ),
        ("a written-out reduction drops a term", "for term in terms:", "for term in terms[1:]:"),
        ("a coordinate's division rounds a negative down", "and values[0].low >= 0 and", "and"),
        ("a pick may repeat the last", 'apply("lt", keys, picks[-1])', 'apply("le", keys, picks[-1])'),
        ("a short sort counts equal keys too", "ties_or_wins, wins))", "ties_or_wins, ties_or_wins))"),
        (
            "a sorted topk always takes the greatest",
            "_order(source, dim, largest, shape)",
            "_order(source, dim, True, shape)",
        ),
        ("pieces forget the scale of an exponent", "_exponential(far, second)", 'apply("exp", far)'),
        (
            "a log-softmax sum counts the padding",
            "pieces.within(_without_padding(pieces, near), second)",
            "pieces.within(near, second)",
        ),
        ("keys take the greatest for an argmin", 'extreme.combiner == "maximum")', "True)"),
        ("any piece may give the position", "holding(tops, pieces.to_pieces(top), firsts)", "firsts"),
        (
            "a peeled update loses its last vector",
            "- 1 if self.peeled else 0",
            "- 1 if self.peeled and not self.start else 0",
        ),
        ("interleaved stretches lose their ends", "parts_needed(blocks, self.stretches)", "blocks // self.stretches"),
        ("a regrouping loses its last segment", "return others", "return others[:-1]"),
    ],
    "launch": [
        ("a view forgets its input's offset", "tensor.storage_offset() + offset", "offset"),
        ("an output that kernels read is freed", "if buffer not in self._returned", ""),
        (
            "intermediates overlap in the workspace",
            "self._in_workspace[buffer], size = size, end",
            "self._in_workspace[buffer], size = 0, end",
        ),
        ("a repeated call keeps the last one's scalars that shape", '+ f" and {name} == {planned}" * shapes', ""),
        ("the grid rounds down", "parts_needed(slots.value, per_block)", "max(1, slots.value // per_block)"),
        (
            "a requested stride order is reversed",
            "innermost_first(order),",
            "innermost_first(order)[::-1],",
        ),
        (
            "a written value is returned as a copy",
            "if output in views:",
            "if output in views and views[output].root == views[output].target:",
        ),
    ],
    "backend": [
        ("a region may write before another has read", "node.meta.get(_READERS, [])", "[]"),
        (
            "a write through a view drops those before it",
            "and _is_part(_whole_and_part(source)[0], whole, scatters)",
            "",
        ),
        ("a stepped write loses its view", "= (view, source), place", "= (whole, source), place"),
        (
            "an op put back in place writes nothing",
            "(op := _in_place_form(value.target))",
            "(op := _in_place_form(value.target) and value.target)",
        ),
        ("a written diagonal ignores its offset", "b.ops.iota(x.size(dim1), offset)", "b.ops.iota(x.size(dim1))"),
        ("a foreach op drops its keywords", "function(*row, **keywords)", "function(*row)"),
        (
            "an average never counts the padding",
            "-padding * with_padding, windows.size + padding * with_padding",
            "0, windows.size",
        ),
        (
            "a pool's gradient misses its last window",
            "Line(1, margin + apart, apart))",
            "Line(1, margin + apart - 1, apart))",
        ),
        (
            "a reflection repeats the edge",
            "b.ops.sub(size - 1, b.ops.abs(positions))",
            "b.ops.sub(size - 1, positions)",
        ),
        ("a running product's gradient sums the wrong way", ".flip(dim).cumsum(dim).flip(dim)", ".cumsum(dim)"),
        ("resizing never aligns corners", "at * scale if self.align_corners else", ""),
    ],
}
FAULTS = [Fault(area, *row) for area, rows in _BY_AREA.items() for row in rows]
