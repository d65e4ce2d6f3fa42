"""A fusion compiler: nvFuser's FusionDefinition scripts in, CUDA kernels out."""

from fuser._version import __version__
from fuser.compat import install_as_nvfuser
from fuser.errors import BadIndexError, FusionError, InternalError, ToolchainError, UnsupportedError
from fuser.frontend.definition import Fusion, FusionDefinition
from fuser.frontend.handles import Scalar, Tensor, Vector
from fuser.ir import DataType
from fuser.ir.layout import compute_tensor_descriptor
from fuser.options import DeviceProfile, Options
from fuser.runtime.devices import synchronize

__all__ = [
    "BadIndexError",
    "DataType",
    "DeviceProfile",
    "Fusion",
    "FusionDefinition",
    "FusionError",
    "InternalError",
    "Options",
    "Scalar",
    "Tensor",
    "ToolchainError",
    "UnsupportedError",
    "Vector",
    "__version__",
    "compute_tensor_descriptor",
    "install_as_nvfuser",
    "synchronize",
]
