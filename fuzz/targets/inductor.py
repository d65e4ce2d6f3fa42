"""Inductor, torch.compile's default backend. The settings here save time, and leave the generated code as it is."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from torch._inductor import codecache, config, cpp_builder, utils

from corpus.case import Case
from corpus.formats import FUSION
from corpus.pytorch.case import Setting, TorchCase
from fuser.ir import DTYPES, DataType, Kind, verify
from fuzz.errors import MissingTargetError
from fuzz.languages.fusion.grammar import Limits
from fuzz.targets.base import Inputs, Prepared, narrowed, too_new_for
from fuzz.targets.compiled import CompiledTarget
from fuzz.targets.folders import shared_folder
from fuzz.targets.inductor_patches import linking_against, make_stand_in, share_headers, silence_warnings

_CASES_BETWEEN_SWEEPS = 200
# By default, Triton divides approximately and its math library flushes subnormals to zero.
# The last is how torch 2.10 spells the first; it lacks the second.
_EXACT_ARITHMETIC = {"eager_numerics.division_rounding", "eager_numerics.disable_ftz", "emulate_divison_rounding"}
# On older GPUs, Inductor declines a graph with the first, and Triton has no type for the second.
_LEAST_CAPABILITY = {DataType.BFloat16: (8, 0), DataType.Float8_e4m3fn: (8, 9)}
_STATED = {
    "Conversions between float8_e5m2 and float8_e4m3fn is not supported": "a cast from one 8-bit float to the other",
    "BF16 is not supported": "BFloat16",
}
# The settings that campaigns vary, each group with its chance. The slowest to compile are the rarest.
_VARIED: dict[str, list[tuple[dict[str, Setting], float]]] = {
    "cpu": [
        ({"threads": 4, "cpp.min_chunk_size": 1}, 0.15),  # OpenMP, even on small tensors
        ({"cpp.simdlen": 1}, 0.04),
        ({"freezing": True}, 0.04),
        ({"memory_planning": True}, 0.03),
        ({"cpp_wrapper": True}, 0.01),
    ],
    "cuda": [
        ({"freezing": True}, 0.04),
        ({"memory_planning": True}, 0.03),
        ({"combo_kernels": True}, 0.04),
        ({"triton.persistent_reductions": False}, 0.05),
        ({"mode": "max-autotune-no-cudagraphs"}, 0.01),
    ],
}
_HOW_TO_INSTALL = {
    "cpu": "it needs a C++ compiler and Python's headers (on Debian, apt install g++ python3-dev; CXX picks another)",
    "cuda": "it needs a C compiler, Python's headers, and the triton package that torch's CUDA build asks for",
}


class InductorTarget(CompiledTarget):
    def __init__(self, device: str) -> None:
        super().__init__("inductor", device)
        warm_up(device, shared_folder())
        self._cache = Path(tempfile.mkdtemp(prefix="inductor-"))  # goes with the worker's temporary folder
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._cache)
        os.environ["TRITON_CACHE_DIR"] = str(self._cache / "triton")
        self._cases = 0
        self._settings = {"mode", *config.get_config_copy()}
        self._stand_in = make_stand_in(Path(tempfile.mkdtemp())) if device == "cpu" else None
        real = {dtype for dtype in DTYPES if dtype.kind is not Kind.COMPLEX}  # it generates no code for the others
        self._dtypes = real - too_new_for(device, _LEAST_CAPABILITY)

    def narrow(self, limits: Limits) -> Limits:
        return narrowed(super().narrow(limits), dtypes=self._dtypes.intersection(limits.dtypes))

    def narrow_any(self, language: str, limits: Any) -> Any:
        limits = super().narrow_any(language, limits)
        if language == FUSION:
            return limits
        varied = [each for each in _VARIED[self.device] if all(map(self.knows_setting, each[0].keys() - {"threads"}))]
        return narrowed(limits, dtypes=self._dtypes.intersection(limits.dtypes), varied=[*limits.varied, *varied])

    def knows_setting(self, key: str) -> bool:
        return key in self._settings

    def unsupported(self, case: Case | TorchCase) -> str | None:
        if isinstance(case, TorchCase):
            return super().unsupported(case)
        lacking = {found.dtype for found in verify(case.program).values()} - self._dtypes
        return min(dtype.name for dtype in lacking) if lacking else super().unsupported(case)

    def stated_limit(self, error: BaseException) -> str | None:
        return next((limit for words, limit in _STATED.items() if words in str(error)), super().stated_limit(error))

    def shortcuts(self) -> AbstractContextManager[object] | None:
        return linking_against(self._stand_in) if self._stand_in else None

    def versions(self) -> dict[str, str]:
        if self.device == "cpu":
            return {"compiler": _compiler_version(), "isa": str(codecache.pick_vec_isa())}  # type: ignore[attr-defined]
        with suppress(metadata.PackageNotFoundError):
            return {"triton": metadata.version("triton")}
        return {}

    def without_approximations(self) -> AbstractContextManager[object] | None:
        offered = dict.fromkeys(_EXACT_ARITHMETIC & config.get_config_copy().keys(), True)
        return config.patch(offered) if self.device == "cuda" and offered else None

    def prepare(self, case: Case | TorchCase, calls: Sequence[Inputs]) -> Prepared:
        self._cases += 1
        if self._cases % _CASES_BETWEEN_SWEEPS == 0:
            utils.clear_caches()
            shutil.rmtree(self._cache, ignore_errors=True)
        return super().prepare(case, calls)


def warm_up(device: str, shared: Path) -> None:
    """Sets Inductor up and compiles one graph, so that no case's time pays for imports, probes or headers."""
    if compiler := os.environ.get("CXX"):  # Inductor read it on import, perhaps in another process
        config.cpp.cxx = (None, compiler)
    config.compile_threads = 1  # a worker has one core
    # A graph hardly ever comes twice, and a replay must not be answered from a cache.
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    config.autotune_local_cache = False
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._dynamo.config.suppress_errors = False
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(shared)
    share_headers(shared)
    silence_warnings()
    try:
        torch.compile(lambda x: (x + 1).sum(0), fullgraph=True, dynamic=True)(torch.ones(3, 5, device=device))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise MissingTargetError(
            f"target 'inductor' cannot compile for {device}: {reason}; {_HOW_TO_INSTALL[device]}"
        ) from None
    finally:
        torch._dynamo.reset()


def _compiler_version() -> str:
    compiler = cpp_builder.get_cpp_compiler()
    return subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
