"""Runs the interpreter on bounds that are as much wider as a compiler's `Numerics` ask."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod

import torch
from torch import Tensor

from oracles.bounds import complexes, reductions, rewriting, rounding
from oracles.bounds.interval import Bounds
from oracles.intervals import Intervals
from oracles.matmul_settings import FULL_PRECISION, MatmulSettings
from oracles.numerics import Numerics
from oracles.promotion import is_whole
from oracles.table import Row


def intervals_for(numerics: Numerics, matmuls: MatmulSettings = FULL_PRECISION) -> Intervals:
    if numerics == Numerics(skips_rounding=numerics.skips_rounding):
        return Intervals(numerics.skips_rounding, matmuls)
    return _Widened(numerics, matmuls)


class _Widened(Intervals):
    """Each step gives its usual bounds, and then each liberty widens them."""

    def __init__(self, numerics: Numerics, matmuls: MatmulSettings) -> None:
        super().__init__(numerics.skips_rounding, matmuls)
        self._numerics = numerics

    def lift(self, tensor: Tensor) -> Bounds:
        return self._flushed(super().lift(tensor))

    def cast(self, arg: Bounds, dtype: torch.dtype) -> Bounds:
        return arg if arg.dtype is dtype else self._flushed(super().cast(arg, dtype))

    def move(self, function: Callable[..., Tensor], *operands: Bounds) -> Bounds:
        return rewriting.moved(super().move(function, *operands), function, operands)

    def pointwise(self, row: Row, operands: Sequence[Bounds]) -> Bounds:
        result = super().pointwise(row, operands)
        if result.dtype.is_floating_point and operands[0].dtype is result.dtype:
            if self._numerics.flushes_subnormals:
                result = reduce(rounding.or_left_over, operands, result)
            if errors := self._numerics.ulps.get(row.name):
                result = rounding.off_by(result, errors[result.dtype is torch.float64])
        if self._numerics.rewrites and not is_whole(result.dtype):
            result = rewriting.pointwise(row.name, result, operands)
        return self._flushed(result)

    def reduce(self, op: str, arg: Bounds, dims: tuple[int, ...]) -> Bounds:
        result = super().reduce(op, arg, dims)
        if self._numerics.rewrites and op == "sum" and not is_whole(arg.dtype):
            count = prod(arg.shape[dim] for dim in dims)
            result = rewriting.summed(result, partial(reductions.fold, op, dims=dims), [arg], count)
        return self._flushed(result)

    def fold_rows(self, op: str, terms: Bounds) -> Bounds:
        totals = super().fold_rows(op, terms)
        if not (self._numerics.atomic_sums and op == "sum" and terms.dtype in (torch.float32, torch.complex64)):
            return totals
        flushing = partial(reductions.less_flushed, dims=(1,))
        return complexes.partwise(flushing, totals, terms) if terms.dtype.is_complex else flushing(totals, terms)

    def var_mean(self, arg: Bounds, dims: tuple[int, ...], divisor: int) -> tuple[Bounds, Bounds]:
        variance, mean = super().var_mean(arg, dims, divisor)
        return self._flushed(variance), self._flushed(mean)

    def _flushed(self, arg: Bounds) -> Bounds:
        if not self._numerics.flushes_subnormals:
            return arg
        if arg.dtype.is_complex:
            parts = complexes.partwise(rounding.flushed, arg)
            return replace(arg, low=parts.low, high=parts.high)  # a sum keeps its terms
        return rounding.flushed(arg) if arg.dtype in (torch.bfloat16, torch.float32, torch.float64) else arg
