"""The operators of `torch.ops` that a torch program may name, such as `aten.add.Tensor`. Captured graphs hold them.

None draws random numbers, swaps or resizes a storage, or takes its indices on trust, as a pooling's gradient does.
"""

from functools import cache
from importlib import import_module

import torch

# Each with all its overloads, and its variant that works in place.
_ATEN = {
    "pointwise": """__and__ __iand__ __ior__ __ixor__ __lshift__ __or__ __rshift__ __xor__ abs acos acosh add addcdiv
        addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
        bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min clip complex conj_physical copysign cos cosh
        deg2rad digamma div elu elu_backward eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac
        frexp gcd ge gelu gelu_backward glu gt hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward
        hardtanh hardtanh_backward heaviside hypot i0 isfinite isinf isnan isneginf isposinf lcm le leaky_relu
        leaky_relu_backward lerp lgamma log log10 log1p log2 log_sigmoid log_sigmoid_forward logaddexp logaddexp2
        logical_and logical_not logical_or logical_xor logit lt maximum minimum mish mul nan_to_num ne neg nextafter
        polar polygamma pow prelu _prelu_kernel rad2deg reciprocal relu relu6 remainder round rsqrt rsub selu sgn
        sigmoid sigmoid_backward sign signbit silu silu_backward sin sinc sinh softplus softplus_backward softshrink
        special_entr special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_ndtri special_xlog1py
        sqrt square sub tan tanh tanh_backward threshold threshold_backward true_divide trunc where xlogy""",
    "cast": "_to_copy to type_as",
    "copy": "clone contiguous copy lift_fresh_copy",
    "view": """_conj _unsafe_view alias as_strided chunk detach diagonal expand expand_as flatten imag lift_fresh mT
        movedim narrow numpy_T permute real reshape select slice split split_with_sizes squeeze t transpose unbind
        unflatten unfold unsafe_split unsqueeze view view_as view_as_complex view_as_real""",
    "size": "_local_scalar_dense item sym_numel sym_size sym_storage_offset sym_stride",
    "foreach": """_foreach_abs _foreach_add _foreach_addcdiv _foreach_addcmul _foreach_clamp_max _foreach_clamp_min
        _foreach_copy _foreach_div _foreach_exp _foreach_lerp _foreach_maximum _foreach_minimum _foreach_mul
        _foreach_neg _foreach_norm _foreach_pow _foreach_reciprocal _foreach_sign _foreach_sqrt _foreach_sub
        _foreach_zero""",
    "movement": """as_strided_scatter cat channel_shuffle col2im constant_pad_nd diag_embed diagonal_backward
        diagonal_scatter flip im2col pad pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
        reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d roll rot90
        select_backward select_scatter slice_backward slice_scatter stack tile tril triu unfold_backward""",
    "reduction": """all amax amin aminmax any argmax argmin count_nonzero linalg_vector_norm logsumexp max mean min
        nansum norm prod std std_mean sum trace var var_mean""",
    "scan": "cummax cummin cumprod cumsum logcumsumexp",
    "sort": "argsort bucketize isin kthvalue median mode nanmedian searchsorted sort topk",
    "index": """_unsafe_index _unsafe_index_put _unsafe_masked_index _unsafe_masked_index_put_accumulate embedding
        embedding_dense_backward gather index index_add index_copy index_fill index_put index_reduce index_select
        masked_fill masked_scatter masked_select nonzero one_hot put scatter scatter_add scatter_reduce take""",
    "pool": """_adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d adaptive_avg_pool1d
        adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d
        avg_pool2d_backward avg_pool3d max_pool1d max_pool2d max_pool2d_with_indices max_pool3d
        max_pool3d_with_indices""",
    "resize": """_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d affine_grid_generator grid_sampler_2d grid_sampler_3d upsample_bicubic2d
        upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_trilinear3d""",
    "norm": """_log_softmax _log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional
        _native_batch_norm_legit_no_training _safe_softmax _softmax _softmax_backward_data _weight_norm batch_norm
        group_norm instance_norm layer_norm log_softmax native_batch_norm native_group_norm native_layer_norm rms_norm
        softmax""",
    "loss": """binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss huber_loss mse_loss
        nll_loss2d_forward nll_loss_forward nll_loss_nd smooth_l1_loss""",
    "matmul": """_int_mm _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward addbmm addmm
        addmv addr baddbmm bmm dot einsum linalg_cross linear matmul mm mv outer scaled_dot_product_attention""",
    "convolution": "conv1d conv2d conv3d convolution convolution_backward",
    "factory": """arange empty empty_like empty_permuted empty_strided eye fill full full_like linspace new_empty
        new_empty_strided new_full new_ones new_zeros ones ones_like scalar_tensor zero zeros zeros_like""",
}
_PRIMS = {
    "pointwise": "add div fma mul sub",
    "cast": "convert_element_type device_put",
    "view": "broadcast_in_dim collapse_view split_dim squeeze transpose view_of",
    "movement": "rev",
    "reduction": "amax amin prepare_softmax_online prod sum var xor_sum",
    "pool": "_low_memory_max_pool_offsets_to_indices _low_memory_max_pool_with_offsets",
    "factory": "iota",
}
_FAMILIES = {
    (namespace, name): family
    for namespace, listed in (("aten", _ATEN), ("prims", _PRIMS))
    for family, names in listed.items()
    for name in names.split()
}
_UPDATE_STATISTICS = ("batch_norm", "instance_norm", "native_batch_norm")  # which their schemas do not admit


@cache
def find_overload(name: str) -> tuple[str, bool] | None:
    """Its family and whether it writes, if it is listed and this torch has it."""
    if name.count(".") != 2:
        return None
    namespace, packet, overload = name.split(".")
    family = _FAMILIES.get((namespace, packet)) or _FAMILIES.get((namespace, packet.removesuffix("_")))
    if family is None:
        return None
    if namespace == "prims" and not hasattr(torch.ops.prims, packet):
        import_module("torch._inductor.inductor_prims")  # defines some of them
    overloads = getattr(getattr(torch.ops, namespace), packet, None)
    if overloads is None or overload not in overloads.overloads():
        return None
    op = getattr(overloads, overload)
    # TorchScript has overloads for lists and strings under the same names. An `out=` may be resized.
    if not torch._C._dispatch_has_kernel(op.name()) or any(each.is_out for each in op._schema.arguments):
        return None
    in_place = op._schema.is_mutable and family not in ("foreach", "norm")
    return "write" if in_place else family, op._schema.is_mutable or packet in _UPDATE_STATISTICS
