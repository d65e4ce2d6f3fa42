"""How calls are timed, and when one is slow. Repros hold this source, so it uses only torch and Python's library."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Function = Callable[..., Sequence[torch.Tensor]]
Ready = Callable[[], Callable[[], object]]  # makes what a call needs, outside its time, and returns the call

SLOW_RATIO = 1.5
# Below eager's floor, in microseconds, a ratio says more of launches, or on a CPU of Python, than of the code.
EAGER_FLOOR = {"cuda": 20.0, "cpu": 1000.0}
CONFIRMING_CALLS = 15

_TIMING_SECONDS = 0.2  # no further call is made after this much
_EVICTING_FLOATS = 64 << 20  # more than any GPU's cache holds
_SLEEP_CYCLES_A_SECOND = 2e9
_FIRST_LEAD = 0.002  # seconds that the device sleeps while a call is queued
_LONGEST_LEAD = 0.02
_HOST_MICROSECONDS = 1000.0


def time_calls(ready: Ready, device: str, calls: int) -> tuple[list[float], bool]:
    """The microseconds of up to so many calls, and whether they include some of the host's time on a GPU.

    There each call is queued while the device sleeps, and starts with an empty cache. A call that waits for the device
    cannot be queued ahead.
    """
    evicting = torch.zeros(_EVICTING_FLOATS, device=device) if device == "cuda" else None
    clean: list[float] = []
    waited: list[float] = []
    lead = _FIRST_LEAD
    while len(clean + waited) < calls and sum(clean + waited) < _TIMING_SECONDS * 1e6:
        call, start = ready(), time.perf_counter()
        if evicting is None:
            call()
            clean.append((time.perf_counter() - start) * 1e6)
            continue
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        torch.cuda._sleep(int(lead * _SLEEP_CYCLES_A_SECOND))  # type: ignore[no-untyped-call]
        evicting.sum()
        before.record()
        call()
        after.record()
        is_late, queueing = before.query(), time.perf_counter() - start  # type: ignore[no-untyped-call]
        after.synchronize()
        (waited if is_late else clean).append(before.elapsed_time(after) * 1000)
        lead = _LONGEST_LEAD if is_late else min(2 * queueing, _LONGEST_LEAD)
        if len(waited) > 2 and not clean:  # it waits, so a sleep would be wasted
            lead = 0.0
    return clean or waited, not clean


def is_slow(target: float, eager: float, waits: bool) -> bool:
    """If the target's time includes some of the host's, it must be slow even without a generous share for that."""
    return target - _HOST_MICROSECONDS * waits > SLOW_RATIO * eager


def check_speed(target: Ready, eager: Ready, device: str) -> None:
    """Needs the device to itself."""
    for ready in (eager, target):
        ready()()  # compiles
    (usual, _), (own, waits) = (time_calls(ready, device, CONFIRMING_CALLS) for ready in (eager, target))
    eager_time, target_time = statistics.median(usual), statistics.median(own)
    print(told := f"{target_time:,.0f} us against eager's {eager_time:,.0f} us: {target_time / eager_time:.1f} times")
    assert not is_slow(target_time, eager_time, waits), f"slow: {told}"


def with_backward(function: Function) -> Function:
    """It also returns the gradients of the inputs that require them. Only its first call makes those of the outputs."""
    given: list[torch.Tensor] = []

    def both(*inputs):  # type: ignore[no-untyped-def]
        leaves = [each for each in inputs if torch.is_tensor(each) and each.requires_grad]
        outputs = list(function(*inputs))
        roots = [each for each in outputs if each.requires_grad]
        if not (leaves and roots):
            return outputs
        given[:] = given or map(torch.ones_like, roots)
        return [*outputs, *torch.autograd.grad(roots, leaves, given, materialize_grads=True)]

    return both


def with_views_copied(function: Function) -> Function:
    """A fusion may have to write an output that costs eager nothing: an expanded one, or a view of another tensor."""

    def copying(*inputs):  # type: ignore[no-untyped-def]
        taken = {each.untyped_storage().data_ptr() for each in inputs if torch.is_tensor(each)}
        outputs = []
        for output in function(*inputs):
            storage = output.untyped_storage()
            outputs.append(
                output.clone() if storage.data_ptr() in taken or output.nbytes > storage.nbytes() else output
            )
            taken.add(storage.data_ptr())
        return outputs

    return copying


def moved_bytes(inputs: Sequence[Any], outputs: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> int:
    """Of reading every input once, and of writing each `written` one and each output that is new memory."""
    sizes: dict[int, int] = {}
    for each in filter(torch.is_tensor, (*inputs, *outputs)):
        if not each._is_zerotensor():  # a gradient that is known to be 0, as of `sgn`, has no memory
            sizes.setdefault(each.untyped_storage().data_ptr(), min(each.nbytes, each.untyped_storage().nbytes()))
    return sum(sizes.values()) + sum(each.nbytes for each in written)
