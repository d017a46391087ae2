"""A linear layer that keeps no cast copy of a frozen weight.

Torch's own already keeps the input only for the weight's gradient, and the reverse.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ops.common import applies, autocast, autocast_dtype
from memsave_fx.ops.guard import cast_again, keep_weight


class _FrozenLinear(private.Function):
    """One `mm`, `addmm` or `bmm`, with the backward formula that eager has for it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        cast = weight.to(input.dtype)
        saved, ctx.fingerprint = keep_weight(weight, cast, input)
        ctx.save_for_backward(saved)
        ctx.column_major = input.stride() == (1, len(input))
        matrix = cast.t()
        if input.dim() == 3:
            return input.bmm(matrix.expand(len(input), -1, -1))
        return input.mm(matrix) if bias is None else torch.addmm(bias, input, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        weight = cast_again(ctx.saved_tensors[0], ctx.fingerprint, grad)
        if grad.dim() == 3:
            grad_input = grad.bmm(weight.expand(len(grad), -1, -1))
        else:
            grad_input = weight.t().mm(grad.t()).t() if ctx.column_major else grad.mm(weight)
        return grad_input, None, grad if ctx.needs_input_grad[2] else None


def _has_rows(input: Tensor) -> bool:
    """Whether the leading dimensions merge without a copy, so that `matmul` makes one product."""
    leading = range(input.dim() - 2)
    return all(input.stride(i) == input.stride(i + 1) * input.size(i + 1) for i in leading)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (
        applies(input, weight, bias)
        and input.requires_grad
        and not weight.requires_grad
        and weight.dtype != autocast_dtype(weight) == autocast_dtype(input)
        and input.dim() >= 2
        and weight.dim() == 2
        and (bias is None or bias.shape == weight.shape[:1])
    ):
        return F.linear(input, weight, bias)
    input, bias = autocast(input), None if bias is None else autocast(bias)
    shape = (*input.shape[:-1], len(weight))
    if input.dim() == 2:
        return _FrozenLinear.apply(input, weight, bias)
    if bias is not None and input.is_contiguous():
        return _FrozenLinear.apply(input.flatten(0, -2), weight, bias).view(shape)
    merged = input.flatten(0, -2 if _has_rows(input) else -3)
    output = _FrozenLinear.apply(merged, weight, None).view(shape)
    return output if bias is None else output + bias
