"""A fusion compiler: nvFuser's FusionDefinition scripts in, CUDA kernels out."""

from fuser import _startup  # noqa: F401

# isort: split
from torch.torch_version import TorchVersion

from fuser import pytorch_utils
from fuser._version import __version__
from fuser.compat import install_as_nvfuser
from fuser.errors import ArgumentTypeError, BadIndexError, FusionError, InternalError, ToolchainError, UnsupportedError
from fuser.frontend.absent import ABSENT_NAMES, Absent
from fuser.frontend.caches import LRUCache, LruFusionCache
from fuser.frontend.definition import Fusion, FusionDefinition, FusionManager
from fuser.frontend.handles import Scalar, Tensor, Vector
from fuser.ir import DataType
from fuser.ir.layout import compute_contiguity, compute_tensor_descriptor
from fuser.options import DeviceProfile, Options
from fuser.runtime.devices import synchronize

__all__ = [
    "ArgumentTypeError",
    "BadIndexError",
    "DataType",
    "DeviceProfile",
    "Fusion",
    "FusionDefinition",
    "FusionError",
    "FusionManager",
    "InternalError",
    "LRUCache",
    "LruFusionCache",
    "Options",
    "Scalar",
    "Tensor",
    "TensorView",
    "ToolchainError",
    "UnsupportedError",
    "Vector",
    "__version__",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "install_as_nvfuser",
    "pytorch_utils",
    "synchronize",
    "version",
]

TensorView = Tensor  # the direct dialect's name


def version() -> str:
    """The release of nvFuser whose API this is, for scripts that ask; it compares as a version. See `__version__`."""
    return TorchVersion("0.2.36")


def __getattr__(name: str) -> Absent:
    if name not in ABSENT_NAMES:
        raise AttributeError(f"module 'fuser' has no attribute {name!r}")
    return Absent(name, ABSENT_NAMES[name])
