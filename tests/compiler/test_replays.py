"""Launches that keep coming with the same arguments become a CUDA graph."""

from itertools import count
from unittest.mock import Mock

import pytest
import torch

from fuser import DataType, FusionDefinition, Options
from fuser.runtime import replays
from tests.compiler.helpers import whole_numbers


class Calls:
    """Replays over a mock of the CUDA runtime."""

    def __init__(self):
        self.runtime, self.launch = Mock(), Mock()
        self.runtime.graphInstantiate.side_effect = count(1)
        self._replays = replays.Replays(self.runtime, self.launch, lambda: self._arguments)

    def replayed(self, arguments, stream=0, thread=1):
        """The graph that the call launched, if any."""
        self._arguments = arguments
        self.runtime.graphLaunch.reset_mock()
        self.launch.reset_mock()
        self._replays.start(stream, thread, 0)
        plain = [call for call in self.launch.call_args_list if call.args[0] == stream]
        assert len(plain) + self.runtime.graphLaunch.call_count == 1
        return None if plain else self.runtime.graphLaunch.call_args.args[0]


def test_a_graph_serves_only_its_own_arguments_thread_and_stream():
    calls = Calls()
    assert [calls.replayed(each) for each in [b"a", b"b"] * 5] == [None] * 8 + [1, 2]
    assert calls.replayed(b"c") is calls.replayed(b"a", thread=2) is None
    assert {calls.replayed(b"a", stream=7) for _ in range(9)} == {None}


def test_graphs_are_bounded_and_capturing_dies_down():
    calls = Calls()
    for step in range(20_000):
        calls._arguments = step % 100
        calls._replays.start(0, 1, 0)
    made = calls.runtime.graphInstantiate.call_count
    assert 100 < made < 600 and made - calls.runtime.graphExecDestroy.call_count <= 64


def test_a_failed_capture_costs_no_call_and_is_not_repeated():
    calls = Calls()
    calls.runtime.graphInstantiate.side_effect = RuntimeError("out of memory")
    assert {calls.replayed(b"a") for _ in range(12)} == {None}
    assert calls.runtime.graphInstantiate.call_count == calls.runtime.graphDestroy.call_count == 1


@pytest.mark.gpu
def test_a_replay_sees_new_values_and_never_stands_for_other_scalars(monkeypatch):
    made, graph = [], replays._Graph
    monkeypatch.setattr(replays, "_Graph", lambda *arguments: made.append(graph(*arguments)) or made[-1])
    x, options = whole_numbers(600, 40, device="cuda"), Options(splits=3)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.from_pytorch(x), [0]) * fd.define_scalar(dtype=DataType.Double))
    assert len(fd.explain([x, 1.0], options=options).kernels) == 2
    for factor in [2.0, 0.0, -0.0] * 12:
        x += 1
        result = fd.execute([x, factor], options=options)[0].cpu()
        assert torch.equal(result.view(torch.int32), (x.cpu().sum(0) * factor).view(torch.int32))
    assert len(made) >= 3
