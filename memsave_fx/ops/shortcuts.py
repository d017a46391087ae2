"""Replays that start from what the op saved, and so skip its slowest part and its side effects."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.ops import bits


def batch_norm_again(
    saved: Sequence[Tensor],
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **_: Any,
) -> Tensor:
    """Batch norm in training mode, from the batch's saved mean and inverse deviation."""
    is_rounded = any(tensor.dtype.itemsize < 4 for tensor in saved[:2])
    if len(saved) < 2 or is_rounded or not (input.is_cpu and _is_packed(input)):
        return F.batch_norm(input, None, None, weight, bias, True, 0.0, eps)
    # With a variance of one, the kernel for fixed statistics does the very same arithmetic.
    mean, inverse = saved[:2]
    scale = inverse if weight is None else inverse * weight
    return torch.native_batch_norm(input, scale, bias, mean, torch.ones_like(mean), False, 0, 0)[0]


def _is_packed(input: Tensor) -> bool:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = layouts.get(input.dim(), torch.contiguous_format)
    return input.is_contiguous() or input.is_contiguous(memory_format=layout)


def dropout_again(saved: Sequence[Tensor], input: Tensor, p: float = 0.5, **_: Any) -> Tensor:
    """`dropout_bitmask`, not in place, from its mask."""
    output = torch.empty_like(input)
    mask = bits.unpack(saved[0], bits.layout_of(output))
    if input.is_cpu or input.is_meta:
        return output.copy_(mask).div_(1 - p).mul_(input)
    # A GPU's kernel rounds the chance to float32 before it takes the inverse.
    chance = 1 - p if input.dtype == torch.float64 else ctypes.c_float(1 - p).value
    return torch.mul(input, mask.view(torch.bool), out=output).mul_(1 / chance)


SHORTCUTS: dict[str, Callable[..., Tensor]] = {
    "batch_norm": batch_norm_again,
    "dropout": dropout_again,
}
