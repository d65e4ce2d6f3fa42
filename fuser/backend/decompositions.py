"""The ATen ops that are traced as simpler ones.

Only those whose pieces all fuse are listed: any other is faster as torch's one kernel than as its pieces.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._ops import OpOverload
from torch._prims_common import get_computation_dtype
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fuser.backend.conform import Decomposition, conforming
from fuser.backend.foreach import foreach_decompositions
from fuser.backend.results import Result
from fuser.backend.translate import RULES
from fuser.backend.values import is_plain, outermost_first, static
from fuser.backend.windows import WINDOWS
from fuser.backend.windows.pooling import BEFORE_CEIL_MODE, sliding
from fuser.errors import UnsupportedError

aten: Any = torch.ops.aten

# By name, since the releases of torch differ in which they have.
_FROM_TORCH = """
    celu elu elu_backward gelu gelu_backward glu glu_backward hardshrink hardsigmoid hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward logit logit_backward mish mish_backward
    log_sigmoid_forward log_sigmoid_backward _prelu_kernel _prelu_kernel_backward sigmoid_backward
    softplus softplus_backward softshrink tanh_backward threshold threshold_backward native_dropout_backward
    addcdiv addcmul deg2rad heaviside logaddexp masked_fill nan_to_num rad2deg rsub sgn xlogy
    _softmax _softmax_backward_data _log_softmax _safe_softmax logsumexp
    aminmax nansum count_nonzero std std_mean linalg_cross
    native_layer_norm_backward native_group_norm_backward _fused_rms_norm _fused_rms_norm_backward
    native_batch_norm native_batch_norm_backward _native_batch_norm_legit_no_training
    binary_cross_entropy_backward huber_loss huber_loss_backward mse_loss mse_loss_backward
    smooth_l1_loss
    arange pixel_shuffle pixel_unshuffle select_backward slice_backward stack tril triu
""".split()  # noqa: SIM905
# torch's partitioner would save what these views show. It recomputes through permute and view.
_RESPELLED = ("transpose", "_unsafe_view")
# torch's own versions of these round to 16 bits on the way, where eager's kernels do not. A loss's sum would overflow,
# and a norm's gradients would come from a rounded mean.
_WIDENED = """
    nll_loss_forward nll_loss2d_forward binary_cross_entropy_with_logits
    native_layer_norm _native_batch_norm_legit _native_batch_norm_legit_functional
