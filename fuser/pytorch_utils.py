"""What scripts import from nvFuser's module of this name."""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from fuser.errors import UnsupportedError
from fuser.ir import DataType

__all__ = ["python_scalar_to_nvfuser_dtype", "retry_on_oom_or_skip_test", "torch_dtype_to_nvfuser_dtype"]

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")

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


def retry_on_oom_or_skip_test(func: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """A test that runs out of GPU memory gets one more try, with what can be freed freed, and is then skipped."""

    @wraps(func)
    def retrying(*args: _Params.args, **keywords: _Params.kwargs) -> _Result:
        with suppress(torch.OutOfMemoryError):  # so that no traceback holds the first try's tensors
            return func(*args, **keywords)
        gc.collect()
        torch.cuda.empty_cache()
        try:
            return func(*args, **keywords)
        except torch.OutOfMemoryError as error:
            import pytest  # no dependency of the package

            pytest.skip(f"out of memory twice: {error}")

    return retrying
