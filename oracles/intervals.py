"""Runs the interpreter on bounds."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from oracles import eager
from oracles.blocks import block_size, blocks, cut
from oracles.bounds import complexes, floats, interval, matrices, placement, reductions, rounding
from oracles.bounds.interval import Bounds, either_zero, hull, rearrange, undecided
from oracles.domain import Domain, check_indices, scatter_targets
from oracles.matmul_settings import FULL_PRECISION, MatmulSettings
from oracles.movement import TooLarge, broadcast_shape, check_size, unexpanded
from oracles.promotion import FLOAT8, is_whole
from oracles.table import POINTWISE, ROUNDED_PRODUCT, Row, row_for

_FARTHEST = 9  # deviations; 53 random bits give no more than 8.6


class Intervals(Domain[Bounds]):
    def __init__(self, skips_rounding: bool, matmuls: MatmulSettings = FULL_PRECISION) -> None:
        self._skips_rounding, self._matmuls = skips_rounding, matmuls

    def lift(self, tensor: Tensor) -> Bounds:
        return Bounds(tensor, tensor).or_nan(interval.nans_in(unexpanded(tensor)))

    def item(self, scalar: Bounds) -> float:
        low, high = scalar.low.item(), scalar.high.item()
        if low != high:
            raise TooLarge(f"a size or a setting depends on rounding: it could be anything from {low} to {high}")
        return low

    def unspecified(self, example: Bounds) -> Bounds:
        return undecided(example, torch.ones_like(example.low, dtype=torch.bool))

    def cast(self, arg: Bounds, dtype: torch.dtype) -> Bounds:
        if arg.dtype is dtype:
            return arg
        cast = complexes.cast if dtype.is_complex or arg.dtype.is_complex else rounding.cast
        return elementwise(partial(cast, dtype=dtype, skips_rounding=self._skips_rounding), arg)

    def pointwise(self, row: Row, operands: Sequence[Bounds]) -> Bounds:
        if row is ROUNDED_PRODUCT and self._skips_rounding:
            row = POINTWISE["mul"]
        enclosure = row.on_integers if is_whole(operands[0].dtype) else row.on_floats
        assert enclosure is not None, "the verifier keeps floats from integer ops"
        return elementwise(enclosure, *operands)

    def where(self, condition: Bounds, chosen: Bounds, other: Bounds) -> Bounds:
        return _on_plain(partial(elementwise, interval.where, condition), chosen, other)

    def move(self, function: Callable[..., Tensor], *operands: Bounds) -> Bounds:
        return rearrange(function, *operands)

    def overlay(self, first: Bounds, second: Bounds) -> Bounds:
        total = self.pointwise(row_for("add", first.dtype), [first, second])
        return _on_plain(either_zero, total)

    def gather(self, arg: Bounds, index: Bounds, dim: int) -> Bounds:
        size, index = arg.shape[dim], index.map_ends(Tensor.long)
        check_indices(index.low, (index.high < 0) | (index.low >= size), size)

        def picked(table: Bounds) -> Bounds:
            ends = (end.clamp(0, size - 1) for end in index.ends)
            picks = [rearrange(partial(torch.gather, dim=dim, index=end), table) for end in ends]
            if index.is_point:
                return picks[0]
            return undecided(hull(*picks), (index.low < 0) | (index.high >= size) | (index.high - index.low > 1))

        return _on_plain(picked, arg)

    def reduce(self, op: str, arg: Bounds, dims: tuple[int, ...]) -> Bounds:
        if op == "prod" and arg.dtype.is_complex:
            return complexes.multiplied(arg, partial(reductions.fold, dims=dims))
        return _on_plain(partial(reductions.reduce, op, dims=dims), arg)

    def var_mean(self, arg: Bounds, dims: tuple[int, ...], divisor: int) -> tuple[Bounds, Bounds]:
        if not arg.dtype.is_complex:
            return reductions.var_mean(arg, dims, divisor)
        variances, means = zip(
            *(reductions.var_mean(part, dims, divisor) for part in complexes.parts(arg)), strict=True
        )
        total = rounding.rounded(floats.add(*variances).map_ends(Tensor.double), variances[0].dtype, 1)
        # torch divides each part by itself, and so a constant one gives 0 / 0, where the whole gives an infinity.
        return total if divisor else hull(total, *variances), complexes.joined(*means)

    def scan(self, op: str, arg: Bounds, dim: int) -> Bounds:
        return self.reduce(op, arg, reductions.Prefixes([dim]))

    def scatter(self, arg: Bounds, index: Bounds, src: Bounds, dim: int) -> Bounds:
        size, index = arg.shape[dim], index.map_ends(Tensor.long)
        check_indices(index.low, (index.high < 0) | (index.low >= size), size)
        return _on_plain(partial(placement.scatter, index, dim), arg, src)

    def combine(self, op: str, arg: Bounds, index: Bounds, src: Bounds, dim: int) -> Bounds:
        size, index = arg.shape[dim], index.map_ends(Tensor.long)
        check_indices(index.low, (index.high < 0) | (index.low >= size), size)
        first, last = (end.clamp(0, size - 1) for end in (index.low, index.high))
        targets, choices = scatter_targets(first, dim, arg.shape), (last - first + 1).flatten()
        if (count := int(choices.sum())) == len(choices):
            return self.fold_into(op, arg, targets, src)
        # Each element that an uncertain position may name gets either the value or the identity.
        check_size([count], targets.device)
        origins = torch.repeat_interleave(choices)
        ahead = torch.arange(count, device=targets.device) - (choices.cumsum(0) - choices)[origins]
        sure = choices[origins] == 1
        identity = Bounds.of(arg.low.new_full((), eager.identity(op, arg.dtype)))
        values = self.move(partial(torch.take, index=origins), src)
        values = self.where(Bounds(sure, torch.ones_like(sure)), values, identity)
        return self.fold_into(op, arg, targets.take(origins) + ahead * prod(arg.shape[dim + 1 :]), values)

    def random(self, normal: bool, shape: Sequence[int], first: Bounds, second: Bounds) -> Bounds:
        one = floats.constant(1, first)
        if normal:
            drawn = floats.add(first, floats.mul(second, Bounds(one.low * -_FARTHEST, one.low * _FARTHEST)))
        else:
            drawn = hull(first, floats.add(first, floats.mul(floats.sub(second, first), Bounds(one.low * 0, one.low))))
        return rearrange(lambda plane: plane.expand(shape), either_zero(drawn))

    def matmul(self, lhs: Bounds, rhs: Bounds, bias: Bounds | None) -> Bounds:
        if not lhs.dtype.is_complex:
            return matrices.matmul(lhs, rhs, bias, self._skips_rounding, self._matmuls)
        (a, b), (c, d) = complexes.parts(lhs), complexes.parts(rhs)
        left = rearrange(lambda *planes: torch.cat(planes, -1), a, b)
        rights = [rearrange(lambda *planes: torch.cat(planes, -2), *pair) for pair in ((c, floats.neg(d)), (d, c))]
        shifts = (None, None) if bias is None else complexes.parts(bias)
        real, imaginary = (
            matrices.matmul(left, right, shift, False, self._matmuls)
            for right, shift in zip(rights, shifts, strict=True)
        )
        return complexes.settled(real, imaginary, real.nan_mask() | imaginary.nan_mask())

    def attention(
        self, query: Bounds, key: Bounds, value: Bounds, bias: Bounds, dropout: float, scale: float
    ) -> tuple[Bounds, Bounds]:
        return matrices.attention(query, key, value, bias, dropout, scale, self._matmuls)

    def attention_gradients(
        self, operands: Sequence[Bounds], kept: Tensor, dropout: float, scale: float
    ) -> tuple[Bounds, ...]:
        return matrices.attention_gradients(operands, kept, dropout, scale, self._matmuls)

    def sort(
        self, arg: Bounds, dim: int, count: int, descending: bool, stable: bool, ordered: bool
    ) -> tuple[Bounds, Bounds]:
        swap = partial(rearrange, lambda plane: plane.transpose(dim, -1))
        values, indices = placement.sort(swap(arg), count, descending, stable, ordered)
        return swap(values), swap(indices)


def _on_plain(function: Callable[..., Bounds], *operands: Bounds) -> Bounds:
    """Applies a function that keeps the dtype, and that knows neither complex numbers nor float8."""
    dtype = operands[0].dtype
    if dtype.is_complex:
        return complexes.partwise(function, *operands)
    if dtype not in FLOAT8:
        return function(*operands)
    result = function(*(operand.map_ends(Tensor.float) for operand in operands))
    return result.map_ends(partial(eager.cast, dtype=dtype))


def elementwise(function: Callable[..., Bounds], *operands: Bounds) -> Bounds:
    """Applies `function` to operands that broadcast; if they are large, once to each expanded axis, and in blocks."""
    shape, device = broadcast_shape(*(operand.shape for operand in operands)), operands[0].low.device
    if prod(shape) <= block_size(device):
        return function(*operands)
    compact = [_unexpanded(operand) for operand in operands]
    compact_shape = broadcast_shape(*(operand.shape for operand in compact))
    check_size(compact_shape, device)
    low = high = nan = None
    for block in blocks(compact_shape, device):
        part = function(*(rearrange(partial(cut, block), operand) for operand in compact))
        if low is None:
            low = part.low.new_empty(compact_shape)
        if high is None and not part.is_point:
            high = low.clone()
        if nan is None and part.nan is not None:
            nan = part.nan.new_zeros(compact_shape)
        for whole, piece in ((low, part.low), (high, part.high), (nan, part.nan)):
            if whole is not None and piece is not None:
                whole[block] = piece
    assert low is not None
    return rearrange(lambda plane: plane.expand(shape), Bounds(low, low if high is None else high, nan))


def _unexpanded(arg: Bounds) -> Bounds:
    planes = arg.ends if arg.nan is None else [*arg.ends, arg.nan]
    keep = tuple(slice(None if any(plane.stride(dim) for plane in planes) else 1) for dim in range(len(arg.shape)))
    return rearrange(lambda plane: plane[keep], arg)
