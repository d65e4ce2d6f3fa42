"""Between torch's dtypes and nvFuser's, under the names that nvFuser's module of this name has."""

import torch

from fuser.errors import UnsupportedError
from fuser.ir import DataType

__all__ = ["python_scalar_to_nvfuser_dtype", "torch_dtype_to_nvfuser_dtype"]

_torch_dtype_to_nvfuser_dtype_map: dict[torch.dtype | type, DataType] = {
    **{found: dtype for dtype in DataType if isinstance(found := getattr(torch, dtype.value, None), torch.dtype)},
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Takes a torch dtype, or one of Python's four number types."""
    if dtype not in _torch_dtype_to_nvfuser_dtype_map:
        raise UnsupportedError(f"dtype: expected a torch dtype or a number type that has a DataType, got {dtype!r}")
    return _torch_dtype_to_nvfuser_dtype_map[dtype]


def python_scalar_to_nvfuser_dtype(a: complex) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(a))
