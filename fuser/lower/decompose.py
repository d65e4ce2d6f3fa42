"""Rewrites a verified program, for one call's sizes, into primitives."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import count as counter
from math import prod
from typing import Any

from fuser.ir import OPS, Const, DataType, Kind, Node, Number, ScalarType, Type, Value
from fuser.ir.dtypes import widen, working_dtype
from fuser.ir.pointwise_rules import operand_dtype
from fuser.ir.shape_rules import reduced_dims
from fuser.ir.verify import const_type, describe, name_of
from fuser.lower import build, composites, library, random, selection
from fuser.lower.attention import Attention, attend, attention_gradients
from fuser.lower.graph import Fill, Prim, Reindexed, Source
from fuser.lower.index import ZERO, Expr, Index, product
from fuser.lower.opcodes import dtype_within, identity_of, row_of
from fuser.lower.sizes import Sizes

Operand = Value | Const
Extent = int | Value


class Decomposer:
    """Has a method for each op that the table's pointwise rows do not cover, taking the op's own arguments."""

    def __init__(self, types: Mapping[Value, Type], sizes: Sizes, used: Container[Value] = ()) -> None:
        """`used` has the values that a node or an output takes."""
        self._used = used
        self.prims: dict[Value, Prim] = {}
        self._types = types
        self._sizes = sizes
        self._streams = counter()
        self._key: tuple[Prim, ...] = ()
        self._last_draw: tuple[Prim, ...] = ()  # whatever uses torch's generator does so in the program's order
        self._shared_moments = cache(composites.moments)  # a mean and a variance may be asked for apart

    def shape_of(self, value: Value) -> Index:
        return tuple(self._sizes.of((value, dim), size) for dim, size in enumerate(self._types[value].shape))

    def add(self, node: Node) -> None:
        self._node = node
        self._shape = self.shape_of(node.results[0])
        self._dtype = self._types[node.results[0]].dtype
        made = getattr(self, "_pointwise" if OPS[node.op].pointwise else f"_{node.op}")(*node.args)
        for value, prim in zip(node.results, made if isinstance(made, tuple) else (made,), strict=True):
            assert prim.dtype is self._types[value].dtype, f"{node.op} was lowered to the wrong dtype"
            assert [each.value for each in prim.shape] == [each.value for each in self.shape_of(value)], (
                f"{node.op} was lowered to the wrong shape"
            )
            self.prims[value] = prim

    def _prim(self, operand: Operand, dtype: DataType | None = None) -> Prim:
        prim = build.fill(operand.value, operand.dtype) if isinstance(operand, Const) else self.prims[operand]
        return prim if dtype is None else build.cast(prim, dtype)

    def _optional(self, operand: Operand | None) -> Prim | None:
        return None if operand is None else self._prim(operand)

    def _type(self, operand: Operand) -> Type:
        return const_type(operand) if isinstance(operand, Const) else self._types[operand]

    def _known(self, operand: Operand) -> Number:
        found = self._type(operand)
        assert isinstance(found, ScalarType) and found.value is not None
        return found.value

    def _number(self, extent: Extent) -> int:
        return extent if isinstance(extent, int) else int(self._known(extent))

    def _setting(self, operand: Operand | None, default: float) -> float:
        return default if operand is None else float(self._known(operand))

    def _label(self, dim: int) -> str:
        """Names the op when a position is out of range."""
        return f"{name_of(self._node.results[0], self._types)} = {describe(self._node, self._types)} along axis {dim}"

    def _quantity(self, role: str, dim: int, value: int) -> Expr:
        return self._sizes.of((self._node.results[0], role, dim), value)

    def _pointwise(self, *operands: Operand) -> Prim:
        op = self._node.op
        dtype = operand_dtype(row_of(op).typing, list(map(self._type, operands)))
        working = dtype_within(op, dtype)
        prims = [build.cast(self._prim(operand, dtype), working) for operand in operands]
        if op == "pow" and working.kind >= Kind.FLOAT and isinstance(power := prims[1], Fill) and power.value in (2, 3):
            op, base = "mul", prims[0]  # within pow's error, at a tenth of its cost
            prims = [base if power.value == 2 else build.apply("mul", base, base), base]
        if op == "logical_right_shift" and dtype.itemsize < working.itemsize:  # widening has copied the sign bit
            prims[0] = build.apply("bitwise_and", prims[0], build.fill((1 << 8 * dtype.itemsize) - 1, working))
        return build.cast(build.apply(op, *prims, shape=self._shape), self._dtype)

    def _where(self, condition: Operand, chosen: Operand, other: Operand) -> Prim:
        branches = (self._prim(each, self._dtype) for each in (chosen, other))
        return build.select(self._shape, self._prim(condition), *branches)

    def _cast(self, arg: Operand, *_: object) -> Prim:
        return self._prim(arg, self._dtype)

    _set = _stride_order = _cast

    def _segment_set(self, arg: Value) -> Prim:
        prim = self.prims[arg]
        if isinstance(prim, Source):  # no kernel comes before it
            return build.view(prim, prim.shape, lambda index: index, Reindexed)
        return build.stored(prim)

    def _reshape(self, arg: Value, *_: object) -> Prim:
        return build.reshape(self.prims[arg], self._shape)

    _broadcast = _reshape

    def _expand(self, arg: Value, _: object) -> Prim:
        return build.broadcast(self.prims[arg], self._shape)

    def _broadcast_in_dim(self, arg: Value, _: object, dims: Sequence[int]) -> Prim:
        return build.broadcast(self.prims[arg], self._shape, [dim % len(self._shape) for dim in dims])

    def _squeeze(self, arg: Value, dims: Sequence[int], _: bool) -> Prim:
        rank = len(self.prims[arg].shape)
        return self._fixed_at(arg, {dim % rank: ZERO for dim in dims})

    def _select(self, arg: Value, index: Extent, dim: int) -> Prim:
        return self._fixed_at(arg, {dim % len(self.prims[arg].shape): self._quantity("index", 0, self._number(index))})

    def _fixed_at(self, arg: Value, fixed: Mapping[int, Expr]) -> Prim:
        source = self.prims[arg]

        def source_index(index: Index) -> Index:
            rest = iter(index)
            return tuple(fixed[dim] if dim in fixed else next(rest) for dim in range(len(source.shape)))

        return build.view(source, self._shape, source_index)

    def _permute(self, arg: Value, dims: Sequence[int]) -> Prim:
        return build.permute(self.prims[arg], [dim % len(dims) for dim in dims])

    def _slice(
        self, arg: Value, starts: Sequence[Extent], ends: Sequence[Extent], strides: Sequence[Extent] | None, _: bool
    ) -> Prim:
        source = self.prims[arg]
        lines = []
        for dim, (extent, start, end) in enumerate(zip(source.shape, starts, ends, strict=True)):
            step = 1 if strides is None else self._number(strides[dim])
            picked = range(extent.value)[self._number(start) : self._number(end) : step]
            lines.append(
                (self._quantity("start", dim, picked.start), self._quantity("step", dim, step if picked[1:] else 1))
            )
        return build.view(
            source,
            self._shape,
            lambda index: tuple(at * step + start for at, (start, step) in zip(index, lines, strict=True)),
        )

    def _pad(self, arg: Value, widths: Sequence[Extent], value: Operand | None) -> Prim:
        rank = len(self._shape)
        lefts = [0] * (rank - len(widths) // 2) + [self._number(left) for left in reversed(widths[::2])]
        filler = build.fill(0, self._dtype) if value is None else self._prim(value, self._dtype)
        source = self.prims[arg]
        if any(
            not -size.value < left < out.value for left, size, out in zip(lefts, source.shape, self._shape, strict=True)
        ):
            return build.broadcast(filler, self._shape)  # cropped away whole, perhaps by widths too large for an index
        return build.pad(source, self._shape, tuple(self._quantity("left", *each) for each in enumerate(lefts)), filler)

    def _cat(self, tensors: Sequence[Value], dim: int, manual_padding: bool) -> Prim:
        pieces = [self.prims[tensor] for tensor in tensors]
        if manual_padding:
            return reduce(partial(build.apply, "add"), pieces)
        return build.cat(pieces, self._shape, dim % len(self._shape))

    def _triu(self, arg: Value, diagonal: int) -> Prim:
        return composites.upper_triangle(self.prims[arg], diagonal)

    def _scan(self, arg: Value, dim: int, init: Operand | None) -> Prim:
        combiner, working = _COMBINERS[self._node.op], working_dtype(self._dtype)
        result = build.scan(self._prim(arg, working), dim, combiner)
        if init is not None:
            result = build.apply(
                combiner, build.cast(self._prim(init, self._dtype), working), result, shape=self._shape
            )
        return build.cast(result, self._dtype)

    _cumsum = _cumprod = _cummax = _cummin = _scan

    def _for_bools(self, combiner: str) -> str:
        """Counting the trues instead could wrap around to 0."""
        return (
            {"add": "maximum", "mul": "minimum"}.get(combiner, combiner) if self._dtype is DataType.Bool else combiner
        )

    def _reduction(self, arg: Value, dims: Sequence[int] | None, *_: object) -> Prim:
        source, combiner = self._prim(arg, self._dtype), self._for_bools(_COMBINERS[self._node.op])
        if not source.count:  # a wider dtype may have another identity
            return build.fill(identity_of(combiner, self._dtype), self._dtype, self._shape)
        source = build.cast(source, dtype_within(combiner, self._dtype))
        result = build.reduce(source, reduced_dims(dims, len(source.shape)), combiner)
        return build.reshape(build.cast(result, self._dtype), self._shape)

    _sum = _prod = _max = _min = _reduction

    def _moments(self, arg: Value, dims: Sequence[int] | None) -> tuple[Prim, Prim, Expr]:
        """The mean, the sum of squared deviations, and how many terms each has."""
        source = self.prims[arg]
        gone = reduced_dims(dims, len(source.shape))
        return *self._shared_moments(source, gone), product(source.shape[dim] for dim in gone)

    def _as_results(self, *prims: Prim) -> tuple[Prim, ...]:
        pairs = zip(prims, self._node.results, strict=False)
        return tuple(build.reshape(build.cast(prim, self._types[value].dtype), self._shape) for prim, value in pairs)

    def _var_mean(self, arg: Value, dims: Sequence[int] | None, correction: int, _: bool) -> tuple[Prim, ...]:
        mean, squares, count = self._moments(arg, dims)
        variance = composites.divided(squares, count - correction if count.value > correction else ZERO)
        return self._as_results(variance, mean)

    def _welford(self, arg: Value, dims: Sequence[int] | None) -> tuple[Prim, ...]:
        mean, squares, count = self._moments(arg, dims)
        return self._as_results(mean, squares, build.broadcast(build.integer(count), self._shape))

    def _var(self, arg: Value, dims: Sequence[int] | None, correction: int, keepdim: bool) -> Prim:
        return self._var_mean(arg, dims, correction, keepdim)[0]

    def _gather(self, arg: Value, index: Value, dim: int) -> Prim:
        return self._gathered(self.prims[arg], self.prims[index], dim)

    def _take_along_axis(self, arg: Value, index: Value, dim: int) -> Prim:
        table = self.prims[arg]
        table = build.broadcast(table, build.with_item(self._shape, dim % len(self._shape), table.shape[dim]))
        return self._gathered(table, build.broadcast(self.prims[index], self._shape), dim)

    def _index_select(self, arg: Value, index: Value, dim: int) -> Prim:
        positions = self.prims[index]
        positions = build.broadcast(positions, self._shape, [dim % len(self._shape)] * len(positions.shape))
        return self._gathered(self.prims[arg], positions, dim)

    def _gathered(self, table: Prim, positions: Prim, dim: int) -> Prim:
        dim %= len(self._shape)
        return build.gather(table, positions, dim, self._label(dim))

    def _embedding_fwd(
        self, index: Value, weight: Value, _: object, max_norm: Operand | None, norm_type: Operand | None, *__: object
    ) -> Prim:
        rows = composites.rows_at(self.prims[weight], self.prims[index], self._label(0))
        if max_norm is None:
            return rows
        return composites.renormalized(rows, self._prim(max_norm), self._setting(norm_type, 2))

    def _scatter(self, arg: Value, index: Value, src: Operand, dim: int) -> Prim:
        base, positions, values = self.prims[arg], self.prims[index], self._prim(src, self._dtype)
        dim %= len(base.shape)
        if len(positions.shape) != len(base.shape):
            shape = build.with_item(base.shape, dim, product(positions.shape))
            positions = build.broadcast(positions, shape, [dim] * len(positions.shape))
        rank = len(values.shape)
        values = build.view(values, positions.shape, lambda index: index[:rank])
        combiner = _COMBINERS.get(self._node.op)
        return build.scatter(base, positions, values, dim, self._label(dim), combiner and self._for_bools(combiner))

    _scatter_add = _scatter_prod = _scatter_max = _scatter_min = _scatter

    def _index_put_accumulate(self, acc: Value, index: Value, value: Value) -> Prim:
        count = product(self.prims[index].shape)
        if not self.prims[value].count:
            return self.prims[acc]
        rows = build.reshape(self.prims[value], (count, *self._shape[1:]))
        positions = build.broadcast(build.reshape(self.prims[index], (count,)), rows.shape, [0])
        return build.scatter(self.prims[acc], positions, rows, 0, self._label(0), self._for_bools("add"))

    def _draw(self, first: Operand, second: Operand, _: object, *key: Operand | None) -> Prim:
        """With a seed and an offset of its own, an op gives the same values wherever it stands."""
        seed, offset = (None if each is None else self._prim(each, DataType.Int) for each in key[:2])
        number = 0
        if seed is None or offset is None:
            if not self._key:
                self._key = self._last_draw = random.new_key(self._last_draw)
            (seed, offset), number = self._key, next(self._streams)
        draw = random.uniform if self._node.op in ("uniform", "rand_like") else random.normal
        stream = (seed, build.fill(number, DataType.Int), offset)
        return draw(self._shape, stream, self._prim(first), self._prim(second), self._dtype)

    def _draw_like(self, arg: Value, *key: Operand | None) -> Prim:
        return self._draw(Const.of(0), Const.of(1), arg, *key)

    _uniform = _normal = _draw
    _rand_like = _randn_like = _draw_like

    def _matmul(self, lhs: Value, rhs: Value) -> Prim:
        return library.matmul(self.prims[lhs], self.prims[rhs], self._shape)

    def _linear(self, arg: Value, weight: Value, bias: Value | None) -> Prim:
        return library.linear(self.prims[arg], self.prims[weight], self._optional(bias), self._shape)

    def _sdpfa_fwd(
        self, query: Value, key: Value, value: Value, bias: Value | None, mask: Value | None, *settings: Operand | None
    ) -> tuple[Prim, ...]:
        operands = (self.prims[query], self.prims[key], self.prims[value], self._optional(bias), self._optional(mask))
        attention, used = self._attention(query, *settings), [each in self._used for each in self._node.results]
        draws = bool(attention.dropout and prod(extent.value for extent in self._shape))
        attention = replace(attention, normalizes=used[1], replays=draws and any(used[2:]))
        results = attend(*operands, attention, self._last_draw if draws else ())
        if draws:
            self._last_draw = results[:1]
        return results

    def _sdpfa_bwd(self, *args: Any) -> tuple[Prim, ...]:
        *tensors, dropout, causal, seed, offset, scale = args
        attention = self._attention(tensors[1], dropout, causal, scale)
        state = (seed, offset) if attention.dropout else ()
        return attention_gradients([self.prims[each] for each in (*tensors, *state)], attention)

    def _attention(self, query: Value, *settings: Operand | None) -> Attention:
        defaults = (0, False, self.prims[query].shape[-1].value ** -0.5)
        dropout, causal, scale = map(self._setting, settings, defaults)
        return Attention(dropout, bool(causal), scale)

    def _topk(self, arg: Value, _: Extent, dim: int, largest: bool, __: bool) -> tuple[Prim, ...]:
        source, shape = self.prims[arg], self._shape
        length, count = (source.shape[dim].value, shape[dim].value) if shape and source.count else (0, 0)
        if selection.is_short_topk(source.dtype, length, count):
            return selection.topk(source, dim % len(shape), largest, shape)
        if selection.is_sorted_topk(source.dtype, length, count):
            return selection.topk_by_sorting(source, dim % len(shape), largest, shape)
        return library.topk(source, dim, largest, shape)

    def _argsort(self, arg: Value, dim: int, descending: bool, _: bool) -> Prim:
        source = self.prims[arg]
        if source.shape and source.count and selection.is_short_sort(source.dtype, source.shape[dim].value):
            return selection.argsort(source, dim % len(source.shape), descending)
        return library.argsort(source, dim, descending)

    def _full(self, _: object, value: Operand, dtype: DataType) -> Prim:
        return build.broadcast(self._prim(value, dtype), self._shape)

    def _iota(self, _: object, start: Operand | None, step: Operand | None, dtype: DataType) -> Prim:
        working = widen(dtype) if dtype.kind is Kind.FLOAT else DataType.Int
        result = build.cast(build.coordinate(self._shape, 0), working)
        if step is not None:
            result = build.apply("mul", result, self._prim(step, working))
        # Even a start of 0 is added, as a negative step would leave the first element at -0.
        first = build.fill(0, working) if start is None else self._prim(start, working)
        result = build.apply("add", result, first)
        return build.cast(result, dtype)

    def _size(self, arg: Value, dim: int) -> Prim:
        return build.integer(self.prims[arg].shape[dim])


_COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
_COMBINERS |= {f"cum{op}": combiner for op, combiner in _COMBINERS.items()}
_COMBINERS |= {"scatter_add": "add", **{f"scatter_{op}": _COMBINERS[op] for op in ("prod", "max", "min")}}
