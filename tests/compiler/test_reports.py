"""The five public bug reports, run as their authors wrote them but for the import and the device."""

import pytest

import fuser
from tests.compiler.helpers import run_checked
from tests.reports import NAMES, load


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_eager_at_full_size(reports, name, device):
    fd, inputs = load(name, device)
    assert run_checked(fd, inputs)


def test_indices_as_written_are_reported(reports, device):
    fd, inputs = load("cross-entropy-gather", device, indices_in_range=False)
    inputs[2][0, 0, 0] = 9  # the script's own draw could, rarely, be all in range
    message = r"T(18|21) = gather\(T(16|20), T17\) along axis 1: expected an index from 0 to 3, got [4-9]"
    with pytest.raises(fuser.BadIndexError, match=message):
        fd.execute(inputs)
        fuser.synchronize()
