"""A bounded cache."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import RLock
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class RecentCache(Generic[_Item]):
    """Keeps the `capacity` most recently used items. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Hashable, _Item] = OrderedDict()
        self._lock = RLock()

    def get(self, key: Hashable, make: Callable[[], _Item]) -> _Item:
        with self._lock:
            try:
                self._items.move_to_end(key)
                return self._items[key]
            except KeyError:
                pass
            item = self._items[key] = make()
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)
            return item
