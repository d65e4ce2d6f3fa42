"""Calls under tracers, in forked processes, and with tensors that are no plain memory."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import fuser
from fuser import DataType, FusionDefinition, FusionError
from tests.compiler.helpers import define


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def under_fake_mode(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "before dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit": torch.jit.trace,
    "export": lambda function, x: torch.export.export(Wrapped(function), (x,), strict=False),
    "fake": under_fake_mode,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("takes_a_tensor", [True, False])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_refused_even_after_a_good_call(device, tracer, takes_a_tensor):
    x = torch.ones(3, device=device)
    with FusionDefinition() as fd:
        zero, one = fd.define_scalar(0.0), fd.define_scalar(1.0)
        fd.add_output(-fd.from_pytorch(x) if takes_a_tensor else fd.ops.uniform(zero, one, [3], dtype=DataType.Float))

    def function(x):
        return x + fd.execute([x] * takes_a_tensor, device=device)[0]

    function(x)
    with pytest.raises(FusionError, match="expected a real call"):
        TRACERS[tracer](function, x)


def test_a_mode_that_records_nothing_is_no_tracer():
    x = torch.ones(3)
    with FlopCounterMode(display=False), torch.device("cpu"):
        assert torch.equal(define(lambda ops, x: -x, x).execute([x])[0], -x)


def assert_script_passes(script):
    preamble = "import os, signal, threading, time, torch\nfrom fuser import FusionDefinition, FusionError\n"
    environment = {**os.environ, "PYTHONPATH": str(Path(fuser.__file__).parents[1])}
    command = [sys.executable, "-c", preamble + dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]


def test_tensors_without_strides_are_refused_after_a_good_call():
    """In a process of its own, as torch's check of a repeated call aborts on some."""
    assert_script_passes("""
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(fd.define_tensor([-1, -1])))
        x, rows = torch.ones(2, 3), [torch.ones(3), torch.ones(2)]
        nested = [torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged)]
        for other in (*nested, x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn()):
            fd.execute([x])
            try:
                fd.execute([other])
            except FusionError as error:
                assert "expected a dense tensor" in str(error)
            else:
                raise SystemExit("it was accepted")
    """)


def test_a_child_forked_while_other_threads_compile_and_execute_can_do_both():
    assert_script_passes("""
        torch.set_num_threads(1)

        def adding(number):
            with FusionDefinition() as fd:
                fd.add_output(fd.define_tensor([-1]) + float(number))
            return fd

        def keep(action):
            threading.Thread(target=lambda: [action(turn) for turn in range(10**6)], daemon=True).start()

        fd, x = adding(1), torch.ones(2**16)
        fd.execute([x])
        keep(lambda turn: fd.execute([x]))
        keep(lambda turn: (adding(turn).execute([x[:8]]), time.sleep(0.01)))
        for number in range(-4, 0):
            time.sleep(0.05)
            if (child := os.fork()) == 0:
                signal.alarm(120)
                os._exit(not (fd.execute([x])[0].equal(x + 1) and adding(number).execute([x])[0].equal(x + number)))
            if status := os.waitpid(child, 0)[1]:
                os._exit(status % 255 or 1)
        os._exit(0)
    """)


@pytest.mark.gpu
def test_a_child_of_a_process_that_used_the_gpu_can_use_the_emulator():
    assert_script_passes("""
        torch.set_num_threads(1)
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
        with FusionDefinition() as counting:
            counting.add_output(counting.ops.iota(2))
        x = torch.ones(3, device="cuda")
        fd.execute([x])
        if (child := os.fork()) == 0:
            results = *fd.execute([torch.ones(2)]), *counting.execute([], device="cpu")
            os._exit([each.tolist() for each in results] != [[-1, -1], [0, 1]])
        assert os.waitpid(child, 0)[1] == 0 and fd.execute([x])[0].equal(-x)
    """)
