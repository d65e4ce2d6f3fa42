"""Which device a call runs on, and the processor for each."""

import atexit
import os
from collections.abc import Sequence

import torch

from fuser.errors import FusionError
from fuser.ir import Program, TensorInput
from fuser.ir.arguments import input_name
from fuser.runtime.cuda import Gpu
from fuser.runtime.emulator import Emulator
from fuser.runtime.launcher import Processor
from fuser.runtime.locks import PREPARING

Device = torch.device | str | int | None

GPUS: list[Gpu] = []  # those used so far
_EMULATOR = Emulator()
_INHERITED: list[Gpu] = []


def _forget_gpus() -> None:
    """A forked child has neither its parent's CUDA contexts nor its pinned memory, and must not free them."""
    _INHERITED.extend(GPUS)
    GPUS.clear()


os.register_at_fork(after_in_child=_forget_gpus)


def processor_for(device: torch.device) -> Processor:
    if device.type == "cpu":
        return _EMULATOR
    with PREPARING:
        if all(gpu.index != device.index for gpu in GPUS):
            GPUS.append(Gpu(device.index))
        return next(gpu for gpu in GPUS if gpu.index == device.index)


def synchronize() -> None:
    """Waits for every GPU that the fuser has used, and raises BadIndexError if a kernel met a bad index."""
    for gpu in GPUS:
        torch.cuda.synchronize(gpu.index)
        gpu.raise_fault()


@atexit.register
def _report_at_exit() -> None:
    for gpu in GPUS:
        gpu.report_unraised_fault()


def choose_device(program: Program, arguments: Sequence[object], requested: Device) -> torch.device:
    asked = _parse(requested)
    found, witness = None, ""
    for position, (spec, tensor) in enumerate(zip(program.inputs, arguments, strict=True)):
        if not isinstance(spec, TensorInput) or not isinstance(tensor, torch.Tensor):
            continue
        name, device = input_name(position, spec), tensor.device
        if spec.is_cpu:
            expected = None if device.type == "cpu" else "the CPU, as it is declared is_cpu"
        elif device.type not in ("cpu", "cuda"):
            expected = "a CUDA device or the CPU"
        elif found is not None:
            expected = None if device == found else f"device {found}, like {witness}"
        else:
            matches = asked is None or (asked.type == device.type and asked.index in (None, device.index))
            expected = None if matches else f"device {asked}, as device= says"
            found, witness = device, name
        if expected:
            raise FusionError(f"{name}: expected a tensor on {expected}, got one on {device}")
    if found is not None:
        return found
    if asked is None:
        asked = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if asked.type == "cpu":
        return asked
    if (asked.index or 0) >= torch.cuda.device_count():
        raise FusionError(
            f"device: expected one of this machine's {torch.cuda.device_count()} GPUs or cpu, got {asked}"
        )
    return torch.device("cuda", torch.cuda.current_device()) if asked.index is None else asked


def _parse(requested: Device) -> torch.device | None:
    if requested is None:
        return None
    try:
        device = torch.device("cuda", requested) if isinstance(requested, int) else torch.device(requested)
    except (RuntimeError, TypeError, ValueError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise FusionError(f"device: expected cpu, cuda, cuda:N or a GPU's number, got {requested!r}")
    return torch.device("cpu") if device.type == "cpu" else device
