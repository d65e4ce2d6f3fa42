"""Where a launch's arguments lie while the driver, or the emulator, reads them."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate

from fuser.codegen.kernel import Kernel

# Takes a stream, the staged arguments' addresses, and 0, as the driver's launch does, which then needs no wrapper.
Start = Callable[[int, int, int], None]

WORD = 8
MOST_ARGUMENTS = 4096  # all that a launch can pass


class Staging(threading.local):
    """Each thread has its own, so none needs a lock. `set_up` runs in each, before its first launch."""

    def __init__(self, set_up: Callable[[], None] = lambda: None) -> None:
        set_up()
        words = (ctypes.c_int64 * MOST_ARGUMENTS)()
        first = ctypes.addressof(words)
        self._addresses = (ctypes.c_int64 * MOST_ARGUMENTS)(*range(first, first + ctypes.sizeof(words), WORD))
        self._bytes = memoryview(words).cast("B")
        # A word for each argument; and where the list of their addresses is.
        self.place = words, ctypes.addressof(self._addresses)

    def staged(self, count: int) -> bytes:
        return self._bytes[: count * WORD].tobytes()


def word_format(*kernels: Kernel) -> struct.Struct:
    parameters = (parameter for kernel in kernels for parameter in kernel.parameters)
    return struct.Struct("".join("d" if each.is_real else "q" for each in parameters))


def word_offsets(kernels: Sequence[Kernel]) -> list[int]:
    """In bytes, where each one's arguments start when they are staged end to end."""
    return list(accumulate((WORD * len(kernel.parameters) for kernel in kernels[:-1]), initial=0))


def in_turn(kernels: Sequence[Kernel], starts: Sequence[Start]) -> Start:
    """Starts kernels whose arguments are staged end to end."""
    steps = list(zip(starts, word_offsets(kernels), strict=True))

    def start_all(stream: int, addresses: int, _extra: int) -> None:
        for start, offset in steps:
            start(stream, addresses + offset, 0)

    return start_all
