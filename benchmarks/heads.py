"""The losses of the language models again, through other libraries' fused heads.

Liger comes with: pip install liger-kernel
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LIGER_TOKENS = 128  # in a chunk. Its default is 1,024, which is most of these batches.


def hidden(model: Any, tokens: Tensor) -> Tensor:
    """What the head would read."""
    bare = model.get_base_model() if hasattr(model, "get_base_model") else model
    return bare.base_model(input_ids=tokens).last_hidden_state


def head(model: Any) -> Tensor:
    return model.get_output_embeddings().weight


def linear_cross_entropy(tokens: Tensor, model: Any) -> Tensor:
    rows, labels = hidden(model, tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
    return F.linear_cross_entropy(rows, head(model), labels, options=nn.LinearCrossEntropyOptions())


def liger_preference(pair: Tensor, beta: float, model: Any) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss

    tokens, weight = pair.flatten(0, 1), head(model)
    with torch.no_grad(), model.disable_adapter():
        reference = hidden(model, tokens)[:, :-1]
    rows, loss = hidden(model, tokens)[:, :-1], LigerFusedLinearDPOLoss(beta=beta)
    return loss(weight, rows, tokens[:, 1:], ref_input=reference, ref_weight=weight)[0]


def liger_distill(tokens: Tensor, teacher: Any, temperature: float, model: Any) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    with torch.no_grad():
        target = hidden(teacher, tokens).flatten(0, 1)
    loss = LigerFusedLinearJSDLoss(0, 1, beta=0, temperature=temperature, chunk_size=_LIGER_TOKENS)
    rows = hidden(model, tokens).flatten(0, 1)
    mean = loss(rows, head(model), target, head(teacher), tokens.flatten())
    return mean * tokens.shape[1]  # Liger's mean is over the tokens, not the sequences
