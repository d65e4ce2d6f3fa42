"""Bounded caches that threads may share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Generic, TypeVar

from fuser.codegen.kernel import Kernel
from fuser.runtime.locks import PREPARING

_Item = TypeVar("_Item")
_KERNELS_KEPT = 2048


class RecentCache(Generic[_Item]):
    """Keeps the `capacity` most recently used items."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, _Item] = OrderedDict()

    def __len__(self) -> int:
        return len(self._items)

    def find(self, key: Hashable) -> _Item | None:
        """Takes no lock, so that a hit never waits for another thread's compile."""
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:
            return None

    def get(self, key: Hashable, make: Callable[[], _Item]) -> _Item:
        with PREPARING:
            if (item := self.find(key)) is not None:
                return item
            item = self._items[key] = make()
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)
            return item


class KernelCache(RecentCache[_Item]):
    """Compiled kernels, by their text."""

    def __init__(self, compile_together: Callable[[list[Kernel]], list[_Item]]) -> None:
        super().__init__(_KERNELS_KEPT)
        self._compile_together = compile_together

    def get_all(self, kernels: Sequence[Kernel]) -> list[_Item]:
        """The missing ones share one run of the compiler, whose start costs more than a small kernel does."""
        with PREPARING:
            by_text = {kernel.definition: kernel for kernel in kernels}
            found = {text: self._items[text] for text in by_text if text in self._items}
            if missing := [text for text in by_text if text not in found]:
                compiled = self._compile_together(_named_apart([by_text[text] for text in missing]))
                found.update(zip(missing, compiled, strict=True))
            for text in found:
                self.get(text, partial(found.__getitem__, text))
            return [found[kernel.definition] for kernel in kernels]


def _named_apart(kernels: list[Kernel]) -> list[Kernel]:
    """Kernels of different plans may share a name, which one module does not allow."""
    named: dict[str, Kernel] = {}
    for number, kernel in enumerate(kernels):
        name = f"{kernel.name}_{number}" if kernel.name in named else kernel.name
        named[name] = kernel.renamed(name)
    return list(named.values())
