"""How a result of torch.compile is held against eager. Repros hold this source, so it uses nothing but torch."""

import torch
from torch._dynamo.utils import same


def widened(inputs: list[object]) -> list[object]:
    """With floating-point tensors in float64. A tensor that is passed twice stays one."""
    wide = {id(each): each.double() for each in inputs if isinstance(each, torch.Tensor) and each.is_floating_point()}
    return [wide.get(id(each), each) for each in inputs]


def observed(outputs: tuple[torch.Tensor, ...], inputs: list[object]) -> list[torch.Tensor]:
    """All that a call leaves behind."""
    return [*outputs, *(each for each in inputs if isinstance(each, torch.Tensor))]


def agrees(actual: torch.Tensor, expected: torch.Tensor, baseline: torch.Tensor) -> bool:
    """At the default tolerances of `same`, which by itself accepts anything once the reference holds a NaN."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (actual.is_floating_point() or actual.is_complex()):
        return bool(((actual == expected) | (actual == baseline)).all())
    if actual.itemsize == 1:  # torch has no arithmetic on 8-bit floats
        actual, expected = actual.bfloat16(), expected.bfloat16()
    rounded = baseline.to(actual.dtype)
    finite = actual.isfinite() & expected.isfinite() & rounded.isfinite()
    near = actual.isclose(expected, 1e-2, equal_nan=True) | actual.isclose(rounded, 1e-2, equal_nan=True)
    return bool((finite | near).all()) and same(expected[finite], actual[finite], fp64_ref=baseline[finite])
