"""The five public bug reports. They are other people's text, and so live outside the project."""

import os
from pathlib import Path

NAMES = ["cross-entropy-gather", "fp8-amax-scale", "groupnorm-backward", "llama-rope", "qkv-empty-cat"]


def folder():
    return Path(os.environ.get("FUSEFUZZ_REPORTS", Path(__file__).parents[2] / "shared" / "reports"))


def load(name, device, indices_in_range=True):
    """A report's definition and inputs, as its author wrote them but for the import and the device."""
    text = (folder() / f"{name}.txt").read_text(encoding="utf-8")
    text = text[text.index("import torch\nfrom nvfuser") :]
    text = text[: text.index("\nfd.execute(inputs)")]
    names = {}
    exec(text.replace("from nvfuser", "from fuser").replace("cuda:0", "cuda:0" if device == "cuda" else "cpu"), names)
    if name == "cross-entropy-gather" and indices_in_range:
        names["inputs"][2] %= 4
    return names["fd"], names["inputs"]
