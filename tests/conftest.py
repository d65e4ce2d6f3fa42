import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch._functorch import config as aot_config

from tests.cards import CARDS, pretend
from tests.reports import folder as reports_folder

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# Tests run one to a core under xdist; torch's own threads would only fight them.
torch.set_num_threads(1)

HAS_GPU = torch.cuda.is_available() and importlib.util.find_spec("cupy") is not None


def pytest_addoption(parser):
    parser.addoption("--card", choices=CARDS, help="has the fuser take the GPU for this older or smaller one")


@pytest.fixture(scope="session", autouse=True)
def card(request):
    """The kernels are planned and written for that card, and reach the real one as PTX."""
    with pytest.MonkeyPatch.context() as patch:
        if name := request.config.getoption("--card"):
            pretend(name, patch)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device and CuPy")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the emulator, and again on the GPU if there is one."""
    return request.param


@pytest.fixture(scope="session")
def reports():
    """The folder of five public bug reports."""
    folder = reports_folder()
    if not folder.is_dir():
        pytest.skip("the five bug reports are absent; FUSEFUZZ_REPORTS names their folder")
    return folder


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Keeps compiled kernels out of the user's own cache. All of xdist's workers share one.

    Traces and plans are not kept, as tests change how they are made.
    """
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSER_CACHE_DIR", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "kernels"))
        patch.setenv("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")
        with aot_config.patch(enable_autograd_cache=False):
            yield
