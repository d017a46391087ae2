"""An embedding whose weight is also a head's.

Autograd holds the gradient from each use and their sum, which is the weight three times over.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ops.common import applies, is_plain_backward


class _TiedEmbedding(private.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        ctx.rows, ctx.padding = len(weight), -1 if padding is None else padding % len(weight)
        return F.embedding(indices, weight, padding), weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, other: Tensor | None) -> Any:
        if grad is None:
            return None, other, None
        own = torch.ops.aten.embedding_dense_backward(
            grad, ctx.saved_tensors[0], ctx.rows, ctx.padding, False
        )
        if other is None:
            return None, own, None
        is_plain = is_plain_backward(own) and is_plain_backward(other)
        return None, own.add_(other) if is_plain else own + other, None


def tied_embedding(indices: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """The rows, and the weight for its other use. Backward adds the two gradients in place."""
    if applies(weight):
        return _TiedEmbedding.apply(indices, weight, padding)
    return F.embedding(indices, weight, padding), weight
