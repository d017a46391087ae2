"""Bringing the dropout inside attention into the graph, where rules and plans can reach it.

A CPU has no fused kernel for attention with dropout. It keeps the weights three times over: after
the softmax, as a float mask, and after the dropout.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import fx

from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Step
from memsave_fx.ops.attention import attention_weights
from memsave_fx.options import Options

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _is_unfused_with_dropout(node: fx.Node, step: Step) -> bool:
    record = step.nodes.get(node.name)
    if node.target is not F.scaled_dot_product_attention or record is None:
        return False
    kernels = {kernel.name for kernel in step.kernels[record.start : record.end + 1]}
    dtypes = {storage and storage.dtype for storage in (record.reads[0][0], *record.results)}
    return (
        {"_safe_softmax", "bernoulli_"} <= kernels  # a GPU's dropout has another kernel
        and dtypes in ({"float32"}, {"float64"})  # half precision is computed in float32
        and not node.kwargs.get("enable_gqa")
    )


def split_attention(module: BoundGraph, step: Step, options: Options) -> BoundGraph:
    names = {
        node.name
        for node in module.graph.nodes
        if _is_unfused_with_dropout(node, step) and not options.excludes(origin(node).module)
    }
    if not names or "dropout" not in options.enabled:
        return module
    graph = module.copy_graph()
    for node in [node for node in graph.nodes if node.name in names]:
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        rest = given.get("attn_mask"), given.get("is_causal", False), given.get("scale")
        with graph.inserting_before(node):
            weights = graph.call_function(attention_weights, (given["query"], given["key"], *rest))
            dropped = graph.call_function(F.dropout, (weights, given["dropout_p"]))
        weights.meta = dropped.meta = node.meta
        node.target, node.args, node.kwargs = torch.matmul, (dropped, given["value"]), {}
    return module.with_graph(graph)
