"""What is returned of a written input, or of the value written to it, is that input's memory."""

import pytest
import torch

import oracles
from fuser import DataType, FusionDefinition
from oracles.reference import evaluate
from tests.compiler.helpers import run_checked, whole_numbers

# Each as the fuser spells it, and as torch does.
VIEWS = {
    "itself": (lambda ops, t: t, lambda t: t),
    "idle cast": (lambda ops, t: ops.cast(t, DataType.Float), lambda t: t),
    "permute": (lambda ops, t: ops.permute(t, [1, 0]), torch.t),
    "reshape": (lambda ops, t: ops.reshape(t, [2, 2, 6]), lambda t: t.view(2, 2, 6)),
    "slice": (lambda ops, t: ops.slice(t, [1, 1], [4, 6], [1, 2]), lambda t: t[1:, 1::2]),
    "select": (lambda ops, t: ops.select(t, 2, 1), lambda t: t[:, 2]),
    "expand": (lambda ops, t: ops.broadcast_in_dim(t, [3, 4, 6], [1, 2]), lambda t: t.expand(3, 4, 6)),
    "chain": (lambda ops, t: ops.squeeze(ops.slice(ops.permute(t, [1, 0]), [5, 1], [6, 3]), [0]), lambda t: t[1:3, 5]),
}


def updating(x, returned):
    """Adds 1 to `x` in place, and returns `returned(ops, input, written value)`."""
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x)
        fd.add_output(written := fd.ops.add(given, 1.0), alias_input=given)
        fd.add_output(returned(fd.ops, given, written))
    return fd


def test_a_second_write_through_what_was_returned_reaches_the_input(device):
    counter = torch.zeros(3, device=device)
    fd = updating(counter, lambda ops, given, written: written)
    (returned,) = fd.execute([counter])
    fd.execute([returned])
    assert counter.tolist() == [2, 2, 2] and returned.data_ptr() == counter.data_ptr()


@pytest.mark.parametrize("of_the_input", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_shows_the_inputs_memory(device, name, of_the_input):
    ours, torchs = VIEWS[name]
    x = whole_numbers(7, 5, device=device)[1:, 1:].t()
    fd, after = updating(x, lambda ops, given, written: ours(ops, given if of_the_input else written)), x + 1
    (output,) = run_checked(fd, [x])
    assert torch.equal(x, after) and torch.equal(output, torchs(after))
    assert torch.equal(output, torchs(x.mul_(3)))


def test_what_torch_would_copy_is_a_copy_from_before_the_write(device):
    x = whole_numbers(4, 6, device=device)
    copies = [
        lambda ops, t: ops.set(t),
        lambda ops, t: ops.permute(ops.set(t), [0, 1]),
        lambda ops, t: ops.reshape(ops.reshape(ops.permute(t, [1, 0]), [24]), [6, 4]),
    ]
    for copy in copies:
        for which in (0, 1):
            before = x.clone()
            (output,) = run_checked(updating(x, lambda ops, *both: copy(ops, both[which])), [x])  # noqa: B023
            x.mul_(2)
            assert torch.equal(output if output.shape == x.shape else output.t(), before + which)


def test_a_value_that_the_write_casts_keeps_its_own_dtype(device):
    x = torch.full((3,), 2048, dtype=torch.half, device=device)
    (output,) = run_checked(updating(x, lambda ops, given, written: written), [x])
    assert output.tolist() == [2049] * 3 and x.tolist() == [2048] * 3


def test_a_copied_value_as_thunder_writes_it(device):
    x, y = torch.zeros(3, device=device), torch.ones(3, device=device)
    with FusionDefinition() as fd:
        target, source = fd.from_pytorch(x), fd.from_pytorch(y)
        fd.add_output(copied := fd.ops.set(source), alias_input=target)
        fd.add_output(copied)
        fd.add_output(source)
    copy, same = run_checked(fd, [x, y])
    assert copy.data_ptr() == x.data_ptr() != same.data_ptr()


def test_the_oracle_rejects_a_copy_with_the_right_values():
    x = whole_numbers(4, 6)
    fd = updating(x, lambda ops, given, written: ops.set(ops.permute(written, [1, 0])))
    assert oracles.expect(fd, [x]).judge([each.clone() for each in evaluate(fd.program, [x])], [x]).ok
    fd = updating(x, lambda ops, given, written: ops.permute(written, [1, 0]))
    expectation, outputs = oracles.expect(fd, [x]), evaluate(fd.program, [x])
    assert expectation.judge(outputs, [x]).ok
    assert expectation.judge([outputs[0].clone()], [x]).symptom == "sharing"
