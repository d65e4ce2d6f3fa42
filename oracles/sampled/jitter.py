"""Runs eager as another correct implementation might: each op in float64, and then a rounding error off.

Tensors keep their dtypes and their memory, so views, writes and autograd need no rules.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from oracles.sampled import openness, unspecified
from oracles.sampled.guard import Guard, Named, base_name, tensors_in, written

# ATen's ops, by how a correct result may differ. Any other is taken to be several roundings deep.
# These round at most once, to the result's dtype.
_MOVING = """cat stack clone copy to_copy view flip roll repeat gather index index_select take embedding where
    masked_fill masked_scatter index_fill index_copy constant_pad_nd tril triu diag_embed block_diag fill zero full
    full_like new_full zeros zeros_like new_zeros ones ones_like new_ones eye scalar_tensor narrow_copy pixel_shuffle
    pixel_unshuffle channel_shuffle im2col slice_scatter select_scatter diagonal_scatter as_strided_scatter
    slice_backward select_backward diagonal_backward reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_nearest_exact1d upsample_nearest_exact2d upsample_nearest_exact3d convert_element_type split"""
# So do these, but the sign of a zero is left open.
_SELECTING = """abs neg sign sgn signbit copysign relu threshold threshold_backward hardtanh hardtanh_backward
    hardshrink hardshrink_backward softshrink_backward clamp clamp_min clamp_max maximum minimum fmax fmin max min amax
    amin aminmax argmax argmin cummax cummin sort topk kthvalue median bucketize searchsorted isin eq ne lt le gt ge
    isnan isinf isneginf isposinf logical_and logical_or logical_xor logical_not any all count_nonzero heaviside
    nan_to_num floor ceil trunc frac max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d local_scalar_dense"""
# These are exact in any order, on operands that are small multiples of a quarter.
_EXACT_IF_COARSE = """add sub rsub mul addcmul remainder fmod floor_divide round sum nansum cumsum trace dot mv mm bmm
    addmv addmm addbmm baddbmm addr convolution convolution_backward index_add scatter scatter_add index_put put col2im
    embedding_dense_backward unfold_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward
    adaptive_max_pool2d_backward adaptive_max_pool3d_backward"""
# Not exact, but without a sum inside that could cancel unseen.
_RELATIVE = "div mean prod cumprod pow sqrt rsqrt reciprocal exp exp2 log log2 log10"
MOVING, SELECTING, EXACT_IF_COARSE, RELATIVE = (
    frozenset(names.split()) for names in (_MOVING, _SELECTING, _EXACT_IF_COARSE, _RELATIVE)
)

_ULPS = 16  # of the precision that kernels work in. A 16-bit result is rounded from that, by at most one of its own.
_COARSE_STEP, _COARSE_LIMIT = 0.25, 256
_LARGEST_TERM = 1e3


class Jitter(Guard):
    """`strength` scales the errors: with 0, each op is rounded correctly."""

    def __init__(self, seed: int, strength: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._random, self._strength = torch.Generator().manual_seed(seed), strength
        self._moves_extremes, self._outward = seed % 2 == 1, seed % 4 == 1
        self._open = openness.OpenElements()
        self._parts: Any = WeakIdKeyDictionary()  # of a sum of gradients, its terms' sizes

    def run(self, op: OpOverload, named: Named) -> Any:
        name = "floor_divide" if named.get("rounding_mode") else base_name(op)
        exact = name in MOVING or name in SELECTING or (name in EXACT_IF_COARSE and _is_coarse(named))
        operands = [each for each in tensors_in(list(named.values())) if _is_inexact(each)]
        # Inside anything but a pointwise op, partial results may be kept in 16 bits.
        inside = _working_error if torch.Tag.pointwise in op.tags else _own_error
        wide = tree_map(lambda each: self._widened(each, 0 if exact else inside(each)), named)
        masks, overflowing = self._open.among(named), unspecified.overflowing(name, named)
        open_elements = _either(unspecified.elements(name, named), openness.compared(op, masks))
        reached = openness.reached(
            op, named, masks | {at: mask | masks.get(at, False) for at, mask in overflowing.items()}
        )
        precise: object = None
        # It fails if, say, an operand has just left the op's domain.
        with suppress(RuntimeError), _float64_by_default():
            precise = [unspecified.another_way(op, wide, self._random), written(op, wide)]
        parts = self._sizes(operands) if name == "add" and torch._C._current_graph_task_id() >= 0 else None
        result = op(**named)
        term: float | Tensor = 0.0 if exact or name in RELATIVE or name in EXACT_IF_COARSE else _typical_size(operands)
        if parts is not None:  # autograd adds in any order, so a fine term may get between two that cancel exactly
            term = self._parts[result] = parts
        pairs = {id(pair[0]): pair for pair in _paired([result, written(op, named)], precise)}
        hanging = dict(zip(map(id, tensors_in([result, written(op, named)])), reached, strict=False))
        for tensor, values in pairs.values():
            if tensor._is_zerotensor() or 0 in tensor.stride():
                continue
            if _is_inexact(tensor):
                values = self._rounded(values, tensor, exact, term, signed=name not in MOVING)
            self._open.note(tensor, either := _either(open_elements, hanging.get(id(tensor))))
            if (noisy := either if overflowing else open_elements) is not None:
                noise = torch.randint(-100, 100, tensor.shape, generator=self._random)
                noise = noise.log() if _is_inexact(tensor) else noise.clamp(min=0)  # half NaNs, or half zeros
                values = torch.where(noisy, noise.to(tensor.dtype), values.to(tensor.dtype))
            tensor.data.copy_(values)  # through `data`, so that autograd sees no write
        return result

    def open_in(self, tensor: Tensor) -> Tensor:
        """The elements that hang on what torch leaves open."""
        return self._open.among({"": tensor}).get(id(tensor), torch.tensor(False))

    def _sizes(self, terms: list[Tensor]) -> float | Tensor:
        return sum(self._parts.get(each, each.detach().abs().double().nan_to_num(0, 0)) for each in terms)

    def _widened(self, arg: Any, error: float) -> Any:
        if isinstance(arg, torch.dtype) and arg.is_floating_point:
            return torch.float64
        if not isinstance(arg, Tensor):
            return arg
        copy = arg.to(_widest(arg), copy=True)
        if not (error and _is_inexact(arg)):
            return copy
        if self._moves_extremes and not arg.is_complex():
            copy = _extremes_moved(copy, torch.promote_types(arg.dtype, torch.float32), self._outward)
        return copy * (1 + self._noise(arg, error))

    def _rounded(self, values: Tensor, actual: Tensor, exact: bool, term: float | Tensor, signed: bool) -> Tensor:
        values, info = values.to(_widest(actual)), torch.finfo(actual.dtype)
        moved = values * (1 + self._noise(actual, _own_error(actual)))
        moved += self._noise(actual, cancelled := term * _working_error(actual))
        # Subnormals may be flushed, or kept in a wider type.
        moved += self._noise(actual, info.tiny * (info.eps if actual.itemsize < 4 else 1)) * (values != 0)
        heads = self._noise(actual, 1) > 0
        # What is left of terms that cancel may be exactly 0, which noise never hits and a cast to bool tells apart.
        moved = torch.where(heads & (values.abs() < cancelled), 0, moved)
        values = torch.where(values == actual.to(values.dtype), values, moved) if exact else moved
        if actual.is_complex():
            return values
        # In float64 another kernel may run, such as a convolution that multiplies its padding by an infinity.
        values = torch.where(heads & values.isnan(), actual.to(values.dtype), values)
        # What overflows here may not in a wider type.
        values = torch.where(heads & values.isfinite(), values.clamp(-info.max, info.max), values)
        return torch.where(heads & ((values == 0) | values.isnan()), -values, values) if signed else values

    def _noise(self, like: Tensor, size: float | Tensor) -> Tensor:
        reach = size * self._strength
        return torch.rand(like.shape, dtype=torch.float64, generator=self._random).mul_(2 * reach).sub_(reach)


@contextmanager
def _float64_by_default() -> Iterator[None]:
    """For the result of an op on integers, such as their quotient."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


