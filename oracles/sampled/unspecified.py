"""What torch leaves open, beyond rounding: the order of ties, clashing indices, and numbers that do not fit."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from oracles.sampled.guard import Named, base_name, tensors_in

_RANKING = frozenset({"sort", "topk", "kthvalue", "median", "nanmedian", "mode"})
_UNINITIALIZED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_LONGEST_TAIL = 128  # of elements that eager's vector loop leaves to its scalar loop


def another_way(op: OpOverload, named: Named, random: torch.Generator) -> Any:
    """Calls the op. If it ranks without a promise about ties, it gets its operand in another order."""
    if base_name(op) in ("var_mean", "std_mean"):  # eager's running mean makes NaN of an infinity, and a sum does not
        return op(**named)[0], named["self"].mean(named.get("dim") or None, named.get("keepdim", False))
    if _is_elementwise(op, named) and random.initial_seed() % 3 == 2:
        # On operands with gaps eager takes its scalar loop, which may treat a NaN otherwise than its vector loop.
        return op(**{name: _with_gaps(each) for name, each in named.items()})
    if _is_elementwise(op, named) and torch.Tag.pointwise in op.tags and random.initial_seed() % 3 == 1:
        return _in_vector_loop(op, named)
    if base_name(op) not in _RANKING or len(op._schema.returns) != 2 or named.get("stable") or not named["self"].ndim:
        return op(**named)
    dim = named.get("dim", -1)
    order = torch.randperm(named["self"].size(dim), generator=random)
    values, places = op(**named | {"self": named["self"].index_select(dim, order)})
    return values, order[places]


def elements(name: str, named: Named) -> Tensor | None:
    """A mask of the result's elements that may hold anything, if there are such. Asked before the op runs."""
    if name in _UNINITIALIZED:
        return torch.tensor(True)
    if name in ("to_copy", "copy", "convert_element_type") and isinstance(subject := _first(named), Tensor):
        return _misfits(named.get("src", subject), named.get("dtype") or subject.dtype)
    if name.endswith("_norm") and not all(each.isfinite().all() for each in tensors_in(named.get("weight"))):
        return torch.tensor(True)  # some kernels scale the value and the mean apart, which makes NaN of an infinity
    if name in ("prod", "cumprod") and named["self"].is_floating_point():
        # Where the large factors alone overflow, another order meets the small ones too late.
        multiply, sizes = getattr(torch.ops.aten, name), named["self"].abs()
        large, small = (multiply(**named | {"self": part}) for part in (sizes.clamp(min=1), sizes.clamp(max=1)))
        finite = multiply(**named | {"self": sizes.isfinite().to(sizes)})
        return torch.logical_and((large == torch.inf) & (small < 1), finite)
    if name in ("gcd", "lcm"):  # both start from absolute values, and the least integer has none
        first, second = (
            each == torch.iinfo(each.dtype).min if each.is_signed() else each < 0 for each in named.values()
        )
        return torch.logical_or(first, second)
    if named.get("accumulate") or named.get("reduce") or name not in ("index_put", "put", "index_copy", "scatter"):
        return None
    hits = torch.zeros(named["self"].shape, dtype=torch.int64)
    if name == "index_put":
        torch.ops.aten.index_put_(hits, named["indices"], torch.tensor(1), True)
    elif name == "put":
        hits.put_(named["index"], torch.ones_like(named["index"]), accumulate=True)
    elif name == "index_copy":
        hits.index_add_(named["dim"], named["index"], torch.ones_like(named["source"], dtype=torch.int64))
    elif "src" in named:
        hits.scatter_add_(named["dim"], named["index"], torch.ones_like(named["index"], dtype=torch.int64))
    return hits > 1


def overflowing(name: str, named: Named) -> dict[int, Tensor]:
    """By the id of the operand of a norm, a variance or a deviation: the elements that may overflow its squares' sum.

    Their rows then come out as NaN in eager, as 0 from the usual formula, and right in a wider type.
    """
    operand, is_norm = named.get("input", named.get("self")), name.startswith("native_") and "_norm" in name
    if not ((is_norm and named.get("training", True)) or name in ("std", "std_mean", "var", "var_mean")):
        return {}
    if not (isinstance(operand, Tensor) and operand.is_floating_point() and operand.numel()):
        return {}
    limit = (torch.finfo(torch.promote_types(operand.dtype, torch.float32)).max / operand.numel()) ** 0.5
    mask = operand.isfinite() & (operand.double().abs() > limit)
    return {id(operand): mask} if mask.any() else {}


def _in_vector_loop(op: OpOverload, named: Named) -> Any:
    """Which a few elements never reach. For the gradient of logit at -0.0 it gives -inf, and the scalar loop inf."""
    like = tensors_in(list(named.values()))[0]
    if not (count := like.numel()):
        return op(**named)
    places = torch.arange(count + _LONGEST_TAIL) % count
    results = op(**tree_map_only(Tensor, lambda each: each.flatten()[places], named))
    return tree_map_only(Tensor, lambda each: each[:count].view(like.shape), results)


def _is_elementwise(op: OpOverload, named: Named) -> bool:
    shapes = {each.shape for each in named.values() if isinstance(each, Tensor)}
    is_plain = torch.Tag.pointwise in op.tags or base_name(op).endswith("_backward")
    return is_plain and len(shapes) == 1 and not op._schema.is_mutable


def _with_gaps(value: object) -> object:
    return torch.stack([value, value], -1)[..., 0] if isinstance(value, Tensor) else value


def _first(named: Named) -> object:
    return next(iter(named.values()))


def _misfits(source: object, dtype: torch.dtype) -> Tensor | None:
    if not (isinstance(source, Tensor) and source.is_floating_point()):
        return None
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return None
    limits, wide = torch.iinfo(dtype), source.double()
    return ~((wide > float(limits.min - 1)) & (wide < float(limits.max + 1)))
