"""Batch norm in two halves: one that changes nothing, and the update of its running statistics."""

from __future__ import annotations

import torch
from torch import Tensor


def normalise_batch(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The output, the batch's mean and inverse deviation, and the number of values in each."""
    output, mean, inverse = torch.native_batch_norm(input, weight, bias, None, None, True, 0.0, eps)
    return output, mean, inverse, input.numel() // input.size(1)


@torch.no_grad()
def update_statistics(
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    inverse: Tensor,
    count: int,
    momentum: float,
    eps: float,
) -> None:
    variance = inverse.pow(-2).sub_(eps).clamp_(min=0).mul_(count / (count - 1))
    # Torch's kernel hides this write from autograd too, as another call may have saved them.
    running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
    running_var.data.lerp_(variance.to(running_var.dtype), momentum)
