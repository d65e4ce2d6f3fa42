"""How a repro builds its inputs and checks its results. Its source is copied into the repro, as `helpers` is.

Of `corpus.recipes` it uses the functions that give the numbers, and those are copied too.
"""

import base64
import math
import zlib
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from corpus.recipes import _hash, _numbers

device = "cpu"  # each repro sets its own


def seeded_tensor(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    kind: str,
    low: float,
    high: float,
    seed: int,
    offset: int = 0,
    special: float = 0.0,
    sparse: bool = False,
    device: str = device,
) -> torch.Tensor:
    """The same bytes on every machine: each element is a hash of the seed and of its place in the storage."""
    size = offset + (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) if all(shape) else 0)
    places = np.arange(0 if sparse else size, dtype=np.uint64)
    if sparse and all(shape):  # only the elements in view are filled
        steps = [np.arange(n if step else 1) * step for n, step in zip(shape, strides, strict=True)]
        places = np.ravel(offset + sum(np.ix_(*steps))).astype(np.uint64)
    values: Any = SimpleNamespace(kind=kind, low=low, high=high, seed=seed)
    paired, dtype = dtype.is_complex, dtype.to_real()
    if paired:  # each part has a place of its own
        places, size = np.add.outer(places * np.uint64(2), np.arange(2, dtype=np.uint64)).ravel(), 2 * size
    storage = torch.from_numpy(_numbers(values, places))
    if not dtype.is_floating_point and dtype is not torch.bool and storage.is_floating_point():
        storage = storage.clamp(torch.iinfo(dtype).min, math.nextafter(torch.iinfo(dtype).max + 1, 0))
    if dtype is torch.float8_e4m3fn:
        storage = storage.clamp(-448, 448)
    storage = (storage.float() if dtype.is_floating_point and dtype.itemsize < 4 else storage).to(dtype)
    if math.isnan(low) and dtype.is_floating_point:  # a cast may give any NaN
        storage.fill_(math.nan)
    if paired and kind == "constant":
        storage[1::2] = 0
    if special:
        draws, awkward = _hash(seed, 2, places), special_values(dtype)
        chosen = (draws >> np.uint64(32)) < np.uint64(int(special * 2**32))
        storage[np.flatnonzero(chosen).tolist()] = awkward[(draws[chosen] % np.uint64(len(awkward))).tolist()]
    if sparse:
        zeros = torch.from_numpy(np.zeros(size * dtype.itemsize, np.uint8)).view(dtype)  # touches no page
        zeros[places.tolist()] = storage
        storage = zeros
    if paired:
        storage = torch.view_as_complex(storage.as_strided((size // 2, 2), (2, 1)))
    return storage.to(device, copy=not sparse).as_strided(shape, strides, offset)


def special_values(dtype: torch.dtype) -> torch.Tensor:
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.tensor([lowest, highest, lowest + 1, -1, 0]).to(dtype)
    info = torch.finfo(dtype)
    magnitudes = [
        info.max if dtype is torch.float8_e4m3fn else math.inf,
        0.0,
        info.tiny * info.eps,
        info.tiny,
        info.max,
    ]
    return torch.tensor([math.nan, *magnitudes, *(-magnitude for magnitude in magnitudes)], dtype=dtype)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """In a real dtype that torch can compare."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def check(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float = 0.0,
    atol: float | None = 0.0,
    skip: Sequence[int] = (),
    undecided: int = 0,
    packed_skip: str = "",
) -> None:
    """Tolerances are as wide as rounding can explain for these inputs."""
    if actual.dtype == expected.dtype:
        actual, expected = plain(actual), plain(expected)
    if atol is None:  # relative to the largest value
        atol = rtol * float(expected.nan_to_num(0, 0, 0).abs().max())
    if packed_skip:  # a bit for each element
        bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(packed_skip)), np.uint8))
        skip = np.flatnonzero(bits).tolist()
    if skip and actual.shape == expected.shape:  # elements on which correct compilers may differ
        mask = torch.zeros(actual.numel(), dtype=torch.bool, device=actual.device)
        mask[list(skip)] = True
        actual, expected = (each.masked_fill(mask.view(each.shape), 0) for each in (actual, expected))
    if undecided and (actual.shape, actual.dtype) == (expected.shape, expected.dtype):  # that many may differ
        close = torch.isclose(actual, expected, rtol, atol, equal_nan=True) if rtol or atol else actual == expected
        if (~close & ~(actual.isnan() & expected.isnan())).sum() <= undecided:
            return
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def check_layout(tensor: torch.Tensor, stride_order: Sequence[int]) -> None:
    axes = [dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1 and tensor.stride(dim) and tensor.numel()]
    strides = [tensor.stride(dim) for dim in sorted(axes, key=lambda dim: stride_order[dim])]
    assert strides == sorted(set(strides)), f"wrong-result: strides {tensor.stride()} for stride order {stride_order}"


def check_sharing(output: torch.Tensor, written: torch.Tensor) -> None:
    addresses = {tensor.untyped_storage().data_ptr() for tensor in (output, written)}
    assert len(addresses) == 1, "wrong-result: sharing, an output is a copy of the input that was written"


def check_samples(
    tensor: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, samples: Mapping[tuple[int, ...], Sequence[float]]
) -> None:
    """`samples` holds, for a few elements, the least and the greatest value that rounding can explain."""
    assert (tensor.shape, tensor.dtype) == (shape, dtype), (
        f"expected {dtype} {shape}, got {tensor.dtype} {tensor.shape}"
    )
    tensor = plain(tensor)
    for index, (low, high) in samples.items():
        assert low <= tensor[index].item() <= high, f"at {index}: expected {low} to {high}, got {tensor[index].item()}"
