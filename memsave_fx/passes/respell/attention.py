"""Brings the dropout inside attention into the graph, where rules and plans can reach it.

A CPU has no fused kernel for attention with dropout. It keeps the weights three times over:
after the softmax, as a float mask, and after the dropout.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from memsave_fx.compat import private
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside, nodes_of, retarget
from memsave_fx.trace.observe import Traced

_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def offer(traced: Traced, options: Options) -> Form:
    def is_unfused_with_dropout(node: fx.Node) -> bool:
        record = traced.trace.nodes[node.name]
        kernels = {kernel.name for kernel in traced.trace.kernels_of(record)}
        dtypes = {storage and storage.dtype for storage in (record.reads[0][0], *record.results)}
        return (
            {"_safe_softmax", "bernoulli_"} <= kernels  # a GPU's dropout has another kernel
            and dtypes in ({"float32"}, {"float64"})  # half precision is computed in float32
            and not node.kwargs.get("enable_gqa")
        )

    return tuple(
        Candidate(Kind.SPLIT_ATTENTION, (node.name,))
        for node in (nodes_of(traced, options) if "dropout" in options.enabled else ())
        if node.target is F.scaled_dot_product_attention and is_unfused_with_dropout(node)
    )


def emit(node: fx.Node, _: Candidate) -> None:
    given = dict(zip(_ATTENTION, node.args, strict=False)) | node.kwargs
    rest = given.get("attn_mask"), given.get("is_causal", False), given.get("scale")
    weights = call_beside(node, attention_weights, given["query"], given["key"], *rest)
    dropped = call_beside(node, F.dropout, weights, given["dropout_p"])
    retarget(node, torch.matmul, dropped, given["value"])


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """As a CPU computes them with dropout, up to where that comes in."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    no_values = key.new_empty(*key.shape[:-1], 0)  # which makes the second product free
    return private.math_attention(query, key, no_values, mask, 0.0, is_causal, scale=scale)[1]
