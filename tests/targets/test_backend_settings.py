"""The settings that the fuser takes as a backend of torch.compile."""

import pytest

from fuzz.errors import UnavailableError
from fuzz.languages.pytorch.limits import TorchLimits
from fuzz.targets.fuser_backend import FuserBackendTarget


def varied(**config):
    limits = FuserBackendTarget("cpu").narrow_any("torch", TorchLimits(config=config))
    return {key for group, _ in limits.varied for key in group}


def test_options_are_varied_unless_a_mode_is_given():
    assert varied(vector=2) == {"dynamic", "atomic_sums", "inline", "tiled", "autotune"}
    assert varied(mode="max-autotune") == {"dynamic"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"mode": "max-autotune", "inline": False}, "autotune=true"),
        ({"vector": 3}, "vector: expected one of"),
        ({"freezing": True}, "the setting freezing"),
    ],
)
def test_what_would_be_ignored_or_fail_in_every_case_is_refused(config, words):
    with pytest.raises(UnavailableError, match=words):
        varied(**config)
