"""How much a report may ask for. Each limit is checked before the work that it bounds."""

from typing import Any

MAX_REPORT_BYTES = 16 * 2**20
MAX_LINES = 300_000  # that are not empty
MAX_TOKENS = 2_000_000  # names, numbers and signs in the lines that are Python
MAX_SCRIPTS = 1_000
MAX_OPS = 50_000  # in one fusion; likewise its inputs, and its outputs
MAX_NESTING = 100  # brackets, blocks and calls inside one another
MAX_RANK = 64
MAX_TENSOR_BYTES = 64 * 2**30  # the inputs of one call together; likewise its outputs
MAX_ITEMS = 100_000  # in a list, or turns of a loop
MAX_STEPS = 2_000_000  # expressions evaluated and list items touched, in the whole report


class LimitError(Exception):
    """A script asks for more than a limit allows."""


class Progress:
    """Where the interpreter is, how much it has done, and what it has lost track of."""

    def __init__(self) -> None:
        self.line = 0
        self.steps = 0
        self.lost: dict[int, tuple[object, Any]] = {}  # by id: an object, and the Unknown that stands for it

    def current(self, value: Any) -> Any:
        return self.lost[id(value)][1] if id(value) in self.lost else value

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise LimitError(f"reading the report takes more than the limit of {MAX_STEPS:,} steps")

    def allocate(self, items: int) -> None:
        if items > MAX_ITEMS:
            raise LimitError(f"{items:,} items are more than the limit of {MAX_ITEMS:,} for a list or a loop")
        self.spend(max(items, 0))
