"""The operators that a torch program may name. Each touches nothing but its tensors, so an entry is safe to run."""

from difflib import get_close_matches
from typing import NamedTuple

import torch

from corpus.pytorch.aten import find_overload
from corpus.pytorch.case import Node
from fuser import FusionError
from fuser.ir import DTYPES

METHOD = "."
_SPECIAL, _LINALG, _TORCH, _F = "torch.special.", "torch.linalg.", "torch.", "F."

# Each op also has a method that works in place, unless the second list holds it.
UNARY = """abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1
    floor frac i0 lgamma log log10 log1p log2 logical_not logit nan_to_num neg rad2deg reciprocal relu round rsqrt sgn
    sigmoid sign sin sinc sinh sqrt square tan tanh trunc"""
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign div eq
    floor_divide fmod gcd ge gt heaviside hypot lcm ldexp le logical_and logical_or logical_xor lt mul ne pow remainder
    sub true_divide xlogy"""
_OTHERS_IN_PLACE = "addcdiv addcmul clamp clamp_max clamp_min lerp"
SCATTERS = "index_add index_copy index_fill index_put masked_fill masked_scatter scatter scatter_add scatter_reduce"
FOREACH_UNARY = "abs cos exp neg reciprocal sigmoid sign sqrt tanh"
FOREACH_BINARY = "add div maximum minimum mul sub"
FOREACH_TERNARY = "addcdiv addcmul lerp"


def in_place(names: str) -> str:
    return " ".join(f"{name}_" for name in names.split())


def foreach(names: str) -> str:
    return " ".join(f"_foreach_{name}" for name in names.split())


_FOREACH = foreach(f"{FOREACH_UNARY} {FOREACH_BINARY} {FOREACH_TERNARY}")
_LISTED = {
    "pointwise": {
        _TORCH: f"""{UNARY} {BINARY} {_OTHERS_IN_PLACE} angle float_power fmax fmin frexp isclose isfinite isinf isnan
            isneginf isposinf logaddexp logaddexp2 maximum minimum rsub signbit where""",
        _SPECIAL: "entr erfcx i0e i1 i1e log_ndtr ndtr ndtri xlog1py",
        _F: """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish prelu relu6 rrelu
            selu silu softplus softshrink softsign tanhshrink threshold""",
    },
    "cast": {METHOD: "to type_as"},
    "copy": {METHOD: "clone contiguous", _TORCH: "positive", _F: "dropout"},
    "view": {
        METHOD: """as_strided broadcast_to chunk detach diagonal expand expand_as flatten movedim narrow permute ravel
            reshape reshape_as select split squeeze swapaxes t tensor_split transpose unbind unflatten unfold unsqueeze
            view view_as getitem""",
        _TORCH: "atleast_1d atleast_2d atleast_3d broadcast_tensors",
    },
    "size": {METHOD: "size numel"},
    "write": {
        METHOD: in_place(
            f"""{UNARY} {BINARY} {_OTHERS_IN_PLACE} {SCATTERS} copy cumprod cumsum fill fill_diagonal put squeeze t
            transpose tril triu unsqueeze zero"""
        )
        + " setitem"
    },
    "foreach": {_TORCH: f"{_FOREACH} {in_place(_FOREACH)} _foreach_copy_ _foreach_norm _foreach_zero_"},
    "movement": {
        _TORCH: """block_diag cat column_stack diag diag_embed diagflat diagonal_scatter diff dstack flip fliplr flipud
            hstack kron narrow_copy repeat_interleave roll rot90 select_scatter slice_scatter stack tile tril triu
            vstack""",
        METHOD: "repeat",
        _F: "channel_shuffle fold pad pixel_shuffle pixel_unshuffle",
    },
    "reduction": {
        _TORCH: """all amax amin aminmax any argmax argmin count_nonzero dist logsumexp max mean min nanmean nansum prod
            std std_mean sum trace trapezoid var var_mean""",
        METHOD: "sum_to_size",
        _LINALG: "vector_norm",
    },
    "scan": {_TORCH: "cummax cummin cumprod cumsum cumulative_trapezoid logcumsumexp"},
    "sort": {_TORCH: "argsort bucketize isin kthvalue median msort searchsorted sort topk"},
    "index": {
        _TORCH: f"{SCATTERS} gather index_reduce index_select take take_along_dim",
        _F: "embedding embedding_bag one_hot",
    },
    "pool": {
        _F: " ".join(
            f"{kind}{rank}d"
            for kind in ("adaptive_avg_pool", "adaptive_max_pool", "avg_pool", "lp_pool", "max_pool")
            for rank in (1, 2, 3)
        )
    },
    "resize": {_F: "affine_grid grid_sample interpolate"},
    "norm": {
        _F: """batch_norm cosine_similarity group_norm instance_norm layer_norm local_response_norm log_softmax
            normalize pairwise_distance rms_norm softmax softmin""",
        _TORCH: "renorm",
    },
    "loss": {
        _F: """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
            hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
            multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss"""
    },
    "matmul": {
        _TORCH: "addbmm addmm addmv addr baddbmm bmm cdist dot einsum inner matmul mm mv outer tensordot",
        _LINALG: "cross vecdot",
        _F: "bilinear linear scaled_dot_product_attention",
    },
    "convolution": {_F: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d"},
    "factory": {
        _TORCH: "arange eye full full_like linspace ones ones_like tensor zeros zeros_like",
        METHOD: "new_full new_ones new_zeros",
    },
}
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")


class Operator(NamedTuple):
    name: str
    family: str
    prefix: str  # what stands before its name in Python, or METHOD
    writes: bool


OPERATORS = {
    name: Operator(name, family, prefix, name.endswith("_") or name in ("setitem", *_UPDATE_STATISTICS))
    for family, spellings in _LISTED.items()
    for prefix, names in spellings.items()
    for name in names.split()
}
FAMILIES = tuple(_LISTED)

_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
# `device` is where the case runs.
WORDS = frozenset({"device", "...", *map(str, (*(dtype.torch for dtype in DTYPES), *_FORMATS, torch.strided))})


def find_operator(name: str) -> Operator:
    if name in OPERATORS:
        return OPERATORS[name]
    if found := find_overload(name):
        return Operator(name, found[0], "torch.ops.", found[1])
    close = get_close_matches(name[:100], OPERATORS, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise FusionError(f"expected one of the listed torch operators, got {name!r:.80}{hint}")


def writes(node: Node) -> bool:
    """Whether it may change an operand."""
    return find_operator(node.op).writes or any(name in ("out", "inplace") for name, _ in node.keywords)
