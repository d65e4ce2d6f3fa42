from math import inf, nan, pi

import torch

from fuser import FusionDefinition
from oracles.bounds.interval import bits, span

COMPLEXES = (torch.complex64, torch.complex128)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS)
ALL_DTYPES = (*DTYPES, *FLOAT8S, *COMPLEXES)


def define(build, *inputs):
    """The definition whose outputs are what `build(ops, *handles)` returns."""
    with FusionDefinition() as fd:
        results = build(fd.ops, *(fd.from_pytorch(each, static_sizes=True) for each in inputs))
        for result in results if isinstance(results, list | tuple) else [results]:
            fd.add_output(result)
    return fd


def awkward(dtype):
    """The values at which ops turn, jump, overflow or lose their meaning."""
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        parts = [0, -0.0, 0.5, 1, -1, pi / 2, -7, inf, nan]
        return torch.tensor([complex(real, imaginary) for real in parts for imaginary in parts[:5]], dtype=dtype)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        near = [info.min, info.min + 1, info.max, info.max - 1, info.max // 1000 * 2 + 1]
        return torch.tensor([0, 1, -1, 2, -2, 3, -7, 31, 32, 63, 64, *near]).to(dtype)
    info = torch.finfo(dtype)
    sizes = [0, 0.5, 1, 1 + info.eps, 1 - info.eps / 2, 2, 2.5, 3, pi / 2, pi, 10, 27, 88.6, 89.2, 100, 710, 740]
    sizes += [2**31, 2**63, info.tiny, info.tiny * info.eps, info.tiny / 3, info.max, info.max / 1.5, inf]
    return torch.tensor([nan, *sizes, *(-float(size) for size in sizes)], dtype=torch.float64).to(dtype)


def awkward_pairs(dtype):
    special = awkward(dtype)
    return [special[column] for column in torch.cartesian_prod(*[torch.arange(len(special))] * 2).T]


def mixed(dtype, count, generator):
    """Awkward values, small integers, and reals of ordinary and of any size."""
    if dtype.is_complex:
        plain = torch.randn(count, dtype=dtype, generator=generator) * 2
        wild = torch.complex(*(mixed(dtype.to_real(), count, generator) for _ in range(2)))
        return torch.where(torch.rand(count, generator=generator) < 0.5, plain, wild)
    if dtype in FLOAT8S:
        return torch.randint(256, (count,), dtype=torch.uint8, generator=generator).view(dtype)
    special = awkward(dtype)
    pools = [
        special[torch.randint(len(special), (count,), generator=generator)],
        torch.randint(-4, 5, (count,), generator=generator).to(dtype),
        (3 * torch.randn(count, dtype=torch.float64, generator=generator)).to(dtype),
    ]
    if dtype is not torch.bool:
        noise = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
        pools.append(noise.masked_fill(noise.isnan(), nan) if dtype.is_floating_point else noise)
    return torch.stack(pools).gather(0, torch.randint(len(pools), (1, count), generator=generator))[0]


def surround(members, generator):
    """Bounds that hold `members`: some exact, some a few steps wide, some stretched to other values or to NaN."""
    candidates = [members]
    for _ in range(2):
        steps = torch.randint(-2, 3, members.shape, generator=generator).to(bits(members).dtype)
        near = (bits(members) + steps).view(members.dtype)
        far = mixed(members.dtype, members.numel(), generator).view(members.shape)
        choice = torch.rand(members.shape, generator=generator)
        candidates.append(torch.where(choice < 0.5, members, torch.where(choice < 0.75, near, far)))
    return span(candidates)


def outside(values, bounds):
    """Where `values` escape `bounds`, minding the signs of zeros."""
    inside = (values >= bounds.low) & (values <= bounds.high)
    if values.is_floating_point():
        inside &= (values != 0) | torch.where(values.signbit(), bounds.holds(-0.0), bounds.holds(0.0))
        inside |= values.isnan() & bounds.nan_mask()
    return ~inside
