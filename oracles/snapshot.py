"""Copies of a call's inputs, to compute from and to tell afterwards whether the target wrote to them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oracles import eager
from oracles.bounds.interval import bits
from oracles.movement import broadcast_shape, check_size, unexpanded

# A storage is copied whole if it is this small, or at most four times its view.
_SMALL_STORAGE_BYTES = 2**24


def _storage(tensor: Tensor) -> Tensor:
    """All the memory behind `tensor`, as elements of its dtype."""
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Bit for bit. A plain copy of bools would turn the stray bytes in a storage's gaps into ones."""
    if tensor.is_complex():
        return tensor.to(device, copy=True)
    return bits(tensor).to(device, copy=True).view(tensor.dtype)


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()


class Snapshot:
    """One tensor as it was. `value` is a copy of it on `device`."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        compact = unexpanded(tensor.detach())
        self._geometry = _geometry(tensor)
        self._storage: Tensor | None = None
        if tensor.numel() and tensor.untyped_storage().nbytes() <= max(_SMALL_STORAGE_BYTES, 4 * compact.nbytes):
            self._storage = _copy(_storage(tensor), device)
            self.value = self._storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        else:
            check_size(compact.shape, device)
            self.value = _copy(compact, device).expand(tensor.shape)

    def change(self, now: Tensor, written: Sequence[Tensor]) -> str | None:
        """Says how `now` differs, bit for bit, leaving aside the memory of the `written` tensors."""
        before = self.value
        if now.shape != before.shape or now.dtype != before.dtype:
            return f"was {before.dtype} {list(before.shape)}, and is {now.dtype} {list(now.shape)}"
        address = now.untyped_storage().data_ptr()
        written = [each for each in written if each.untyped_storage().data_ptr() == address and each.numel()]
        if self._storage is not None and _geometry(now) == self._geometry:
            before, after, place = self._storage, _storage(now), "storage offset"
            if written:
                before = _copy(before, before.device)
                for each in written:
                    usable = before.view(torch.uint8)[: before.nbytes // each.element_size() * each.element_size()]
                    usable.view(each.dtype).as_strided(each.shape, each.stride(), each.storage_offset()).copy_(each)
        elif written:
            return None
        else:
            before, after, place = unexpanded(before), unexpanded(now.detach()), "index"
        if after.device != before.device:
            after = _copy(after, before.device)
        if before.is_complex():
            before, after = eager.plain(before), eager.plain(after)
        if torch.equal(bits(before), bits(after)):
            return None
        before, after = (each.expand(broadcast_shape(before.shape, after.shape)) for each in (before, after))
        changed = (bits(before) != bits(after)).nonzero()
        if len(changed) == 0:
            return None
        first = tuple(changed[0].tolist())
        where = f"{place} {list(first) if place == 'index' else first[0]}"
        count = "1 element" if len(changed) == 1 else f"{len(changed):,} elements"
        return f"{count} changed; first at {where}: was {before[first].item()}, is {after[first].item()}"
