"""Times calls on a GPU."""

import statistics
import time
from functools import cache

import torch

REPEATS = 25
_HOST_CALLS = 100


@cache
def _larger_than_the_cache():
    return torch.zeros(64 << 20, device="cuda")


def device_microseconds(call):
    """The median between CUDA events, with L2 emptied before each call and the launch queue ahead of the device."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    queueing = REPEATS * (time.perf_counter() - start + 1e-4)
    torch.cuda._sleep(int(3e9 * queueing))
    for before, after in events:
        _larger_than_the_cache().sum()
        before.record()
        call()
        after.record()
    torch.cuda.synchronize()
    return statistics.median(before.elapsed_time(after) for before, after in events) * 1000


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
    return device_microseconds(lambda: target.copy_(source))
