"""Other cards than the H100, for which the fuser's defaults are made."""

from types import SimpleNamespace

import torch

from fuser.runtime import cuda, nvrtc


def _card(major, minor, multiprocessors, cache_mib, shared_kib):
    return SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=multiprocessors,
        L2_cache_size=cache_mib * 2**20,
        shared_memory_per_block_optin=shared_kib * 1024,
    )


CARDS = {"t4": _card(7, 5, 40, 4, 64), "a100": _card(8, 0, 108, 40, 163), "rtx4090": _card(8, 9, 128, 72, 99)}


def pretend(name, patch):
    card, real = CARDS[name], cuda.Gpu.__init__

    def as_that_card(gpu, index):
        with patch.context() as briefly:
            briefly.setattr(torch.cuda, "get_device_properties", lambda _: card)
            real(gpu, index)

    patch.setattr(cuda.Gpu, "__init__", as_that_card)
    patch.setattr(nvrtc.import_cupy().cuda.nvrtc, "getSupportedArchs", lambda: [10 * card.major + card.minor])
    patch.setattr(cuda, "compile_cubin", lambda source, architecture: nvrtc.compile_cubin(source, architecture + 1))
