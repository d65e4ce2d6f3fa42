"""What `mode=` and `options=` of torch.compile mean to the fuser."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from torch._functorch._aot_autograd.autograd_cache import should_use_local_autograd_cache

from fuser.options import Options, check_choice
from fuser.runtime.disk_cache import is_caching

_MODES: dict[str | None, dict[str, Any]] = {
    None: {},
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}
_OF_REGIONS = {field.name for field in fields(Options)}


@dataclass(frozen=True)
class Settings:
    options: Options  # for every region
    fused_draws: bool  # dropout and `rand` draw inside regions, and so not eager's very numbers
    cuda_graphs: bool
    starts_warm: bool  # passes and plans are kept on disk


def read_settings(options: Options | None, mode: str | None, given: Mapping[str, Any] | None) -> Settings:
    """`options` are the backend's own. Without them, scatters add in any order, as eager's do."""
    chosen = {**_MODES.get(mode, {}), **(given or {})}
    switches = {name: chosen.pop(name, False) for name in ("fused_draws", "cuda_graphs")}
    for name, value in switches.items():
        check_choice(name, value, (False, True))
    lacking = [f"mode={mode!r}"] * (mode not in _MODES) + [
        f"option {name!r}" for name in chosen if name not in _OF_REGIONS
    ]
    if lacking:
        warnings.warn(f"the fuser ignores torch.compile's {' and '.join(lacking)}", stacklevel=3)
    known = {name: value for name, value in chosen.items() if name in _OF_REGIONS}
    starts_warm = is_caching() and should_use_local_autograd_cache()
    return Settings(replace(options or Options(atomic_sums=True), **known), **switches, starts_warm=starts_warm)
