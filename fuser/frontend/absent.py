"""The parts of nvFuser's API that the fuser leaves out. Each can be named and imported, and raises when used."""

from typing import NoReturn

from fuser.errors import UnsupportedError

_MULTI_DEVICE = "multi-device execution is out of the fuser's scope"
_MANUAL_SCHEDULING = "the fuser has no manual scheduling; fuser.Options forces its own schedules"
OWN_INSIDES = "the fuser has none of nvFuser's IR or profiles; fd.explain and FUSER_DEBUG show its own plan"

# Attributes of the module.
ABSENT_NAMES = {
    **dict.fromkeys(
        ("Communicator", "CommunicatorBackend", "DeviceMesh", "Sharding", "execute_with_dtensors", "multidevice"),
        _MULTI_DEVICE,
    ),
    **dict.fromkeys(
        ("CacheOp", "IdMappingMode", "LoadStoreOpType", "MemoryType", "ParallelType", "SchedulerType", "schedule"),
        _MANUAL_SCHEDULING,
    ),
    **dict.fromkeys(
        ("FusionCache", "disable_automatic_serialization", "enable_automatic_serialization"),
        "the fuser caches kernels by their text, and FUSER_CACHE_DIR and FUSER_CACHE_SIZE steer that",
    ),
}
# Attributes of a FusionDefinition.
ABSENT_MEMBERS = {
    "sched": _MANUAL_SCHEDULING,
    **dict.fromkeys(
        ("debug_output", "fusion_ir", "last_scheduled_fusion_ir", "profile", "scheduled_fusion_ir_for"),
        OWN_INSIDES,
    ),
}
# Methods that a subclass of FusionDefinition defines for nvFuser to call.
ABSENT_HOOKS = {"schedule": _MANUAL_SCHEDULING, "multidevice_schedule": _MULTI_DEVICE}


class Absent:
    def __init__(self, name: str, reason: str) -> None:
        self._message = f"{name}: {reason}"

    def __call__(self, *args: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # copy, pickle and inspect look such names up
            raise AttributeError(name)
        raise UnsupportedError(self._message)
