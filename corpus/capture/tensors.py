"""A graph's real inputs: as copies to run it on, and as recipes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corpus.case import ScalarRecipe
from corpus.pytorch.case import Listed, Recipe, ViewOf
from fuser import FusionError
from fuser.ir import DTYPES
from fuser.ir.dtypes import FROM_TORCH
from oracles.sampled.calls import span


def copies(inputs: Sequence[Any]) -> list[Any]:
    """With the same layouts, the same memory in common, and the same place in autograd: a leaf, or not."""
    storages: dict[int, torch.UntypedStorage] = {}
    made: dict[int, Tensor] = {}
    for each in inputs:
        if not isinstance(each, Tensor) or id(each) in made:
            continue
        if not _is_plain(each):
            made[id(each)] = each.clone()
            continue
        if _storage_key(each) not in storages:
            storages[_storage_key(each)] = each.untyped_storage().clone()  # type: ignore[no-untyped-call]
        copy = each.new_empty(each.shape if each.grad_fn else 0, requires_grad=each.requires_grad)
        with torch.enable_grad():
            made[id(each)] = copy.clone() if each.grad_fn else copy
        made[id(each)].data = each.new_empty(0).set_(
            storages[_storage_key(each)], each.storage_offset(), each.shape, each.stride()
        )
    return [made.get(id(each), each) for each in inputs]


def check_inputs(inputs: Sequence[Any]) -> None:
    for each in inputs:
        if not isinstance(each, Tensor | int | float):
            raise FusionError(f"an entry cannot hold an input of the class {type(each).__name__}")
        if isinstance(each, Tensor) and not (_is_plain(each) and FROM_TORCH.get(each.dtype) in DTYPES):
            kind = f"{type(each).__name__}, {each.dtype}, {each.layout}{', conjugated' * each.is_conj()}"
            raise FusionError(f"an entry cannot hold an input of this kind: {kind}, on {each.device}")


def recipes_for(inputs: Sequence[Any], notes: list[str]) -> tuple[list[Recipe], list[int]]:
    """A call, and each input's position in it. Inputs with memory in common are views of one more, which holds it."""
    groups: dict[object, list[int]] = {}
    for at, each in enumerate(inputs):
        groups.setdefault(_storage_key(each) if torch.is_tensor(each) and each.numel() else (at,), []).append(at)
    call: list[Recipe] = []
    positions = [0] * len(inputs)
    for members in groups.values():
        group, base, start = [inputs[at] for at in members], None, 0
        if len(group) > 1 and any(each.requires_grad or each.dtype != group[0].dtype for each in group):
            notes.append("inputs that share memory, and require gradients or differ in dtype, each get their own")
        elif len(group) > 1:
            start = min(each.storage_offset() for each in group)
            stop = max(each.storage_offset() + span(each) for each in group)
            base = len(call)
            call.append(recipe_of(group[0].as_strided([stop - start], [1], start)))
        for at, each in zip(members, group, strict=True):
            positions[at] = len(call)
            if base is None:
                call.append(recipe_of(each))
            else:
                offset = each.storage_offset() - start
                call.append(ViewOf(position=base, shape=tuple(each.shape), strides=each.stride(), offset=offset))
    return call, positions


def recipe_of(given: Any) -> Listed | ScalarRecipe:
    if not isinstance(given, Tensor):
        return ScalarRecipe(given)
    stretch = given.detach().as_strided([span(given)], [1]).cpu()
    data = stretch.view(torch.uint8).numpy().tobytes()
    return Listed(dtype=FROM_TORCH[given.dtype], shape=tuple(given.shape), strides=given.stride(), data=data)


def _is_plain(tensor: Tensor) -> bool:
    odd = tensor.is_conj() or tensor.is_neg() or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not odd


def _storage_key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
