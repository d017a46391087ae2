"""What is known of each of torch's kernels, beyond what its tags and schema say.

A kernel goes by its name without the overload. A name also stands for its in-place form and its
backward, so `gelu` covers `gelu_` and `gelu_backward`.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from memsave_fx.compat import private
from memsave_fx.ir.tensors import tensors_in


class Trait(enum.Flag):
    def __contains__(self, other: Trait) -> bool:
        return self._value_ & other._value_ == other._value_  # without the base's slow checks

    ATEN = enum.auto()
    KNOWN = enum.auto()  # to do nothing but what its schema and tags say, as all of aten's do
    VIEW = enum.auto()  # it changes only how a storage is seen
    ATTENTION = enum.auto()
    HEAVY = enum.auto()  # it does much arithmetic for each byte, so only a budget reruns it
    RANDOM = enum.auto()
    SAFE_ON_ZEROS = enum.auto()  # a probe may run it: zeros trip no check and overrun no buffer
    ELEMENTWISE = enum.auto()
    SCRATCH = enum.auto()  # parts of its results after the first may be left unset
    UNSET = enum.auto()  # its result is left unset
    FILLS = enum.auto()  # it writes its first argument without reading it
    COPY = enum.auto()  # its result depends on its first argument alone
    UNORDERED = enum.auto()  # it may add in no fixed order
    RACES = enum.auto()  # it does so on a CPU too
    CONSTANT = enum.auto()  # all the elements of its result are one number
    CUTS_HISTORY = enum.auto()  # no gradient flows through it
    READS_STORAGE = enum.auto()  # its result depends on where its argument lies in a storage
    UNFUSED = enum.auto()  # alone it is faster than Inductor's, or a swap keeps less of it
    FFT = enum.auto()
    NORM = enum.auto()
    REDUCTION = enum.auto()
    JOINS = enum.auto()  # the gradients of its inputs are views of its result's


_PRODUCTS = """
    convolution conv_depthwise3d mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation
    _trilinear _cdist _cdist_forward _pdist _pdist_forward _euclidean_dist dist sort
"""
_ATTENTION = """
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
"""
_RECURRENT = "mkldnn_rnn_layer _cudnn_rnn miopen_rnn _lstm_mps"
_OTHER_HEAVY = """
    conv_tbc _convolution _int_mm _scaled_mm _grouped_mm _flash_attention_forward
    _efficient_attention_forward _scaled_dot_product_fused_attention_overrideable
    _scaled_dot_product_attention_math_for_mps _native_multi_head_attention cholesky
    cholesky_inverse cholesky_solve triangular_solve ormqr _ctc_loss _cudnn_ctc_loss
"""
_UNTAGGED_ELEMENTWISE = """
    _to_copy _prelu_kernel alias detach celu elu floor_divide full_like hardshrink hardsigmoid
    hardswish hardtanh leaky_relu masked_fill mish ones_like softplus softshrink threshold
    zeros_like
"""
_NORMS = """
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training batch_norm
    _batch_norm_with_update _batch_norm_no_update cudnn_batch_norm miopen_batch_norm
    native_layer_norm native_group_norm _fused_rms_norm linalg_vector_norm
"""
_RESAMPLING = """
    embedding embedding_dense avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    adaptive_max_pool2d adaptive_max_pool3d max_pool2d_with_indices max_pool3d_with_indices
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_LAYERS = """
    _weight_norm_interface _softmax _safe_softmax _log_softmax glu log_sigmoid log_sigmoid_forward
    grid_sampler_2d grid_sampler_3d im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle
    _thnn_fused_lstm_cell _thnn_fused_gru_cell cumsum cumprod cummax cummin topk kthvalue
"""
_LOSSES = """
    mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits nll_loss nll_loss_forward nll_loss2d nll_loss2d_forward
"""
_MOVES = """
    cat stack clone copy fill zero flip roll repeat tril triu select slice diagonal unfold
    as_strided as_strided_copy _unsafe_view unsafe_split unsafe_split_with_sizes slice_scatter
    select_scatter gather take index index_select index_add index_copy index_fill index_put
    _index_put_impl _unsafe_index _unsafe_index_put scatter scatter_add scatter_reduce new_zeros
    new_ones new_full lift_fresh_copy _local_scalar_dense masked_scatter put
"""
_REDUCTIONS = """
    sum mean amax amin max min argmax argmin any all var std var_mean std_mean prod logsumexp norm
"""
_DRAWS = "bernoulli uniform normal rand_like randn_like native_dropout rrelu_with_noise"
_FILLING = "copy_ fill_ zero_ bernoulli_ uniform_ normal_ exponential_ random_"

