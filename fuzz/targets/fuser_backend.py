"""The fuser as a backend of torch.compile."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

import fuser
from corpus.case import Case
from corpus.formats import FUSION
from corpus.pytorch.case import Setting, TorchCase
from fuser.backend import Backend
from fuzz.targets.base import EMULATED, Inputs, Prepared
from fuzz.targets.builtin import load_toolchain
from fuzz.targets.compiled import CompiledTarget
from oracles import Numerics

_OPTIONS = {field.name for field in fields(fuser.Options)}
# The options that campaigns vary, each group with its chance.
_VARIED: list[tuple[dict[str, Setting], float]] = [
    ({"atomic_sums": False}, 0.15),
    ({"inline": False}, 0.15),
    ({"tiled": True}, 0.1),
    ({"autotune": True}, 0.01),
]
_RECORDED: tuple[dict[str, Setting], float] = ({"cuda_graphs": True}, 0.1)
_REPEATS = 0.5  # later calls take a shorter path than a graph's first


class FuserBackendTarget(CompiledTarget):
    skips_rounding = False
    stages: Mapping[str, str] = {"Dynamo": "eager", "AOTAutograd": "aot_eager"}  # it has decompositions of its own
    backend: Backend

    def __init__(self, device: str) -> None:
        super().__init__(Backend(), device)
        load_toolchain(device)

    def numerics(self) -> Numerics:
        return replace(super().numerics(), atomic_sums=True)

    def narrow_any(self, language: str, limits: Any) -> Any:
        limits = super().narrow_any(language, limits)
        if language == FUSION:
            return limits
        options = [] if "mode" in limits.config else [*_VARIED, *[_RECORDED] * (self.device == "cuda")]
        return replace(limits, varied=[*limits.varied, *options], repeats=_REPEATS)

    def prepare(self, case: Case | TorchCase, calls: Sequence[Inputs]) -> Prepared:
        self.backend = Backend()  # with nothing counted yet
        prepared = super().prepare(case, calls)

        def run(inputs: Inputs) -> Sequence[torch.Tensor]:
            outputs = prepared.run(inputs)
            fuser.synchronize()
            return outputs

        return replace(prepared, run=run)

    def untimeable(self) -> str | None:
        return EMULATED if self.device == "cpu" else None

    def knows_setting(self, key: str) -> bool:
        return key == "mode" or key in _OPTIONS or key in _RECORDED[0]

    def unknown_setting(self, settings: Mapping[str, Setting]) -> str | None:
        options: dict[str, Any] = {key: value for key, value in settings.items() if key in _OPTIONS}
        if "mode" in settings and (options or "cuda_graphs" in settings):  # torch.compile takes one or the other
            return "a mode beside options; autotune=true does what max-autotune does"
        try:
            fuser.Options(**options)
        except fuser.FusionError as error:
            return f"that value of {error}"
        return super().unknown_setting(settings)

    def compiled_anything(self) -> bool:
        """The backend leaves to torch what it cannot fuse, which may be everything."""
        return self.backend.coverage.regions > 0
