"""Dropout that keeps one bit per element and draws the same random numbers as eager."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices.absent import stands_for_gpu
from memsave_fx.ir.tensors import Layout
from memsave_fx.ops import bits
from memsave_fx.ops.common import applies, is_plain_backward

_PARTS = 8  # in which a mask is packed, so that it need not be copied whole


class _Dropout(private.Function):
    """Eager's unfused dropout, which multiplies by scaled noise."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, p: float, inplace: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        noise = torch.empty_like(input).bernoulli_(1 - p)
        packed, ctx.layout = bits.pack(noise.bool())
        ctx.save_for_backward(packed)
        ctx.p = p
        noise.div_(1 - p)
        if inplace:
            ctx.mark_dirty(input)
            return input.mul_(noise)
        return torch.mul(input, noise, out=noise if input.stride() == ctx.layout.stride else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        mask = bits.unpack(ctx.saved_tensors[0], ctx.layout)
        if is_plain_backward(grad) and (noise := bits.in_result_layout(mask, grad)) is not None:
            return noise.div_(1 - ctx.p).mul_(grad), None, None
        return grad * mask.to(grad.dtype).div_(1 - ctx.p), None, None


class _FusedDropout(private.Function):
    """Eager's dropout on a GPU, which draws and rounds differently."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, p: float) -> Tensor:
        ctx.set_materialize_grads(False)
        output, mask = torch.native_dropout(input, p, True)
        packed, ctx.layout = bits.pack(mask)
        ctx.save_for_backward(packed)
        ctx.scale = 1 / (1 - p)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        mask = bits.unpack(ctx.saved_tensors[0], ctx.layout).view(torch.bool)
        if torch.is_grad_enabled():
            return grad * (mask.type_as(grad) * ctx.scale), None
        return torch.ops.aten.native_dropout_backward(grad, mask, ctx.scale), None


def dropout_bitmask(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if applies(input, inplace=inplace) and training and 0 < p < 1:
        if not inplace and (input.device.type in ("cuda", "xpu") or stands_for_gpu(input)):
            return _FusedDropout.apply(input, p)
        if inplace or input.device.type in ("cpu", "meta"):
            return _Dropout.apply(input, p, inplace)
    return F.dropout(input, p, training, inplace)


def draw_bits(layout: Layout, p: float, is_fused: bool) -> Tensor:
    """The mask that `bernoulli_(p)` or a fused dropout draws, packed along its last dimension."""
    shape, stride, dtype, device = layout
    if device.type == "cpu" and not is_fused:
        dtype = torch.int32  # which the kernel draws in any case, and would then copy
    mask = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    mask = torch.native_dropout(mask, p, True)[1] if is_fused else mask.bernoulli_(p)
    packed = []
    for part in mask.chunk(_PARTS) if mask.dim() > 1 else [mask]:
        flags = part.to(torch.uint8, memory_format=torch.contiguous_format, copy=True)
        flags = F.pad(flags, (0, spare)) if (spare := -shape[-1] % 8) else flags
        packed.append(bits.pack(flags)[0].view(*part.shape[:-1], -1))
    return torch.cat(packed)


def spread_bits(packed: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """The zeros and ones of what `draw_bits` gave, or of some of its rows."""
    flags = bits.unpack(packed.flatten(), bits.Strided(torch.Size([8 * packed.numel()]), (1,)))
    return flags.view(*packed.shape[:-1], -1)[..., :length].to(dtype, copy=True)
