"""Hands out a kernel's shared memory."""

_ALIGNMENT = 16
# For threads' partial results. One exchange needs at most this: 16 bytes for each thread of a block.
_EXCHANGE_BYTES = 16 * 1024


class SharedMemory:
    """Offsets are in bytes. Exchanges that each have their own place need no barrier between them."""

    def __init__(self, row_bytes: int) -> None:
        self.bytes = 0
        self._left_for_rows = row_bytes
        self._left_for_exchanges = _EXCHANGE_BYTES
        self._scratch: int | None = None

    def _take(self, size: int) -> int:
        start = self.bytes
        self.bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
        return start

    def for_rows(self, size: int) -> int | None:
        if size > self._left_for_rows:
            return None
        self._left_for_rows -= size
        return self._take(size)

    def for_exchange(self, size: int) -> int | None:
        if size > self._left_for_exchanges:
            return None
        self._left_for_exchanges -= size
        return self._take(size)

    def scratch(self) -> int:
        """Room for any one exchange, to be left free again by a barrier."""
        if self._scratch is None:
            self._scratch = self._take(_EXCHANGE_BYTES)
        return self._scratch
