"""Forced schedules and tiny devices, which send small tensors down the fuser's paths for large ones."""

from typing import Any

from fuser import DeviceProfile, Options
from fuser.options import BLOCK_SIZES, CLUSTER_SIZES, ROW_THREADS, STEP_COUNTS, VECTOR_WIDTHS
from fuzz.languages.dice import Dice
from fuzz.steering import Steering

# Each field's values, with the features of the fuser's plans that a value leads to, if any.
_CHOICES: dict[str, dict[Any, str | None]] = {
    "vector": {
        width: "store:vector store:dealt-to-vectors load:picked" if width > 1 else "store:scalar"
        for width in VECTOR_WIDTHS
    },
    "block": dict.fromkeys(BLOCK_SIZES),
    "steps": dict.fromkeys(STEP_COUNTS),
    "reduction": {kind: f"schedule:{kind} schedule:{kind}-persistent" for kind in ("inner", "outer")},
    "row_threads": {
        threads: f"reduce:{'in-thread' if threads == 1 else 'in-warp' if threads <= 32 else 'across-warps'}"
        for threads in ROW_THREADS
    },
    "persistent": {False: None, True: "schedule:inner-persistent schedule:outer-persistent"},
    "shared": {False: None, True: "load:to-shared"},
    "fitted": {False: None, True: "reduce:fitted loop:skips-turns"},
    "cluster": dict.fromkeys(CLUSTER_SIZES[1:], "reduce:across-blocks"),
    "tiled": {True: "schedule:tiled reduce:in-tiles"},
    "interleaved": {True: "launch:interleaved"},
    "unaligned": {True: "load:shifted load:near-end store:part-of-vector store:peeled reduce:edges"},
    "splits": dict.fromkeys(
        (1, 2, 3, 7),
        "reduce:down-bands split:max-and-sum split:log-softmax-sum split:variance split:scan split:runs "
        "split:variance-in-runs split:position reduce:keyed",
    ),
    "inline": {False: "scatter:sorted scatter:runs-in-pieces store:compare-and-swap", True: "scatter:selects"},
    "atomic_sums": {True: "store:atomic store:atomic-vector scatter:copies store:merged-in-warp"},
    "rounded_products": {True: None},
    "wide_index": {True: "index:64-bit"},
    "reverse": {True: None},
}


def draw_options(dice: Dice, steering: Steering) -> Options:
    # Tuning and the review need a tiny device, and their choices left open. Tuning compiles a dozen kernels a segment.
    tuned = dice.chance(0.01 * min(steering.boost("schedule:tuned"), 1.5))
    if tuned or dice.chance(0.08 * min(steering.boost("review:regrouped"), 1.5)):
        tiny = DeviceProfile(multiprocessors=dice.choice((1, 2)), block_elements=dice.choice((8, 32, 100)))
        return Options(autotune=tuned, profile=tiny, atomic_sums=dice.chance(0.5), reverse=dice.chance(0.4))
    forced: dict[str, Any] = {}
    while not forced:
        for name, choices in _CHOICES.items():
            weights = {
                choice: max(map(steering.boost, (paths or f"option:{name}={choice}").split()))
                for choice, paths in choices.items()
            }
            if dice.chance(0.4 if name == "reverse" else 0.22 * min(max(1, *weights.values()), 2)):
                forced[name] = dice.weighted(weights)
        if dice.chance(0.35):
            forced["profile"] = DeviceProfile(
                multiprocessors=dice.choice((1, 2, 4, 16, 132)),
                max_block=dice.choice(BLOCK_SIZES),
                row_registers=dice.choice((1, 2, 4, 8, 64)),
                block_elements=dice.choice((8, 32, 100, 1024)),
                cache_bytes=dice.choice((64, DeviceProfile().cache_bytes)),
                max_cluster=dice.choice(CLUSTER_SIZES),
                shared_bytes=dice.choice((256, 4096, DeviceProfile().shared_bytes)),
            )
    return Options(**forced)
