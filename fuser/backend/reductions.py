"""Rules for reductions and scans. As in eager, 16-bit floats accumulate in Float and are rounded once."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuser.backend.builder import Builder, Operand, Rules
from fuser.errors import UnsupportedError

REDUCTIONS = Rules()

Dims = int | Sequence[int] | None


def _axes(x: Operand, dim: Dims) -> list[int]:
    """To torch, an empty list means all axes."""
    named = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(axis % x.rank for axis in named) if x.rank else []


def _reduce(op: str, b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Any:
    return getattr(b.ops, op)(b.widened(x, b.dtype), _axes(x, dim), keepdim)


REDUCTIONS.of("sum", "sum.dim_IntList")(partial(_reduce, "sum"))
REDUCTIONS.of("prod", "prod.dim_int")(partial(_reduce, "prod"))
REDUCTIONS.of("max", "amax")(partial(_reduce, "max"))
REDUCTIONS.of("min", "amin")(partial(_reduce, "min"))


@REDUCTIONS.of("mean", "mean.dim")
def _mean(b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Any:
    terms = b.product([x.size(axis) for axis in _axes(x, dim)])
    return b.ops.truediv(_reduce("sum", b, x, dim, keepdim), b.widened(terms, b.dtype))


@REDUCTIONS.of("var.correction")
def _var(b: Builder, x: Operand, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
    correction = 1 if correction is None else correction
    if not isinstance(correction, int | float) or correction % 1 or x.example.is_complex():
        raise UnsupportedError("its operand is complex, or its correction is no whole constant")
    return b.ops.var(b.widened(x, b.dtype), _axes(x, dim), int(correction), keepdim)


def _scan(op: str, b: Builder, x: Operand, dim: int, dtype: object = None) -> Any:
    return getattr(b.ops, op)(b.widened(x, b.dtype), dim) if x.rank else x.handle


REDUCTIONS.of("cumsum")(partial(_scan, "cumsum"))
REDUCTIONS.of("cumprod")(partial(_scan, "cumprod"))


def _truth(op: str, b: Builder, x: Operand, dim: Dims = None, keepdim: bool = False) -> Any:
    truths = b.cast(x, torch.bool)
    # Unlike the others, these take an empty list to mean no axis.
    return truths if dim == [] else getattr(b.ops, op)(truths, _axes(x, dim), keepdim)


REDUCTIONS.of("any", "any.dim", "any.dims")(partial(_truth, "max"))
REDUCTIONS.of("all", "all.dim", "all.dims")(partial(_truth, "min"))


def _position(op: str, b: Builder, x: Operand, dim: int | None = None, keepdim: bool = False) -> Any:
    """The first position that holds the extreme value, or a NaN."""
    axes = _axes(x, dim)
    values = b.widened(x, x.example.dtype)
    found = b.ops.logical_or(b.ops.eq(values, getattr(b.ops, op)(values, axes, True)), b.ops.isnan(values))
    length = b.product([x.size(axis) for axis in axes])
    positions = b.ops.reshape(b.ops.iota(length), [x.size(axis) if axis in axes else 1 for axis in range(x.rank)])
    return b.ops.min(b.ops.where(found, positions, length), axes, keepdim)


REDUCTIONS.of("argmax")(partial(_position, "max"))
REDUCTIONS.of("argmin")(partial(_position, "min"))
