import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo remembers functions by their code, which tests share, and runs them eagerly after a few recompilations."""
    torch.compiler.reset()
    torch.manual_seed(0)
