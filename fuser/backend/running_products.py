"""The gradient of `cumprod`. torch 2.11 traces it as one more scan for each position along the axis."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._prims_common import get_computation_dtype

from fuser.backend.dispatch import with_kernels
from fuser.backend.values import static

_OP: Any = torch.ops.aten.cumprod_backward.default
_KEY = DispatchKey.CompositeImplicitAutograd


def in_linear_time() -> AbstractContextManager[None]:
    return with_kernels({_OP: {_KEY: _gradient}})


def _gradient(grad: Tensor, x: Tensor, dim: int, result: Tensor) -> Any:
    # At a zero, the selects below would give a wrong second derivative. A lone factor has slope 1 even if infinite.
    if torch.is_grad_enabled() or x.is_complex() or not x.ndim or static(x.shape[dim]) == 1:
        return _OP._op_dk(_KEY, grad, x, dim, result)
    dtype = grad.dtype
    grad, x, result = (each.to(get_computation_dtype(dtype)) for each in (grad, x, result))
    zeros = (x == 0).cumsum(dim, dtype=torch.int32)
    is_before, is_first = zeros == 0, (x == 0) & (zeros == 1)
    # Before the first zero, a factor divides out of each later product. After it, no factor changes any.
    before = torch.where(is_before, grad * result, 0).flip(dim).cumsum(dim).flip(dim) / x
    at_first = torch.where(zeros == 1, grad * torch.where(is_first, 1, x).cumprod(dim), 0).sum(dim, keepdim=True)
    return torch.where(is_before, before, torch.where(is_first, at_first, 0)).to(dtype)
