"""The record through which kernels report a bad index without anyone waiting for them."""

import ctypes

from fuser.errors import BadIndexError


class Fault(ctypes.Structure):
    """The twin of the struct in memory.cuh."""

    _fields_ = (
        ("claimed", ctypes.c_int),
        ("complete", ctypes.c_int),
        ("position", ctypes.c_longlong),
        ("extent", ctypes.c_longlong),
        ("op", ctypes.c_char * 104),
    )

    def take(self, when: str = "") -> BadIndexError:
        """The error for the recorded fault. Clears the record."""
        error = BadIndexError(
            f"{self.op.decode()}: expected an index from 0 to {self.extent - 1}, got {self.position}{when}"
        )
        self.complete = self.claimed = 0
        return error