_TABLE = (
    (Trait.HEAVY | Trait.SAFE_ON_ZEROS, _PRODUCTS),
    (Trait.HEAVY | Trait.SAFE_ON_ZEROS | Trait.SCRATCH | Trait.ATTENTION, _ATTENTION),
    (Trait.HEAVY | Trait.SCRATCH, _RECURRENT + _OTHER_HEAVY),
    (Trait.ELEMENTWISE | Trait.SAFE_ON_ZEROS, _UNTAGGED_ELEMENTWISE),
    (Trait.SAFE_ON_ZEROS, _LAYERS + _LOSSES + _MOVES + _DRAWS),
    (Trait.SAFE_ON_ZEROS | Trait.NORM, _NORMS),
    (Trait.SAFE_ON_ZEROS | Trait.UNFUSED, _RESAMPLING),
    (Trait.SAFE_ON_ZEROS | Trait.REDUCTION, _REDUCTIONS),
    (Trait.SAFE_ON_ZEROS | Trait.FFT, "_fft_c2c _fft_c2r _fft_r2c"),
    (Trait.CUTS_HISTORY, "detach empty_like full_like ones_like zeros_like"),
    (Trait.CUTS_HISTORY, "new_empty new_empty_strided new_full new_ones new_zeros"),
    (Trait.READS_STORAGE, "as_strided as_strided_copy as_strided_scatter"),
    (Trait.SCRATCH, "_embedding_bag _embedding_bag_forward_only nll_loss_forward"),
    (Trait.SCRATCH, "nll_loss2d_forward cudnn_batch_norm miopen_batch_norm"),
    (Trait.UNSET, "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"),
    (Trait.COPY, "_to_copy clone"),
    (Trait.JOINS, "cat stack"),
    (Trait.UNORDERED, "index_add index_put _index_put_impl index_reduce scatter_add put"),
    (Trait.UNORDERED, "scatter_reduce segment_reduce cumsum bincount histc _embedding_bag"),
    (Trait.RACES, "index_put _index_put_impl put"),
    (Trait.CONSTANT, "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full"),
    (Trait.CONSTANT, "zero fill"),
)
# Our own kernels, and those of other libraries for quantised layers and mixtures of experts.
_FOREIGN = {
    "memsave::digest": Trait(0),
    "memsave::pack_bits": Trait(0),
    "memsave::unpack_bits": Trait(0),
    "bitsandbytes::dequantize_4bit": Trait(0),
    "bitsandbytes::dequantize_blockwise": Trait(0),
    "bitsandbytes::gemm_4bit": Trait.HEAVY,
    "bitsandbytes::gemv_4bit": Trait.HEAVY,
    "transformers::grouped_mm_fallback": Trait.HEAVY,
}
_FORM = re.compile(r"(_backward(_data|_impl)?)?_?$")


@cache
def traits_of(func: Any) -> Trait:
    if not private.is_aten(func):
        known = _FOREIGN.get(func.name()) if private.is_overload(func) else None
        return Trait(0) if known is None else known | Trait.KNOWN
    name = _FORM.sub("", func.overloadpacket.__name__)
    found = Trait.ATEN | Trait.KNOWN
    is_reshaped = torch.Tag.inplace_view in func.tags and "resize" not in name
    if func.is_view or is_reshaped or func is private.reshape_apart.default:
        found |= Trait.VIEW
    for traits, names in _TABLE:
        if name in names.split():
            found |= traits
    if func.overloadpacket.__name__ in _FILLING.split():
        found |= Trait.FILLS
    if torch.Tag.pointwise in func.tags:
        found |= Trait.ELEMENTWISE | Trait.SAFE_ON_ZEROS
    if torch.Tag.nondeterministic_seeded in func.tags and "backward" not in func.__name__:
        found |= Trait.RANDOM
    is_factoring = name.startswith(("linalg_", "_linalg_")) and Trait.SAFE_ON_ZEROS not in found
    if is_factoring or func.overloadpacket in flop_registry:
        found |= Trait.HEAVY
    return found


def draws(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call draws random numbers, which attention without dropout does not."""
    if Trait.RANDOM not in traits_of(func):
        return False
    given = named_arguments(func, args, kwargs)
    return given.get("dropout_p") != 0 and given.get("training") is not False


@cache
def _defaults(func: Any) -> dict[str, Any]:
    return {a.name: a.default_value for a in private.schema(func).arguments}


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of a call of `func`, in order."""
    return _defaults(func) | dict(zip(_defaults(func), args, strict=False)) | kwargs


_ONLY_IN_TRAINING = ("running_mean", "running_var", "noise")


@cache
def _written_names(func: Any) -> tuple[str, ...]:
    if Trait.ATEN not in traits_of(func) or Trait.VIEW in traits_of(func):
        return ()
    arguments = private.schema(func).arguments
    declared = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    # Batch norm updates its running statistics, though its schema does not say so.
    is_norm = "running_mean" in _defaults(func) and "backward" not in func.__name__
    return (*declared, "running_mean", "running_var") if is_norm else declared


def may_write(func: Any) -> bool:
    return bool(_written_names(func))


def is_mutating(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call changes the values or the shape of an argument."""
    is_reshaped = Trait.VIEW in traits_of(func) and private.schema(func).is_mutable
    return is_reshaped or bool(written_tensors(func, args, kwargs))


def written_tensors(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not (names := _written_names(func)):
        return []
    given = named_arguments(func, args, kwargs)
    if not given.get("training", True):
        names = tuple(name for name in names if name not in _ONLY_IN_TRAINING)
    return list(tensors_in([given.get(name) for name in names]))
