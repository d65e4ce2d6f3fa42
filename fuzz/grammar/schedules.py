"""Forced schedules and tiny devices, which send small tensors down the fuser's paths for large ones."""

from typing import Any

from fuser import DeviceProfile, Options
from fuser.options import BLOCK_SIZES, ROW_THREADS, VECTOR_WIDTHS
from fuzz.grammar.dice import Dice
from fuzz.steering import Steering

_CHOICES: dict[str, tuple[Any, ...]] = {
    "vector": VECTOR_WIDTHS,
    "block": BLOCK_SIZES,
    "steps": (1, 2, 4, 8),
    "reduction": ("inner", "outer"),
    "row_threads": ROW_THREADS,
    "persistent": (False, True),
    "splits": (1, 2, 3, 7),
    "wide_index": (True,),
    "reverse": (True,),
}


def draw_options(dice: Dice, steering: Steering) -> Options:
    forced: dict[str, Any] = {}
    while not forced:
        for name, choices in _CHOICES.items():
            weights = {choice: steering.boost(f"option:{name}={choice}") for choice in choices}
            if dice.chance(0.4 if name == "reverse" else 0.22):
                forced[name] = dice.weighted(weights)
        if dice.chance(0.35):
            forced["profile"] = DeviceProfile(
                multiprocessors=dice.choice((1, 2, 4, 16, 132)),
                max_block=dice.choice(BLOCK_SIZES),
                row_registers=dice.choice((1, 2, 4, 8, 64)),
                block_elements=dice.choice((8, 32, 100, 1024)),
            )
    return Options(**forced)
