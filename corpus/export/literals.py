"""A small tensor as a person would write it."""

import torch

from fuser.ir.script import number_text

MOST_SPELLED = 64  # elements of a drawn tensor that are written out


def tensor_literal(tensor: torch.Tensor, device: str = "device") -> str:
    """With the same strides and offset."""
    where, shape, offset = f"dtype={tensor.dtype}, device={device}", tuple(tensor.shape), tensor.storage_offset()
    if tensor.stride() == torch.empty(shape, device="meta").stride() and not offset:
        return _filled(tensor, where)
    storage = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    return f"{_filled(storage, where)}.as_strided({shape}, {tensor.stride()}{f', {offset}' * bool(offset)})"


def _filled(tensor: torch.Tensor, where: str) -> str:
    if tensor.is_complex() and not tensor.imag.any() and not tensor.imag.signbit().any():
        tensor = tensor.real
    distinct = set(map(number_text, tensor.flatten().tolist()))
    if len(distinct) <= 1:
        return f"torch.full({tuple(tensor.shape)}, {min(distinct, default='0')}, {where})"
    return f"torch.tensor({_nested(tensor.tolist())}, {where})"


def _nested(numbers: object) -> str:
    return f"[{', '.join(map(_nested, numbers))}]" if isinstance(numbers, list) else number_text(numbers)
