"""The emulator catches what hardware lets pass. Each test runs a kernel with one planted fault."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fuser import InternalError, Options
from fuser.runtime import emulator
from tests.compiler.helpers import define

SWAP = """
store_shared(threadIdx.x, load(T0, threadIdx.x));
{}
store(out0, threadIdx.x, load_shared<float>(63 - threadIdx.x));
"""


def run(statements, **options):
    """Runs hand-written statements in one block of 64 threads, from T0 to out0, each of 64 floats."""
    x, y = torch.arange(64.0), torch.zeros(64)
    (kernel,) = define(lambda ops, x: ops.neg(x), x).explain([x], options=Options(vector=1, block=64)).kernels
    head = kernel.definition[: kernel.definition.index("using Index")]
    kernel = replace(kernel, definition=f"{head}{statements}}}", shared_bytes=256)
    backend = emulator.Emulator()
    words, addresses = backend.staging.place
    words[:2] = x.data_ptr(), y.data_ptr()
    backend.load([kernel], Options(**options))[0](0, addresses, 0)
    return y.tolist()


@pytest.mark.parametrize("reverse", [False, True])
def test_barriers_and_shuffles_work(reverse):
    assert run(SWAP.format("__syncthreads();"), reverse=reverse) == list(range(63, -1, -1))
    shuffled = run("store(out0, threadIdx.x, shuffle_xor(load(T0, threadIdx.x), 5));", reverse=reverse)
    assert shuffled == [thread ^ 5 for thread in range(64)]


def test_threads_can_run_in_either_order():
    statements = "static float turn; store(out0, threadIdx.x, turn); turn = int(turn + 1) % 64;"
    assert run(statements) == list(range(64))
    assert run(statements, reverse=True) == list(range(63, -1, -1))


FAULTS = {
    "out-of-bounds read of T0: offset 64": "store(out0, threadIdx.x, load(T0, threadIdx.x + 1));",
    "out-of-bounds read of T0: offset -1": "store(out0, threadIdx.x, load(T0, -1));",
    "out-of-bounds write of out0: offset 64": "store(out0, threadIdx.x + 1, 0.0f);",
    "misaligned read of T0: offset 2": "store(out0, threadIdx.x, load_vector<4>(T0, 2).lanes[0]);",
    "unwritten elements in out0: 63 of 64": "if (threadIdx.x) store(out0, threadIdx.x, 0.0f);",
    "second write to an element of out0": "store(out0, threadIdx.x / 2, 0.0f);",
    "write to T0, which is only for reading": "store(const_cast<float*>(T0), 0, 0.0f);",
    "a barrier that not all threads reach": "if (threadIdx.x < 32) __syncthreads();",
    "a shuffle that not all threads reach": "if (threadIdx.x % 2) shuffle_xor(1.0f, 2);",
    "read of shared memory that nothing wrote": SWAP.format(""),
    "race on shared memory": SWAP.format("__syncthreads();") + "store_shared(threadIdx.x, 0.0f);",
    "out-of-bounds access to shared memory": "store_shared(threadIdx.x, 0.0);",
    "a wait at a cluster's barrier, with no arrival": "await_cluster();",
    "a second arrival": "start_cluster(); cluster_barrier();",
    "a block that may not have started": "store_in_cluster(0, threadIdx.x, 0.0f, 0);",
    "before its copy ends": "copy_to_shared<2>(0, 0, T0, 0); load_shared<float>(0);",
    "race on out0": "store(out0, threadIdx.x, 0.0f); load(out0, 0);",
    "division of a negative index": "index_div<int>(int(threadIdx.x) - 1, 2);",
    "a value that the compiler proved unused": "unwanted<float>(threadIdx.x == 9);",
    "the host compiler refused a kernel: .*nonsense": "nonsense;",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_the_emulator_recovers(message):
    with pytest.raises(InternalError, match=message):
        run(FAULTS[message])
    assert run(SWAP.format("__syncthreads();")) == list(range(63, -1, -1))


def test_the_portable_fibers_that_other_processors_use():
    code = f"from {__name__} import SWAP, run; print(run(SWAP.format('__syncthreads();'))[:3])"
    environment = {**os.environ, "CXX": f"{os.environ.get('CXX', 'c++')} -DFUSER_PORTABLE_FIBERS"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "[63.0, 62.0, 61.0]", done.stderr
