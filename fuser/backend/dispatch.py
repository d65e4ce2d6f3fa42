"""Changes how torch takes ops apart while it traces, which is before a table of decompositions would see them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch._C import DispatchKey


@contextmanager
def with_kernels(changes: Mapping[Any, Mapping[DispatchKey, Callable[..., Any] | None]]) -> Iterator[None]:
    """Gives each op those Python kernels meanwhile. None takes one away."""
    before = {op: dict(op.py_kernels) for op in changes}
    try:
        for op, kernels in changes.items():
            _install(op, {key: kernel for key, kernel in {**before[op], **kernels}.items() if kernel is not None})
        yield
    finally:
        for op, own in before.items():
            _install(op, own)


def _install(op: Any, kernels: Mapping[DispatchKey, Callable[..., Any]]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()
