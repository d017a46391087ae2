"""Convolutions that keep the input only for the weight's gradient, and the reverse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ops.common import Dropped, Sizes, applies, autocast, autocast_dtype, per_dimension
from memsave_fx.ops.guard import cast_again, keep_weight


class Geometry(NamedTuple):
    """The arguments of `torch.convolution` that follow its tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


class _Convolution(private.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        for_input, for_weight = ctx.needs_input_grad[:2]
        cast = weight.to(input.dtype)
        saved, ctx.fingerprint = keep_weight(weight, cast, input) if for_input else (None, None)
        ctx.save_for_backward(input if for_weight else None, saved)
        ctx.input = None if for_weight else Dropped(input)
        ctx.weight = None if for_input else Dropped(weight, input.dtype)
        ctx.bias_shape = None if bias is None else bias.shape
        ctx.geometry = geometry
        return torch.convolution(input, cast, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        input, weight = ctx.saved_tensors
        input = ctx.input.substitute(grad) if input is None else input
        if weight is None:
            weight = ctx.weight.substitute(grad)
        weight = cast_again(weight, ctx.fingerprint, input)
        needs = ctx.needs_input_grad[:3]
        grads = torch.ops.aten.convolution_backward(
            grad, input, weight, ctx.bias_shape, *ctx.geometry, needs
        )
        return *(found if need else None for found, need in zip(grads, needs, strict=True)), None


def _saves_something(input: Tensor, weight: Tensor, bias: Tensor | None, dims: int) -> bool:
    if not applies(input, weight, bias) or weight.dim() != dims + 2:
        return False
    dtypes = {autocast_dtype(tensor) for tensor in (input, weight, bias) if tensor is not None}
    if len(dtypes) > 1 or input.dim() not in (dims + 1, dims + 2):
        return False  # torch has the better error
    # Autocast shares its copy of a trained weight among calls, and sums their gradients on it.
    return not weight.requires_grad or (not input.requires_grad and weight.dtype in dtypes)


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    input, geometry = with_geometry(autocast(input), weight, *settings)
    bias = None if bias is None else autocast(bias)
    if input.dim() < weight.dim():
        return _Convolution.apply(input.unsqueeze(0), weight, bias, geometry).squeeze(0)
    return _Convolution.apply(input, weight, bias, geometry)


def is_valid_padding(padding: Sizes | str, stride: Sizes) -> bool:
    is_same = padding == "same" and set(per_dimension(stride, 1)) == {1}
    return is_same or padding == "valid" or not isinstance(padding, str)


def with_geometry(
    input: Tensor, weight: Tensor, sizes: tuple[Any, Any, Any], groups: int, extra: Any = None
) -> tuple[Tensor, Geometry]:
    """`sizes` are the stride, padding and dilation. `extra` pads a transposed one's output."""
    dims = weight.dim() - 2
    given = (0 if isinstance(size, str) else size for size in sizes)
    stride, padding, dilation = (per_dimension(size, dims) for size in given)
    if sizes[1] == "same":  # an odd total pads the far side of the input
        totals = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            far = [amount for total in reversed(totals) for amount in (0, total % 2)]
            input = torch.constant_pad_nd(input, far)
    extras = per_dimension(extra or 0, dims)
    return input, Geometry(stride, padding, dilation, extra is not None, extras, groups)


def _conv(dims: int, native: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        if not is_valid_padding(padding, stride) or not _saves_something(input, weight, bias, dims):
            return native(input, weight, bias, stride, padding, dilation, groups)
        return _convolve(input, weight, bias, (stride, padding, dilation), groups)

    return conv


def _conv_transpose(dims: int, native: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        if isinstance(padding, str) or not _saves_something(input, weight, bias, dims):
            return native(input, weight, bias, stride, padding, output_padding, groups, dilation)
        return _convolve(input, weight, bias, (stride, padding, dilation), groups, output_padding)

    return conv_transpose


conv1d = _conv(1, torch.conv1d)
conv2d = _conv(2, torch.conv2d)
conv3d = _conv(3, torch.conv3d)
conv_transpose1d = _conv_transpose(1, torch.conv_transpose1d)
conv_transpose2d = _conv_transpose(2, torch.conv_transpose2d)
conv_transpose3d = _conv_transpose(3, torch.conv_transpose3d)
