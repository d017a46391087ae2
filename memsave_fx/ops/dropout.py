"""Dropout that keeps one bit per element and draws the same random numbers as eager."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ops import bits
from memsave_fx.ops.common import applies, is_plain_backward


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
        if inplace or input.device.type in ("cpu", "meta"):
            return _Dropout.apply(input, p, inplace)
        if input.device.type in ("cuda", "xpu"):
            return _FusedDropout.apply(input, p)
    return F.dropout(input, p, training, inplace)
