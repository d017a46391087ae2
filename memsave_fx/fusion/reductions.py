"""Reductions over a CPU tensor's outer dimensions, in two stages.

Inductor would walk the whole tensor once for every few channels, a cache line at a time. Reducing
the nearest dimension first reads it in order, which is about three times as fast.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_SMALLEST = 2**18  # elements. A smaller tensor stays in the cache.


def _first_stage(input: Tensor, dim: list[int] | None) -> int | None:
    is_plain = input.is_cpu and input.dtype in (torch.float32, torch.float64)
    if not is_plain or not dim or input.numel() < _SMALLEST:
        return None
    reduced = {d % input.dim() for d in dim}
    order = sorted((d for d, size in enumerate(input.shape) if size > 1), key=input.stride)
    outer = [d for d in order if d in reduced]
    return outer[0] if len(outer) > 1 and order[0] not in reduced else None


def _sum(input: Tensor, dim: list[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if (first := _first_stage(input, dim)) is None or dtype not in (None, input.dtype):
        return NotImplemented
    return input.sum([first], keepdim=True).sum(dim, keepdim)


def _var_mean(
    input: Tensor, dim: list[int] | None = None, *, correction: Any = 1, keepdim: bool = False
) -> Any:
    if dim is None or correction != 0 or _first_stage(input, dim) is None:
        return NotImplemented
    count = math.prod(input.size(d) for d in dim)
    mean = input.sum(dim, keepdim=True) / count
    deviation = input - mean
    return (deviation * deviation).sum(dim, keepdim) / count, mean if keepdim else mean.squeeze(dim)


IN_TWO_STAGES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.sum.dim_IntList: _sum,
    torch.ops.aten.var_mean.correction: _var_mean,
}
