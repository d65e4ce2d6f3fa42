"""A call that looks like the last one takes a short way, which must notice all that differs."""

import numpy as np
import pytest
import torch

from fuser import DataType, FusionDefinition, FusionError, Options
from fuser.runtime import launcher
from tests.compiler.helpers import define, run_checked, whole_numbers


def test_a_repeated_call_makes_no_plan_key(device, monkeypatch):
    x = whole_numbers(4, 8, device=device)
    fd = define(lambda ops, x: ops.neg(x), x)
    fd.execute([x])
    monkeypatch.setattr(fd._executor, "_key", None)
    assert torch.equal(fd.execute((x + 1,))[0], -x - 1)


def test_each_difference_from_the_last_call_is_noticed(device):
    x = whole_numbers(40, device=device)
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor(shape=[-1], contiguity=[False]) for _ in range(2))
        factor, width = fd.define_scalar(dtype=DataType.Float), fd.define_scalar(dtype=DataType.Int32)
        fd.add_output(fd.ops.pad(fd.ops.add(a, fd.ops.mul(b, factor)), [width, 0]))
    usual = [x[:8], x[8:16], 2.0, 1]
    right = [(0, x[1:9]), (0, x[:16:2]), (0, usual[1]), (2, 0.1), (2, 3), (2, np.float64(4)), (3, 2), (3, np.int64(1))]
    wrong = [(0, x[:8].double()), (0, 1.0), (0, x[:7]), (2, "2"), (2, True), (3, 1.0), (3, True), (3, 2**31), (3, x)]
    wrong.append((0, torch._efficientzerotensor(8, device=device)))  # it has no memory
    for number, (position, other) in enumerate([*right, *wrong]):
        fd.execute(usual)
        changed = [other if at == position else each for at, each in enumerate(usual)]
        if number < len(right):
            run_checked(fd, changed)
        else:
            with pytest.raises(FusionError):
                fd.execute(changed)
    for inputs in (usual[:3], dict(enumerate(usual)), None):
        with pytest.raises(FusionError, match="inputs: expected"):
            fd.execute(inputs)


@pytest.mark.parametrize("room", [0, 512, 2**20])
def test_intermediates_are_right_inside_the_workspace_and_beyond_it(device, room, monkeypatch):
    monkeypatch.setattr(launcher, "_WORKSPACE_BYTES", room)
    x = whole_numbers(24, 40, device=device)
    fd = define(lambda ops, x: (ops.sum(x, [0]), ops.max(x, [0]), ops.min(x, [0])), x)
    outputs = run_checked(fd, [x], options=Options(splits=3))
    assert [each.untyped_storage().nbytes() for each in outputs] == [160] * 3
