import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo(monkeypatch):
    """Dynamo remembers functions by their code, which tests share, and runs them eagerly after a few recompilations."""
    torch.compiler.reset()
    torch.manual_seed(0)
    # pytest listens to loggers that do not propagate, and torch prints every graph for a listener of this one.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
