"""Attention and its gradients, each as one call of torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.nn.attention import SDPBackend

from fuser import tuning
from fuser.ir.dtypes import DataType, widen
from fuser.lower import build
from fuser.lower.graph import Prim
from fuser.lower.library import for_blas, torch_call

aten: Any = torch.ops.aten
_HEAD_MULTIPLE = 8  # fused kernels take other sizes only through torch's public function, which pads them
_ROW_MULTIPLE = 32  # the memory-efficient kernel pads the log-sum-exp to this
_WIDEST_HEAD = 65536  # torch has no kernel for a wider one, but chooses the memory-efficient one all the same
_SPLITMIX = [each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]  # signed


@dataclass(frozen=True)
class Attention:
    dropout: float
    causal: bool
    scale: float
    normalizes: bool = False  # whether each query's log-sum-exp is wanted
    replays: bool = False  # whether the seed and offset of its dropout are wanted

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Sequence[Tensor]:
        if self.replays:
            # Each kernel makes another mask of the same state, so `gradients` must come to the same choice.
            if bias is None and self._suits_flash(query, key, value):
                factors, settings = map(_aligned, (query, key, value)), (self.dropout, self.causal)
                made = aten._scaled_dot_product_flash_attention(*factors, *settings, scale=self.scale)
                return made[0], made[1], *made[6].view(torch.int64).unbind()
        elif _gains_by_fusing(query, key, value) and not _has_tiny_heads(query, key):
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
        scores = self._scores(_wide(query), _wide(key))
        scores = scores if bias is None else scores.add_(bias)
        state = torch.randint(2**62, (2,), device=query.device).unbind() if self.replays else ()
        normalizer = scores.logsumexp(-1) if self.normalizes or state else None
        if bias is None:
            weights = scores.softmax(-1)
        elif normalizer is None:  # a query with no key left gets zeros, as from the fused kernels
            weights = aten._safe_softmax(scores, -1)
        else:  # the same, without a pass to find such queries
            weights = scores.softmax(-1).masked_fill_(normalizer.isneginf()[..., None], 0)
        weights = self._dropped(weights, *state) if state else functional.dropout(weights, self.dropout)
        output = (weights @ _wide(value)).to(query.dtype)
        return (output,) if normalizer is None else (output, normalizer, *state)

    def gradients(self, *operands: Tensor) -> Sequence[Tensor]:
        """Takes the tensors of `sdpfa_bwd`, in its order; the seed and offset only with dropout."""
        incoming, query, key, value, output, normalizer, *state = operands
        tiny = not state and _has_tiny_heads(query, key, backward=True)
        if self._suits_flash(query, key, value) and not tiny:
            pair = torch.stack(state) if state else normalizer.new_empty(2, dtype=torch.int64)
            tensors = (*map(_aligned, operands[:5]), normalizer.contiguous())
            lengths = (None, None, query.shape[-2], key.shape[-2])  # the first two are for nested tensors
            found: Sequence[Tensor] = aten._scaled_dot_product_flash_attention_backward(
                *tensors, *lengths, self.dropout, self.causal, *[pair.view(torch.uint64)] * 2, scale=self.scale
            )
            return found
        fuses = query.is_cuda and not state and not tiny and _gains_by_fusing(query, key, value)
        if fuses and (found := self._efficient_gradients(*map(_aligned, operands[:5]), normalizer)):
            return found
        dtype = query.dtype
        incoming, query, key, value, output = map(_wide, operands[:5])
        weights = self._scores(query, key).sub_(normalizer[..., None]).exp_()
        kept = self._dropped(weights, *state) if state else weights
        of_scores = (incoming @ value.mT).mul_(kept).sub_(weights * (incoming * output).sum(-1, keepdim=True))
        of_scores.mul_(self.scale)
        return [each.to(dtype) for each in (of_scores @ key, of_scores.mT @ query, kept.mT @ incoming)]

    def _efficient_gradients(self, *operands: Tensor) -> Sequence[Tensor]:
        """Empty if torch's memory-efficient kernel does not take these."""
        incoming, query, key, value, output, normalizer = operands
        if not cuda.can_use_efficient_attention(cuda.SDPAParams(query, key, value, None, 0.0, self.causal, False)):
            return ()
        output = output.transpose(1, 2).contiguous().transpose(1, 2)  # the kernel assumes its own forward's layout
        normalizer = functional.pad(normalizer.contiguous(), (0, -query.shape[-2] % _ROW_MULTIPLE), value=inf)
        tensors = (incoming, query, key, value, None, output, normalizer)
        no_state = normalizer.new_empty((), dtype=torch.int64)
        found: Sequence[Tensor] = aten._scaled_dot_product_efficient_attention_backward(
            *tensors, no_state, no_state, 0.0, [True, True, True, False], self.causal, scale=self.scale
        )
        return found[:3]

    def _suits_flash(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """Unlike torch's own test, this ignores layouts and `sdpa_kernel`, which may differ between the passes."""
        if not (query.is_cuda and query.dim() == 4 and query.itemsize == 2 and cuda.is_flash_attention_available()):
            return False
        capability, width = torch.cuda.get_device_capability(query.device), query.shape[-1]
        widest = 256 if capability in ((8, 0), (9, 0), (10, 0), (10, 3)) else 192  # by the card's shared memory
        return (
            capability >= (8, 0)
            and value.shape[-1] == width <= widest
            and width % _HEAD_MULTIPLE == 0
            and max(query.shape[:2]) < 2**16  # each is an axis of its grid
            and (query.shape[-2] == key.shape[-2] or not self.causal)  # its diagonal ends in the other corner
        )

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = (query @ key.mT).mul_(self.scale)
        if self.causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(1), -inf)
        return scores

    def _dropped(self, weights: Tensor, seed: Tensor, offset: Tensor) -> Tensor:
        """The weights after dropout. To seed a generator instead, the host would wait for the device."""
        words = -(-weights.numel() // 4)  # each draws for four weights
        bits = torch.arange(words, device=weights.device).add_(offset).mul_(_SPLITMIX[0]).add_(seed)
        for shift, factor in zip((30, 27), _SPLITMIX[1:], strict=True):
            _fold_down(bits, shift).mul_(factor)
        draws = _fold_down(bits, 31).view(torch.int16)[: weights.numel()].view(weights.shape)
        kept = draws >= int(self.dropout * 2**16) - 2**15
        dropped: Tensor = aten.native_dropout_backward(weights, kept, 1 / (1 - self.dropout))  # in one pass
        return dropped


def attend(
    query: Prim,
    key: Prim,
    value: Prim,
    bias: Prim | None,
    mask: Prim | None,
    attention: Attention,
    after: tuple[Prim, ...],
) -> tuple[Prim, ...]:
    """The output, each query's log-sum-exp, and the seed and offset of the dropout: zeros unless it `replays`."""
    scores, dtype = (*query.shape[:-1], key.shape[-2]), query.dtype
    if attention.causal and (bias or mask):  # torch takes one or the other
        lower = build.apply("ge", build.coordinate(scores[-2:], 0), build.coordinate(scores[-2:], 1))
        mask = build.apply("logical_and", mask, lower, shape=scores) if mask else lower
        attention = replace(attention, causal=False)
    if mask:
        bias = build.select(scores, mask, bias or build.fill(0, dtype), build.fill(-inf, dtype))
    operands = (query, key, value, *([build.broadcast(bias, scores)] if bias else []))
    results = [(dtype, (*scores[:-1], value.shape[-1])), (widen(dtype), scores[:-1])]
    if attention.replays:
        return torch_call("attention", attention, operands, [*results, *[(DataType.Int, ())] * 2], after)
    return *torch_call("attention", attention, operands, results, after), *[build.fill(0, DataType.Int)] * 2


def attention_gradients(operands: Sequence[Prim], attention: Attention) -> tuple[Prim, ...]:
    """Of the query, the key and the value. `operands` are those of `Attention.gradients`."""
    results = [(each.dtype, each.shape) for each in operands[1:4]]
    if not operands[0].count:
        return tuple(build.fill(0, dtype, shape) for dtype, shape in results)
    return torch_call("attention_backward", attention.gradients, operands, results)


def _gains_by_fusing(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Fusing saves only the trips of the scores, and for 16 bits a widening. Without those, matmuls are faster."""
    rows, widest = min(query.shape[-2], key.shape[-2]), max(query.shape[-1], value.shape[-1])
    if query.dim() != 4 or widest > _WIDEST_HEAD:
        return False
    if widest > tuning.WIDE_HEAD:  # its kernel is so slow that only the memory for large scores makes up for it
        return rows > widest
    return rows > query.shape[-1] or query.itemsize < 4


def _has_tiny_heads(query: Tensor, key: Tensor, backward: bool = False) -> bool:
    """Whether it has very many that would each leave most of a fused kernel's tile empty."""
    (*_, queries, width), keys = query.shape, key.shape[-2]
    if query.shape[:-2].numel() < tuning.MANY_HEADS or (queries == 1 < keys and not backward):  # decoding is quick
        return False
    return (queries + keys) * width <= (tuning.TINY_HEAD_BACKWARD if backward else tuning.TINY_HEAD)


def _fold_down(bits: Tensor, shift: int) -> Tensor:
    """In place. torch shifts a sign in, which the mask takes out."""
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1))


def _wide(tensor: Tensor) -> Tensor:
    """Ready to be a factor of a matmul, in at least 32 bits."""
    return for_blas(tensor.to(torch.promote_types(tensor.dtype, torch.float32)))


def _aligned(tensor: Tensor) -> Tensor:
    """Torch's fused attention kernels load 16 bytes at a time, and check too little before they do."""
    steps = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1]))
    usable = tensor.stride(-1) == 1 and not any(step % 16 for step in steps)
    return tensor if usable else tensor.clone(memory_format=torch.contiguous_format)
