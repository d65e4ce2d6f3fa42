"""A made-up target: torch eager behind nvFuser's API, which misbehaves on the ops that FAULTS names.

FAULTS is like "neg:wrong,pad+sum:segfault", where "*" is any program. FAULT_LOG names a file that gets a line
for each call: the worker's process id, its temporary folder and a digest of the program.
"""

import errno
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

import fuser
from oracles.reference import evaluate

DataType = fuser.DataType

_poisoned = False
_calls = 0
_leaked = []


class FusionDefinition(fuser.FusionDefinition):
    def execute(self, inputs, device=None):
        global _calls
        _calls += 1
        print("chatter on stdout")
        if log := os.environ.get("FAULT_LOG"):
            with open(log, "a") as file:
                digest = hashlib.sha256(repr((self.program, inputs)).encode()).hexdigest()
                print(os.getpid(), tempfile.gettempdir(), digest, file=file)
        if _poisoned:
            poison(None)
        outputs = evaluate(self.program, inputs)
        present = {node.op for node in self.program.nodes} | {"*"}
        for planted in filter(None, os.environ.get("FAULTS", "").split(",")):
            ops, fault = planted.split(":")
            if present.issuperset(ops.split("+")):
                outputs = globals()[fault](outputs)
        return outputs


def wrong(outputs):
    return [output.unsqueeze(0) for output in outputs]


def stale(outputs):
    """As a cache with too weak a key would be: right only in a process's first call."""
    return wrong(outputs) if _calls > 1 else outputs


def worn(outputs):
    """Wrong only after more calls than one case makes."""
    return wrong(outputs) if _calls > 3 else outputs


def off_by_one(outputs):
    return [output + 1 for output in outputs]


def nothing(outputs):
    return None


def internal(outputs):
    raise RuntimeError(
        'INTERNAL ASSERT FAILED at "/src/csrc/planted.cpp":12, please report a bug with repro script to NVFuser at '
        f"https://example.invalid. Loop [bold]nest[/bold] of {os.getpid()} axes is tangled"
    )


def segfault(outputs):
    print("last words", file=sys.stderr)
    os.kill(os.getpid(), signal.SIGSEGV)


def segfault_once(outputs):
    marker = Path(os.environ["FAULT_LOG"] + ".crashed")
    if marker.exists():
        return outputs
    marker.touch()
    segfault(outputs)


def abort(outputs):
    os.abort()


def leave(outputs):
    os._exit(0)


def hang(outputs):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


def slow(outputs):
    time.sleep(0.05)
    return outputs


def helper(outputs):
    """Starts a process in a session of its own, as a compile server might."""
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open(os.environ["FAULT_LOG"], "a") as file:
        print(child.pid, tempfile.gettempdir(), "helper", file=file)
    return outputs


def poison(outputs):
    global _poisoned
    _poisoned = True
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def exhaust(outputs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def killed(outputs):
    os.kill(os.getpid(), signal.SIGKILL)


def full_disk(outputs):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "kernel.so")


def strand(outputs):
    """A worker that cannot notice the manager's end, with a child of its own. Only the first caller becomes one."""
    marker = Path(os.environ["FAULT_LOG"] + ".stranded")
    with suppress(FileExistsError):
        marker.touch(exist_ok=False)
        hang(helper(outputs))
    return outputs


def cache(outputs):
    """Leaves a megabyte where Triton would."""
    folder = Path(os.environ["TRITON_CACHE_DIR"])
    folder.mkdir(exist_ok=True)
    (folder / str(_calls)).write_bytes(os.urandom(2**20))
    return outputs


def leak(outputs):
    _leaked.append(b"x" * 2**25)
    return outputs


def impatient(outputs):
    """Makes the worker look at its folder after every case, and give up past 3 MiB there or 128 MiB of growth."""
    from fuzz.workers import worker

    worker._DISK_CHECK_SECONDS, worker._LIFETIME_DISK_BYTES = 0, 3 * 2**20
    worker._LIFETIME_GROWTH_BYTES = 2**27
    return outputs


def crash_eager(outputs):
    """The oracle's next op ends the process, as a few of torch's kernels do on odd arguments."""
    import oracles

    class Op:
        def __call__(self):
            os.kill(os.getpid(), signal.SIGFPE)

    Op.__call__.__code__ = Op.__call__.__code__.replace(co_filename=torch._ops.__file__)
    oracles.Verdict.symptom = property(lambda _: Op()())
    return outputs


def break_oracle(outputs):
    import oracles

    oracles.Verdict.symptom = property(lambda _: 1 / 0)
    return outputs
