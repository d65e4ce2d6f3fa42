"""Launches that keep coming with the same arguments become a CUDA graph."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fuser import DataType, FusionDefinition, Options
from fuser.runtime import cuda
from fuser.runtime.graphs import Graphs
from tests.benchmarks.workloads import build
from tests.compiler.helpers import assert_takes, run_checked, whole_numbers


class Calls:
    """Graphs whose graphs are numbers, from 1; a plain launch is 0."""

    def __init__(self, fails=False):
        self.built, self._fails = 0, fails
        self.graphs = Graphs(lambda *_: self._ran.append(0), lambda: self._arguments, self._build)

    def _build(self, addresses):
        self.built += 1
        if self._fails:
            raise RuntimeError("out of memory")
        return SimpleNamespace(launch=partial(lambda number: self._ran.append(number), self.built))

    def run(self, arguments, stream=0, thread=1):
        self._arguments, self._ran = arguments, []
        self.graphs.start(stream, thread, 0)
        (ran,) = self._ran
        return ran


def test_a_graph_serves_only_its_own_arguments_thread_and_stream():
    calls = Calls()
    assert [calls.run(each) for each in [b"a", b"b"] * 5] == [0] * 8 + [1, 2]
    assert calls.run(b"c") == calls.run(b"a", thread=2) == 0
    assert {calls.run(b"a", stream=7) for _ in range(9)} == {0}


def test_graphs_are_bounded_and_building_dies_down():
    calls = Calls()
    for step in range(20_000):
        calls.run(step % 100)
    assert 100 < calls.built < 600 and len(calls.graphs._graphs) <= 64


def test_a_failed_graph_costs_no_call_and_is_not_tried_again():
    calls = Calls(fails=True)
    assert {calls.run(b"a") for _ in range(12)} == {0} and calls.built == 1


@pytest.fixture
def graphs(monkeypatch):
    made, graph = [], cuda.Graph
    monkeypatch.setattr(cuda, "Graph", lambda *arguments: made.append(graph(*arguments)) or made[-1])
    return made


@pytest.mark.gpu
def test_a_graph_sees_new_values_and_never_stands_for_other_scalars(graphs):
    x, options = whole_numbers(600, 40, device="cuda"), Options(splits=3)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.from_pytorch(x), [0]) * fd.define_scalar(dtype=DataType.Double))
    for factor in [2.0, 0.0, -0.0] * 12:
        x += 1
        result = fd.execute([x, factor], options=options)[0].cpu()
        assert torch.equal(result.view(torch.int32), (x.cpu().sum(0) * factor).view(torch.int32))
    assert len(graphs) >= 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape", "feature"),
    [
        ("amax_scale", [4096, 4096], "launch:overlapped"),
        ("layernorm_backward", [1024, 16384], "reduce:across-blocks"),
        ("rmsnorm_backward", [256, 50257], "load:to-shared"),
    ],
)
def test_a_graph_gives_what_plain_launches_do(graphs, name, shape, feature):
    fd, inputs = build(name, "cuda", shape)
    assert_takes(feature, fd, inputs)
    for _ in range(8):
        fd.execute(inputs)
    inputs[0].normal_()
    built, again = len(graphs), [each.cpu() for each in fd.execute(inputs)]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert built and all(map(torch.equal, again, (each.cpu() for each in run_checked(fd, inputs))))