""".split()  # noqa: SIM905
_MEAN = 1  # torch's number for reduction="mean"
_class_sums: Any = WeakIdKeyDictionary()  # of each traced gradient of nll_loss: its sums along axis 1


@cache
def decompositions(fused_draws: bool = False) -> dict[Any, Decomposition]:
    table: dict[Any, Decomposition] = {
        **_from_torch([*_FROM_TORCH, *_RESPELLED]),
        **{op: partial(_widened, function) for op, function in _from_torch(_WIDENED).items()},
        aten.native_group_norm.default: _group_norm,
        aten.binary_cross_entropy.default: _binary_cross_entropy,
        aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
        aten.hardsigmoid_backward.default: partial(_widened, _hardsigmoid_backward),
        aten.silu_backward.default: partial(_widened, _silu_backward),
        aten.linalg_vector_norm.default: _vector_norm,
        aten.norm.ScalarOpt_dim: _norm,
        aten._weight_norm_interface.default: partial(_widened, _weight_norm),
        aten._weight_norm_interface_backward.default: partial(_widened, _weight_norm_backward),
        aten._log_softmax_backward_data.default: _log_softmax_backward,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten._efficientzerotensor.default: torch.zeros,  # whose own result has no memory for a kernel to read
        # The rest leave each node with one result, and with no operand that it needs only for its shape.
        aten.max.dim: partial(_extremum, torch.amax, torch.argmax),
        aten.min.dim: partial(_extremum, torch.amin, torch.argmin),
        aten.split.Tensor: _split,
        aten.split_with_sizes.default: _split_with_sizes,
        aten.unbind.int: _unbind,
        aten.full_like.default: _full_like,
        aten.zeros_like.default: partial(_full_like, value=0),
        aten.ones_like.default: partial(_full_like, value=1),
        aten.fill.Scalar: _full_like,
        aten.new_full.default: _new_full,
        aten.new_zeros.default: partial(_new_full, value=0),
        aten.new_ones.default: partial(_new_full, value=1),
    }
    for op in (op for op in WINDOWS if isinstance(op, OpOverload) and _reads_only_a_shape(op)):
        table[op] = partial(_without_operand, op)
    for axes in (2, 3):
        op = getattr(aten, f"max_pool{axes}d_with_indices").default
        table[op] = partial(_max_pool, op, axes)
    whole = {op.op if isinstance(op, Result) else op for op in RULES}
    draws = {aten.native_dropout.default: _dropout} if fused_draws else {}
    table = conforming(table, whole)
    for op, position in ((aten._fused_rms_norm.default, 1), (aten._fused_rms_norm_backward.default, 2)):
        table[op] = partial(_with_normalized_shape, table[op], position)
    return table | {aten._unique.default: _unique} | foreach_decompositions() | draws


def _with_normalized_shape(trace: Decomposition, position: int, *args: Any, **keywords: Any) -> Any:
    """`rms_norm` hands on a symbolic size as the bits of its address, which make a negative number."""
    x, shape = args[position - 1 : position + 1]
    mended = [x.shape[dim] if size < 0 else size for dim, size in enumerate(shape, -len(shape))]
    return trace(*args[:position], mended, *args[position + 1 :], **keywords)


def _unique(x: Tensor, *args: Any, **keywords: Any) -> Any:
    """torch 2.11 traces it on zeros, and so takes one value for all. The gradient of `index_fill` has it."""
    return aten._unique2(x, *args, **keywords)[:2]


def _dropout(x: Tensor, chance: Any, train: bool | None) -> Any:
    if train is False or not isinstance(chance, float) or not 0 < chance < 1 or not x.is_floating_point():
        return NotImplemented
    order = outermost_first(x)
    draws = aten.rand([x.shape[dim] for dim in order], dtype=torch.float32, device=x.device)
    kept = draws.permute([order.index(dim) for dim in range(x.ndim)]) >= chance
    return x * kept * (1 / (1 - chance)), kept


def _reads_only_a_shape(op: OpOverload) -> bool:
    return [each.name for each in op._schema.arguments[:2]] == ["grad_output", "self"]


def _without_operand(op: OpOverload, grad: Tensor, x: Tensor, *args: Any) -> Any:
    """So that the forward pass need not store `x`. Where torch will run the op, it might as well have the real one."""
    fixed = all(static(size) is not None for size in x.shape[2:])
    return op(grad, torch.zeros_like(x) if fixed else x, *args)


def _max_pool(op: OpOverload, axes: int, x: Tensor, *settings: Any) -> Any:
    """By way of each winner's offset from its window's corner, which takes a byte or two to save, and not eight."""
    values, positions = op(x, *settings)
    try:
        pools = sliding(axes, x.shape, values.shape, *settings[:BEFORE_CEIL_MODE])
    except UnsupportedError:
        return values, positions
    corners, reach, stride = 0, 0, 1
    for dim, windows, *_ in pools:
        starts = (
            torch.arange(windows.count, device=x.device) * (windows.start.scale * stride) + windows.start.shift * stride
        )
        corners = starts.view([-1] + [1] * (x.ndim - 1 - dim)) + corners  # type: ignore[assignment]
        reach, stride = reach + (windows.taps - 1) * windows.step * stride, stride * windows.size
    dtype = next(
        each for each in (torch.uint8, torch.int16, torch.int32, torch.int64) if reach <= torch.iinfo(each).max
    )
    return values, (positions - corners).to(dtype).to(torch.int64) + corners


def _from_torch(names: Sequence[str]) -> dict[Any, Decomposition]:
    return dict(get_decompositions([getattr(aten, name) for name in names if hasattr(aten, name)]))


def _widened(function: Decomposition, *args: Any, **keywords: Any) -> Any:
    """The results stay wide until they are given eager's dtypes."""
    return function(*tree_map_only(Tensor, lambda each: each.to(get_computation_dtype(each.dtype)), args), **keywords)


def _group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *args: Any) -> Any:
    """For CPU tensors, torch's own would fold the mean into the bias, and a constant group would not cancel."""
    y, mean, rstd = _widened(torch._refs.native_group_norm, x, None, None, *args)
    along_channels = [-1] + [1] * (x.ndim - 2)
    y = y if weight is None else y * weight.view(along_channels)
    return y if bias is None else y + bias.view(along_channels), mean, rstd


def _binary_cross_entropy(x: Tensor, target: Tensor, *args: Any, **keywords: Any) -> Any:
    """With eager's check of the values. It fuses with the loss, and torch only looks at the verdict."""
    valid = ((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)).all()
    loss = torch._decomp.decompositions.binary_cross_entropy(x, target, *args, **keywords)
    aten._assert_async.msg(valid, "binary_cross_entropy: all elements of input and target should be between 0 and 1")
    return loss


def _smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *args: Any) -> Any:
    """torch's own takes the sign of a NaN, which is 0."""
    gradient = torch._decomp.decompositions.smooth_l1_loss_backward(grad, x, target, *args)
    return gradient.masked_fill((x - target).isnan(), torch.nan)