def _either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first | second


def _extremes_moved(values: Tensor, working: torch.dtype, outward: bool) -> Tensor:
    """Inside an op, a product of operands so large or small may overflow or vanish, or may not."""
    size, low, high = values.abs(), torch.finfo(working).tiny ** 0.5, torch.finfo(working).max ** 0.5
    moved = torch.where(size > high, math.inf, size * (size >= low)) if outward else size.clamp(low, high)
    return torch.where(values.isfinite() & (values != 0), moved.copysign(values), values)


def _paired(actual: object, precise: object) -> Iterator[tuple[Tensor, Tensor]]:
    """A tensor that the precise call did not give stands for itself."""
    if isinstance(actual, list | tuple):
        for pair in zip_longest(actual, precise if isinstance(precise, list | tuple) else ()):
            yield from _paired(*pair)
    elif isinstance(actual, Tensor):
        yield actual, precise if isinstance(precise, Tensor) and precise.shape == actual.shape else actual


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _widest(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else tensor.dtype


def _working_error(arg: object) -> float:
    is_double = isinstance(arg, Tensor) and arg.dtype in (torch.float64, torch.complex128)
    return _ULPS * torch.finfo(torch.float64 if is_double else torch.float32).eps


def _own_error(arg: object) -> float:
    is_narrow = isinstance(arg, Tensor) and arg.is_floating_point() and arg.itemsize < 4
    return torch.finfo(arg.dtype).eps if isinstance(arg, Tensor) and is_narrow else _working_error(arg)


def _is_coarse(named: Named) -> bool:
    for each in tree_leaves(named):
        if isinstance(each, float | Tensor):
            numbers = torch.as_tensor(each, dtype=torch.float64 if isinstance(each, float) else None)
            if numbers.is_complex():
                return False
            numbers = numbers.double().nan_to_num(0, 0, 0)
            if bool(((numbers % _COARSE_STEP != 0) | (numbers.abs() > _COARSE_LIMIT)).any()):
                return False
    return True


def _typical_size(operands: list[Tensor]) -> float:
    """Of the terms that may cancel inside an op, as 1 and erf(x) do in gelu."""
    sizes = (each.to(_widest(each)).abs().nan_to_num(0, 0).clamp(max=_LARGEST_TERM) for each in operands)
    return max((float(size.mean()) for size in sizes if size.numel()), default=1.0)
