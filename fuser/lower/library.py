"""The ops that torch carries out, each as a library call."""

from collections.abc import Callable, Sequence
from math import nan, prod

import torch
from torch import Tensor
from torch.nn import functional

from fuser import tuning
from fuser.ir import DataType, Kind
from fuser.ir.arguments import span
from fuser.ir.dtypes import FLOAT8_DTYPES, working_dtype
from fuser.lower import build
from fuser.lower.graph import LibraryCall, LibraryResult, Prim, Store
from fuser.lower.index import Index
from fuser.lower.views import strided_view

_BLAS_REACH = 2**31 - 1  # elements


def torch_call(
    name: str,
    function: Callable[..., Sequence[Tensor]],
    operands: Sequence[Prim],
    results: Sequence[tuple[DataType, Index]],
    after: tuple[Prim, ...] = (),
) -> tuple[Prim, ...]:
    """`function` gets the operands as tensors, and must return new ones."""
    call, stored = LibraryCall(name, function), tuple(map(in_memory, operands))
    return tuple(
        LibraryResult(dtype, shape, stored, call, number, after=after)
        if prod(extent.value for extent in shape)
        else build.fill(0, dtype, shape)
        for number, (dtype, shape) in enumerate(results)
    )


def in_memory(prim: Prim) -> Prim:
    """Torch takes an input as it lies, transposed or sliced; anything else is written out first."""
    return prim if isinstance(prim, LibraryResult | Store) or strided_view(prim) else build.stored(prim)


def for_blas(factor: Tensor) -> Tensor:
    """cuBLAS keeps strides in 32 bits, and in some kernels their multiples too. Torch passes it any.

    So a factor is copied if a stride is too long, or if gaps in its matrices are what makes it reach too far.
    """
    longest = max(factor.stride(), default=0)
    if max(longest, span(factor)) < _BLAS_REACH or not factor.numel():
        return factor
    distinct = factor[tuple(slice(None if stride else 1) for stride in factor.stride())]
    long_axes = distinct.squeeze()  # torch folds a batch of single rows into one matrix
    matrix = long_axes[(0,) * (long_axes.dim() - 2)]
    has_gaps, copy_is_near = matrix.numel() < span(matrix), distinct.numel() < _BLAS_REACH
    if longest >= _BLAS_REACH or (has_gaps and copy_is_near):
        return distinct.clone(memory_format=torch.contiguous_format).expand_as(factor)
    return factor


def matmul(lhs: Prim, rhs: Prim, shape: Index) -> Prim:
    if not lhs.count:
        return build.fill(0, lhs.dtype, shape)

    def run(lhs: Tensor, rhs: Tensor) -> list[Tensor]:
        return [torch.matmul(for_blas(lhs), for_blas(rhs))]

    return torch_call("matmul", run, (lhs, rhs), [(lhs.dtype, shape)])[0]


def linear(arg: Prim, weight: Prim, bias: Prim | None, shape: Index) -> Prim:
    if not arg.count:
        return build.fill(0, arg.dtype, shape) if bias is None else build.broadcast(bias, shape)

    def run(arg: Tensor, weight: Tensor, *bias: Tensor) -> list[Tensor]:
        rows = for_blas(weight).reshape(-1, arg.shape[-1])
        result = functional.linear(for_blas(arg), rows, bias[0].reshape(-1) if bias else None)
        return [result.squeeze(-1) if weight.dim() == 1 else result]

    return torch_call("linear", run, (arg, weight) if bias is None else (arg, weight, bias), [(arg.dtype, shape)])[0]


def _sortable(source: Prim) -> Prim:
    working = working_dtype(source.dtype)
    dtype = working if source.dtype is DataType.Bool or source.dtype in FLOAT8_DTYPES else source.dtype
    if dtype.kind is Kind.FLOAT:  # on a GPU torch sorts by bits, and so puts a NaN first if its sign is set
        source = build.cast(source, working)
        source = build.select(source.shape, build.apply("isnan", source), build.fill(nan, working), source)
    return build.cast(source, dtype)


def topk(source: Prim, dim: int, largest: bool, shape: Index) -> tuple[Prim, Prim]:
    if not shape:
        return source, build.fill(0, DataType.Int)
    keys, count = _sortable(source), shape[dim].value

    def run(keys: Tensor) -> Sequence[Tensor]:
        if count <= tuning.PICKED_SHARE * keys.size(dim):
            return keys.topk(count, dim, largest)
        return [each.narrow(dim, 0, count) for each in keys.sort(stable=True, dim=dim, descending=largest)]

    values, indices = torch_call("topk", run, (keys,), [(keys.dtype, shape), (DataType.Int, shape)])
    return build.cast(values, source.dtype), indices


def argsort(source: Prim, dim: int, descending: bool) -> Prim:
    def run(keys: Tensor) -> Sequence[Tensor]:
        return [keys.argsort(stable=True, dim=dim, descending=descending)]

    return torch_call("argsort", run, (_sortable(source),), [(DataType.Int, source.shape)])[0]


def sorted_runs(keys: Prim, dim: int) -> tuple[Prim, ...]:
    """The keys in order along `dim`, where each came from, and where the run of equal ones that it is in ends."""

    def run(keys: Tensor) -> Sequence[Tensor]:
        ordered, origins = keys.movedim(dim, -1).contiguous().sort(stable=True)
        return [each.movedim(-1, dim) for each in (ordered, origins, torch.searchsorted(ordered, ordered, right=True))]

    return torch_call("sort", run, (keys,), [(keys.dtype, keys.shape), *[(DataType.Int, keys.shape)] * 2])
