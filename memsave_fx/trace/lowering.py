"""Kernels that cannot go tile by tile as they are, written with kernels that can.

A mean or a reduced loss becomes a sum, in at least float32, and a division that follows the loop.
Dropout draws its whole mask beforehand, as bits, since no tile can draw its own part of it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memsave_fx.compat import private
from memsave_fx.ir.tensors import Layout
from memsave_fx.ops.dropout import draw_bits, spread_bits
from memsave_fx.trace.traits import Trait, named_arguments, traits_of

aten = torch.ops.aten
Emit = Callable[..., Any]

_NONE, _MEAN = 0, 1  # values of `reduction`

ELEMENTWISE_LOSSES = {
    aten.mse_loss,
    aten.smooth_l1_loss,
    aten.huber_loss,
    aten.soft_margin_loss,
    aten.binary_cross_entropy,
    aten.binary_cross_entropy_with_logits,
}


@functools.cache
def out_of_place(func: Any) -> Any:
    """The op that gives what `func` writes over its first argument, if there is one."""
    name, _, overload = func.__name__.partition(".")
    if not name.endswith("_") or name.startswith("_") or torch.Tag.inplace_view in func.tags:
        return None
    twin = getattr(getattr(aten, name[:-1], None), overload, None)
    is_scatter = name in ("scatter_", "scatter_add_", "index_add_", "index_put_")
    return twin if twin and (is_scatter or Trait.ELEMENTWISE in traits_of(twin)) else None


def lower(emit: Emit, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """The results of `func`, from the kernels given to `emit`; none if it is best left as it is.

    Tensors are given as the values of a dataflow.
    """
    rule = _RULES.get(getattr(func, "overloadpacket", None))
    if rule is None or (given := named_arguments(func, args, kwargs)).keys() & {"out", "output"}:
        return ()
    found = rule(emit, func, given) or ()
    return found if isinstance(found, tuple) else (found,)


def _cast(emit: Emit, tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor.dtype == dtype else emit(private.to_copy, tensor, dtype=dtype)


def _wide_sum(emit: Emit, tensor: Any, dims: Any = None, keepdim: bool = False) -> Any:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return emit(aten.sum.dim_IntList, tensor, dims, keepdim, dtype=wide)


def _reduce(emit: Emit, tensor: Any, is_mean: bool, *dims: Any) -> Any:
    total = _wide_sum(emit, tensor, *dims)
    if is_mean:
        total = emit(aten.div.Scalar, total, tensor.numel // max(1, total.numel))
    return _cast(emit, total, tensor.dtype)


def _sum_or_mean(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    tensor, dtype = given["self"], given["dtype"] or given["self"].dtype
    if not dtype.is_floating_point:
        return None
    dims = given.get("dim"), given.get("keepdim", False)
    return _reduce(emit, _cast(emit, tensor, dtype), func.overloadpacket is aten.mean, *dims)


def _unreduced(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    return emit(func, *(given | {"reduction": _NONE}).values())


def _elementwise_loss(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    if given["reduction"] == _NONE:
        return None
    return _reduce(emit, _unreduced(emit, func, given), given["reduction"] == _MEAN)


def _nll_loss(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    target, weight, dtype = given["target"], given["weight"], given["self"].dtype
    if given["reduction"] == _NONE or not target.shape or target.dtype != torch.int64:
        return None
    total = _wide_sum(emit, _unreduced(emit, func, given))
    counted = emit(aten.ne.Scalar, target, given["ignore_index"])
    if weight is not None:
        weights = emit(aten.take.default, weight, emit(aten.mul.Tensor, target, counted))
        counted = emit(aten.mul.Tensor, weights, counted)
    count = _wide_sum(emit, counted)
    if given["reduction"] == _MEAN:
        # With no target counted, the loss is NaN. So is the gradient here, but no target takes it.
        total = emit(aten.div.Tensor, total, count)
    return _cast(emit, total, dtype), _cast(emit, count, dtype)


def _new(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    """`x.new_zeros(size)` and the like, which read nothing of `x` that a trace does not know."""
    value = given.get("fill_value", func.overloadpacket is aten.new_ones)
    kind = {name: given[name] or getattr(given["self"], name) for name in ("dtype", "device")}
    return emit(aten.full.default, given["size"], value, **kind)


def _eye(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    """As a comparison of indices, of which a tile makes only its own rows."""
    sizes, device = (given["n"], given.get("m", given["n"])), given["device"]
    rows, columns = (emit(aten.arange.default, size, device=device) for size in sizes)
    ones = emit(aten.eq.Tensor, emit(aten.unsqueeze.default, rows, 1), columns)
    return _cast(emit, ones, given["dtype"] or torch.get_default_dtype())


def _pick_from_rows(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    """`x[torch.arange(len(x)), columns]`, as a gather."""
    source, indices = given["self"], given["indices"]
    if len(source.shape) != 2 or len(indices) != 2 or None in indices:
        return None
    rows, columns = indices
    is_each_row = rows.op and rows.op.func is aten.arange.default and rows.dtype == torch.int64
    is_alike = columns.dtype == rows.dtype and columns.device == source.device
    if not (is_each_row and is_alike and columns.shape == rows.shape == source.shape[:1]):
        return None
    is_from_end = emit(aten.lt.Scalar, columns, 0)
    columns = emit(aten.add.Tensor, columns, emit(aten.mul.Scalar, is_from_end, source.shape[1]))
    picked = emit(aten.gather.default, source, 1, emit(aten.unsqueeze.default, columns, 1))
    return emit(aten.clone.default, emit(aten.squeeze.dim, picked, 1))


def _mask(emit: Emit, like: Any, dtype: torch.dtype, p: float, is_fused: bool) -> Any:
    def contiguous(length: int, dtype: torch.dtype) -> Layout:
        shape = *like.shape[:-1], length
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return Layout(torch.Size(shape), stride, dtype, like.device)

    length = like.shape[-1]
    drawn = emit(
        draw_bits, like.layout, p, is_fused, gives=contiguous(-(-length // 8), torch.uint8)
    )
    return emit(spread_bits, drawn, length, dtype, gives=contiguous(length, dtype))


def _is_packed(value: Any) -> bool:
    return not value.base and value.numel > 1 and value.stride == value.packed_stride


def _bernoulli(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    """Into a new tensor, as a CPU's dropout and stochastic depth draw."""
    target = given["self"]
    is_new = target.op and Trait.UNSET in traits_of(target.op.func) and _is_packed(target)
    if func is not aten.bernoulli_.float or given["generator"] or not is_new:
        return None
    return _mask(emit, target, target.dtype, given["p"], False)


def _fused_dropout(emit: Emit, func: Any, given: dict[str, Any]) -> Any:
    """Of a new tensor, as a GPU's draws depend on how the input is aligned."""
    input, p = given["input"], given["p"]
    if given["train"] is False or not 0 < p < 1 or not (input.op and _is_packed(input)):
        return None
    mask = _mask(emit, input, torch.bool, p, True)
    return emit(aten.mul.Scalar, emit(aten.mul.Tensor, input, mask), 1 / (1 - p)), mask


_RULES: dict[Any, Callable[[Emit, Any, dict[str, Any]], Any]] = {
    **dict.fromkeys((aten.sum, aten.mean), _sum_or_mean),
    **dict.fromkeys(ELEMENTWISE_LOSSES, _elementwise_loss),
    **dict.fromkeys((aten.nll_loss_forward, aten.nll_loss2d_forward), _nll_loss),
    **dict.fromkeys((aten.new_zeros, aten.new_ones, aten.new_full), _new),
    aten.eye: _eye,
    aten.bernoulli_: _bernoulli,
    aten.native_dropout: _fused_dropout,
    aten.index: _pick_from_rows,
}
