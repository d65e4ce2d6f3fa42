"""Where a launch's arguments lie while the driver, or the emulator, reads them."""

import ctypes
import struct
import threading
from collections.abc import Callable

from fuser.codegen.kernel import Kernel

_WORD = 8
_MOST_ARGUMENTS = 4096  # all that a launch can pass


class Staging(threading.local):
    """Each thread has its own, so none needs a lock. `set_up` runs in each, before its first launch."""

    def __init__(self, set_up: Callable[[], None] = lambda: None) -> None:
        set_up()
        words = (ctypes.c_int64 * _MOST_ARGUMENTS)()
        first = ctypes.addressof(words)
        self._addresses = (ctypes.c_int64 * _MOST_ARGUMENTS)(*range(first, first + ctypes.sizeof(words), _WORD))
        # A word for each argument; and where the list of their addresses is.
        self.place = words, ctypes.addressof(self._addresses)


def word_format(kernel: Kernel) -> struct.Struct:
    return struct.Struct("".join("d" if each.c_type == "double" else "q" for each in kernel.parameters))
