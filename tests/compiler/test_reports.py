"""The five public bug reports, run as their authors wrote them but for the import and the device."""

import pytest

import fuser
from tests.compiler.helpers import run_checked

NAMES = ["cross-entropy-gather", "fp8-amax-scale", "groupnorm-backward", "llama-rope", "qkv-empty-cat"]


def script(reports, name, device):
    text = (reports / f"{name}.txt").read_text(encoding="utf-8")
    text = text[text.index("import torch\nfrom nvfuser") :]
    text = text[: text.index("\nfd.execute(inputs)")]
    return text.replace("from nvfuser", "from fuser").replace("cuda:0", "cuda:0" if device == "cuda" else "cpu")


def load(text):
    names = {}
    exec(text, names)
    return names["fd"], names["inputs"]


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_eager_at_full_size(reports, name, device):
    fd, inputs = load(script(reports, name, device))
    if name == "cross-entropy-gather":
        inputs[2] %= 4
    assert run_checked(fd, inputs)


def test_indices_as_written_are_reported(reports, device):
    fd, inputs = load(script(reports, "cross-entropy-gather", device))
    inputs[2][0, 0, 0] = 9  # the script's own draw could, rarely, be all in range
    message = r"T(18|21) = gather\(T(16|20), T17\) along axis 1: expected an index from 0 to 3, got [4-9]"
    with pytest.raises(fuser.BadIndexError, match=message):
        fd.execute(inputs)
        fuser.synchronize()
