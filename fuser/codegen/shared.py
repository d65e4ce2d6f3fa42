"""Hands out a kernel's shared memory: first the places where threads exchange results, and after them held rows."""

from fuser.schedule.kinds import parts_needed

ROWS = "rows_at"  # the kernel's name for where the rows start
_ALIGNMENT = 16
# One exchange needs at most this: 16 bytes for each thread of a block.
_EXCHANGE_BYTES = 16 * 1024


class SharedMemory:
    """Offsets are in bytes. Exchanges that each have their own place need no barrier between them."""

    def __init__(self, row_bytes: int) -> None:
        self._exchanges, self._rows = 0, row_bytes
        self._left_for_exchanges = _EXCHANGE_BYTES
        self._scratch: int | None = None

    @property
    def bytes(self) -> int:
        return self._exchanges + self._rows

    @property
    def declarations(self) -> list[str]:
        return [f"constexpr int {ROWS} = {self._exchanges};"] if self._rows else []

    def _take(self, size: int) -> int:
        start = self._exchanges
        self._exchanges += parts_needed(size, _ALIGNMENT) * _ALIGNMENT
        return start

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
