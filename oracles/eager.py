"""Ops in torch, where its own would trap, refuse a dtype or mean something else."""

from collections.abc import Callable
from math import inf, pi, sqrt

import torch
from torch import Tensor

from oracles.promotion import FLOAT8, NARROW, is_whole

Function = Callable[..., Tensor]


def cast(arg: Tensor, dtype: torch.dtype) -> Tensor:
    if arg.dtype is dtype:
        return arg
    if arg.is_complex() and not dtype.is_complex:
        return arg != 0 if dtype is torch.bool else cast(arg.real, dtype)
    if dtype is torch.float8_e4m3fn:  # torch's releases differ on what overflows to
        return arg.float().clamp(-448, 448).to(dtype)
    return (arg.float() if dtype in NARROW or arg.dtype in FLOAT8 else arg).to(dtype)


def plain(arg: Tensor) -> Tensor:
    """The same numbers in a real dtype that torch computes on: a complex one as a last axis of two."""
    if arg.is_complex():
        return torch.view_as_real(arg.resolve_conj())
    return arg.float() if arg.dtype in FLOAT8 else arg


def imag(arg: Tensor) -> Tensor:
    return arg.imag if arg.is_complex() else torch.zeros_like(arg)


def _safe_divisor(divisor: Tensor) -> Tensor:
    """The processor traps on x / 0 and on lowest / -1."""
    return divisor.masked_fill((divisor == 0) | (divisor == -1), 1)


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    if not is_whole(lhs.dtype):
        return lhs / rhs
    return torch.where(rhs == -1, -lhs, torch.div(lhs, _safe_divisor(rhs), rounding_mode="trunc"))


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    if not lhs.is_floating_point():
        return torch.fmod(lhs, _safe_divisor(rhs))
    if lhs.dtype is torch.float32:
        return torch.fmod(lhs.double(), rhs.double()).float()
    # torch's vectorized CPU kernel gives NaN once the quotient overflows. Multiples of rhs cut it down, exactly.
    coarse = rhs * 2.0**700
    return torch.fmod(torch.fmod(torch.fmod(lhs, coarse * 2.0**700), coarse), rhs)


def remainder(lhs: Tensor, rhs: Tensor) -> Tensor:
    rest = fmod(lhs, rhs)
    return torch.where((rest != 0) & ((rest < 0) != (rhs < 0)), rest + rhs, rest)


def _hyperbolic(function: Function, arg: Tensor) -> Tensor:
    """torch's vectorized CPU kernels overflow where exp does, at half the largest result."""
    half = (arg.abs() / 2).exp()
    return torch.where(arg.abs() > 80, half / 2 * half, function(arg))


def cosh(arg: Tensor) -> Tensor:
    return _hyperbolic(torch.cosh, arg)


def sinh(arg: Tensor) -> Tensor:
    return _hyperbolic(torch.sinh, arg).copysign(arg)


def log1p(arg: Tensor) -> Tensor:
    """torch's vectorized CPU kernel overflows near the largest number, and loses the smallest."""
    return torch.where(arg > 1e30, arg.log(), torch.where(arg.abs() < 1e-30, arg, arg.log1p()))


def sigmoid(arg: Tensor) -> Tensor:
    """torch's is 0 once exp(-arg) overflows, though there are subnormals still to come."""
    return torch.where(arg < -80, arg.exp(), arg.sigmoid())


def erfcinv(arg: Tensor) -> Tensor:
    """torch has none. Halving a subnormal loses bits, so there Newton's method on log(erfc) takes over."""
    wide = arg.double()
    result: Tensor = -torch.special.ndtri(torch.where(wide < 0, wide, wide / 2)) / sqrt(2)
    if (tiny := (wide > 0) & (wide < 1e-300)).any():
        root = torch.full_like(wide, 27)
        for _ in range(5):
            scaled = torch.special.erfcx(root)
            root = root + (scaled.log() - root * root - wide.log()) * scaled * (sqrt(pi) / 2)
        result = torch.where(tiny, root, result)
    return (result + 0.0).to(arg.dtype)


def erfinv(arg: Tensor) -> Tensor:
    """torch's CPU kernel loses digits toward -1 and 1."""
    return torch.where(arg.abs() > 0.5, erfcinv(1 - arg.abs()).copysign(arg), arg.erfinv())


def sign(arg: Tensor) -> Tensor:
    return (arg > 0).to(arg.dtype) - (arg < 0).to(arg.dtype)


def frac(arg: Tensor) -> Tensor:
    return arg - arg.trunc()


def with_plain_nans(arg: Tensor) -> Tensor:
    """On a GPU torch sorts by bits, and so puts a NaN first if its sign is set."""
    return arg.masked_fill(arg.isnan(), torch.nan) if arg.is_floating_point() else arg


def gcd(lhs: Tensor, rhs: Tensor) -> Tensor:
    return torch.gcd(lhs, rhs).abs()  # torch's can come out negative when an operand is the lowest integer


def logical_right_shift(arg: Tensor, count: Tensor) -> Tensor:
    first_step = (arg >> 1) & torch.iinfo(arg.dtype).max
    return torch.where(count == 0, arg, first_step >> (count - 1))


def addcmul(arg: Tensor, lhs: Tensor, rhs: Tensor, scale: Tensor) -> Tensor:
    return arg + scale * lhs * rhs


def clamp(arg: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(arg, low), high)


def threshold(arg: Tensor, limit: Tensor, value: Tensor) -> Tensor:
    return torch.where(arg <= limit, value, arg)


def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest value and the highest."""
    if dtype is torch.bool:
        return False, True
    return (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if is_whole(dtype) else (-inf, inf)


def identity(op: str, dtype: torch.dtype) -> float:
    """What `reduce` gives over no elements."""
    lowest, highest = limits(dtype)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[op]


def scan(op: str, arg: Tensor, dim: int) -> Tensor:
    if op in ("sum", "prod"):
        return (torch.cumsum if op == "sum" else torch.cumprod)(arg, dim, dtype=arg.dtype)
    return arg.cummax(dim).values if op == "max" else arg.cummin(dim).values


def reduce(op: str, arg: Tensor, dims: tuple[int, ...]) -> Tensor:
    """sum, prod, max or min in `arg`'s own dtype, keeping `dims`."""
    if op == "prod":
        for dim in dims:
            arg = arg.prod(dim, keepdim=True, dtype=arg.dtype)
        return arg
    if op == "sum":
        return arg.sum(dims, keepdim=True, dtype=arg.dtype)
    return arg.amax(dims, keepdim=True) if op == "max" else arg.amin(dims, keepdim=True)
