"""The precision that torch is allowed to give up in products of matrices, by the user's settings or the environment."""

import os
from typing import NamedTuple

import torch

_DIGITS = {"tf32": 11, "bf16": 8}


class MatmulSettings(NamedTuple):
    digits: int | None = None  # the significant bits that are kept of a Float factor, if not all
    sums_in_half: bool = False  # whether a product of Halves is also summed in Half

    @staticmethod
    def on(device: torch.device) -> "MatmulSettings":
        if device.type == "cuda":
            cublas = torch.backends.cuda.matmul
            # cuBLAS reads this variable itself, whatever torch asks for.
            forced = {"0": "ieee", "1": "tf32"}.get(os.environ.get("NVIDIA_TF32_OVERRIDE", ""))
            return MatmulSettings(_DIGITS.get(forced or cublas.fp32_precision), cublas.allow_fp16_accumulation)
        return MatmulSettings(_DIGITS.get(torch.backends.mkldnn.matmul.fp32_precision))  # type: ignore[attr-defined]


FULL_PRECISION = MatmulSettings()
