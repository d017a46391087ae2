"""Changes of memory layout that the rewritten graph makes round Inductor's kernels."""

from __future__ import annotations

import torch
from torch import Tensor


def channels_last(input: Tensor) -> Tensor:
    if input.dim() != 4 or not input.is_cpu or input.dtype == torch.float64:
        return input
    return input.contiguous(memory_format=torch.channels_last)


def with_strides(input: Tensor, stride: tuple[int, ...]) -> Tensor:
    """`input`, dense, with its dimensions in the order of `stride`."""
    order = sorted(range(input.dim()), key=lambda dim: -stride[dim])
    back = sorted(range(len(order)), key=order.__getitem__)
    return input.permute(order).contiguous().permute(back)
