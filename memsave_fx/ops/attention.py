"""The parts of attention, for a graph in which it is written out."""

from __future__ import annotations

import torch
from torch import Tensor

from memsave_fx.compat import private


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """As a CPU computes them with dropout, up to where that comes in."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    no_values = key.new_empty(*key.shape[:-1], 0)  # which makes the second product free
    return private.math_attention(query, key, no_values, mask, 0.0, is_causal, scale=scale)[1]


def split_heads(packed: Tensor, count: int) -> tuple[Tensor, ...]:
    """The queries, keys and values, laid out as `nn.MultiheadAttention` has them."""
    parts = packed.unflatten(2, (3, count, -1)).unbind(2)
    return tuple(part.contiguous().permute(1, 2, 0, 3) for part in parts)


def one_mask(mask: Tensor | None, padding: Tensor | None, count: int) -> Tensor | None:
    """The sum of the two float masks of `nn.MultiheadAttention`, for `count` heads."""
    if mask is not None:
        mask = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (-1, count))
    if padding is None:
        return mask
    padding = padding[:, None, None].expand(-1, count, -1, -1).contiguous()
    return padding if mask is None else mask + padding


def join_heads(heads: Tensor) -> Tensor:
    """A row for each place in each sequence."""
    return heads.permute(2, 0, 1, 3).reshape(-1, heads.size(1) * heads.size(3))


def as_sequence(rows: Tensor, length: int) -> tuple[Tensor, None]:
    """What `nn.MultiheadAttention` returns when its weights are not asked for."""
    return rows.view(length, -1, rows.size(1)), None
