"""nvFuser's caches of definitions, through which equal ones share their plans."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from fuser.errors import ArgumentTypeError, FusionError
from fuser.frontend.definition import ExecutorCache, FusionDefinition, FusionHandle
from fuser.frontend.recorder import show
from fuser.runtime.cache import RecentCache
from fuser.runtime.locks import PREPARING


class LRUCache:
    """Keeps the `max_fusions` most recently used fusions: `fd.fec = cache.cache_compile(fd.fusion)`."""

    def __init__(self, max_fusions: int) -> None:
        if type(max_fusions) is not int or max_fusions < 1:
            raise FusionError(f"max_fusions: expected an integer of 1 or more, got {show(max_fusions)}")
        self._capacity = max_fusions
        self._fusions = RecentCache[ExecutorCache](max_fusions)
        self._lookups = self._hits = 0

    def cache_compile(self, fusion: FusionHandle) -> ExecutorCache:
        if not isinstance(fusion, FusionHandle):
            raise ArgumentTypeError(f"cache_compile: expected a definition's `fusion`, got {show(fusion)}")
        key = repr(fusion.definition.program)  # as programs, one with 0.0 would equal one with -0.0
        with PREPARING:
            self._lookups += 1
            self._hits += self._fusions.find(key) is not None
            return self._fusions.get(key, lambda: fusion.definition.fec)

    def num_fusions(self) -> int:
        return len(self._fusions)

    def stats(self) -> str:
        return f"{len(self._fusions)} of {self._capacity} fusions; {self._hits} hits in {self._lookups} lookups"


class LruFusionCache:
    """An LRUCache as a decorator, for a function that returns a definition. That gains `stats` and `num_fusions`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[..., FusionDefinition]) -> Any:
        @wraps(define)
        def cached(*args: Any, **keywords: Any) -> FusionDefinition:
            fd = define(*args, **keywords)
            fd.fec = self.cache.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return cached
