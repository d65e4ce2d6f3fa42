"""Shape, reduction, index and factory ops as torch source."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from corpus.export.expressions import Expression, call, infix, literal
from fuser.ir import DataType, Kind, TensorType
from fuser.ir.dtypes import widen
from fuser.ir.shape_rules import known, reduced_dims, wrap_dims

Extent = int | Expression


@dataclass(frozen=True)
class Site:
    """One op in a program. Plain torch calls are printed where they suit every call that the repro makes."""

    op: str
    operand: Any  # the declared type of the first argument
    result: TensorType
    calls: Sequence[tuple[Any, ...]]  # for each call, the arguments with every size and value known


def listed(items: Iterable[object]) -> str:
    return ", ".join(item.text if isinstance(item, Expression) else str(item) for item in items)


def _arguments(items: Sequence[object]) -> str:
    return listed(items) or "()"


def _dims(dims: Sequence[int]) -> str:
    return str(dims[0] if len(dims) == 1 else tuple(dims))


def _indexed(x: Expression, subscripts: Sequence[str]) -> Expression:
    kept = list(subscripts)
    while kept and kept[-1] == ":":
        kept.pop()
    return Expression(f"{x}[{', '.join(kept)}]", x.dtype) if kept else x


def _stride_order(_: Site, x: Expression, order: Sequence[int]) -> Expression:
    outermost_first = sorted(range(len(order)), key=lambda dim: -order[dim])
    back = [outermost_first.index(dim) for dim in range(len(order))]
    return x.method(f"permute({_arguments(outermost_first)}).contiguous().permute({_arguments(back)})")


def _broadcast(_: Site, x: Expression, is_broadcast_dim: Sequence[bool]) -> Expression:
    return _indexed(x, ["None" if flag else ":" for flag in is_broadcast_dim])


def _broadcast_in_dim(site: Site, x: Expression, shape: Sequence[Extent], dims: Sequence[int]) -> Expression:
    kept = wrap_dims(dims, len(shape))
    x = _broadcast(site, x, [dim not in kept for dim in range(len(shape))])
    sizes = iter(site.operand.shape)
    unchanged = list(shape) == [next(sizes) if dim in kept else 1 for dim in range(len(shape))]
    return x if unchanged else x.method(f"expand({_arguments(shape)})")


def _reshape(site: Site, x: Expression, shape: Sequence[Extent]) -> Expression:
    if any({0, -1} <= set(map(known, sizes)) for _, sizes in site.calls):
        return call("reshape", x, f"[{listed(shape)}]", dtype=x.dtype)
    return x.method(f"reshape({_arguments(shape)})")


def _squeeze(site: Site, x: Expression, dims: Sequence[int], expanded: bool) -> Expression:
    dropped = wrap_dims(dims, site.operand.rank)
    if expanded or not dropped:
        return _indexed(x, ["0" if dim in dropped else ":" for dim in range(site.operand.rank)])
    return x.method(f"squeeze({_dims(dropped)})")


def _slice(
    site: Site, x: Expression, starts: Sequence[Extent], ends: Sequence[Extent], steps: Sequence[Extent] | None, _: bool
) -> Expression:
    subscripts = []
    for size, start, end, step in zip(site.operand.shape, starts, ends, steps or [1] * len(ends), strict=True):
        bounds = ["" if start == 0 else start, "" if isinstance(end, int) and 0 <= size <= end else end]
        subscripts.append(":".join(map(str, bounds if step == 1 else [*bounds, step])))
    return _indexed(x, subscripts)


def _pad(site: Site, x: Expression, widths: Sequence[Extent], value: Expression | None) -> Expression:
    value = (literal(0, DataType.Int) if value is None else value).to(x.dtype)
    fits_double = value.value is not None and (x.dtype.kind >= Kind.FLOAT or abs(value.value) <= 2**53)
    if not widths:
        return x
    if fits_double and all(_torch_can_pad(operand, [known(w) or 0 for w in each]) for operand, each, _ in site.calls):
        filler = [] if repr(value.value) in ("0", "0.0", "False") else [f"value={value.text}"]
        return call("torch.nn.functional.pad", x, f"({listed(widths)})", *filler, dtype=x.dtype)
    return call("pad", x, f"[{listed(widths)}]", value.tensor(), dtype=x.dtype)


def _torch_can_pad(operand: TensorType, widths: Sequence[int]) -> bool:
    axes = zip(reversed(operand.shape), widths[::2], widths[1::2], strict=False)
    return all(size + min(left, 0) + min(right, 0) >= 0 and size + left + right > 0 for size, left, right in axes)


def _cat(site: Site, tensors: Sequence[Expression], dim: int, manual_padding: bool) -> Expression:
    dtype = site.result.dtype
    if manual_padding:
        terms = [tensor.computable() for tensor in tensors]
        return Expression(" + ".join(map(str, terms)), terms[0].dtype, compound=len(terms) > 1).to(dtype)
    return call("torch.cat", f"[{listed(tensors)}]", f"dim={dim}", dtype=dtype)


def _over(dims: Sequence[int], rank: int, keepdim: bool, *more: str) -> str:
    axes = [] if len(dims) == rank and not (keepdim and rank) else [f"dim={_dims(dims)}"]
    return ", ".join([*axes, *more, *(["keepdim=True"] if keepdim and rank else [])])


def _accumulate(site: Site, x: Expression, dims: Sequence[int] | None, keepdim: bool, _: DataType) -> Expression:
    dtype, rank = site.result.dtype, site.operand.rank
    gone = reduced_dims(dims, rank)
    x, partial = x.to(dtype).computable(), widen(dtype) if dtype.kind >= Kind.FLOAT else DataType.Int
    if site.op == "sum":
        return x.method(f"sum({_over(gone, rank, keepdim)})", x.dtype if dtype.is_narrow else partial).to(dtype)
    x = x.to(widen(dtype))
    if len(gone) == rank and not (keepdim and rank):
        return x.method("prod()", partial).to(dtype)
    steps = [f"prod(dim={dim}{', keepdim=True' * keepdim})" for dim in reversed(gone)]  # torch takes one at a time
    return reduce(lambda product, step: product.method(step, partial), steps, x).to(dtype)


def _extremum(site: Site, x: Expression, dims: Sequence[int] | None, keepdim: bool, _: DataType) -> Expression:
    dtype, rank = site.result.dtype, site.operand.rank
    gone, x = reduced_dims(dims, rank), x.to(dtype).computable()
    if any(operand.shape[dim] == 0 for operand, *_ in site.calls for dim in gone):
        identity = literal(dtype.lowest if site.op == "max" else dtype.highest, dtype)
        x = call("at_least_one", x, str(list(gone)), identity, dtype=x.dtype)
    return x.method(f"a{site.op}({_over(gone, rank, keepdim)})").to(dtype)


def _moments(x: Expression, over: str) -> list[Expression]:
    """The variance and the mean. Neither `var` nor `mean` by itself is always exact on a constant row."""
    both = f"torch.var_mean({listed([x, over])})"
    return [Expression(f"{both}[0]", x.dtype.real), Expression(f"{both}[1]", x.dtype)]


def _variance(site: Site, x: Expression, dims: Sequence[int] | None, correction: int, keepdim: bool) -> Expression:
    dtype, rank = x.dtype, site.operand.rank
    over = _over(reduced_dims(dims, rank), rank, keepdim, f"correction={correction}")
    variance, mean = _moments(x.to(widen(dtype)), over)
    return (
        variance.to(dtype.real)
        if site.op == "var"
        else Expression(listed([variance.to(dtype.real), mean.to(dtype)]), dtype)
    )


def _welford(site: Site, x: Expression, dims: Sequence[int] | None) -> Expression:
    dtype, gone, x = x.dtype, reduced_dims(dims, site.operand.rank), x.to(widen(x.dtype))
    over = _over(gone, site.operand.rank, False)
    mean, centre = (_moments(x, _over(gone, site.operand.rank, keep, "correction=0"))[1] for keep in (False, True))
    squares = infix(x, "-", centre, x.dtype).method("abs()", x.dtype.real).method(f"square().sum({over})")
    count = f"torch.ones_like({x.text}, dtype=torch.int64).sum({over})"
    return Expression(listed([mean.to(dtype), squares.to(dtype.real), count]), dtype)


def _embedding(
    _: Site, index: Expression, weight: Expression, __: object, limit: Expression | None, order: object, *___: object
) -> Expression:
    rows, wide = call("torch.nn.functional.embedding", index, weight, dtype=weight.dtype), widen(weight.dtype)
    if limit is None:
        return rows
    scaled = call("renormalized", rows.to(wide), limit.to(wide).tensor(), listed([order or 2]), dtype=wide)
    return scaled.to(weight.dtype)


def _gather(site: Site, x: Expression, index: Expression, dim: int) -> Expression:
    table, index, axis = x.computable(), index.to(DataType.Int), dim % site.operand.rank
    if site.op == "take_along_axis":
        return call("torch.take_along_dim", table, index, f"dim={axis}", dtype=table.dtype).to(x.dtype)
    return call(f"torch.{site.op}", table, str(dim), index, dtype=table.dtype).to(x.dtype)


def _full(_: Site, shape: Sequence[Extent], value: Expression, dtype: DataType) -> Expression:
    value = value.to(dtype)
    if value.is_tensor:
        return value.method(f"expand({_arguments(shape)}).clone()")
    return call("torch.full", f"[{listed(shape)}]", value, f"dtype={dtype.torch}", "device=device", dtype=dtype)


def _iota(_: Site, length: Extent, start: Expression | None, step: Expression | None, dtype: DataType) -> Expression:
    wide = widen(dtype) if dtype.kind is Kind.FLOAT else DataType.Int
    counted = call("torch.arange", listed([length]), "device=device", dtype=DataType.Int).to(wide)
    if step is not None and step.value != 1:
        counted = infix(counted, "*", step.to(wide), wide)
    if start is not None and start.value != 0:
        counted = infix(start.to(wide), "+", counted, wide)
    return counted.to(dtype)


# Each takes a Site and then the op's arguments, with an Expression for each value and constant.
PRINTERS: dict[str, Callable[..., Expression]] = {
    "segment_set": lambda _, x: x.method("clone()"),
    "stride_order": _stride_order,
    "broadcast": _broadcast,
    "broadcast_in_dim": _broadcast_in_dim,
    "expand": lambda _, x, shape: x.method(f"expand({_arguments(shape)})"),
    "reshape": _reshape,
    "squeeze": _squeeze,
    "permute": lambda _, x, dims: x.method(f"permute({_arguments(dims)})"),
    "slice": _slice,
    "select": lambda _, x, index, dim: x.method(f"select({listed([dim, index])})"),
    "pad": _pad,
    "cat": _cat,
    "sum": _accumulate,
    "prod": _accumulate,
    "max": _extremum,
    "min": _extremum,
    "var": _variance,
    "var_mean": _variance,
    "welford": _welford,
    "triu": lambda _, x, diagonal: x.computable().method(f"triu({diagonal})").to(x.dtype),
    "embedding_fwd": _embedding,
    "gather": _gather,
    "take_along_axis": _gather,
    "index_select": _gather,
    "full": _full,
    "iota": _iota,
}
