"""Times calls on a GPU."""

import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile

from oracles.timing import time_calls

_REPEATS = 25
_HOST_CALLS = 100


def device_microseconds(call, name):
    """The median of the calls that were queued in full before the device began them. It says so if there are none."""
    for _ in range(2):
        call()
    times, waits = time_calls(lambda: call, "cuda", _REPEATS)
    if waits:
        print(f"{name}: no call could be queued ahead, so its time includes some of the host's")
    return statistics.median(times)


def kernel_times(call):
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    return [(event.name[:60], round(event.device_time, 1)) for event in events if event.device_time]


def _queueing_seconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_HOST_CALLS):
        call()
    return (time.perf_counter() - start) / _HOST_CALLS


def host_microseconds(calls):
    """For each, the best of seven runs of calls that do not wait for the device. They take turns, as hosts drift."""
    rounds = [[_queueing_seconds(call) for call in calls] for _ in range(7)]
    return [min(times) * 1e6 for times in zip(*rounds, strict=True)]


def copy_microseconds(moved):
    """A copy reads and writes each byte, so one of half that many moves as much."""
    source = torch.randint(256, (moved // 2,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return device_microseconds(lambda: target.copy_(source), "a copy")
