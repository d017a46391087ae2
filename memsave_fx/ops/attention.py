"""Attention as a CPU computes it with dropout, up to where that comes in."""

from __future__ import annotations

import torch
from torch import Tensor

from memsave_fx.compat import private


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    no_values = key.new_empty(*key.shape[:-1], 0)  # which makes the second product free
    return private.math_attention(query, key, no_values, mask, 0.0, is_causal, scale=scale)[1]
