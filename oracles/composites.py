"""Ops on tensors that are spelled in a domain's steps. Each takes a Calculator, then the op's arguments in order."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

import torch

from oracles import movement
from oracles.domain import Calculator, T


def triu(calculator: Calculator[T], arg: T, diagonal: int) -> T:
    movement.check_size(arg.shape, calculator.device)
    rows, columns = (torch.arange(size, device=calculator.device) for size in arg.shape[-2:])
    kept = calculator.domain.lift(columns - rows[:, None] >= diagonal)
    return calculator.domain.where(kept, arg, calculator.number(0, arg.dtype))


def index_select(calculator: Calculator[T], arg: T, index: T, dim: int) -> T:
    shape = [1] * len(arg.shape)
    shape[dim] = prod(index.shape)
    return calculator.take(arg, calculator.reshaped(index, shape), dim)


def embedding_fwd(
    calculator: Calculator[T], index: T, weight: T, _: object, max_norm: T | None, norm_type: T | None, *__: object
) -> T:
    rows = index_select(calculator, weight, index, 0)
    if max_norm is not None and 0 not in rows.shape:
        order = 2.0 if norm_type is None else calculator.domain.setting(norm_type)
        rows = calculator.domain.cast(_renormalized(calculator, calculator.working(rows), max_norm, order), rows.dtype)
    return calculator.reshaped(rows, (*index.shape, weight.shape[1]))


def _renormalized(calculator: Calculator[T], rows: T, max_norm: T, order: float) -> T:
    domain, apply = calculator.domain, calculator.apply
    sizes, limit = apply("abs", rows), domain.cast(max_norm, rows.dtype)
    if order == inf:
        norm = domain.reduce("max", sizes, (1,))
    else:
        norm = apply("pow", domain.reduce("sum", apply("pow", sizes, order), (1,)), 1 / order)
    scale = apply("div", limit, apply("add", norm, 1e-7))
    return apply("mul", rows, domain.where(apply("gt", norm, limit), scale, calculator.number(1, rows.dtype)))


COMPOSITES: dict[str, Callable[..., Any]] = {
    "triu": triu,
    "gather": Calculator.gather,
    "take_along_axis": Calculator.take,
    "index_select": index_select,
    "embedding_fwd": embedding_fwd,
}
