"""Ops on tensors that are spelled in a domain's steps. Each takes a Calculator, then the op's arguments in order."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from oracles import movement
from oracles.domain import Calculator, T
from oracles.promotion import is_whole, widened, working_dtype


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
        order = 2.0 if norm_type is None else float(calculator.domain.item(norm_type))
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


def scan(op: str, calculator: Calculator[T], arg: T, dim: int, init: T | None) -> T:
    if not arg.shape:
        return calculator.reshaped(scan(op, calculator, calculator.reshaped(arg, [1]), dim, init), [])
    dtype = torch.int64 if op in ("sum", "prod") and is_whole(arg.dtype) else arg.dtype
    movement.check_size(arg.shape, calculator.device)
    domain, terms, dim = calculator.domain, calculator.working(arg, dtype), dim % len(arg.shape)
    if 0 in arg.shape:
        return domain.cast(terms, dtype)
    if init is None:
        return domain.cast(domain.scan(op, terms, dim), dtype)
    first = calculator.filled(calculator.working(init, dtype), (*arg.shape[:dim], 1, *arg.shape[dim + 1 :]))
    result = domain.scan(op, domain.move(lambda *planes: torch.cat(planes, dim), first, terms), dim)
    return domain.cast(domain.move(lambda plane: plane.narrow(dim, 1, arg.shape[dim]), result), dtype)


def scatter(op: str | None, calculator: Calculator[T], arg: T, index: T, src: T, dim: int) -> T:
    """`op` is the reduction that combines each value with what is there, if any."""
    movement.check_size(arg.shape, calculator.device)
    domain, dim = calculator.domain, dim % len(arg.shape)
    if len(index.shape) != len(arg.shape):
        column = [prod(index.shape) if at == dim else 1 for at in range(len(arg.shape))]
        index = calculator.filled(calculator.reshaped(index, column), (*arg.shape[:dim], -1, *arg.shape[dim + 1 :]))
    if 0 in index.shape:
        return arg
    used = tuple(slice(size) for size in index.shape[: len(src.shape)])
    src = domain.move(lambda plane: plane[used].expand(index.shape), domain.cast(src, arg.dtype))
    if op is None:
        return domain.scatter(arg, index, src, dim)
    movement.check_size(index.shape, calculator.device)
    return domain.cast(domain.combine(op, calculator.working(arg), index, calculator.working(src), dim), arg.dtype)


def index_put_accumulate(calculator: Calculator[T], acc: T, index: T, value: T) -> T:
    count = prod(index.shape)
    rows, values = calculator.reshaped(index, [count]), calculator.reshaped(value, (count, *acc.shape[1:]))
    return scatter("sum", calculator, acc, rows, values, 0)


def random(normal: bool, calculator: Calculator[T], first: T, second: T, shape: Sequence[T | int], *rest: Any) -> T:
    sizes, dtype = [calculator.integer(size) for size in shape], rest[-1]
    movement.check_size(sizes, calculator.device)
    # The ends of a range are values of its dtype; a mean and a deviation need not be.
    first, second = (calculator.working(each, working_dtype(dtype) if normal else dtype) for each in (first, second))
    return calculator.domain.cast(calculator.domain.random(normal, sizes, first, second), dtype)


def random_like(normal: bool, calculator: Calculator[T], arg: T, *_: object) -> T:
    zero, one = (calculator.number(number, torch.float64) for number in (0, 1))
    return random(normal, calculator, zero, one, arg.shape, arg.dtype)


def matmul(calculator: Calculator[T], lhs: T, rhs: T, bias: T | None = None) -> T:
    batch = movement.broadcast_shape(lhs.shape[:-2], rhs.shape[:-2])
    shape = (*batch, *lhs.shape[-2:-1], *(rhs.shape[-1:] if len(rhs.shape) > 1 else ()))
    for each in (shape, lhs.shape, rhs.shape):
        movement.check_size(each, calculator.device)
    if 0 in (*lhs.shape, *rhs.shape):
        return calculator.filled(calculator.number(0, lhs.dtype) if bias is None else bias, shape)
    lhs = lhs if len(lhs.shape) > 1 else calculator.reshaped(lhs, (1, -1))
    rhs = rhs if len(rhs.shape) > 1 else calculator.reshaped(rhs, (-1, 1))
    return calculator.reshaped(calculator.domain.matmul(lhs, rhs, bias), shape)


def linear(calculator: Calculator[T], arg: T, weight: T, bias: T | None) -> T:
    rows = calculator.reshaped(arg, (prod(arg.shape[:-1]), arg.shape[-1]))
    product = matmul(calculator, rows, calculator.domain.move(Tensor.t, weight), bias)
    return calculator.reshaped(product, (*arg.shape[:-1], *weight.shape[:-1]))


def sdpfa_fwd(
    calculator: Calculator[T], query: T, key: T, value: T, bias: T | None, mask: T | None, *settings: T | None
) -> tuple[T, ...]:
    domain, dtype, scores = calculator.domain, query.dtype, (*query.shape[:-1], key.shape[-2])
    movement.check_size(scores, calculator.device)
    dropout, causal, scale = _attention_settings(calculator, query, *settings)
    lower = domain.lift(torch.ones(scores[-2:], dtype=torch.bool, device=calculator.device).tril()) if causal else None
    bias = calculator.number(0, dtype) if bias is None else bias
    for kept in (mask, lower):
        bias = bias if kept is None else domain.where(kept, bias, calculator.number(-inf, dtype))
    if 0 in scores:
        shapes = ((*scores[:-1], value.shape[-1]), scores[:-1])
        results = map(calculator.filled, (calculator.number(0, each) for each in (dtype, widened(dtype))), shapes)
        output, normalizer = results
    else:
        output, normalizer = domain.attention(query, key, value, calculator.filled(bias, scores), dropout, scale)
    state = domain.unspecified(calculator.number(0, torch.int64))
    return output, normalizer, state, state


def sdpfa_bwd(calculator: Calculator[T], *args: Any) -> tuple[T, ...]:
    *operands, dropout, causal, _seed, _offset, scale = args
    incoming, query, key = operands[:3]
    dropout, causal, scale = _attention_settings(calculator, query, dropout, causal, scale)
    movement.check_size((*query.shape[:-1], key.shape[-2]), calculator.device)
    if 0 in incoming.shape:
        return tuple(calculator.filled(calculator.number(0, each.dtype), each.shape) for each in operands[1:4])
    kept = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=calculator.device)
    return calculator.domain.attention_gradients(operands, kept.tril() if causal else kept, dropout, scale)


def _attention_settings(calculator: Calculator[T], query: T, *settings: T | None) -> list[float]:
    pairs = zip(settings, (0, False, query.shape[-1] ** -0.5), strict=True)
    return [default if each is None else float(calculator.domain.item(each)) for each, default in pairs]


def _sorted(calculator: Calculator[T], arg: T, dim: int, count: int, *manner: bool) -> tuple[T, T]:
    if not arg.shape:
        return arg, calculator.number(0, torch.int64)
    movement.check_size(arg.shape, calculator.device)
    shape = list(arg.shape)
    shape[dim] = count
    if 0 in shape:
        return calculator.filled(calculator.number(0, arg.dtype), shape), calculator.filled(
            calculator.number(0, torch.int64), shape
        )
    values, indices = calculator.domain.sort(calculator.working(arg), dim, count, *manner)
    return calculator.domain.cast(values, arg.dtype), indices


def topk(calculator: Calculator[T], arg: T, k: T | int, dim: int, largest: bool, ordered: bool) -> tuple[T, T]:
    return _sorted(calculator, arg, dim, calculator.integer(k), largest, False, ordered)


def argsort(calculator: Calculator[T], arg: T, dim: int, descending: bool, stable: bool) -> T:
    return _sorted(calculator, arg, dim, (arg.shape or [1])[dim], descending, stable, True)[1]


COMPOSITES: dict[str, Callable[..., Any]] = {
    "triu": triu,
    "gather": Calculator.gather,
    "take_along_axis": Calculator.take,
    "index_select": index_select,
    "embedding_fwd": embedding_fwd,
    **{f"cum{op}": partial(scan, op) for op in ("sum", "prod", "max", "min")},
    "scatter": partial(scatter, None),
    "scatter_add": partial(scatter, "sum"),
    **{f"scatter_{op}": partial(scatter, op) for op in ("prod", "max", "min")},
    "index_put_accumulate": index_put_accumulate,
    "uniform": partial(random, False),
    "normal": partial(random, True),
    "rand_like": partial(random_like, False),
    "randn_like": partial(random_like, True),
    "matmul": matmul,
    "linear": linear,
    "sdpfa_fwd": sdpfa_fwd,
    "sdpfa_bwd": sdpfa_bwd,
    "topk": topk,
    "argsort": argsort,
}