def _hardsigmoid_backward(grad: Tensor, x: Tensor) -> Any:
    """Eager's slope is float32's 1/6, in float64 too."""
    return torch.where((x > -3) & (x < 3), grad * 0.1666666716337204, 0)


def _silu_backward(grad: Tensor, x: Tensor) -> Any:
    """Some releases of torch spell the sigmoid out, with a slower division."""
    sigmoid = x.sigmoid()
    return grad * sigmoid * (1 + x * (1 - sigmoid))


def _vector_norm(x: Tensor, order: float = 2, dims: Any = None, *args: Any, **keywords: Any) -> Any:
    """In some releases, torch's own keeps an axis of size 1 that is counted from the end."""
    dims = dims and [dim % max(x.ndim, 1) for dim in dims]
    return _from_torch(["linalg_vector_norm"])[aten.linalg_vector_norm.default](x, order, dims, *args, **keywords)


def _norm(x: Tensor, order: float | None, dims: Sequence[int], keepdim: bool = False) -> Any:
    return _vector_norm(x, 2 if order is None else order, dims or None, keepdim)


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    if not (others := _axes_of_weight_norm(direction, length, dim)):
        return NotImplemented
    norms = direction.square().sum(others, True).sqrt()
    return direction * (length / norms), norms


def _weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    if not (others := _axes_of_weight_norm(direction, length, dim)):
        return NotImplemented
    along = (grad * direction).sum(others, True) / norms
    return length / norms * (grad - direction * (along / norms)), along


def _axes_of_weight_norm(direction: Tensor, length: Tensor, dim: int) -> list[int] | None:
    """Those that it reduces. Eager's kernel takes lengths of any shape, which might not broadcast."""
    others = [each for each in range(direction.ndim) if each != dim]
    is_usual = length.ndim == direction.ndim and all(static(length.shape[each]) == 1 for each in others)
    return others if is_usual else None


def _nll_loss_backward(
    grad: Tensor, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Any:
    """With a comparison where torch's own has a scatter, so that it fuses into the softmax's gradient."""
    if scores.ndim < 2:
        return NotImplemented
    along_classes = [-1] + [1] * (scores.ndim - 2)
    grad = -grad / total if reduction == _MEAN else -grad
    if grad.ndim:
        grad = grad.unsqueeze(1)
    if weight is not None:
        grad = grad * weight.view(along_classes)
    target = target.unsqueeze(1)
    classes = torch.arange(scores.shape[1], device=scores.device).view(along_classes)
    hits = torch.where(target != ignored, grad, 0)
    result = torch.where(classes == target, hits, 0).contiguous()
    if weight is None:
        _class_sums[result] = hits
    return result


def _log_softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Any:
    """Under a cross entropy, a row's sum is its one value that is not 0, and the whole gradient is pointwise."""
    wide = get_computation_dtype(grad.dtype)
    total = _class_sums[grad] if grad in _class_sums and dim % grad.ndim == 1 else grad.to(wide).sum(dim, True)
    return (grad.to(wide) - result.to(wide).exp() * total.to(wide)).to(dtype)


def _extremum(value: Decomposition, position: Decomposition, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return NotImplemented if x.dtype is torch.bool else (value(x, dim, keepdim), position(x, dim, keepdim))


def _split(x: Tensor, size: Any, dim: int = 0) -> Any:
    if not is_plain(x) or size == 0 or x.shape[dim] == 0:
        return NotImplemented
    pieces = int((x.shape[dim] + size - 1) // size)
    return _split_with_sizes(x, [size] * (pieces - 1) + [x.shape[dim] - size * (pieces - 1)], dim)


def _split_with_sizes(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> Any:
    if not is_plain(x) or any(isinstance(size, torch.SymInt) and size.node.hint is None for size in sizes):
        return NotImplemented
    return [aten.slice.Tensor(x, dim, start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def _unbind(x: Tensor, dim: int = 0) -> Any:
    return [x.select(dim, index) for index in range(x.shape[dim])] if is_plain(x) else NotImplemented


def _full_like(x: Tensor, value: Any, **options: Any) -> Any:
    like = torch.empty_like(x, **options)
    if not is_plain(like) or options.get("pin_memory"):
        return NotImplemented
    order = outermost_first(like)
    full = torch.full([x.shape[dim] for dim in order], value, dtype=like.dtype, device=like.device)
    return full if order == sorted(order) else full.permute([order.index(dim) for dim in range(x.ndim)])


def _new_full(x: Tensor, shape: Sequence[Any], value: Any, **options: Any) -> Any:
    inherited: dict[str, Any] = {"dtype": x.dtype, "device": x.device, "layout": x.layout}
    return torch.full(shape, value, **inherited | {key: given for key, given in options.items() if given is not None})
