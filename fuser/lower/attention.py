"""Attention, as one call of torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from fuser.ir.dtypes import widen
from fuser.lower import build
from fuser.lower.graph import Prim
from fuser.lower.library import torch_call

aten: Any = torch.ops.aten
_HEAD_MULTIPLE = 8  # fused kernels take other sizes only through torch's public function, which pads them


@dataclass(frozen=True)
class Attention:
    dropout: float
    causal: bool
    scale: float
    normalizes: bool  # whether each query's log-sum-exp is wanted

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Sequence[Tensor]:
        # Fusing saves only the trips of the scores, and for 16 bits a widening. Without those, matmuls are faster.
        if query.dim() == 4 and (min(query.shape[-2], key.shape[-2]) > query.shape[-1] or query.itemsize < 4):
            query, key, value = map(_aligned, (query, key, value))
            if results := self._fused(query, key, value, None if bias is None else _aligned(bias)):
                return results
        return self._plain(query, key, value, bias)

    def _fused(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Sequence[Tensor] | None:
        factors, settings = (query, key, value), (self.dropout, self.causal)
        kernel = SDPBackend(torch._fused_sdp_choice(*factors, bias, *settings, scale=self.scale))
        if kernel == SDPBackend.MATH:
            return None
        if not self.normalizes:
            return [functional.scaled_dot_product_attention(*factors, bias, *settings, scale=self.scale)]
        # The CPU's kernel has a rough exponential, which shows in the log-sum-exp.
        if bias is not None or not query.is_cuda or any(each.shape[-1] % _HEAD_MULTIPLE for each in factors):
            return None
        if kernel == SDPBackend.FLASH_ATTENTION:
            made = aten._scaled_dot_product_flash_attention(*factors, *settings, scale=self.scale)
        elif kernel == SDPBackend.CUDNN_ATTENTION:
            made = aten._scaled_dot_product_cudnn_attention(*factors, None, True, *settings, scale=self.scale)
        else:
            made = aten._scaled_dot_product_efficient_attention(*factors, None, True, *settings, scale=self.scale)
        return made[0], made[1].flatten(2)[..., : query.shape[-2]]  # some kernels add an axis, or pad the last

    def _plain(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = (query.to(wide) @ key.to(wide).mT).mul_(self.scale)
        if self.causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1), -inf)
        # A query with no key left gets zeros, as from the fused kernels.
        weights = scores.softmax(-1) if bias is None else aten._safe_softmax(scores.add_(bias), -1)
        output = (functional.dropout(weights, self.dropout) @ value.to(wide)).to(query.dtype)
        return (output, scores.logsumexp(-1)) if self.normalizes else (output,)


def attend(
    query: Prim,
    key: Prim,
    value: Prim,
    bias: Prim | None,
    mask: Prim | None,
    attention: Attention,
    after: tuple[Prim, ...],
) -> tuple[Prim, ...]:
    """The output, and each query's log-sum-exp."""
    scores, dtype = (*query.shape[:-1], key.shape[-2]), query.dtype
    if attention.causal and (bias or mask):  # torch takes one or the other
        lower = build.apply("ge", build.coordinate(scores[-2:], 0), build.coordinate(scores[-2:], 1))
        mask = build.apply("logical_and", mask, lower, shape=scores) if mask else lower
        attention = replace(attention, causal=False)
    if mask:
        bias = build.select(scores, mask, bias or build.fill(0, dtype), build.fill(-inf, dtype))
    operands = (query, key, value, *([build.broadcast(bias, scores)] if bias else []))
    results = [(dtype, (*scores[:-1], value.shape[-1])), (widen(dtype), scores[:-1])]
    return torch_call("attention", attention, operands, results, after)


def _aligned(tensor: Tensor) -> Tensor:
    """Torch's fused attention kernels load 16 bytes at a time, and check too little before they do."""
    steps = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1]))
    usable = tensor.stride(-1) == 1 and not any(step % 16 for step in steps)
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)
