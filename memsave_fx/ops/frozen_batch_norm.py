"""Batch norm that keeps no activation when its statistics and its weight are fixed."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ops.common import Dropped, applies


class _FrozenBatchNorm(private.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        output, saved_mean, saved_inverse, *_ = private.batch_norm_with_statistics(
            input, weight, bias, mean, variance, False, 0.0, eps, torch.backends.cudnn.enabled
        )
        ctx.save_for_backward(weight, mean, variance, saved_mean, saved_inverse)
        ctx.input, ctx.eps = Dropped(input), eps
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        needs = ctx.needs_input_grad[:3]
        grads = torch.ops.aten.native_batch_norm_backward(
            grad, ctx.input.substitute(grad), *ctx.saved_tensors, False, ctx.eps, needs
        )
        grads = (found if need else None for found, need in zip(grads, needs, strict=True))
        return *grads, None, None, None


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    fixed = (running_mean, running_var, weight)
    if (
        training
        or running_mean is None
        or running_var is None
        or not applies(input, bias, *fixed)
        or any(tensor is not None and tensor.requires_grad for tensor in fixed)
        or eps <= 0
    ):
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return _FrozenBatchNorm.apply(input, weight, bias, running_mean, running_var, eps)
