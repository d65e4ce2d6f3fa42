"""Scans, scatters, random ops, products of matrices and sorting as torch source."""

from collections.abc import Callable, Sequence

from corpus.export.expressions import Expression, call, infix, literal
from corpus.export.torch_structure import Extent, Site, listed
from fuser.ir import DataType
from fuser.ir.dtypes import widen, working_dtype

_COMBINE = {"cumsum": "torch.add", "cumprod": "torch.mul", "cummax": "torch.maximum", "cummin": "torch.minimum"}
_REDUCE = {"scatter_add": "sum", "scatter_prod": "prod", "scatter_max": "amax", "scatter_min": "amin"}


def _scan(site: Site, x: Expression, dim: int, init: Expression | None) -> Expression:
    dtype, working = site.result.dtype, working_dtype(site.result.dtype)
    result = x.to(working).method(f"{site.op}({dim}){'.values' * (site.op in ('cummax', 'cummin'))}")
    if init is not None:
        result = call(_COMBINE[site.op], init.to(dtype).to(working).tensor(), result, dtype=working)
    return result.to(dtype)


def _scatter(site: Site, x: Expression, index: Expression, src: Expression, dim: int) -> Expression:
    base, values = x.computable(), src.to(x.dtype).computable().tensor()
    return call("scattered", base, str(dim % site.result.rank), index.to(DataType.Int), values, dtype=base.dtype).to(
        x.dtype
    )


def _combine(site: Site, x: Expression, index: Expression, src: Expression, dim: int) -> Expression:
    working, axis = working_dtype(x.dtype), str(dim % site.result.rank)
    base, values, reduce = x.to(working), src.to(x.dtype).to(working).tensor(), f'"{_REDUCE[site.op]}"'
    return call("scattered", base, axis, index.to(DataType.Int), values, reduce, dtype=working).to(x.dtype)


def _accumulate_rows(site: Site, x: Expression, index: Expression, values: Expression) -> Expression:
    working = working_dtype(x.dtype)
    rows = index.to(DataType.Int).method("flatten()")
    values = values.to(working).method(f"reshape({rows}.numel(), *{x}.shape[1:])")
    return x.to(working).method(f"contiguous().index_add(0, {rows.text}, {values.text})").to(x.dtype)


def _random(site: Site, first: Expression, second: Expression, shape: Sequence[Extent], *_: object) -> Expression:
    dtype, wide = site.result.dtype, widen(site.result.dtype)
    if site.op == "uniform":
        first = first.to(dtype).to(wide)
        second = infix(second.to(dtype).to(wide).tensor(), "-", first, wide)
    draws = _draws(site, f"[{listed(shape)}]")
    return infix(first.to(wide), "+", infix(second.to(wide), "*", draws, wide), wide).to(dtype)


def _draws(site: Site, shape: str) -> Expression:
    function, wide = "torch.rand" if site.op in ("uniform", "rand_like") else "torch.randn", widen(site.result.dtype)
    return call(function, shape, f"dtype={wide.torch}", "device=device", dtype=wide)


def _linear(site: Site, x: Expression, weight: Expression, bias: Expression | None) -> Expression:
    if bias is not None and any(factor.rank == 1 for _, factor, _ in site.calls):  # torch's takes no 0-d bias
        return infix(infix(x, "@", weight, x.dtype), "+", bias, x.dtype)
    return call("torch.nn.functional.linear", x, weight, *filter(None, [bias]), dtype=x.dtype)


def _attention(site: Site, *args: Expression | None) -> Expression:
    *tensors, dropout, causal, scale = args
    settings = (dropout or literal(0.0, DataType.Double), causal or literal(False, DataType.Bool), scale)
    helper = "attention" if site.op == "sdpfa_fwd" else "attention_gradients"
    return call(helper, *(each or "None" for each in (*tensors, *settings)), dtype=site.result.dtype)


def _keys(x: Expression) -> Expression:
    return x.to(DataType.Int32) if x.dtype is DataType.Bool else x.computable()


def _topk(_: Site, x: Expression, k: Extent, dim: int, largest: bool, ordered: bool) -> Expression:
    picked = _keys(x).method(f"topk({listed([k, dim, largest, ordered])})")
    if picked.dtype is x.dtype:
        return picked
    return Expression(listed([picked.method("values").to(x.dtype), picked.method("indices")]), x.dtype)


def _argsort(_: Site, x: Expression, dim: int, descending: bool, stable: bool) -> Expression:
    return _keys(x).method(f"argsort(stable={stable}, dim={dim}, descending={descending})", DataType.Int)


PRINTERS: dict[str, Callable[..., Expression]] = {
    **dict.fromkeys(_COMBINE, _scan),
    "scatter": _scatter,
    **dict.fromkeys(_REDUCE, _combine),
    "index_put_accumulate": _accumulate_rows,
    **dict.fromkeys(("uniform", "normal"), _random),
    **dict.fromkeys(("rand_like", "randn_like"), lambda site, x, *_: _draws(site, f"{x}.shape").to(x.dtype)),
    "matmul": lambda _, lhs, rhs: infix(lhs, "@", rhs, lhs.dtype),
    "linear": _linear,
    "sdpfa_fwd": _attention,
    "sdpfa_bwd": lambda site, *args: _attention(site, *args[:8], args[10]),  # without the generator's state
    "topk": _topk,
    "argsort": _argsort,
}
